"""A simulated network that loses, repeats, delays and reorders messages."""

from collections.abc import Callable

from decamp.events.commands import Command, MemberCommand, Prepare, Prune, Renew, Save, StoreCommand
from decamp.events.reports import (
    Heartbeat,
    MemberDetails,
    MemberReport,
    Register,
    Report,
    StoreReport,
)
from decamp.events.values import Instant
from decamp.policy.core import Input
from decamp.simulator.faults.rng import EventLog, Rng
from decamp.simulator.world import Network
from decamp.simulator.world.clock import Clock

_LONGEST_DELAYS = (2.0, 2.0, 20.0, 20.0, 90.0, 400.0)
"""The upper bounds from which a delay is drawn. The last exceeds a command's expiry."""


class FaultyNetwork(Network):
    def __init__(self, clock: Clock, rng: Rng, log: EventLog, check: Callable[[], None]) -> None:
        self.frozen_until: dict[str, Instant] = {}
        """When each frozen executor resumes. Messages to and from it are delayed until then."""
        self.calm_at: Instant = 0.0
        """When the last message that was held up arrives."""
        self.wipes = 0
        """How often NATS has lost all its data, including the notices and requests in transit."""
        self._clock, self._rng, self._log, self._check = clock, rng, log, check

    def carry(self, message: Command | Input, arrive: Callable[[], None]) -> None:
        rng, odds = self._rng, self._rng.odds
        # Whoever sends a notice or a request learns that it was not stored, and sends it again.
        node = message.node if isinstance(message, Command | Report | Heartbeat) else None
        thaw = self.frozen_until.get(node or "", 0.0)
        if isinstance(message, Heartbeat) and thaw > self._clock.now:
            return
        if node and rng.happens(odds.loss):
            self._note("message lost", message)
            return

        wipes = self.wipes

        def deliver() -> None:
            if node is None and wipes != self.wipes:
                return
            if self._log.verbose and not isinstance(message, Heartbeat):
                self._log.write("arrives", _describe(message))
            arrive()
            if isinstance(message, MemberCommand | Prune | Renew):
                self._check()

        delays = [rng.uniform(0, 0.05)]
        if rng.happens(odds.delay):
            delays = [self._long_delay()]
            self._note("message delayed", message)
        if rng.happens(odds.repeat):
            delays.append(self._long_delay())
            self._note("message repeated", message)
        for delay in delays:
            at = max(self._clock.now, thaw) + delay
            self.calm_at = max(self.calm_at, at)
            self._clock.at(at, deliver)

    def _long_delay(self) -> float:
        return self._rng.uniform(0, self._rng.choice(_LONGEST_DELAYS))

    def _note(self, what: str, message: Command | Input) -> None:
        self._log.note(what, _describe(message) if self._log.verbose else "", detail=True)


def _describe(message: Command | Input) -> str:
    kind = type(message).__name__
    match message:
        case Prepare(image=image) if image:
            kind += f" from checkpoint {image.checkpoint}"
        case Save(final=True):
            kind += " (final)"
        case Prune(keep=keep):
            kind += f" all but {list(keep)}"
    match message:
        case MemberCommand():
            return f"to {message.node}: {kind} #{message.serial} of {message.member}"
        case StoreCommand():
            return f"to {message.node}: {kind} #{message.serial} of {message.job}"
        case MemberReport():
            failure = f" [{message.failure.code}]" if message.failure else ""
            state = f"{message.phase} after #{message.answered}{failure}"
            return f"from {message.node}: {message.member} is {state}"
        case StoreReport():
            return f"from {message.node}: store task #{message.serial} of {message.job} is over"
        case MemberDetails():
            return f"from {message.node}: claim of {message.member}, {message.phase}"
        case Register():
            return f"from {message.node}: registers as {message.info.incarnation}"
    return f"{kind} {getattr(message, 'ticket', None) or getattr(message, 'node', '')}"
