"""Starts, saves and stops jobs. `transitions` is the state machine, and the rest drives it."""
