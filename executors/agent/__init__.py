"""The agent: one process for each node, which takes the engine's commands and reports back."""
