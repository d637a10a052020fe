"""A save, from its command to its committed checkpoint or its failure."""

from dataclasses import replace

from decamp.events.commands import Prefetch
from decamp.events.model import Image
from decamp.events.reports import Failure, FailureKind, MemberReport
from decamp.events.values import format_duration, format_size
from decamp.policy.core.checkpoints import estimates, methods, numbering, retention
from decamp.policy.core.intents import budgets, calls, offline_saves
from decamp.policy.core.outputs import commands, outcomes, stats
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import placement
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.checkpoint import Checkpoint, is_final
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Assignment, Releasing, Run, Saving, lap_figures, name_nodes

_FIRST_RETRY = 5.0
_SLOWEST_RETRY = 600.0
_SLOWEST_RACING_RETRY = 10.0


def begin(fleet: Fleet, job: Job, run: Run, intent: Intent, choice: methods.Choice) -> None:
    """Begin a save, now that the save scheduler has admitted it."""
    store, progress = fleet.nodes[run.node].store, job.progress_at(fleet.now)
    pending = Checkpoint(job.next_serial(), fleet.now, run.node, store, choice.method, progress)
    pending.base, job.last_save = _base(job, pending), pending.serial
    pending.number = numbering.offer(job, pending.serial)
    saving = Saving(intent, pending, estimates.save_seconds(fleet, job, run, choice.method))
    transitions.step(fleet, job, run, saving)
    message = f"saving with {choice.method} ({choice.why})"
    message += f", expected to take {format_duration(saving.estimate)}"
    if intent.deadline is not None and intent.deadline > fleet.now:
        message += f" of the {format_duration(intent.deadline - fleet.now)} left"
    if intent.cause == "periodic":
        stats.fired(fleet, intent.rule)
    fleet.record(job, "save", message, intent=intent, figures={"estimate": saving.estimate})
    _reserve_target(fleet, job, run, saving)


def upgrade(fleet: Fleet, job: Job, run: Run, saving: Saving, intent: Intent) -> None:
    """Let the save in progress serve a stronger intent, rather than queue another behind it."""
    saving.intent = intent
    fleet.record(job, "save", f"the save in progress will serve to {intent.action}", intent=intent)
    _reserve_target(fleet, job, run, saving)


def commit(
    fleet: Fleet,
    job: Job,
    pending: Checkpoint,
    images: tuple[Image, ...],
    slowest: MemberReport | None,
) -> None:
    """Put a save's images on record, and tell those who wait for a checkpoint."""
    # A node that saved offline used the serial and the method that it was given for that.
    pending = replace(pending, images=images, serial=images[0].checkpoint, method=images[0].method)
    numbering.assign(job, pending)
    # A listing may have found it first.
    job.checkpoints = [
        *(each for each in job.checkpoints if each.serial != pending.serial),
        pending,
    ]
    fleet.journal("images", job.uid)
    job.saved_progress, job.failed_saves, job.retry_at = pending.progress, 0, 0.0
    job.proof.turn, job.broken_save, job.has_own_save = None, False, False
    if is_final(job.spec, images):
        lease_records.close_run(fleet, job, images[0].origin.epoch)
    stats.clear_deadline(fleet, job, met=slowest is None or stats.in_time(fleet, job))
    sizes = f"{format_size(pending.size)} ({format_size(pending.stored)} stored)"
    message = f"{pending} committed: {sizes}"
    figures: dict[str, float] = {"bytes": pending.size, "stored": pending.stored}
    if run := job.run:
        if not run.checking:  # The move that is being checked must not begin its methods anew.
            run.failed_methods.clear()
        run.lasting_failures.pop(pending.method, None)
        if (check := run.check) and check.stage == "saving":
            check.stage, check.checkpoint, check.saved_at = "drilling", pending.serial, fleet.now
        for known in run.matches.values():
            known.checkpoint = known.checkpoint and "done"
    phase = run and (run.phase.save if isinstance(run.phase, Releasing) else run.phase)
    if run and slowest and isinstance(phase, Saving):
        took = pending.seconds = slowest.seconds
        message += f" in {format_duration(took)} (estimated {format_duration(phase.estimate)})"
        message += f"; {slowest.remark}" if slowest.remark else ""
        figures |= {"seconds": took, "estimate": phase.estimate} | lap_figures([slowest])
        estimates.learn_save(fleet, job, run, images, slowest)
    fleet.record(job, "saved", message, intent=run.intent if run else None, figures=figures)

    outcomes.saved(fleet, job, pending, message)
    unserved = any(waiter.want == "checkpoint" for waiter in job.waiters)
    if job.manual_intent and job.manual_intent.action == "checkpoint" and not unserved:
        job.manual_intent = None
    fleet.update(job)


