"""The parts of the world that are flawless here, and that the fault simulation replaces."""

import math
from collections.abc import Callable
from typing import NamedTuple

from decamp.events.commands import Command
from decamp.events.reports import Failure
from decamp.events.values import Instant
from decamp.policy.core import Core, Input, Output
from decamp.rules import RuleSet


class InjectedFailure(NamedTuple):
    """How a prepare, an activation or a save goes wrong."""

    failure: Failure
    fatal: bool = False
    """The job does not survive this save."""


class Network:
    """Carries every message once, at once."""

    def carry(self, message: Command | Input, arrive: Callable[[], None]) -> None:
        arrive()


class Engine:
    """Gives the core all that has arrived in one instant, and never fails."""

    def __init__(self, rules: RuleSet) -> None:
        self.core = Core(rules)
        self._inbox: list[Input] = []
        self._wake_at = math.inf

    @property
    def due(self) -> Instant:
        return -math.inf if self._inbox else self._wake_at

    def take(self, message: Input) -> None:
        self._inbox.append(message)

    def turn(self, now: Instant) -> Output:
        inputs, self._inbox = self._inbox, []
        output = self.core.handle(now, *inputs)
        self._wake_at = output.wake_at or math.inf
        return output
