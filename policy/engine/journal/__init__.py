"""The journal, which keeps the core's state in a JetStream stream."""
