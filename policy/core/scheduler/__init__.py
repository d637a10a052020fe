"""Chooses the nodes that a job runs on, and the checkpoint that it starts from."""
