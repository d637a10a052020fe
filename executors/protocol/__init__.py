"""How a node answers its engine. It is pure, so the simulator runs it as executors do."""
