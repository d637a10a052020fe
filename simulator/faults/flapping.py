"""Checks that no rule set makes a job flap: each stop and start has a cause from outside.

The exception is what `while` rules do, which may go on for ever, but at a rate that keeps halving.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator

from decamp.events.api import Decision
from decamp.events.values import Instant, format_duration
from decamp.policy.core import Output
from decamp.policy.core.state.job import Job, Queued
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.faults.voluntary_moves import stopping
from decamp.simulator.world import World

_FREE_ACTIONS = 2
_FIRST_REST = 300.0
_SKEW = 10.0
_ONLY_SENT = ("spot.rebalance", "job.preempt", "node.maintenance", "driver.upgrade", "custom.power")
"""The kinds of notice that neither a fault nor a request brings about."""
_CHANGES_THE_FLEET = (
    *("notice", "asked", "joined", "silent", "heard", "lost", "reloaded"),
    *("save_failed", "start_failed", "abandoned", "drilled"),
)


class FlappingChecker:
    def __init__(self, world: World, data_loss: DataLoss, notices: Counter[str]) -> None:
        """`notices` counts the notices that have been sent, by kind."""
        self._world, self._data_loss, self._notices = world, data_loss, notices
        self._by_notice: Counter[tuple[str, str]] = Counter()
        self._wanted: dict[str, Instant] = {}
        """When each job was submitted, or last resumed by a person or a client."""
        self._actions: Counter[str] = Counter()
        """How often `while` rules have stopped or resumed it since."""
        self._yielded_to: defaultdict[str, set[str]] = defaultdict(set)
        """The waiting jobs that explain each job's yields, since the fleet last changed."""

    def check_turn(self, output: Output) -> Iterator[str]:
        jobs = self._world.core.fleet.jobs
        for decision in output.decisions:
            passed_drill = decision.event == "drilled" and not decision.code
            if decision.event in _CHANGES_THE_FLEET and not passed_drill:
                self._yielded_to.clear()
            job = jobs.get(decision.uid or "")
            if job and job.uid not in self._data_loss.forgotten:
                yield from self._by_while(job, decision)
                yield from self._by_blocking(job, decision)
                yield from self._by_other_rule(job, decision)

    def _by_while(self, job: Job, decision: Decision) -> Iterator[str]:
        now, uid = self._world.clock.now, job.uid
        if decision.event == "submitted":
            self._wanted[uid] = now
        elif decision.event == "asked" or (decision.event, decision.cause) == ("resumed", "client"):
            self._wanted[uid], self._actions[uid] = now, -1  # One may be under way.
        elif decision.event in ("running", "suspended") and decision.cause == "while":
            self._actions[uid] += 1
            count, span = self._actions[uid], now - self._wanted.get(uid, 0.0)
            if span + count * _SKEW < _FIRST_REST * (2.0 ** (count - _FREE_ACTIONS) - 1):
                often = f"{count} times in {format_duration(span)}"
                yield f"{job.name} flaps: rules have stopped or started it {often}"

    def _by_blocking(self, job: Job, decision: Decision) -> Iterator[str]:
        jobs = self._world.core.fleet.jobs
        if decision.event == "placed":  # It may have taken the room that was made for another.
            for uid in [it for it in self._yielded_to if it in jobs]:
                if jobs[uid].spec.priority < job.spec.priority:
                    del self._yielded_to[uid]
        elif decision.cause == "job.blocking" and stopping(self._world, decision):
            queued = (each for each in jobs.values() if isinstance(each.phase, Queued))
            urgent = {each.uid for each in queued if each.spec.priority > job.spec.priority}
            if fresh := urgent - self._yielded_to[job.uid]:
                self._yielded_to[job.uid].add(min(fresh))
            elif urgent:
                yield f"{job.name} flaps: it yields again, and no other job has come to wait"

    def _by_other_rule(self, job: Job, decision: Decision) -> Iterator[str]:
        if decision.event == "running" and (kind := decision.cause or "") in _ONLY_SENT:
            self._by_notice[job.uid, kind] += 1
            if self._by_notice[job.uid, kind] > self._notices[kind] * job.spec.members:
                yield f"{job.name} flaps: it is started more often than {kind} was sent"
