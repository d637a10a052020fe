"""The agent as a DaemonSet. It needs the `pods` extra, so only `decamp pods agent` imports it."""
