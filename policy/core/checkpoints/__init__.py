"""Methods, estimates, drills and retention of checkpoints."""
