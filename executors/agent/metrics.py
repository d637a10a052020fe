"""An executor's Prometheus metrics, and whether it is ready. No label holds a user's text."""

import itertools
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from decamp.events.commands import MemberCommand
from decamp.events.model import MemberId
from decamp.events.reports import Heartbeat, Phase
from decamp.executors.protocol.command_log import Verdict
from decamp.executors.protocol.member import MemberStatus

_SECONDS = (0.25, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900)
_TIMED = ("prepare", "activate", "save")
_BEATS_MISSED = 3


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self._live: dict[MemberId, Phase] = {}
        self._awaited: dict[MemberId, tuple[int, str]] = {}
        self._beat_due: float | None = None
        self._commands = Counter(
            "decamp_executor_commands",
            "Commands for members, by what the command log made of them.",
            ["verdict"],
            registry=registry,
        )
        self._durations = Histogram(
            "decamp_executor_command_duration_seconds",
            "Starts and restores (`prepare`, then `activate`) and saves, by how they ended.",
            ["command", "result"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._stored = Counter(
            "decamp_executor_stored_bytes",
            "What saves wrote to the store, after compression and sharing.",
            registry=registry,
        )
        self._members = Gauge(
            "decamp_executor_members", "Live members by phase.", ["phase"], registry=registry
        )
        self._memory = Gauge(
            "decamp_executor_member_memory_bytes",
            "What the live members hold, and so what saving them all would read.",
            ["memory"],
            registry=registry,
        )
        self._beaten = Gauge(
            "decamp_executor_last_heartbeat_timestamp_seconds",
            "When it last sent a heartbeat.",
            registry=registry,
        )
        # A series that first appears at 1 shows no increase, so each begins at 0.
        for verdict in Verdict:
            self._commands.labels(verdict.value)
        for pair in itertools.product(_TIMED, ("ok", "failed")):
            self._durations.labels(*pair)
        for memory in ("host", "gpu"):
            self._memory.labels(memory)
        self._count_members()

    def judged(self, command: MemberCommand, verdict: Verdict) -> None:
        self._commands.labels(verdict.value).inc()
        if verdict is Verdict.NEW and (verb := type(command).__name__.lower()) in _TIMED:
            self._awaited[command.member] = command.serial, verb

    def changed(self, member: MemberId, record: MemberStatus) -> None:
        serial, verb = self._awaited.get(member, (None, ""))
        if serial == record.answered:
            del self._awaited[member]
            result = "failed" if record.failure else "ok"
            self._durations.labels(verb, result).observe(record.seconds)
            if verb == "save" and (image := record.image):
                self._stored.inc(image.stored)
        self._live[member] = record.phase
        if record.phase.gone:
            del self._live[member]
            self._awaited.pop(member, None)
        self._count_members()

    def beat(self, heartbeat: Heartbeat, interval: float) -> None:
        self._beaten.set(heartbeat.at)
        self._beat_due = time.monotonic() + _BEATS_MISSED * interval
        self._memory.labels("host").set(sum(each.usage.host_bytes for each in heartbeat.members))
        self._memory.labels("gpu").set(sum(each.usage.gpu_bytes for each in heartbeat.members))

    def trouble(self) -> str | None:
        """Return why the node is not ready, or None if it is."""
        if self._beat_due is None:
            return "it has not joined the fleet yet"
        if time.monotonic() > self._beat_due:
            return "its heartbeats have stopped; the GPU driver may hang"
        return None

    def _count_members(self) -> None:
        phases = list(self._live.values())
        for phase in Phase:
            if not phase.gone:
                self._members.labels(phase).set(phases.count(phase))
