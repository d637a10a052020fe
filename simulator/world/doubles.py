"""A network and an engine that never fail. The fault simulation replaces them."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

from decamp.events.commands import Command
from decamp.events.reports import Failure
from decamp.events.values import Instant
from decamp.policy.core import Core, Input, Output
from decamp.policy.turn import take_turn
from decamp.rules import RuleSet


class InjectedFailure(NamedTuple):
    """How a prepare, an activation or a save goes wrong."""

    failure: Failure
    fatal: bool = False
    """Whether the failure of a save also kills the job."""


class Network:
    """Delivers every message exactly once, with no delay."""

    def carry(self, message: Command | Input, arrive: Callable[[], None]) -> None:
        arrive()


class Engine:
    """Gives the core all that has arrived in one instant, and never fails."""

    def __init__(self, rules: RuleSet) -> None:
        self.core = Core(rules)
        self._inbox: list[Input] = []
        self._inputs: list[Input] = []
        """The current turn's inputs that are not yet acknowledged."""
        self._output = Output()
        self._wake_at = math.inf
        self._skew = 0.0

    @property
    def due(self) -> Instant:
        return -math.inf if self._inbox else self._wake_at

    def take(self, message: Input) -> None:
        self._inbox.append(message)

    def turn(self, now: Instant) -> Output:
        """Take a turn, and return as much of its output as has left the engine."""
        self._inputs, self._inbox = self._inbox, []
        self._output = Output()
        with contextlib.suppress(StopIteration):  # Nothing here waits, so one step finishes it.
            take_turn(self.core, now + self._skew, self._inputs, self).send(None)
        return self._output

    async def journal(self, out: Output) -> None:
        self._wake_at = out.wake_at or math.inf
        self._output = out

    async def send(self, commands: list[Command]) -> None:
        """Do nothing, since the world delivers the output's commands."""

    async def publish(self, out: Output) -> None:
        """Do nothing, since the world's watchers read the output's decisions."""

    async def acknowledge(self) -> None:
        self._inputs = []
