# Prometheus's alert rules for decamp. docs/monitoring.md has the scrape jobs that they expect.
# With several fleets in one Prometheus, give each fleet's targets a `fleet` label.
groups:
  - name: decamp-engine
    rules:
      - alert: DecampNoLeader
        expr: >-
          max by (fleet) (decamp_leader or 0 * up{job="decamp-engine"}) == 0
          or absent(up{job="decamp-engine"})
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: No engine leads, so the rules are not being applied.
          description: Jobs run on. Ask each engine's /readyz why, and look at NATS.

      - alert: DecampEngineStalled
        expr: >-
          timestamp(decamp_last_turn_timestamp_seconds) - decamp_last_turn_timestamp_seconds > 30
          and decamp_leader == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The leader decides nothing.
          description: NATS is away or refuses writes, most often for a full disk.

      - alert: DecampEngineFault
        expr: increase(decamp_faults_total[15m]) > 0 or decamp_set_aside > 0
        labels: {severity: critical}
        annotations:
          summary: The engine has tripped a bug of its own.
          description: Its log has the traceback. The page names any job that is set aside.

      - alert: DecampRulesRefused
        expr: decamp_rules_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The rules on disk are not those in force, and would stop a restart.
          description: Run `decamp rules check` on them.

      - alert: DecampRuleErrors
        expr: sum by (fleet) (increase(decamp_rule_errors_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A rule's condition fails at run time, so it does not match.
          description: The page names the rule, and `decamp explain JOB` the cause.

      - alert: DecampCallsStuck
        expr: max by (fleet) (decamp_oldest_call_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: A call has waited over 15 minutes for its webhook.
          description: "`decamp status` names the rule, and why the last attempt failed."

      - alert: DecampCallsDropped
        expr: sum by (fleet) (increase(decamp_calls_dropped_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Calls have been dropped, so their webhook will never hear of them.
          description: A rule's outbox is full, or the rule has gone. See `decamp status`.

  - name: decamp-jobs
    rules:
      - alert: DecampDeadlineMissed
        # The fleet's totals follow the leader from one instance to the next.
        expr: increase(max by (fleet) (decamp_deadlines_missed_total)[15m:1m]) > 0
        labels: {severity: warning}
        annotations:
          summary: A job was not saved by its deadline.
          description: Find it on the page, or with `decamp explain JOB`.

      - alert: DecampSavesFailing
        expr: sum by (fleet) (increase(decamp_decisions_total{event="save_failed"}[30m])) > 2
        labels: {severity: warning}
        annotations:
          summary: Saves keep failing, so work at risk grows.
          description: Look at the store. `decamp status` gives each job's reason.

      - alert: DecampSaveWouldNotFit
        expr: max by (fleet) (decamp_unfit_jobs) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some jobs could not be saved within the notice that their node gets.
          description: Checkpoint them more often, move them, or use a faster store.

      - alert: DecampJobsUnsavable
        expr: max by (fleet) (decamp_running_jobs{proof="unsavable"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Some jobs would lose their work if their node went.
          description: "`decamp status` gives each job's cause and remedy."

      - alert: DecampJobsWaiting
        expr: max by (fleet) (decamp_jobs{state="waiting"}) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Jobs have no node to come back on.
          description: The hardware that they need is under `needs` in `decamp status --json`.

  - name: decamp-nodes
    rules:
      - alert: DecampNodesSilent
        expr: max by (fleet) (decamp_nodes{state="silent"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Nodes have stopped sending heartbeats.
          description: If one is really gone, `decamp node fence NAME` frees its jobs.

      - alert: DecampWatcherDeaf
        expr: sum by (fleet, source) (decamp_sources{state!="listening"}) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A watcher of {{ $labels.source }} is not listening, so its notices would be missed.
          description: "`decamp status` names it, with the cause."

      - alert: DecampRestoresFailing
        expr: >-
          increase(decamp_executor_command_duration_seconds_count{command!="save", result="failed"}[30m])
          > 2
        labels: {severity: warning}
        annotations:
          summary: Starts or restores keep failing on {{ $labels.instance }}.
          description: Run `decamp doctor` there, and cordon the node meanwhile.
