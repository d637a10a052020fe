# Tells the webhook whose address is in /etc/decamp/webhook-url of what needs someone to act.
version: 1
rules:
  - name: call-for-hardware
    on: job.waiting
    call: {url_file: /etc/decamp/webhook-url}

  - name: call-on-failed-rescue
    on: rescue.failed
    call: {url_file: /etc/decamp/webhook-url}

  - name: call-on-failed-job
    on: job.ended
    when: job.state == 'failed'
    call: {url_file: /etc/decamp/webhook-url}
