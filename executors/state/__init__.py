"""The executor's state folder, through which the agent and the shims talk."""
