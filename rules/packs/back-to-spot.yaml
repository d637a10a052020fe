# A job on on-demand capacity moves to a spot node once one is free.
version: 1
rules:
  # Label the jobs that must stay where they are with decamp/spot=never.
  - name: back-to-spot
    while: node.capacity == 'on-demand' && job.labels[?'decamp/spot'].orValue('') != 'never'
    for: 10m
    do: migrate
    restore:
      require: target.capacity == 'spot'
