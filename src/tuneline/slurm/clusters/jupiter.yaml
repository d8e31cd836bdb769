# From the site's guides; not tested on site. The nodes are aarch64: install tuneline on them.
description: JUPITER Booster at JSC, 4 GH200 96 GB per node
tested: false
hosts: ["*.jupiter.*", "jpbl-*"]
cluster_names: [jupiter]
partitions:
  booster: {gpus: 4, gpu_memory_gb: 96, cpus: 288, max_time: "12:00:00"}
partition: booster
caches: $SCRATCH/tuneline-cache-$USER
offline: true
upload: {route: login}
