"""The fault simulation: from a seed, a fleet in which everything goes wrong, and then heals."""

from decamp.simulator.faults.runner import SeedResult, run_seed

__all__ = ["SeedResult", "run_seed"]
