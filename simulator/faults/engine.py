"""A simulated engine that keeps a journal, and crashes between the steps of a turn."""

import json
import math
from collections import deque
from collections.abc import Iterator

from decamp.events.commands import Command
from decamp.events.reports import Heartbeat
from decamp.events.values import Instant
from decamp.policy.core import Core, Input, Listening, Output, Reloaded
from decamp.policy.core.state import records
from decamp.rules import RuleSet
from decamp.simulator.faults.rng import EventLog, Rng
from decamp.simulator.world import Engine

_STAGES = ("before the journal", "while sending", "before acknowledging")
_OUTAGES = (0.1, 3.0, 20.0, 120.0)
_MOST_SKEW = 5.0
_MOST_BATCHES_LOST = 12


class _Crash(Exception):
    """Raised to simulate a crash of the engine."""


class FaultyEngine(Engine):
    def __init__(self, rules: RuleSet, rng: Rng, log: EventLog) -> None:
        super().__init__(rules)
        self.back_at: Instant = 0.0
        self._rules, self._rng, self._log = rules, rng, log
        self._journal: dict[records.Key, bytes] = {}
        self._undo: deque[dict[records.Key, bytes]] = deque(maxlen=_MOST_BATCHES_LOST)
        """What each of the journal's last batches replaced."""
        self._crash: str | None = None
        """The stage of the current turn at which the engine crashes, if any."""

    @property
    def due(self) -> Instant:
        return max(super().due, self.back_at)

    def unjournalled(self) -> Iterator[str]:
        """Describe each record that differs between the core's memory and the journal."""
        state = self.core.fleet.state
        for key in sorted({*records.keys(state), *self._journal} - {("brakes", ""), ("tally", "")}):
            held, stored = records.encode(state, key), self._journal.get(key, b"null")
            if _essence(held) != _essence(stored):
                yield f"the core holds {held.decode()}, and the journal {stored.decode()}"

    def stall(self, until: Instant) -> None:
        """Cut the engine off from NATS until then, and tell the core of the outage afterwards."""
        self.back_at = max(self.back_at, until)
        self.take(Listening())

    def rewrite_from_memory(self, now: Instant) -> None:
        """Simulate a loss of all NATS data, after which the engine rewrites the journal."""
        state = self.core.fleet.state
        self._journal = {key: records.encode(state, key) for key in records.keys(state)}
        self._undo.clear()
        self._fail_over(now, "NATS lost its data", [])

    def lose_journal(self, now: Instant) -> None:
        self._journal.clear()
        self._undo.clear()
        self._fail_over(now, "with the whole journal", [])

    def lose_end(self, now: Instant) -> set[str]:
        """Drop the journal's last batches, and return the UIDs of the jobs that are now stale."""
        changed: set[str] = set()
        for _ in range(min(self._rng.randint(1, _MOST_BATCHES_LOST), len(self._undo))):
            batch = self._undo.pop()
            self._journal |= batch
            changed.update(name for table, name in batch if table == "jobs")
        self._fail_over(now, "with the journal's end", [])
        return changed

    def reload(self, rules: RuleSet) -> None:
        self._rules = rules
        self.take(Reloaded(rules))

    def turn(self, now: Instant) -> Output:
        if now == self.back_at:  # Heartbeats sent during the outage are lost.
            self._inbox = [each for each in self._inbox if not isinstance(each, Heartbeat)]
        # The stream's messages come first, and then the heartbeats.
        self._inbox.sort(key=lambda each: isinstance(each, Heartbeat))
        try:
            return super().turn(now)
        except _Crash:
            self._fail_over(now, self._crash or "", self._inputs)
            return self._output

    async def journal(self, out: Output) -> None:
        crashes = (out.records or out.commands) and self._rng.happens(self._rng.odds.crash / 3)
        self._crash = self._rng.choice(_STAGES) if crashes else None
        if self._crash == "before the journal":
            raise _Crash
        if out.records:
            self._undo.append({key: self._journal.get(key, b"null") for key in out.records})
        self._journal |= {key: records.encode(self.core.fleet.state, key) for key in out.records}
        # The decisions are journalled too, so a successor would publish them.
        self._output = out
        self._wake_at = (out.wake_at or math.inf) - self._skew + 1e-6

    async def send(self, commands: list[Command]) -> None:
        if self._crash == "while sending":
            del commands[self._rng.randint(0, len(commands)) :]
            raise _Crash

    async def acknowledge(self) -> None:
        if self._crash:
            del self._inputs[: self._rng.randint(0, len(self._inputs))]
            raise _Crash

    def _fail_over(self, now: Instant, stage: str, unacknowledged: list[Input]) -> None:
        outage = self._rng.choice(_OUTAGES)
        self._log.note("engine crash", f"{stage}; another leads in {outage:g}s")
        rows = {key: json.loads(data) for key, data in self._journal.items()}
        self.core = Core(self._rules, records.rebuild(rows))
        self.back_at = self._wake_at = now + outage
        self._skew = self._rng.uniform(-_MOST_SKEW, _MOST_SKEW)
        self._inbox = [each for each in unacknowledged if not isinstance(each, Reloaded)]


def _essence(record: bytes) -> object:
    """Parse a record and zero its memory sizes, which a successor learns from heartbeats."""
    sizes = {"host_bytes": 0, "gpu_bytes": 0, "memory": 0}
    return json.loads(record, object_hook=lambda row: row | sizes if "host_bytes" in row else row)
