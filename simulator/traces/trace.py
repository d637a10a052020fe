"""The common form of all trace formats: when each node was up, and how that ended."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

Ending = Literal["lost", "stopped", "survived"]

MOST_LIVES = 1_000_000
LONGEST = 10 * 365 * 86400.0


class Life(NamedTuple):
    """One stretch for which a node is up, in seconds from the start of the trace."""

    node: str
    start: float
    end: float
    ending: Ending
    """`stopped` means that its owner shut it down, and `survived` that it outlasted the trace."""


@dataclass(frozen=True, slots=True)
class Trace:
    format: str
    seconds: float
    named: Sequence[Life] = ()
    counts: Sequence[tuple[float, int]] = ()
    """Times and pool sizes, where the record does not say which nodes went."""
    notes: Sequence[str] = ()
    """What had to be assumed to read it."""

    def lives(self, seed: int) -> list[Life]:
        """List lives by start and name, never by ending. The seed picks which unnamed nodes go."""
        lives = list(self.named)
        rng = random.Random(seed)
        up: list[tuple[str, float]] = []
        for at, count in self.counts:
            while len(up) < count:
                up.append((f"node-{len(lives) + len(up) + 1}", at))
            while len(up) > count:
                lives.append(Life(*up.pop(rng.randrange(len(up))), at, "lost"))
        lives += (Life(*each, self.seconds, "survived") for each in up)
        return sorted(lives, key=lambda life: (life.start, life.node))
