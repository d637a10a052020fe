"""Checks when a `while` or `job.blocking` rule may begin to stop a job: budgets, and a target."""

from collections.abc import Iterator

from decamp.events.api import Decision
from decamp.events.values import Instant
from decamp.policy.core import Output
from decamp.policy.core.state.job import Job
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.world import World

_ON_STATE = ("while", "job.blocking")
BY_RULES = (*_ON_STATE, "client")
"""The causes of a start that follows a stop by a rule on state."""
_ENDS_A_MOVE = (
    *("running", "waiting", "suspended", "ended", "save_failed", "start_failed", "abandoned"),
    *("asked", "notice", "lost", "adopted"),
)
"""After these the move is over, or may have become one that no budget holds."""
_SKEW = 10.0


def stopping(world: World, decision: Decision) -> Job | None:
    """Return the job, if this decision begins to stop it for a rule on state."""
    job = world.core.fleet.jobs.get(decision.uid or "")
    if decision.event not in ("save", "stop") or decision.cause not in _ON_STATE or job is None:
        return None
    intent = job.run and job.run.intent
    return job if intent and intent.leaves and intent.cause == decision.cause else None


class VoluntaryMoveChecker:
    def __init__(self, world: World, data_loss: DataLoss) -> None:
        self._world, self._data_loss = world, data_loss
        self._started: dict[str, Instant] = {}
        self._moving: set[str] = set()
        self._leaving: set[str] = set()
        """The jobs that are being stopped, for whatever cause. Another rule may join in."""
        self._paused = False
        self._tripped_until: Instant = 0.0
        self._rules = world.core.fleet.rules
        self._reloaded = False

    def check_turn(self, output: Output) -> Iterator[str]:
        now, rules = self._world.clock.now, self._world.core.fleet.rules
        for decision in output.decisions:
            uid = decision.uid or ""
            if (job := stopping(self._world, decision)) and uid not in self._leaving:
                self._moving.add(uid)
                yield from self._target(job, decision)
                if not self._data_loss.forgotten:  # The brakes are in the journal too.
                    yield from (f"{job.name} is stopped although {it}" for it in self._held(job))
            elif decision.event in _ENDS_A_MOVE:
                self._moving.discard(uid)
            self._note_leaving(decision)
            if decision.event == "running":
                self._started[uid] = now
            elif decision.event in ("paused", "unpaused"):
                self._paused, self._tripped_until = decision.event == "paused", 0.0
            elif decision.event == "breaker":
                self._tripped_until = now + rules.budgets.breaker.rest - _SKEW
        self._reloaded |= rules is not self._rules

    def _note_leaving(self, decision: Decision) -> None:
        job = self._world.core.fleet.jobs.get(decision.uid or "")
        if job and decision.event in ("placed", "save_failed"):
            self._leaving.discard(job.uid)
        elif job and decision.event in ("save", "stop"):
            leaves = job.run and job.run.intent and job.run.intent.leaves
            (self._leaving.add if leaves else self._leaving.discard)(job.uid)

    def _target(self, job: Job, decision: Decision) -> Iterator[str]:
        rule = self._world.core.fleet.rules.get(decision.rule or "")
        if decision.cause == "while" and rule and rule.do == "migrate" and not job.reservation:
            yield f"rule {rule.name} moves {job.name}, which has no target reserved"

    def _held(self, job: Job) -> Iterator[str]:
        now, fleet = self._world.clock.now, self._world.core.fleet
        budgets = fleet.rules.budgets
        if self._paused:
            yield "moves are paused"
        if now < self._tripped_until:
            yield "the breaker has tripped"
        if now + _SKEW < self._started.get(job.uid, 0.0) + budgets.min_run_time:
            yield "it has run for less than min_run_time"
        # A move keeps its place in the budget while it is drilled, even if the budget shrinks.
        if len(self._moving) > budgets.moves_at_once.of(len(fleet.jobs)) and not self._reloaded:
            yield "the moves_at_once budget is spent"
