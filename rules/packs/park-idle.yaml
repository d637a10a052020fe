# An idle server gives up its hardware, and comes back when a client connects.
version: 1
rules:
  # A job without a port is left alone, because nothing would wake it.
  - name: park-idle
    while: >-
      job.port > 0 && job.idle_time > duration('30m') &&
      job.labels[?'decamp/park'].orValue('') != 'never'
    do: suspend
