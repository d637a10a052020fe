"""Selects the saves to run over one link, when not all can finish in time.

This is the weighted number of late jobs on one machine, solved as Lawler and Moore (1969) did:
go through the saves by deadline, and keep every subset that no quicker subset outweighs.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

_SLACK = 1e-6
_WORK = 16_384
"""The limit on subsets kept times saves. Up to ten saves, all are kept and the answer is exact."""


class Candidate(NamedTuple):
    name: str
    seconds: float
    """How long the save needs the link."""
    left: float
    """Seconds from when the link is free to its deadline."""
    value: float


Selector = Callable[[Sequence[Candidate]], list[Candidate]]


def choose(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Choose the most valuable set that fits, in the order to run it.

    Among equal deadlines the most value per second goes first, in case the end comes early.
    """
    ordered = sorted(candidates, key=lambda each: (each.left, -density(each), each.name))
    most = max(_WORK // max(len(ordered), 1), 16)
    subsets = [(0.0, 0.0, 0)]  # Seconds, value negated, and the members as bits.
    for bit, each in enumerate(ordered):
        grown = [
            (seconds + each.seconds, loss - each.value, members | 1 << bit)
            for seconds, loss, members in subsets
            if seconds + each.seconds <= each.left + _SLACK
        ]
        merged, subsets = sorted(subsets + grown), []
        for subset in merged:
            if not subsets or subset[1] < subsets[-1][1]:
                subsets.append(subset)
        if len(subsets) > most:
            subsets = [*subsets[:-1:2], subsets[-1]]
    members = subsets[-1][2]
    return [each for bit, each in enumerate(ordered) if members >> bit & 1]


def density(candidate: Candidate) -> float:
    return candidate.value / max(candidate.seconds, _SLACK)
