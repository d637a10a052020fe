# These rules apply after yours, unless a file of yours says `defaults: false`.
version: 1
rules:
  # The machine is about to be taken away: save each job and bring it back elsewhere.
  - name: default-spot-reclaim
    on: spot.reclaim
    do: migrate

  # A scheduler wants the job's place for another.
  - name: default-preempt
    on: job.preempt
    do: migrate

  # Kubernetes follows a cordon with evictions, which respect disruption budgets and save the pods.
  - name: default-cordon-pods
    on: node.drain
    when: job.is_pod && 'evictions' in event.labels
    do: ignore

  # An operator wants the node empty.
  - name: default-drain
    on: node.drain
    do: migrate

  # A reclaim has become likely, but may never come: bank the work and stay.
  - name: default-spot-rebalance
    on: spot.rebalance
    do: checkpoint

  # Maintenance is announced weeks ahead, and by then most jobs have finished.
  - name: default-maintenance
    on: node.maintenance
    before: 30m
    do: migrate

  # Only a job's own checkpoint can be restored under another driver.
  - name: default-driver-upgrade
    on: driver.upgrade
    when: job.saves_itself
    before: 30m
    do: migrate
    method: application

  # Any other job goes to a node that still has its driver.
  - name: default-driver-shelter
    on: driver.upgrade
    before: 30m
    do: migrate

  # The Xid is harmless, the echo of another, or a bug in one process. The GPU is sound.
  - name: default-gpu-noise
    on: gpu.fault
    when: event.xid_action == 'ignore'
    do: ignore

  # A remapped row or many corrected errors: the memory is still right, but wearing out.
  - name: default-gpu-warning
    on: gpu.fault
    when: event.xid_action == 'checkpoint'
    do: checkpoint

  # A job that meets such an error soon after each of three restarts is the cause of it.
  - name: default-gpu-repeats
    on: gpu.fault
    when: >-
      event.xid_action == 'restart' && job.restarts >= 3 &&
      job.run_time - (now - event.since) < duration('10m')
    do: ignore

  # After any other fault the job's GPU memory cannot be trusted, so no new checkpoint is taken.
  # If NVIDIA only asks for the application to be restarted, the job may return to that GPU.
  - name: default-gpu-fault
    on: gpu.fault
    do: recover

  # The node is known to be gone, and its jobs with it.
  - name: default-node-lost
    on: node.lost
    do: recover

  # The node has reached neither the engine nor the store, so the job is dead or frozen there.
  - name: default-dead-node
    on: node.silent
    when: job.lease_expired && (job.checkpoints > 0 || job.work_at_risk < duration('10m'))
    do: recover

  # Silence after a reclaim's deadline means that the machine was taken.
  - name: default-silent-after-reclaim
    on: node.silent
    when: node.reclaimed
    for: 2m
    do: recover

  # A job that was never saved has all its work in that copy, and the node may only be cut off.
  - name: default-dead-node-unsaved
    on: node.silent
    when: job.lease_expired
    for: 30m
    do: recover

  # Any other silent node may still be running the job.
  - name: default-silent-wait
    on: node.silent
    do: ignore

  # The job's processes went through no fault of its own. Three tries in a row are enough.
  - name: default-broken-job
    on: job.failed
    when: event.reason == 'broken' && job.restarts < 3
    do: recover

  # A job that exited with an error would most likely do so again.
  - name: default-failed-job
    on: job.failed
    do: ignore

  # Some losses give no warning. The interval follows a save's cost and how often they happen.
  - name: default-periodic
    every: auto
    do: checkpoint
