# promtool test rules alerts.test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: A failover is no alert, and the loss of both engines is
    interval: 1m
    input_series:
      - series: up{job="decamp-engine", instance="a"}
        values: 1x4 0x20
      - series: up{job="decamp-engine", instance="b"}
        values: 1x9 0x15
      - series: decamp_leader{job="decamp-engine", instance="a"}
        values: 1x4 stale
      - series: decamp_leader{job="decamp-engine", instance="b"}
        values: 0x5 1x3 stale
    alert_rule_test:
      - {alertname: DecampNoLeader, eval_time: 4m}
      - {alertname: DecampNoLeader, eval_time: 5m}
      - {alertname: DecampNoLeader, eval_time: 9m}
      - alertname: DecampNoLeader
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No engine leads, so the rules are not being applied.
              description: Jobs run on. Ask each engine's /readyz why, and look at NATS.

  - name: Nor does a Prometheus that has no engine to scrape stay quiet
    interval: 1m
    alert_rule_test:
      - alertname: DecampNoLeader
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: decamp-engine}
            exp_annotations:
              summary: No engine leads, so the rules are not being applied.
              description: Jobs run on. Ask each engine's /readyz why, and look at NATS.

  - name: A leader whose turns stop has stalled, and a standby has not
    interval: 1m
    input_series:
      - series: decamp_leader{instance="a"}
        values: 1x10
      - series: decamp_last_turn_timestamp_seconds{instance="a"}
        values: 0+60x5 300x5
      - series: decamp_leader{instance="b"}
        values: 0x10
      - series: decamp_last_turn_timestamp_seconds{instance="b"}
        values: 0x10
    alert_rule_test:
      - {alertname: DecampEngineStalled, eval_time: 5m}
      - alertname: DecampEngineStalled
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The leader decides nothing.
              description: NATS is away or refuses writes, most often for a full disk.

  - name: A fault is told for as long as anything is set aside
    interval: 1m
    input_series:
      - series: decamp_faults_total{instance="a"}
        values: 0x4 2x60
      - series: decamp_set_aside{instance="a"}
        values: 0x4 1x35 0x20
    alert_rule_test:
      - {alertname: DecampEngineFault, eval_time: 4m}
      - {alertname: DecampEngineFault, eval_time: 45m}
      - alertname: DecampEngineFault
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: The engine has tripped a bug of its own.
              description: Its log has the traceback. The page names any job that is set aside.

  - name: Rules that are mended at once are no alert
    interval: 1m
    input_series:
      - series: decamp_rules_reload_successful{instance="a"}
        values: 1 0 0 1 0x10
    alert_rule_test:
      - {alertname: DecampRulesRefused, eval_time: 2m}
      - alertname: DecampRulesRefused
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The rules on disk are not those in force, and would stop a restart.
              description: Run `decamp rules check` on them.

  - name: Errors of long ago are no alert
    interval: 1m
    input_series:
      - series: decamp_rule_errors_total{instance="a"}
        values: 7x19 8x5
    alert_rule_test:
      - {alertname: DecampRuleErrors, eval_time: 19m}
      - alertname: DecampRuleErrors
        eval_time: 21m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A rule's condition fails at run time, so it does not match.
              description: The page names the rule, and `decamp explain JOB` the cause.

  - name: A new leader's total is no new miss, but one more is
    interval: 1m
    input_series:
      - series: decamp_deadlines_missed_total{instance="a"}
        values: 3x4 stale
      - series: decamp_deadlines_missed_total{instance="b"}
        values: _x5 3x19 stale
      - series: decamp_deadlines_missed_total{instance="c"}
        values: _x25 4x5
    alert_rule_test:
      - {alertname: DecampDeadlineMissed, eval_time: 10m}
      - {alertname: DecampDeadlineMissed, eval_time: 24m}
      - alertname: DecampDeadlineMissed
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A job was not saved by its deadline.
              description: Find it on the page, or with `decamp explain JOB`.

  - name: One failed save is no alert
    interval: 1m
    input_series:
      - series: decamp_decisions_total{event="save_failed"}
        values: 0x30 1x9 2+1x5
    alert_rule_test:
      - {alertname: DecampSavesFailing, eval_time: 40m}
      - alertname: DecampSavesFailing
        eval_time: 45m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Saves keep failing, so work at risk grows.
              description: Look at the store. `decamp status` gives each job's reason.

  - name: A save that would not fit outlasts a failover
    interval: 1m
    input_series:
      - series: decamp_unfit_jobs{instance="a"}
        values: 2x9 stale
      - series: decamp_unfit_jobs{instance="b"}
        values: _x10 2x10
    alert_rule_test:
      - {alertname: DecampSaveWouldNotFit, eval_time: 14m}
      - alertname: DecampSaveWouldNotFit
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some jobs could not be saved within the notice that their node gets.
              description: Checkpoint them more often, move them, or use a faster store.

  - name: A job that cannot be saved is told of, and one that is only unproven is not
    interval: 1m
    input_series:
      - series: decamp_running_jobs{instance="a", proof="unproven"}
        values: 3x40
      - series: decamp_running_jobs{instance="a", proof="unsavable"}
        values: 0x19 1x20
    alert_rule_test:
      - {alertname: DecampJobsUnsavable, eval_time: 30m}
      - alertname: DecampJobsUnsavable
        eval_time: 36m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Some jobs would lose their work if their node went.
              description: "`decamp status` gives each job's cause and remedy."

  - name: Jobs may wait for an autoscaler
    interval: 1m
    input_series:
      - series: decamp_jobs{state="waiting"}
        values: 1x40
    alert_rule_test:
      - {alertname: DecampJobsWaiting, eval_time: 29m}
      - alertname: DecampJobsWaiting
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Jobs have no node to come back on.
              description: The hardware that they need is under `needs` in `decamp status --json`.

  - name: Each fleet has its own alert
    interval: 1m
    input_series:
      - series: decamp_nodes{state="silent", fleet="east"}
        values: 1x15
      - series: decamp_nodes{state="silent", fleet="west"}
        values: 0x15
    alert_rule_test:
      - {alertname: DecampNodesSilent, eval_time: 9m}
      - alertname: DecampNodesSilent
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, fleet: east}
            exp_annotations:
              summary: Nodes have stopped sending heartbeats.
              description: If one is really gone, `decamp node fence NAME` frees its jobs.

  - name: A deaf watcher is named
    interval: 1m
    input_series:
      - series: decamp_sources{source="aws", state="deaf"}
        values: 1x10
      - series: decamp_sources{source="gcp", state="listening"}
        values: 4x10
    alert_rule_test:
      - {alertname: DecampWatcherDeaf, eval_time: 4m}
      - alertname: DecampWatcherDeaf
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, source: aws}
            exp_annotations:
              summary: A watcher of aws is not listening, so its notices would be missed.
              description: "`decamp status` names it, with the cause."

  - name: A node that fails its restores is named
    interval: 1m
    input_series:
      - series: decamp_executor_command_duration_seconds_count{instance="gpu-7", command="prepare", result="failed"}
        values: 0x30 1+1x5
    alert_rule_test:
      - {alertname: DecampRestoresFailing, eval_time: 31m}
      - alertname: DecampRestoresFailing
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: gpu-7, command: prepare, result: failed}
            exp_annotations:
              summary: Starts or restores keep failing on gpu-7.
              description: Run `decamp doctor` there, and cordon the node meanwhile.

  - name: A webhook that stays down is an alert, and so is the first call that is dropped
    interval: 1m
    input_series:
      - series: decamp_oldest_call_seconds{instance="a"}
        values: 0+60x30
      - series: decamp_calls_dropped_total{instance="a"}
        values: 0x20 3x10
    alert_rule_test:
      - {alertname: DecampCallsStuck, eval_time: 14m}
      - {alertname: DecampCallsDropped, eval_time: 19m}
      - alertname: DecampCallsStuck
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A call has waited over 15 minutes for its webhook.
              description: "`decamp status` names the rule, and why the last attempt failed."
      - alertname: DecampCallsDropped
        eval_time: 23m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Calls have been dropped, so their webhook will never hear of them.
              description: A rule's outbox is full, or the rule has gone. See `decamp status`.
