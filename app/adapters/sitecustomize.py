"""Runs at the start of each Python process of a job."""
