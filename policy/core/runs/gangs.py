"""A run of several members, which start, save and end together.

A save takes two steps. Every member writes its image and keeps still; then all are stopped or all
are released. Losing a member stops the rest, and their answers tell whose fault it was: a survivor
often exits with an error before anyone knows that its peer's machine is gone.
"""

from dataclasses import replace

from decamp.events.model import Image, MemberId
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.policy.core.runs import endings, saves, starts, transitions
from decamp.policy.core.state.checkpoint import Checkpoint, is_final
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import (
    Activating,
    Loss,
    Member,
    Preparing,
    Releasing,
    Run,
    Saving,
    Stopping,
    slowest,
)

_UNSAVED = Failure(
    code="unsaved", message="it ended, or went on, without an image", kind=FailureKind.TRANSIENT
)


def observe(fleet: Fleet, job: Job, run: Run, member: Member, report: MemberReport) -> None:
    """A member has answered, or is gone."""
    wrote = (
        report.image
        and run.pending_checkpoint
        and report.image.checkpoint == run.pending_checkpoint.number
    )
    if isinstance(run.phase, Saving) and (wrote or not member.answer):
        member.answer = report
    obeyed = isinstance(run.phase, Stopping) and report.phase is Phase.STOPPED
    if member.done:  # The rest may run for long.
        member.gpus = ()
        fleet.update(job)
    elif member.gone and not obeyed:
        loss = endings.loss_in(fleet, report)
        loss.message = f"rank {report.member.rank} on {report.node}: {loss.message}"
        _blame(fleet, job, run, loss)
    advance(fleet, job, run)


def lose(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """Take the member on a node for gone without hearing so. It is stopped if it turns up."""
    rank = run.nodes.index(loss.node)
    member, who = run.members[rank], MemberId(job=job.uid, epoch=run.epoch, rank=rank)
    member.report = MemberReport(node=member.node, incarnation="", member=who, phase=Phase.BROKEN)
    job.terminate(member, run.epoch, rank)
    _blame(fleet, job, run, loss)
    fleet.update(job)


def heed_silence(fleet: Fleet, job: Job, run: Run, node: str) -> None:
    """A member that is out of touch explains another's error, even if it is heard from again."""
    if (loss := run.loss) and loss.event.reason == "exited":
        story = f"{loss.message}, while {node} was out of touch"
        _blame(fleet, job, run, Loss(node, replace(loss.event, reason="broken"), story))
        fleet.update(job)


def may_yet_be_saved(run: Run) -> bool:
    """Whether every member that is gone had first written its part of a final checkpoint."""
    images = (_image(run, member) for member in run.members if member.gone)
    return isinstance(run.phase, Saving) and all(image and image.final for image in images)


def stop(fleet: Fleet, job: Job, run: Run, intent: Intent | None) -> None:
    """Stop those that are left. A final save may be whole although some never said so."""
    pending = run.pending_checkpoint
    # Our own intent is no guide: the save may have been ordered before our records were lost.
    unproven = isinstance(run.phase, Saving) and all(image.final for image in _images(run))
    final = isinstance(run.phase, Stopping) or (run.intent and run.intent.leaves) or unproven
    job.reservation, job.gc_pending = [], pending.store if pending else job.gc_pending
    reason = None if run.started is None else "stopping the rest of the gang"
    transitions.step(fleet, job, run, Stopping(intent, pending if final else None), reason)


def advance(fleet: Fleet, job: Job, run: Run) -> None:
    heard, loss = all(member.report for member in run.members), run.loss
    if isinstance(run.phase, Preparing):
        if loss:
            _start_failed(fleet, job, run, loss)
        return
    if isinstance(run.phase, Activating) and (loss.event.exit_code if loss else heard):
        starts.succeeded(fleet, job, run, run.phase)
    elif isinstance(run.phase, Saving) and (heard or _spoilt(run)):
        images = _images(run)
        if is_final(job.spec, images):
            saves.finish(fleet, job, run, images, slowest(m.answer for m in run.members))
            return
        if not loss:
            release(fleet, job, run)
        heard = loss is not None or not run.present
    if isinstance(run.phase, Releasing) and heard:
        _released(fleet, job, run)

    if loss and not isinstance(run.phase, Stopping) and (heard or not may_yet_be_saved(run)):
        loss.during = run.intent
        stop(fleet, job, run, None)
    if not run.present:
        _end(fleet, job, run)


def release(fleet: Fleet, job: Job, run: Run) -> None:
    """Only once it is certain that the store will never hold a whole set of final images."""
    transitions.step(
        fleet, job, run, Releasing(run.phase if isinstance(run.phase, Saving) else None)
    )


def _spoilt(run: Run) -> bool:
    """One has no image. The others are not waited for, as they may be waiting for that one."""
    return any(member.report and _image(run, member) is None for member in run.members)


def _released(fleet: Fleet, job: Job, run: Run) -> None:
    if (pending := run.pending_checkpoint) is None:
        transitions.run_on(fleet, job, run)
    elif failure := _flaw(run, pending):
        saves.failed(fleet, job, run, pending, failure)
    else:
        saves.commit(fleet, job, pending, _images(run), slowest(m.answer for m in run.members))
        transitions.run_on(fleet, job, run)


def _flaw(run: Run, pending: Checkpoint) -> Failure | None:
    """The images show one instant only if every member kept still until it was released."""
    unsaved = [
        (rank, member.answer and member.answer.failure)
        for rank, member in enumerate(run.members)
        if (image := _image(run, member)) is None or image.method != pending.method
    ]
    early = [
        (rank, report.failure)
        for rank, member in enumerate(run.members)
        if (report := member.report) and (report.failure or report.answered != run.serial)
    ]
    # A lasting cause is the one to tell: the other members were only called off because of it.
    for rank, failure in sorted(
        (*unsaved, *early),
        key=lambda each: (each[1] is None, (each[1] or _UNSAVED).kind is FailureKind.TRANSIENT),
    ):
        failure = failure or _UNSAVED
        message = f"rank {rank} on {run.members[rank].node}: {failure.message}"
        return failure.model_copy(update={"message": message})
    return None


def _image(run: Run, member: Member) -> Image | None:
    image = member.answer and member.answer.image
    return (
        image
        if image and run.pending_checkpoint and image.checkpoint == run.pending_checkpoint.number
        else None
    )


def _images(run: Run) -> tuple[Image, ...]:
    return tuple(filter(None, (_image(run, member) for member in run.members)))


def _blame(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """The first loss is the cause, unless a later one is less the job's own doing."""
    if run.loss is None or _remoteness(loss) > _remoteness(run.loss):
        loss.during, run.loss = run.loss.during if run.loss else None, loss
        if not isinstance(run.phase, Preparing):
            fleet.record(job, "notice", loss.message, cause=loss.event.kind)


def _remoteness(loss: Loss) -> tuple[bool, bool]:
    return loss.event.kind != "job.failed", loss.event.reason != "exited"


def _start_failed(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    if loss.failure:
        starts.failed(fleet, job, run, loss.node, loss.failure)
    else:
        transitions.abandon_start(fleet, job, run)


def _end(fleet: Fleet, job: Job, run: Run) -> None:
    if run.loss and run.started is None and run.intent is None:
        _start_failed(fleet, job, run, run.loss)
        return
    reports = [member.report for member in run.members if member.report]
    last = max(reports, key=lambda report: report.phase is not Phase.EXITED)
    endings.conclude(fleet, job, run, run.loss or endings.loss_in(fleet, last))
