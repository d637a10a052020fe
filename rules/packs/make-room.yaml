# A job that waits for hardware gets it from jobs of lower priority, which lose no work.
version: 1
rules:
  - name: make-room
    on: job.blocking
    when: job.labels[?'decamp/yield'].orValue('') != 'never'
    do: yield
