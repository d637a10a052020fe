"""Moves one job on a temporary fleet and checks the result, for `demo` and `doctor --drill`."""
