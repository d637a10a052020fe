"""A run of several members, which start, save and end together.

A save takes two steps. Every member writes its image and keeps still; then all are stopped or all
are released. Losing a member stops the rest, and their answers tell whose fault it was: a survivor
often exits with an error before anyone knows that its peer's machine is gone.
"""

from dataclasses import replace

from decamp.events.model import Image, JobState, MemberId
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.policy.core.runs import arrival, endings, saves, starts, transitions
from decamp.policy.core.state import (
    Checkpoint,
    Intent,
    Job,
    Loss,
    Member,
    Run,
    Step,
    TerminatingMember,
)
from decamp.policy.core.state.fleet import Fleet

_UNSAVED = Failure(
    code="unsaved", message="it ended, or went on, without an image", kind=FailureKind.TRANSIENT
)


def observe(fleet: Fleet, job: Job, run: Run, member: Member, report: MemberReport) -> None:
    """A member has answered, or is gone."""
    wrote = report.image and run.draft and report.image.checkpoint == run.draft.number
    if run.step is Step.SAVING and (wrote or not member.answer):
        member.answer = report
    obeyed = run.step is Step.STOPPING and report.phase is Phase.STOPPED
    if member.done:  # The rest may run for long.
        member.gpus = ()
        fleet.touch(job)
    elif member.gone and not obeyed:
        loss = endings.loss_in(fleet, report)
        loss.story = f"rank {report.member.rank} on {report.node}: {loss.story}"
        _blame(fleet, job, run, loss)
    advance(fleet, job, run)


def lose(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """Take the member on a node for gone without hearing so. It is stopped if it turns up."""
    rank = run.nodes.index(loss.node)
    member, who = run.members[rank], MemberId(job=job.uid, epoch=run.epoch, rank=rank)
    member.report = MemberReport(node=member.node, incarnation="", member=who, phase=Phase.BROKEN)
    job.strays.append(TerminatingMember(member.node, member.gpus, who, job.next_serial()))
    _blame(fleet, job, run, loss)
    fleet.touch(job)


def heed_silence(fleet: Fleet, job: Job, run: Run, node: str) -> None:
    """A member that is out of touch explains another's error, even if it is heard from again."""
    if (loss := run.loss) and loss.event.reason == "exited":
        story = f"{loss.story}, while {node} was out of touch"
        _blame(fleet, job, run, Loss(node, replace(loss.event, reason="broken"), story))
        fleet.touch(job)


def may_yet_be_saved(run: Run) -> bool:
    """Whether every member that is gone had first written its part of a final checkpoint."""
    images = (_image(run, member) for member in run.members if member.gone)
    return run.step is Step.SAVING and all(image and image.final for image in images)


def stop(fleet: Fleet, job: Job, run: Run, intent: Intent | None) -> None:
    """Stop those that are left. A final save may be whole although some never said so."""
    draft = run.draft
    # Our own intent is no guide: the save may have been ordered before our records were lost.
    unproven = run.step is Step.SAVING and all(image.final for image in _images(run))
    final = run.step is Step.STOPPING or (run.intent and run.intent.leaves) or unproven
    job.berth, job.litter = [], draft.store if draft else job.litter
    transitions.take_step(fleet, job, run, Step.STOPPING, intent)
    run.draft = draft if final else None
    if run.started is not None:
        fleet.set_state(job, JobState.RUNNING, "stopping the rest of the gang")


def advance(fleet: Fleet, job: Job, run: Run) -> None:
    heard, loss = all(member.report for member in run.members), run.loss
    if run.step is Step.PREPARING:
        if loss:
            _start_failed(fleet, job, run, loss)
        return
    if run.step is Step.ACTIVATING and (loss.event.exit_code if loss else heard):
        arrival.arrive(fleet, job, run)
    elif run.step is Step.SAVING and (heard or _spoilt(run)):
        images = _images(run)
        if transitions.is_final(job, images):
            saves.finish(
                fleet, job, run, images, transitions.slowest(m.answer for m in run.members)
            )
            return
        if not loss:
            release(fleet, job, run)
        heard = loss is not None or not run.present
    if run.step is Step.RELEASING and heard:
        _released(fleet, job, run)

    if loss and run.step is not Step.STOPPING and (heard or not may_yet_be_saved(run)):
        loss.during = run.intent
        stop(fleet, job, run, None)
    if not run.present:
        _end(fleet, job, run)


def release(fleet: Fleet, job: Job, run: Run) -> None:
    """Only once it is certain that the store will never hold a whole set of final images."""
    draft = run.draft
    transitions.take_step(fleet, job, run, Step.RELEASING, run.intent)
    run.draft = draft


def _spoilt(run: Run) -> bool:
    """One has no image. The others are not waited for, as they may be waiting for that one."""
    return any(member.report and _image(run, member) is None for member in run.members)


def _released(fleet: Fleet, job: Job, run: Run) -> None:
    if (draft := run.draft) is None:
        transitions.go_on(fleet, job, run)
    elif failure := _flaw(run, draft):
        saves.failed(fleet, job, run, draft, failure)
    else:
        slowest = transitions.slowest(member.answer for member in run.members)
        saves.commit(fleet, job, draft, _images(run), slowest)
        transitions.go_on(fleet, job, run)


def _flaw(run: Run, draft: Checkpoint) -> Failure | None:
    """The images show one instant only if every member kept still until it was released."""
    unsaved = [
        (rank, member.answer and member.answer.failure)
        for rank, member in enumerate(run.members)
        if (image := _image(run, member)) is None or image.method != draft.method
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
    return image if image and run.draft and image.checkpoint == run.draft.number else None


def _images(run: Run) -> tuple[Image, ...]:
    return tuple(filter(None, (_image(run, member) for member in run.members)))


def _blame(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """The first loss is the cause, unless a later one is less the job's own doing."""
    if run.loss is None or _remoteness(loss) > _remoteness(run.loss):
        loss.during, run.loss = run.loss.during if run.loss else None, loss
        if run.step is not Step.PREPARING:
            fleet.say(job, "notice", loss.story, cause=loss.event.kind)


def _remoteness(loss: Loss) -> tuple[bool, bool]:
    return loss.event.kind != "job.failed", loss.event.reason != "exited"


def _start_failed(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    if loss.failure:
        starts.failed(fleet, job, run, loss.node, loss.failure)
    else:
        transitions.give_up(fleet, job, run)


def _end(fleet: Fleet, job: Job, run: Run) -> None:
    if run.loss and run.started is None and run.intent is None:
        _start_failed(fleet, job, run, run.loss)
        return
    reports = [member.report for member in run.members if member.report]
    last = max(reports, key=lambda report: report.phase is not Phase.EXITED)
    endings.conclude(fleet, job, run, run.loss or endings.loss_in(fleet, last))
