# Rules for a fleet that mixes spot and on-demand nodes. spot-fleet.test.yaml shows each at work.
version: 1
rules:
  # Scratch jobs are not worth the bandwidth that the others need for their rescue.
  - name: leave-scratch-jobs
    on: [spot.reclaim, job.preempt]
    when: job.priority < 10
    do: ignore

  # Stay near the data, and if possible get off spot. After an hour, running at all matters more.
  - name: rescue-from-spot
    on: spot.reclaim
    do: migrate
    restore:
      require: target.labels['zone'] == node.labels['zone']
      prefer:
        - {when: "target.capacity == 'on-demand'", weight: 10}
      wait: 1h
      otherwise: cold_start

  # Most jobs finish long before the date.
  - name: ahead-of-maintenance
    on: node.maintenance
    before: 30m
    do: migrate

  # Only what a job saves itself can be opened under another driver.
  - name: across-drivers
    on: driver.upgrade
    do: migrate
    method: application

  # After these Xids a new dump could hold corrupt memory, so go back to the last checkpoint.
  - name: bad-memory
    on: gpu.fault
    when: event.xid in [48, 79, 95]
    do: recover

  - name: periodic
    every: auto
    do: checkpoint

budgets: {moves_at_once: 10%, min_run_time: 5m}
retention: {keep_last: 3, max_age: 7d}
