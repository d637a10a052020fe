# Rules that act on state. Test them with: decamp rules test examples/shared-fleet.test.yaml
version: 1
rules:
  - name: make-room                  # A job of higher priority waits for what this one holds.
    on: job.blocking
    when: job.priority < 50
    do: yield                        # Save, stop, and queue again at its own priority.
  - name: park-idle-notebooks
    while: job.idle_time > duration('30m')
    do: suspend
  - name: nights
    while: job.state == 'suspended' && job.labels[?'shift'].orValue('') == 'night' && now.getHours('Europe/Paris') >= 19
    do: resume
  - name: back-to-spot               # Voluntary: only once a fitting node is reserved.
    while: node.capacity == 'on-demand'
    for: 10m
    do: migrate
    restore: {require: "target.capacity == 'spot'"}
  - name: ask-for-a-node             # A call is an effect beside the action that wins, not a rival to it.
    on: job.waiting
    call: {url: "https://scaler.example/hook", token_file: /etc/decamp/scaler}
