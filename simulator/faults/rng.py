"""The random generator and the event log of one seed."""

import random
from collections import Counter
from dataclasses import dataclass

from decamp.simulator.world.clock import Clock


@dataclass(frozen=True, slots=True)
class Odds:
    """How likely each fault is, for a message, a turn of the engine or a command."""

    loss: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    crash: float = 0.0
    injected: float = 0.0


class Rng(random.Random):
    def __init__(self, seed: int) -> None:
        super().__init__(seed)
        # A fault that is always there hides the bugs that need it absent, so each seed lacks some.
        self.odds = Odds(*(self.choice((0.0, 0.0, 0.03, 0.1, 0.25)) for _ in range(5)))
        self.impatient = self.happens(0.35)
        """Whether the rules recover from any silence, and nodes are cut off early in the run."""
        self.busy = seed % 10 in (0, 3, 5)
        """Whether jobs keep arriving and compete for nodes, under rules on state."""
        self.calm = seed % 10 == 5
        """Whether a busy fleet is spared every fault, so that more can be demanded of it."""
        if self.calm:
            self.odds, self.impatient = Odds(), False

    def happens(self, probability: float) -> bool:
        return self.random() < probability


class EventLog:
    def __init__(self, clock: Clock, *, verbose: bool) -> None:
        self.verbose = verbose
        self.lines: list[str] = []
        self.tally: Counter[str] = Counter()
        self._clock, self._start = clock, clock.now

    def note(self, what: str, text: str, *, detail: bool = False) -> None:
        self.tally[what] += 1
        if self.verbose or not detail:
            self.write(what, text)

    def write(self, what: str, text: str) -> None:
        self.lines.append(f"{self._clock.now - self._start:9.3f}  {what:<16} {text}")
