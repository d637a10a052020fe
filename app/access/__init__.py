"""Access control for a fleet's NATS servers: roles, credentials and configuration files."""
