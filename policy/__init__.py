"""What to do and when: `core` decides, `engine` runs it on NATS, `calls` tells webhooks."""
