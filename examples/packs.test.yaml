# decamp rules test examples/packs.test.yaml
version: 1
rules: packs.yaml

nodes:
  spot-1: {capacity: spot, gpus: 2}

tests:
  - name: make-room spares a job that is labelled never to yield
    jobs:
      demo: {priority: 1, labels: {decamp/yield: never}}
      train: {priority: 60}
    steps:
      - {at: 10m, run: {urgent: {priority: 100}}}
      - {at: 11m, expect: {job: urgent, state: running}}
      - expect: {job: train, rule: make-room, state: waiting, yields: 1, lost: 0s}
      - expect: {job: demo, state: running, yields: 0}

  - name: park-idle suspends only a job that a client can wake
    jobs:
      server: {port: 8000}
      batch: {}
    steps:
      - idle: server
      - idle: batch
      - {at: 33m, expect: {job: server, rule: park-idle, state: suspended}}
      - expect: {job: batch, state: running}
      - {at: 1h, connect: server}
      - {at: 61m, expect: {job: server, state: running, client: served}}

  - name: back-to-spot leaves a job that is labelled never to go
    nodes:
      steady: {gpus: 2}
    jobs:
      train: {node: steady}
      database: {node: steady, labels: {decamp/spot: never}}
    steps:
      - {at: 9m, expect: {job: train, node: steady}}
      - {at: 11m, expect: {job: train, rule: back-to-spot, node: spot-1, moves: 1}}
      - expect: {job: database, node: steady, moves: 0}

  - name: call-for-help calls for hardware
    steps:
      - run: {large: {gpus: 4}}
      - {at: 1m, expect: {job: large, call: {rule: call-for-hardware, need: {gpus: 4}}}}

  - name: call-for-help calls when a rescue fails
    jobs:
      train: {}
    steps:
      - fail: {job: train, next: save, times: 100}
      - {at: 5m, notice: {kind: spot.reclaim, node: spot-1, deadline: 2m}}
      - {at: 7m, expect: {job: train, call: {rule: call-on-failed-rescue, kind: rescue.failed}}}

  - name: call-for-help calls for a job that fails, and not for one that succeeds
    jobs:
      broken: {}
      sound: {work: 5m}
    steps:
      - {at: 5m, exit: {job: broken, code: 3}}
      - {at: 6m, expect: {job: broken, call: {rule: call-on-failed-job, kind: job.ended}}}
      - expect: {job: sound, state: succeeded, calls: 0}
