"""Delivers the core's outbox to webhooks, for the engine and for `decamp exec`."""
