# From the site's guides; not tested on site.
description: Leonardo Booster at CINECA, 4 A100 64 GB per node
tested: false
hosts: ["*.leonardo.*"]
cluster_names: [leonardo]
partitions:
  boost_usr_prod: {gpus: 4, gpu_memory_gb: 64, cpus: 32, memory: 480G, max_time: "24:00:00"}
partition: boost_usr_prod
driver: 535
caches: $CINECA_SCRATCH/tuneline-cache
offline: true
# Login nodes kill a process after about 100 s, so uploads leave from a job. The SSH certificate
# that the tunnel needs lasts about 12 hours.
upload: {route: tunnel, host: login.leonardo.cineca.it}
