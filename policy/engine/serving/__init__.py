"""Answers queries, the dashboard and the metrics between the turns of the core."""
