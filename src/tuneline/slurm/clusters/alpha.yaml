# From the site's guides; not tested on site. Its login nodes answer on the campus network or VPN.
description: Alpha Centauri at TU Dresden, 8 A100 40 GB per node
tested: false
hosts: ["*.alpha.hpc.tu-dresden.de"]
cluster_names: [alpha]
partitions:
  alpha: &node {gpus: 8, gpu_memory_gb: 40, cpus: 48, max_time: 7-00:00:00}
  alpha-interactive: *node
partition: alpha
interactive_partition: alpha-interactive
cpus_per_gpu: 6
memory_per_gpu: 60G
share_is_limit: true
requires: [gpus]
workspace_filesystem: horse
