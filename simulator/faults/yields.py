"""Checks that only an urgent job makes others yield, not in vain, and that they lose no work."""

from collections.abc import Iterator
from typing import NamedTuple

from decamp.events.api import Decision
from decamp.policy.core import Output
from decamp.policy.core.state.job import Job
from decamp.simulator.faults import fitting
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.faults.voluntary_moves import BY_RULES, stopping
from decamp.simulator.world import World

_SAVING = ("yield", "suspend", "migrate")


class _Yield(NamedTuple):
    nodes: list[str]
    urgent: set[str]
    """The jobs of higher priority that were waiting for room to be made."""


class YieldChecker:
    def __init__(self, world: World, data_loss: DataLoss, *, calm: bool) -> None:
        self._world, self._data_loss, self._calm = world, data_loss, calm
        self._unused: dict[str, _Yield] = {}
        """The yields after which no job of higher priority has left the queue yet."""
        self._making_room: set[str] = set()
        """The jobs that last said that they wait for others to yield."""
        self._stopped: dict[str, int] = {}
        """The epoch of each run that a rule is to save and stop."""
        self._final: dict[str, int] = {}
        """The checkpoint that holds all of the work of a job that a rule has stopped."""

    def check_turn(self, output: Output) -> Iterator[str]:
        jobs = self._world.core.fleet.jobs
        for decision in output.decisions:
            if decision.event in ("waiting", "placed", "ended", "suspended") and decision.uid:
                waits = decision.code == "yield"
                (self._making_room.add if waits else self._making_room.discard)(decision.uid)
            if job := stopping(self._world, decision):
                yield from self._stop(job, decision)
            elif (job := jobs.get(decision.uid or "")) and job.uid not in self._data_loss.forgotten:
                yield from self._lost_work(job, decision)
                if self._calm and decision.event in ("placed", "ended", "suspended"):
                    yield from self._in_vain(job, decision)

    def unsettled(self) -> Iterator[str]:
        for uid in self._unused:
            yield f"{self._world.core.fleet.jobs[uid].name} was stopped in vain: nobody has started"

    def _stop(self, job: Job, decision: Decision) -> Iterator[str]:
        fleet = self._world.core.fleet
        rule = fleet.rules.get(decision.rule or "")
        if rule and rule.do in _SAVING:
            self._stopped[job.uid] = job.epoch
            if decision.event == "stop":
                yield f"{job.name} loses work: rule {rule.name} says {rule.do}, and it is not saved"
        if decision.cause == "job.blocking" and job.run:
            waiting = filter(None, map(fleet.jobs.get, self._making_room))
            urgent = {each.uid for each in waiting if each.spec.priority > job.spec.priority}
            if not urgent:
                yield f"{job.name} yields, although no job of higher priority waits for that"
            if self._calm:
                self._unused[job.uid] = _Yield(job.run.nodes, urgent)

    def _in_vain(self, job: Job, decision: Decision) -> Iterator[str]:
        own, nodes = self._unused.get(job.uid), job.run.nodes if job.run else []
        if own and decision.event == "placed" and sorted(nodes) == sorted(own.nodes):
            yield f"{job.name} was stopped in vain: it is back, and nobody has started"
        for uid, made in list(self._unused.items()):
            # A still more urgent job may have come since, and taken the room.
            lesser = self._world.core.fleet.jobs[uid].spec.priority < job.spec.priority
            if job.uid in made.urgent or (lesser and decision.event == "placed"):
                del self._unused[uid]

    def _lost_work(self, job: Job, decision: Decision) -> Iterator[str]:
        if decision.event == "saved" and job.checkpoints:
            newest = job.checkpoints[-1]
            image = newest.images[0]
            if image.final and self._stopped.pop(job.uid, None) == image.origin.epoch:
                self._final[job.uid] = newest.serial
        elif decision.event in ("start_failed", "asked", "ended", "cold_start"):
            # `critical` checks that a person or a rule has allowed the cold start.
            self._final.pop(job.uid, None)
        elif decision.event == "placed" and job.run and (number := self._final.pop(job.uid, 0)):
            source = job.run.source.serial if job.run.source else None
            by_rule = decision.cause in BY_RULES
            if by_rule and source != number and self._would_restore(job, number):
                yield f"{job.name} loses work: it does not go on from checkpoint {number}"

    def _would_restore(self, job: Job, number: int) -> bool:
        checkpoint = job.checkpoint(number)
        if checkpoint is None or checkpoint.fault:
            return checkpoint is None
        return any(fitting.placements(self._world, job, checkpoint))
