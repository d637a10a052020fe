"""The engine's Prometheus metrics. No label holds a user's text."""

import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from decamp.events.api import ProofState, SourceName, SourceState, SourceStatus
from decamp.events.kinds import KINDS
from decamp.events.model import JobState, NodeState
from decamp.policy.core import CallAttempted, Input, Noticed, Output
from decamp.policy.engine.fleet_stats import FleetStats
from decamp.policy.engine.health import Health

_SECONDS = (0.25, 1, 2.5, 5, 10, 20, 30, 60, 120, 300, 900)
_TURN_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)
_ALERTING_EVENTS = ("save", "saved", "save_failed", "start_failed", "cold_start", "late")

Heard = Mapping[tuple[str, str], int]


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        self.health = Health()
        self._fleet: tuple[FleetStats, Heard] | None = None
        registry.register(self)
        self._notices = Counter(
            "decamp_notices", "Notices taken, copies included.", ["kind"], registry=registry
        )
        self._decisions = Counter(
            "decamp_decisions", "Lines added to the history.", ["event"], registry=registry
        )
        self._rule_errors = Counter(
            "decamp_rule_errors", "Rules' conditions that failed at run time.", registry=registry
        )
        self._calls_delivered = Counter(
            "decamp_calls_delivered", "Calls that a webhook took.", registry=registry
        )
        self._call_failures = Counter(
            "decamp_call_failures", "Attempts to deliver a call that failed.", registry=registry
        )
        self._calls_dropped = Counter(
            "decamp_calls_dropped", "Calls lost to a full outbox or with a rule.", registry=registry
        )
        self._saves = Histogram(
            "decamp_save_duration_seconds", "Committed saves.", buckets=_SECONDS, registry=registry
        )
        self._pauses = Histogram(
            "decamp_pause_duration_seconds",
            "From a job's last step on one node to its first on the next.",
            buckets=_SECONDS,
            registry=registry,
        )
        self._turns = Histogram(
            "decamp_turn_duration_seconds",
            "From taking a batch of messages to having journalled and acted on it.",
            buckets=_TURN_SECONDS,
            registry=registry,
        )
        # A series that first appears at 1 shows no increase, so these begin at 0.
        for kind in (*KINDS, "custom"):
            self._notices.labels(kind)
        for event in _ALERTING_EVENTS:
            self._decisions.labels(event)

    def count(self, inputs: Sequence[Input], out: Output, seconds: float | None) -> None:
        """Record a turn. `seconds` is its duration, or None if it took no stored message."""
        if seconds is not None:
            self._turns.observe(seconds)
        for each in inputs:
            if isinstance(each, Noticed):
                self._notices.labels(
                    each.notice.kind if each.notice.kind in KINDS else "custom"
                ).inc()
            elif isinstance(each, CallAttempted):
                (self._call_failures if each.error else self._calls_delivered).inc()
        for decision in out.decisions:
            self._decisions.labels(decision.event).inc()
            if decision.event == "ruled":
                self._rule_errors.inc(sum(each.code == "error" for each in decision.reasons))
            if decision.event == "call_dropped":
                self._calls_dropped.inc(decision.figures.get("calls", 0))
            if "seconds" in decision.figures:
                self._saves.observe(decision.figures["seconds"])
            if "pause" in decision.figures:
                self._pauses.observe(decision.figures["pause"])

    def show(self, stats: FleetStats, sources: Sequence[SourceStatus]) -> None:
        self._fleet = stats, collections.Counter((each.source, each.state) for each in sources)

    def step_down(self) -> None:
        """Stop exporting the fleet's metrics, so that none is stale or counted twice."""
        self._fleet = None
        if self.health.role == "leader":
            self.health.stand_by()

    def collect(self) -> Iterator[Metric]:
        health, quarantine = self.health, self.health.quarantine
        yield _gauge("leader", "Whether this engine leads.", health.role == "leader")
        yield _gauge(
            "last_turn_timestamp_seconds",
            "When it last finished a turn. A leader takes several a second.",
            health.last_turn,
        )
        yield _counter("faults", "Bugs of its own that this engine has met.", quarantine.count)
        yield _gauge(
            "set_aside",
            "Jobs, nodes and other work that it passes over, because they trip such a bug.",
            len(quarantine.subjects),
        )
        if self._fleet:
            yield from of_the_fleet(*self._fleet)


def of_the_fleet(stats: FleetStats, heard: Heard) -> Iterator[Metric]:
    yield _by_state("jobs", {state: stats.jobs.get(state, 0) for state in JobState})
    yield _by_state("nodes", {state: stats.nodes.get(state, 0) for state in NodeState})
    family = GaugeMetricFamily(
        "decamp_running_jobs", "Running jobs, by whether they are proven.", labels=["proof"]
    )
    for proof in get_args(ProofState):
        family.add_metric([proof], stats.proofs.get(proof, 0))
    yield family
    family = GaugeMetricFamily(
        "decamp_sources", "Watchers by source and state.", labels=["source", "state"]
    )
    for pair in itertools.product(get_args(SourceName), get_args(SourceState)):
        family.add_metric(pair, heard.get(pair, 0))
    yield family
    yield _gauge("work_at_risk_seconds", "Running time that no checkpoint holds.", stats.at_risk)
    yield _gauge("work_at_risk_gpu_seconds", "The same, times each job's GPUs.", stats.gpu_at_risk)
    yield _gauge(
        "unfit_jobs", "Jobs whose save would not fit the notice that their node gets.", stats.unfit
    )
    yield _gauge("used_gpus", "GPUs that jobs hold.", stats.gpus_in_use)
    yield _gauge("waiting_gpus", "GPUs that jobs without a node need.", stats.gpus_wanted)
    yield _gauge("moves_held", "Whether a pause or the breaker holds moves.", bool(stats.brake))
    yield _gauge(
        "rules_reload_successful",
        "Whether the rules on disk are those in force.",
        stats.reload_error is None,
    )
    yield _gauge("waiting_calls", "Calls that no webhook has taken yet.", stats.calls)
    yield _gauge("oldest_call_seconds", "How long the oldest has waited.", stats.oldest_call)
    tally = stats.tally
    yield _counter("saved_gpu_seconds", "Work that interrupted jobs kept.", tally.saved)
    yield _counter("lost_gpu_seconds", "Work that interrupted jobs had to do again.", tally.lost)
    yield _counter("moves", "Times that a job ran again after its run had ended.", tally.moves)
    yield _counter("deadlines_missed", "Rescues whose save came too late, or never.", tally.missed)


def _by_state(name: str, counts: Mapping[str, int]) -> Metric:
    family = GaugeMetricFamily(f"decamp_{name}", f"{name.title()} by state.", labels=["state"])
    for state, count in counts.items():
        family.add_metric([state], count)
    return family


def _gauge(name: str, words: str, value: float) -> Metric:
    return GaugeMetricFamily(f"decamp_{name}", words, value)


def _counter(name: str, words: str, value: float) -> Metric:
    return CounterMetricFamily(f"decamp_{name}", words, value)
