"""Checks that the fleet settles into a correct state once the faults have ended."""

from collections.abc import Iterator

from decamp.events.model import JobState
from decamp.events.reports import Phase
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.job import Job, Suspended
from decamp.policy.core.state.lease_records import is_current
from decamp.policy.core.state.run import Running
from decamp.simulator.faults import fitting, waiting
from decamp.simulator.faults.exemptions import Exemption
from decamp.simulator.faults.safety import SafetyChecker
from decamp.simulator.world import World

_LONGEST_SAVE = 120.0
_LONGEST_RESTORE_WAIT = 16 * 60.0


def unsettled(world: World, safety: SafetyChecker) -> Iterator[str | tuple[Exemption, str]]:
    """Yield each way in which the fleet has not settled, and each exemption that it needs."""
    fleet = world.core.fleet
    for name, machine in world.machines.items():
        node = fleet.nodes.get(name)
        if node is None or node.silent or node.info.incarnation != machine.info.incarnation:
            yield f"{name} is up, but the engine does not hear it"
    for uid in world.context.accounts:
        job = fleet.jobs.get(uid)
        pending = _routine_save(world, job)
        copies = world.copies(uid)
        if copies and not (job and job.run) and all(map(safety.is_unknown, copies)):
            yield Exemption.UNKNOWN_COPY, uid
            continue
        truly = sorted((copy.node.name, copy.id.epoch) for copy in copies)
        believed = sorted((name, job.epoch) for name in job.run.present) if job and job.run else []
        if dead := [name for name, _ in believed if name not in world.machines]:
            yield f"{uid} still waits for {dead[0]}, which is dead"
        elif truly != believed:
            yield f"{uid} should have the copies {believed}, and has {truly}"
        for copy in copies:
            if copy.phase not in ((Phase.SAVING, Phase.HELD) if pending else (Phase.RUNNING,)):
                yield f"{copy.id} is still {copy.phase}"
        if any(copy.frozen for copy in copies):
            yield f"{uid} is frozen for want of a lease"
        kept = {each.serial for each in (*job.checkpoints, pending) if each} if job else set()
        for number in sorted(world.store.images.get(uid, {}).keys() - kept):
            if uid in safety.data_loss.forgotten or (uid, number) in safety.excused:
                yield Exemption.LEFT_IN_STORE, uid
            else:
                yield f"the store has an image of {uid} that nobody knows of: {number}"
        if job:
            yield from (f"{job.name} {fault}" for fault in _unfinished(world, job))
            yield from (f"{job.name} {fault}" for fault in waiting.needless_waits(world, job))


def _routine_save(world: World, job: Job | None) -> Checkpoint | None:
    """Return the checkpoint of a periodic save that is not stuck. A busy fleet always has one."""
    run = job.run if job else None
    routine = run and run.intent and run.intent.cause == "periodic"
    return (
        run.pending_checkpoint
        if run and routine and world.clock.now < run.since + _LONGEST_SAVE
        else None
    )


def _unfinished(world: World, job: Job) -> Iterator[str]:
    fleet = world.core.fleet
    wanted = fleet.saves.intent_of(job)
    if job.reservation or job.terminating:
        yield "still has GPUs reserved that it does not use"
    if job.store_tasks or job.unconfirmed_checkpoint:
        yield "still has business in the store"
    if job.manual_intent or (wanted and wanted.cause != "periodic"):
        yield "still waits to be saved or stopped"
    if job.run and job.run.blocking:
        yield "is still to make room for another job"
    if isinstance(job.phase, Suspended) and world.context.accounts[job.uid].demand.waiting:
        yield "is suspended, although a client waits for it"
    if job.run and not isinstance(job.run.phase, Running) and not _routine_save(world, job):
        yield f"is still {job.run.phase.name}"
    if job.run is None and job.plan and (job.state is JobState.RESTORING or not job.reason):
        yield "neither runs nor says why it waits"
    if any(each.is_open and not is_current(job, each) for each in job.leases):
        yield "still waits for a lease to run out"
    if _could_yet_start_cold(world, job):
        yield "has yet to show what it does when its wait for a node is over"


def _could_yet_start_cold(world: World, job: Job) -> bool:
    plan = job.plan
    if job.run or not (plan and job.checkpoints):
        return False
    waits = world.clock.now < plan.since + _LONGEST_RESTORE_WAIT
    return waits and any(fitting.placements(world, job, None, waiting.present(world)))
