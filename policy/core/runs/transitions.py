"""The changes that a run goes through, whoever asks for them."""

from collections.abc import Iterable

from decamp.events.model import Image, JobSpec, JobState, MemberId
from decamp.events.reports import MemberReport
from decamp.events.values import Instant
from decamp.policy.core.checkpoints import estimates
from decamp.policy.core.nodes import conditions
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.scheduler import allocations, preemption
from decamp.policy.core.state import (
    Assignment,
    Checkpoint,
    Intent,
    Job,
    Member,
    Run,
    StartPlan,
    Step,
    TerminatingMember,
    facts,
    lease_records,
)
from decamp.policy.core.state.fleet import Fleet


def begin(fleet: Fleet, job: Job, seats: list[Assignment], source: Checkpoint | None) -> Run:
    job.epoch = job.last_epoch + 1
    job.berth = []
    job.allocated |= any(fleet.nodes[seat.node].info.allocation for seat in seats)
    members = [Member(seat.node, seat.gpus, pool=fleet.nodes[seat.node].pool) for seat in seats]
    warm = source is not None and source.images[0].job != job.uid
    job.run = run = Run(
        epoch=job.epoch,
        members=members,
        source=None if warm else source,
        warm=warm,
        step=Step.PREPARING,
        serial=job.next_serial(),
        since=fleet.now,
    )
    for member, image in zip(run.members, source.images if source else (), strict=False):
        # The best guess at its size until the first heartbeat.
        member.gpu_bytes = image.origin.gpu_bytes
        member.host_bytes = max(image.size - member.gpu_bytes, 0)
    lease_records.grant(fleet, job, run)
    state = JobState.PENDING if job.state is JobState.PENDING else JobState.RESTORING
    fleet.set_state(job, state, f"starting on {run.where}")
    return run


def take_step(fleet: Fleet, job: Job, run: Run, step: Step, intent: Intent | None = None) -> None:
    job.progress = job.progress_at(fleet.now)
    run.step, run.since, run.intent, run.draft = step, fleet.now, intent, None
    if step is not Step.RUNNING:
        run.serial = job.next_serial()
    for member in run.members:
        member.report = member.report if member.gone else None
        member.answer = member.answer if step is Step.RELEASING else None
    fleet.touch(job)


def go_on(fleet: Fleet, job: Job, run: Run) -> None:
    """A save is over, and the job runs on where it is."""
    job.berth = job.berth if run.checking else []
    take_step(fleet, job, run, Step.RUNNING)
    fleet.set_state(job, JobState.RUNNING, "")


def is_whole(spec: JobSpec, images: tuple[Image, ...]) -> bool:
    """Whether these are one run's images of all the ranks, by one method."""
    kinds = {(image.origin.epoch, image.method) for image in images}
    return [image.rank for image in images] == list(range(spec.members)) and len(kinds) == 1


def is_final(job: Job, images: tuple[Image, ...]) -> bool:
    """Whether they prove that their run is over."""
    return is_whole(job.spec, images) and all(image.final for image in images)


def draft_of(fleet: Fleet, job: Job, run: Run) -> Checkpoint:
    """The checkpoint being written, or else the one that the node may write unasked."""
    if run.draft:
        return run.draft
    store, progress = fleet.nodes[run.node].info.host.store, job.progress_at(fleet.now)
    return Checkpoint(run.offline_checkpoint or 0, fleet.now, run.node, store, "criu", progress)


def unanswered(run: Run) -> tuple[int, ...]:
    """The numbers under which an image may lie in the store that we have not been told of."""
    numbers = (
        run.draft.number if run.draft else None,
        run.offline_checkpoint if run.present else None,
    )
    return tuple(number for number in numbers if number is not None)


def slowest(reports: Iterable[MemberReport | None]) -> MemberReport | None:
    return max(filter(None, reports), key=lambda report: report.seconds, default=None)


def laps(reports: Iterable[MemberReport | None]) -> dict[str, float]:
    """Where the slowest member's time went, as a decision's figures."""
    report = slowest(reports)
    return {f"lap.{name}": seconds for name, seconds in report.laps.items()} if report else {}


def give_up(fleet: Fleet, job: Job, run: Run, *, struck: str | None = None) -> None:
    """End a run. Members that may still exist become strays, and are told to stop.

    `struck` is the node on which it was lost without time to save.
    """
    job.progress = job.progress_at(fleet.now)
    job.run, job.last_node = None, run.node
    job.failed_saves, job.retry_at = 0, 0.0
    if run.step is Step.PREPARING and fleet.inherited.get(job.uid) != run.epoch:
        lease_records.close_run(fleet, job, run.epoch)  # It was never told to run.
    if (
        run.offline_checkpoint is not None
    ):  # A save that the node tried alone may have left something.
        job.litter = fleet.nodes[run.node].info.host.store
    if run.started is not None:
        estimates.run_ended(fleet, run, struck)
    for rank, member in enumerate(run.members):
        conditions.release(fleet, fleet.nodes[member.node], job)
        if run.intent and run.intent.action in ("migrate", "suspend", "cancel"):
            allocations.leave(fleet, member.node)
        if not member.gone:
            identity = MemberId(job=job.uid, epoch=run.epoch, rank=rank)
            job.strays.append(
                TerminatingMember(member.node, member.gpus, identity, job.next_serial())
            )
    fleet.touch(job)


def follow(fleet: Fleet, job: Job, run: Run | None, intent: Intent, paused: Instant) -> None:
    """Go on with an intent now that the job has no run: hold it, end it or bring it back."""
    order, job.order = job.order, None
    if order and order.action in ("cancel", "suspend"):
        intent = order
    origin = facts.of_node(fleet, fleet.nodes[run.node_for(intent)]) if run else None
    way = StartPlan(intent, fleet.now, origin, paused, former=tuple(run.nodes) if run else ())
    if intent.action == "cancel":
        end(fleet, job, JobState.CANCELLED, "by hand")
    elif intent.action == "suspend":
        job.parked = way
        _suspend(fleet, job, intent)
    else:
        job.comeback = way
        fleet.set_state(job, JobState.RESTORING, "looking for a node")


def end(fleet: Fleet, job: Job, state: JobState, reason: str) -> None:
    job.order, job.comeback, job.parked, job.berth = None, None, None, []
    allocations.leave(fleet, job.last_node)
    if job.state is JobState.RUNNING:
        preemption.job_ended_on(fleet, job.last_node)
    fleet.set_state(job, state, reason)
    fleet.say(job, "ended", f"{state}: {reason}")
    if state is JobState.CANCELLED:
        outcomes.answer(fleet, job, True, "cancelled", lambda w: w.want == "cancel" or w.condition)
    # A job that has finished needs no rescue, but it is too late to checkpoint or move it by hand.
    fine = state is JobState.SUCCEEDED
    outcomes.answer(fleet, job, fine, f"{state}: {reason}", lambda w: w.condition)
    outcomes.answer(fleet, job, False, f"{state}: {reason}", lambda w: w.want != "verify")


def _suspend(fleet: Fleet, job: Job, intent: Intent) -> None:
    job.comeback, job.berth = None, []
    by = f"rule {intent.rule}" if intent.rule else "hand"
    kept = job.good_checkpoints
    reason = f"suspended by {by}, " + (f"at checkpoint {kept[0].number}" if kept else "unsaved")
    fleet.set_state(job, JobState.SUSPENDED, reason)
    fleet.say(job, "suspended", reason, intent=intent)
    outcomes.answer(fleet, job, True, reason, lambda w: w.want == "suspend" or w.condition)
    outcomes.answer(fleet, job, False, reason, lambda w: w.want != "verify")
