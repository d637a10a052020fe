"""The state machine, and the reconciler that drives each job through it."""
