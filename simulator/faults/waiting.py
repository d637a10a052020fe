"""Checks that waiting is bounded. "Waiting is bounded" in docs/guarantees.md has the promise."""

import math
from collections.abc import Iterator

from decamp.events.reports import FailureKind
from decamp.events.values import Instant
from decamp.policy.core import Output
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.job import Job, Queued
from decamp.policy.core.state.run import Assignment
from decamp.rules import EventFacts
from decamp.simulator.faults import fitting
from decamp.simulator.faults.fitting import Tenant
from decamp.simulator.faults.voluntary_moves import BY_RULES
from decamp.simulator.world import World

_FOR_NODES = ("node", "job_ahead", "yield")
_ENDS_A_WAIT = ("waiting", "placed", "ended", "suspended", "asked", "adopted")
_CRASH_LOOP = 3


class OvertakingChecker:
    """Checks that no job takes what one ahead of it lacks, where only overtakers are in its way."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._waiting: dict[str, Instant] = {}
        """Since when each job has waited for nodes."""
        self._placed: dict[str, Instant] = {}
        self._places: set[tuple[str, str]] = set()
        self._gpus: set[tuple[str, str]] = set()
        """The nodes and the GPUs that each job had been given, before this turn."""

    def check_turn(self, output: Output) -> Iterator[str]:
        fleet, before = self._world.core.fleet, dict(self._waiting)
        for decision in output.decisions:
            uid, at = decision.uid or "", decision.at.timestamp()
            if decision.event == "waiting" and decision.code in _FOR_NODES:
                self._waiting.setdefault(uid, at)
            elif decision.event in _ENDS_A_WAIT:
                self._waiting.pop(uid, None)
            if decision.event == "placed":
                self._placed[uid] = at
        if not output.records:
            return
        places = [
            (job.uid, place)
            for job in fleet.jobs.values()
            for place in (*(job.run.members if job.run else ()), *job.reservation)
        ]
        moved = {each.uid for each in output.decisions if each.event in ("placed", "save")}
        for uid, place in places:
            new = uid in moved and (uid, place.node) not in self._places
            for job in _queued(self._world) if new else ():
                if (since := before.get(job.uid)) and since == self._waiting.get(job.uid):
                    yield from self._judge(job, since, fleet.jobs[uid], place)
        self._places = {(uid, place.node) for uid, place in places}
        self._gpus = {(uid, gpu) for uid, place in places for gpu in place.gpus}

    def _judge(self, job: Job, since: Instant, taker: Job, place: Assignment) -> Iterator[str]:
        world, name = self._world, place.node
        if not (fitting.is_ahead(job, taker) and self._waits_for(job, name)):
            return
        info, kept = world.machines[name].info, fitting.kept_ports(world)
        tenants = _promised(world)
        others = [
            it
            for it in tenants
            if (it.job, it.node) != (taker.uid, name) and not self._overtook(it, job, since)
        ]
        if fitting.lacking(world, info, job, kept + others, _ahead_of(world, job)):
            return
        taken = fitting.lacking(world, info, job, kept + tenants) & fitting.asks_for(taker)
        if all((taker.uid, gpu) in self._gpus for gpu in place.gpus):
            taken.discard("GPUs")  # It had them already, through another executor.
        if taken:
            yield f"{taker.name} overtakes {job.name} again, for the {min(taken)} of {name}"

    def _waits_for(self, job: Job, name: str) -> bool:
        """Whether the job could start on an idle fleet, with a member on this node."""
        if job.plan is None or job.plan.attempts or job.warm_source:
            return False
        starts = {it.serial: it for it in job.good_checkpoints}.values() or [None]
        return bool(fitting.starts(job, job.plan)) and all(
            any(
                info.name == name
                for infos in fitting.placements(self._world, job, start)
                for info in infos
            )
            for start in starts
        )

    def _overtook(self, tenant: Tenant, job: Job, since: Instant) -> bool:
        other = self._world.core.fleet.jobs[tenant.job]
        there = other.run and tenant.node in other.run.nodes
        later = self._placed.get(other.uid, 0.0) > since
        return bool(there and later and fitting.is_ahead(job, other))


def needless_waits(world: World, job: Job) -> Iterator[str]:
    """Say how a job of a fleet at rest could start, now or once others have made room."""
    if not isinstance(job.phase, Queued):
        return
    plan, ahead, tenants = job.phase.plan, _ahead_of(world, job), present(world)
    starts = fitting.starts(job, plan)
    # A job that a rule has stopped waits for its newest checkpoint, so as to lose no work.
    patient = plan.intent.cause in BY_RULES and any(
        any(fitting.placements(world, job, start)) for start in starts[:1]
    )
    # Nor is a checkpoint given up that lacks only a file.
    lack_a_file = {it.checkpoint for it in plan.attempts if it.failure.kind is FailureKind.CHANGED}
    for start in starts:
        for infos in fitting.placements(world, job, start, tenants, ahead):
            names = ", ".join(info.name for info in infos)
            yield f"is {job.state} although {names} could take it: {job.reason}"
        if patient or (start and start.serial in lack_a_file):
            break
    if plan.attempts or job.restarts > _CRASH_LOOP or not world.core.fleet.rules.on("job.blocking"):
        return
    staying = [each for each in tenants if not _would_yield(world, each, job)]
    for start in [*job.good_checkpoints[:1], *starts][:1] if starts else ():
        for infos in fitting.placements(world, job, start, staying, ahead):
            names = ", ".join(info.name for info in infos)
            yield f"is {job.state} although room could be made on {names}: {job.reason}"


def _would_yield(world: World, tenant: Tenant, waiting: Job) -> bool:
    """Whether a rule has it make room, and it is known to save and restore. If in doubt, no."""
    fleet = world.core.fleet
    job = fleet.jobs.get(tenant.job)
    if not (job and (run := job.run) and job.spec.priority < waiting.spec.priority):
        return False
    saved = any(each.images[0].origin.epoch == run.epoch for each in job.good_checkpoints[:1])
    if not saved or job.failed_saves or job.proof.state == "failed" or fleet.faulty_gpus:
        return False
    if tenant.node in job.listeners or not all(fitting.is_open(world, it) for it in run.nodes):
        return False
    workload = world.context.accounts[job.uid].workload
    if any(
        workload.memory + workload.size > (fleet.nodes[it].info.memory or math.inf)
        for it in run.nodes
    ):
        return False  # What its GPUs hold may have to pass through the host's memory.
    event = EventFacts("job.blocking", waiting_priority=waiting.spec.priority)
    facts = rule_context.of_job(fleet, job, rule_context.of_place(fleet, job), event)
    rule = fleet.rules.match(facts).rule
    return rule is not None and rule.do != "ignore"


def _queued(world: World) -> list[Job]:
    return [job for job in world.core.fleet.jobs.values() if isinstance(job.phase, Queued)]


def _ahead_of(world: World, job: Job) -> list[Job]:
    return [other for other in _queued(world) if fitting.is_ahead(other, job)]


def _promised(world: World) -> list[Tenant]:
    """List what the core's records give each job, which it may not have taken up yet."""
    return [
        fitting.tenant(job.uid, job.spec, place.node, place.gpus, place.memory)
        for job in world.core.fleet.jobs.values()
        for place in job.assignments
    ]


def present(world: World) -> list[Tenant]:
    accounts = world.context.accounts
    return fitting.kept_ports(world) + [
        fitting.tenant(uid, accounts[uid].spec, copy.node.name, copy.gpus, copy.usage.memory)
        for uid, copies in world.context.copies.items()
        for copy in copies
    ]
