# From the site's guides; not tested on site. Its login nodes answer on the campus network or VPN.
description: Capella at TU Dresden, 4 H100 94 GB per node
tested: false
hosts: ["*.capella.hpc.tu-dresden.de"]
cluster_names: [capella]
partitions:
  capella: &node {gpus: 4, gpu_memory_gb: 94, cpus: 56, max_time: 7-00:00:00}
  capella-interactive: *node
partition: capella
interactive_partition: capella-interactive
cpus_per_gpu: 14
memory_per_gpu: 188000M
share_is_limit: true
requires: [gpus]
workspace_filesystem: cat
