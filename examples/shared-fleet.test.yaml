# decamp rules test examples/shared-fleet.test.yaml
version: 1
rules: shared-fleet.yaml

nodes:
  spot-1: {capacity: spot, gpus: 2, cpus: 16, memory: 128GiB, price: 2.80}

tests:
  - name: an urgent job takes a small job's place, and that one returns with all its work
    jobs:
      sweep: {priority: 10, size: 12GB} # 30s to save, and 30s to restore
      train: {priority: 60}
    steps:
      - {at: 10m, run: {urgent: {priority: 100, work: 20m}}}
      - {at: 11m, expect: {job: urgent, state: running, node: spot-1}}
      - expect: {job: sweep, rule: make-room, state: waiting, yields: 1}
      - expect: {job: train, state: running, yields: 0}
      - {at: 32m, expect: {job: sweep, state: running, lost: 0s, cold_starts: 0}}

  - name: room is made for CPUs and memory too, by moving a job that fits elsewhere
    nodes:
      spot-2: {capacity: spot, gpus: 0, cpus: 8, memory: 64GiB}
    jobs:
      prepare: {node: spot-1, priority: 10, gpus: 0, cpus: 8, memory: 48GiB}
    steps:
      - {at: 10m, run: {urgent: {priority: 100, cpus: 12, memory: 96GiB}}}
      - {at: 11m, expect: {job: urgent, state: running, node: spot-1}}
      - expect: {job: prepare, state: running, node: spot-2, yields: 1, moves: 1}

  - name: no job yields if that would not be enough
    jobs:
      sweep: {priority: 10}
      train: {priority: 60}
    steps:
      - {at: 10m, run: {urgent: {priority: 100, gpus: 2}}}
      - {at: 30m, expect: {job: urgent, state: pending}}
      - expect: {job: sweep, state: running, yields: 0}

  - name: an idle notebook is suspended, and wakes when a client connects
    jobs:
      notebook: {port: 8888}
    steps:
      - {at: 10m, idle: notebook}
      - {at: 39m, expect: {job: notebook, state: running}}
      - {at: 43m, expect: {job: notebook, state: suspended, rule: park-idle-notebooks}}
      - {at: 3h, connect: notebook}
      - expect: {job: notebook, client: waiting}
      - {at: 3h1m, expect: {job: notebook, state: running, client: served, resumes: 1, lost: 0s}}

  - name: a notebook that is used now and then keeps running
    jobs:
      notebook: {port: 8888}
    steps:
      - idle: notebook
      - {at: 25m, busy: notebook}
      - {at: 26m, idle: notebook}
      - {at: 55m, expect: {job: notebook, state: running, suspensions: 0}}

  - name: a night job resumes at seven in Paris, and another stays suspended
    start: 2027-01-04T17:00:00+01:00
    jobs:
      render: {labels: {shift: night}}
      other: {}
    steps:
      - {at: 5m, command: {verb: suspend, job: render}}
      - command: {verb: suspend, job: other}
      - {at: 1h59m, expect: {job: render, state: suspended}}
      - {at: 2h2m, expect: {job: render, state: running, rule: nights, resumes: 1}}
      - expect: {job: other, state: suspended}

  - name: a job leaves on-demand capacity once a spot node has room, and stays there
    nodes:
      steady: {price: 3.50}
    jobs:
      big: {node: spot-1, gpus: 2}
      train: {node: steady}
    steps:
      - {at: 30m, expect: {job: train, state: running, node: steady, saves: 0}}
      - join: {spot-2: {capacity: spot, price: 1.40}}
      - {at: 32m, expect: {job: train, state: running, node: spot-2, rule: back-to-spot}}
      - {at: 6h, expect: {job: train, moves: 1, lost: 0s}}

  - name: the scaler is asked for a node, and the job runs there when it joins
    jobs:
      small: {}
    steps:
      - {at: 5m, run: {large: {gpus: 8, cpus: 64, memory: 512GiB}}}
      - at: 6m
        expect:
          job: large
          call: {rule: ask-for-a-node, kind: job.waiting, need: {gpus: 8, cpus: 64, memory: 512GiB}}
      - {at: 9m, join: {spot-2: {capacity: spot, gpus: 8, cpus: 96, memory: 1TiB}}}
      - {at: 10m, expect: {job: large, state: running, node: spot-2, calls: 1}}
      - expect: {job: small, calls: 0}

  - name: a call waits for a scaler that is down
    steps:
      - receiver: down
      - run: {large: {gpus: 8}}
      - {at: 10m, expect: {job: large, calls: 0}}
      - receiver: up
      - {at: 12m, expect: {job: large, calls: 1}}
