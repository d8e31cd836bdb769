# From the site's guides; not tested on site. Its login nodes answer on the campus network or VPN.
description: Barnard at TU Dresden, 104 cores per node and no GPUs
tested: false
hosts: ["*.barnard.hpc.tu-dresden.de"]
cluster_names: [barnard]
partitions:
  barnard: {cpus: 104, memory: 490000M, max_time: 7-00:00:00}  # 512 GB, less the system's share
cpus_without_gpu: 26
workspace_filesystem: horse
