"""Amounts of what jobs compete for on a node."""

import math
from typing import NamedTuple

from decamp.events.model import JobSpec, NodeInfo


class Resources(NamedTuple):
    gpus: float = 0
    millicpus: float = 0
    """Whole thousandths, so that sums are exact."""
    memory: float = 0

    def plus(self, other: "Resources") -> "Resources":
        return Resources(self[0] + other[0], self[1] + other[1], self[2] + other[2])

    def minus(self, other: "Resources") -> "Resources":
        return Resources(self[0] - other[0], self[1] - other[1], self[2] - other[2])

    def lack(self, need: "Resources") -> "Resources":
        """Return what is missing for a need. What it does not ask for may be overdrawn."""
        return Resources(*(max(b - a, 0) if b else 0 for a, b in zip(self, need, strict=True)))

    def covers(self, need: "Resources") -> bool:
        return not any(self.lack(need))

    def has_some(self, need: "Resources") -> bool:
        """Whether some is left of each thing that is needed."""
        return all(a > 0 or not b for a, b in zip(self, need, strict=True))


def asked_by(spec: JobSpec, memory: int = 0) -> Resources:
    """Return one member's share, which has at least the memory that it is known to need."""
    if spec.pod:  # Kubernetes sets aside its CPUs and memory.
        return Resources(spec.gpus)
    return Resources(spec.gpus, round(spec.cpus * 1000), max(spec.memory, memory))


def offered_by(info: NodeInfo) -> Resources:
    """Return a node's CPUs and memory. GPUs are counted apart, since executors may share them."""
    millicpus = math.inf if info.cpus is None else round(info.cpus * 1000)
    return Resources(0, millicpus, math.inf if info.memory is None else info.memory)
