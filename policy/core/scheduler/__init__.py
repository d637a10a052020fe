"""Chooses the nodes and the checkpoint for a job's next run."""
