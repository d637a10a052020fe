"""The fault simulation: builds a random fleet from a seed, injects faults, and checks it."""

from decamp.simulator.faults.runner import SeedResult, run_seed

__all__ = ["SeedResult", "run_seed"]
