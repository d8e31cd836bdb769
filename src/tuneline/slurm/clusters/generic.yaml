# It lists no partitions, so they and their limits are read from sinfo.
description: Any Slurm cluster
caches: $SCRATCH/tuneline-cache-$USER
