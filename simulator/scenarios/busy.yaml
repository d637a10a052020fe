version: 1
description: >-
  A shared fleet, about nine tenths full, with sweeps, training, notebooks and urgent jobs on spot
  and on-demand nodes.
duration: 12h
seeds: 1
restore: 1m
packs: [make-room, park-idle, back-to-spot]
pools:
  - name: spot
    nodes: 6
    gpus: 4
    cpus: 48
    memory: 384GiB
    gpu_type: NVIDIA A100-SXM4-80GB
    price: 1.40
    link: 1.6GiB/s
    losses: {every: 4h, burst: 2, replaced_after: 4m}
    notice: {ahead: 2m}
  - name: on-demand
    nodes: 4
    gpus: 4
    cpus: 48
    memory: 384GiB
    gpu_type: NVIDIA A100-SXM4-80GB
    capacity: on-demand
    price: 3.50
    link: 1.6GiB/s
# The counts at the start are those that the arrivals sustain: `work` over `arrives_every`.
jobs:
  - {name: sweep, count: 10, arrives_every: 12m, work: 2h, priority: 10,
     cpus: 8, memory: 32GiB, size: 16GiB}
  - {name: train, count: 6, arrives_every: 1h, work: 6h, priority: 40,
     gpus: 2, cpus: 16, memory: 64GiB, size: 64GiB}
  - {name: large, count: 1, arrives_every: 6h, work: 6h, priority: 40,
     gpus: 4, cpus: 32, memory: 128GiB, size: 128GiB}
  - {name: notebook, count: 8, use: {busy: 45m, idle: 3h}, priority: 60,
     cpus: 4, memory: 32GiB, size: 16GiB}
  - {name: evaluate, count: 1, arrives_every: 30m, work: 30m, priority: 100, urgent: true,
     cpus: 8, memory: 32GiB, size: 16GiB}
  - {name: fix, count: 0, arrives_every: 1h, work: 30m, priority: 100, urgent: true,
     gpus: 4, cpus: 32, memory: 128GiB, size: 128GiB}
