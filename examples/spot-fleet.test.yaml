# decamp rules test examples/spot-fleet.test.yaml
version: 1
rules: spot-fleet.yaml

# Every test starts with these, and may add to them or redefine them.
nodes:
  spot-1: {capacity: spot, labels: {zone: a}}
  far: {labels: {zone: b}}
jobs:
  train: {node: spot-1, size: 12GB} # 30s to save, and 30s to restore

tests:
  - name: a scratch job is left on a reclaimed node
    jobs:
      train: {node: spot-1, priority: 5}
    steps:
      - {at: 10m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 12m, expect: {job: train, rule: leave-scratch-jobs, node: spot-1}}

  - name: a reclaim moves a job within its zone, to on-demand capacity
    nodes:
      spot-2: {capacity: spot, labels: {zone: a}}
      steady: {labels: {zone: a}}
    steps:
      - {at: 10m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 10m15s, expect: {job: train, state: checkpointing, rule: rescue-from-spot}}
      - {at: 12m, vanish: spot-1}
      - expect: {job: train, state: running, node: steady, lost: 0s}

  - name: a rescued job waits for a node in its zone
    steps:
      - {at: 10m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 50m, expect: {job: train, state: waiting, checkpoints: 1}}
      - join: {spot-2: {capacity: spot, labels: {zone: a}}}
      - {at: 51m, expect: {job: train, state: running, node: spot-2, cold_starts: 0}}

  - name: after an hour it starts afresh on a node that cannot open its checkpoint
    nodes:
      older: {driver: "570.86.15", labels: {zone: a}}
    steps:
      - {at: 10m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 1h10m, expect: {job: train, state: waiting, says: driver_version}}
      - {at: 1h11m, expect: {job: train, node: older, cold_starts: 1, lost: 10m}}

  - name: a restore that fails is tried on another node
    nodes:
      spot-2: {capacity: spot, labels: {zone: a}}
      steady: {labels: {zone: a}}
    steps:
      - fail: {job: train, next: restore}
      - {at: 10m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 12m, expect: {job: train, state: running, node: spot-2, lost: 0s}}

  - name: maintenance moves nothing until half an hour before
    steps:
      - {at: 10m, notice: {kind: node.maintenance, node: spot-1, deadline: 14d}}
      - {at: 13d23h39m, expect: {job: train, rule: ahead-of-maintenance, node: spot-1}}
      - expect: {node: spot-1, state: ready}
      - {at: 13d23h42m, expect: {job: train, state: running, node: far, lost: 0s}}
      - expect: {node: spot-1, state: draining}

  - name: a job that saves itself crosses to a new driver, once it has run for five minutes
    nodes:
      far: {driver: "590.44.01"}
    jobs:
      train: {node: spot-1, saves_itself: true}
    steps:
      - {at: 1m, notice: {kind: driver.upgrade, node: spot-1, driver: "590.44.01"}}
      - {at: 4m, expect: {job: train, node: spot-1, says: min_run_time}}
      - at: 6m
        expect: {job: train, rule: across-drivers, node: far, method: application, lost: 0s}

  - name: bad memory sends a job back to its last checkpoint
    steps:
      - {at: 5m, command: {verb: checkpoint, job: train}}
      - {at: 8m30s, notice: {kind: gpu.fault, node: spot-1, xid: 79}}
      - {at: 10m, expect: {job: train, rule: bad-memory, node: far, saves: 1, lost: 3m}}

  - name: the job of a node that dies without notice is recovered once its lease has run out
    steps:
      - {at: 5m, command: {verb: checkpoint, job: train}}
      - {at: 10m, vanish: spot-1}
      - {at: 12m, expect: {job: train, rule: default-silent-wait, node: spot-1}}
      - {at: 13m30s, expect: {job: train, rule: default-dead-node, state: running, node: far}}
      - expect: {job: train, cold_starts: 0, lost: 4m30s}

  - name: a job is left running on a node that has only lost NATS
    steps:
      - {at: 10m, silence: spot-1}
      - {at: 1h, expect: {job: train, rule: default-silent-wait, node: spot-1}}
      - reconnect: spot-1
      - expect: {node: spot-1, state: ready}

  - name: a job on spot is saved now and then, and three checkpoints are kept
    steps:
      - {at: 3h, expect: {job: train, rule: periodic, saves: {at_least: 6}, checkpoints: 3}}
