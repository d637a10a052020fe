"""How an executor answers commands. It does no I/O, so the simulator runs the same code."""