def finish(
    fleet: Fleet, job: Job, run: Run, images: tuple[Image, ...], slowest: MemberReport | None
) -> None:
    """Commit final images, whether or not they were asked for, and end the run."""
    pending, intent = expected_checkpoint(fleet, job, run), run.intent
    ordered = run.pending_checkpoint is not None and images[0].checkpoint == pending.serial
    stays = ordered and intent and not intent.leaves and job.spec.exits_to_save(pending.method)
    if intent is None or not (intent.leaves or stays):
        intent = offline_saves.intent_after(fleet, job, run)
    job.gc_pending = job.gc_pending if ordered or run.pending_checkpoint is None else pending.store
    commit(fleet, job, pending, images, slowest if ordered else None)
    transitions.end_run(fleet, job, run)
    if stays:  # No job that waits may take its place.
        job.reservation = [Assignment(it.node, it.gpus, memory=it.memory) for it in run.members]
    transitions.follow(fleet, job, run, intent, pending.at)


def failed(fleet: Fleet, job: Job, run: Run, pending: Checkpoint, failure: Failure) -> None:
    """Let the job run on after a failed save. The next method is tried at once, if there is one."""
    intent = run.intent or Intent("checkpoint", "periodic")
    transitions.run_on(fleet, job, run)
    retention.prune(fleet, job, pending.store)
    run.failed_methods[pending.method] = failure
    if failure.kind is not FailureKind.TRANSIENT:
        run.lasting_failures[pending.method] = failure
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure):
        refuse(fleet, job, run, intent, choice)
    else:
        message = f"{pending.method} failed: {failure.message}"
        fleet.record(job, "save_failed", message, code=failure.code, intent=intent)


def refuse(fleet: Fleet, job: Job, run: Run, intent: Intent, failure: Failure) -> None:
    """Tell those who wait that no method is left, and try again later if it is still wanted."""
    racing = intent.deadline is not None and fleet.now < intent.deadline
    hurry = racing and failure.kind is FailureKind.TRANSIENT
    slowest = _SLOWEST_RACING_RETRY if hurry else _SLOWEST_RETRY
    job.retry_at = fleet.now + backoff(_FIRST_RETRY, job.failed_saves, slowest)
    job.failed_saves += 1
    run.failed_methods.clear()
    if run.checking:
        run.check, job.reservation = None, []
    if job.manual_intent and job.manual_intent.saves:
        job.manual_intent = None
    message = f"could not be saved, and runs on: {failure.message}"
    job.reason = message
    fleet.update(job)
    fleet.record(
        job, "save_failed", f"{message} [{failure.code}]", code=failure.code, intent=intent
    )
    outcomes.not_saved(fleet, job, message)
    calls.rescue_failed(fleet, job, intent, "save_failed", message)


def expected_checkpoint(fleet: Fleet, job: Job, run: Run) -> Checkpoint:
    """Return the checkpoint being written, or else the one that the node may write offline."""
    if run.pending_checkpoint:
        return run.pending_checkpoint
    store, progress = fleet.nodes[run.node].store, job.progress_at(fleet.now)
    return Checkpoint(run.offline_checkpoint or 0, fleet.now, run.node, store, "criu", progress)


def _base(job: Job, pending: Checkpoint) -> int | None:
    """Choose the checkpoint to share chunks with, unless damage may lie in those chunks."""
    for each in reversed(job.checkpoints):
        if (each.method, each.store) == (pending.method, pending.store):
            return None if each.fault else each.serial
    return None


def _reserve_target(fleet: Fleet, job: Job, run: Run, saving: Saving) -> None:
    """Reserve the next node while the save runs. The save does not wait for one."""
    intent, pending = saving.intent, saving.checkpoint
    if intent.leaves:
        run.check = None
    if intent.action == "migrate" and not intent.needs_target:
        request = placement.request_for_running(fleet, job, run, intent, pending.method)
        request.bounded = True
        request.preferred = [place.node for place in job.reservation]  # Those just checked.
        job.reservation = placement.search(fleet, request).assignments
    elif not (run.checking or intent.needs_target):
        job.reservation = []
    for rank, place in enumerate(job.reservation if intent.leaves else ()):
        if place.node != run.members[rank].node:
            base = commands.base_image(job, pending, rank)
            to = commands.address(fleet, fleet.nodes[place.node])
            hint = Prefetch(job=job.uid, checkpoint=pending.serial, rank=rank, base=base, **to)
            fleet.out.commands.append(hint)
    budgets.count(fleet, job, intent)
    bound = f", bound for {name_nodes(job.reservation)}" if job.reservation else ""
    job.reason = f"{intent.action} ({intent.cause}){bound}"
    fleet.update(job)
