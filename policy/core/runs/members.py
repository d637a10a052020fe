"""Moves a run from phase to phase as its members answer, exit or are lost.

One member is treated as many are. A gang's save has a barrier: every member writes its image and
keeps still, and then all are stopped or all are released. Losing a member stops the rest, and
their answers show what the cause was, since a survivor often exits with an error before anyone
knows that its peer's machine is gone.
"""

from dataclasses import replace

from decamp.events.model import Image, MemberId
from decamp.events.reports import Failure, FailureKind, MemberReport, Phase
from decamp.policy.core.intents import budgets
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import (
    endings,
    gang_offline_saves,
    pod_endings,
    saves,
    starts,
    transitions,
)
from decamp.policy.core.state.checkpoint import Checkpoint, is_final, is_whole
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import (
    Activating,
    Loss,
    Member,
    Preparing,
    Releasing,
    Run,
    Running,
    Saving,
    SavingOffline,
    Stopping,
    slowest,
)
from decamp.rules import EventFacts

_UNSAVED = Failure(
    code="unsaved", message="it ended, or went on, without an image", kind=FailureKind.TRANSIENT
)


def observe(fleet: Fleet, job: Job, run: Run, member: Member, report: MemberReport) -> None:
    """Take in a report from a member of the job's present run."""
    if report.usage and not report.phase.gone:
        fleet.measure(member, report.usage)
    endings.note_own_save(fleet, job, report)
    if report.offline and isinstance(run.phase, Activating):  # The journal has lost its start.
        starts.succeeded(fleet, job, run, run.phase)
    made_its_part = gang_offline_saves.observe(fleet, job, run, report)
    phase, rank = run.phase, report.member.rank
    where = f"rank {rank} on {member.node}" if job.is_gang else f"on {member.node}"
    answers = report.answered == run.serial and not isinstance(phase, Running | Stopping)
    if isinstance(phase, SavingOffline):
        answers = made_its_part and member.report is None
    # A remark about a save is logged with its checkpoint.
    if answers and report.remark and not (member.report or report.image):
        fleet.record(job, "remark", f"{where}: {report.remark}", node=member.node)
    if not (answers or report.phase.gone):
        return
    member.report = report
    if report.plain_stop and job.pod:
        job.pod.plain_stop = True
    if isinstance(phase, Saving) and (_image_in(report, run) or not member.answer):
        member.answer = report
    if member.done and run.present:
        member.gpus = ()  # The others may run for long.
    fleet.update(job)

    images = _left_saved(job, run)
    if isinstance(phase, Activating) and (images or (member.exited and not member.done)):
        starts.succeeded(fleet, job, run, phase)
    if images:
        saves.finish(fleet, job, run, images, slowest(each.report for each in run.members))
        return
    as_told = isinstance(phase, Stopping) and report.phase in (Phase.STOPPED, Phase.SAVED)
    if member.gone and not (member.done or as_told):
        loss = endings.loss_in(fleet, report)
        loss.message = f"{where}: {loss.message}" if job.is_gang else loss.message
        _note_loss(fleet, job, run, loss)
    _advance(fleet, job, run)


def lose(fleet: Fleet, job: Job, run: Run, node: Node, event: EventFacts) -> None:
    """Give up the member on a node that is gone."""
    _give_up(fleet, job, run, Loss(node.name, event, f"{node.name} was lost: {event.reason}"))
    _advance(fleet, job, run)


def stop(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    """End a run without saving it. A fence does not wait for the members that are out of touch."""
    event = intent.event or EventFacts(kind="node.silent", since=fleet.now)
    for name in intent.at if intent.fence else ():
        message = f"giving up on {name}; the copy there is stopped if the node comes back"
        fleet.record(job, "fenced", message, intent=intent, node=name)
        _give_up(fleet, job, run, Loss(name, event, f"{name} is silent, and given up"))
    recovers = intent.fence and intent.action == "recover"
    if recovers and isinstance(run.phase, SavingOffline):
        run.phase.fence = intent
    elif not (recovers and _may_yet_be_saved(run)):
        if intent.fence or not intent.saves:
            message = f"was not saved: told to {intent.action} ({intent.cause})"
            outcomes.not_saved(fleet, job, message)
        _stop_members(fleet, job, run, intent)
    if intent.fence:
        _advance(fleet, job, run)
    else:
        fleet.record(job, "stop", f"stopping without a save, to {intent.action}", intent=intent)
    budgets.count(fleet, job, intent)


def abandon_offline_save(fleet: Fleet, job: Job, run: Run, phase: SavingOffline) -> None:
    """Stop a gang whose offline save has not become whole, and that cannot be let go on."""
    if run.loss:
        run.loss.during = run.intent
        _stop_members(fleet, job, run, phase.fence)
        return
    unsaved = ", ".join(each.node for each in run.members if each.report is None) or run.where
    fleet.record(job, "save_failed", f"its offline save has waited too long for {unsaved}")
    at = () if phase.asked_by is None else (run.nodes[phase.asked_by],)
    stop(fleet, job, run, Intent("recover", "spot.reclaim", at=at))


def note_silence(fleet: Fleet, job: Job, run: Run, node: str) -> None:
    """Take a member's silence as the cause of another's error, even if it is heard from again."""
    if (loss := run.loss) and loss.event.reason == "exited":
        message = f"{loss.message}, while {node} was out of touch"
        _note_loss(fleet, job, run, Loss(node, replace(loss.event, reason="broken"), message))
        fleet.update(job)


def _advance(fleet: Fleet, job: Job, run: Run) -> None:
    """Go on to whichever phase the members' answers and losses call for."""
    answered, loss = all(member.report for member in run.members), run.loss
    match run.phase:
        case Preparing() if not _has_run(run):
            if loss:
                _start_failed(fleet, job, run, loss)
            return
        case Activating() if answered and not loss:
            starts.succeeded(fleet, job, run, run.phase)
        case Saving() if answered or _lacks_an_image(run):
            if is_final(job.spec, images := _images(run)):
                saves.finish(fleet, job, run, images, slowest(it.answer for it in run.members))
                return
            if not job.is_gang:
                _settle_save(fleet, job, run, run.phase)
            elif not loss:  # It is certain now that the store will never hold a final set.
                transitions.step(fleet, job, run, Releasing(run.phase))
            answered = loss is not None or not run.present
        case SavingOffline():
            _advance_offline(fleet, job, run, run.phase)
            return
    if isinstance(releasing := run.phase, Releasing) and answered:
        _settle_save(fleet, job, run, releasing.save)
        if releasing.offline:
            gang_offline_saves.called_off(fleet, job, run)

    if not run.present:
        end(fleet, job, run)
    elif loss and not isinstance(run.phase, Stopping) and (answered or not _may_yet_be_saved(run)):
        if gang_offline_saves.may_have_begun(job, run):
            gang_offline_saves.begin(fleet, job, run)
            gang_offline_saves.search_again(job)
        else:
            loss.during = run.intent
            _stop_members(fleet, job, run, None)


def _advance_offline(fleet: Fleet, job: Job, run: Run, phase: SavingOffline) -> None:
    """Settle an offline save if the reports suffice. Otherwise a search of the store does."""
    if is_final(job.spec, images := gang_offline_saves.reported_images(run)):
        saves.finish(fleet, job, run, images, None)
    elif not run.present:
        if phase.fence:
            _stop_members(fleet, job, run, phase.fence)
        end(fleet, job, run)
    elif (why := gang_offline_saves.why_failed(run)) and run.loss:
        abandon_offline_save(fleet, job, run, phase)
    elif why:
        gang_offline_saves.call_off(fleet, job, run, why)
    elif run.loss or liveness.silent_nodes(fleet, run):
        gang_offline_saves.search_again(job)


def _settle_save(fleet: Fleet, job: Job, run: Run, save: Saving | None) -> None:
    """Commit or fail a save that is not final, now that no member keeps still for it."""
    if save and (failure := _flaw(job, run, save.checkpoint)):
        # A member that ended in the save itself may have left an image, which is looked for.
        if run.present or isinstance(run.phase, Releasing):
            saves.failed(fleet, job, run, save.checkpoint, failure)
        return
    if save:
        answer = slowest(member.answer for member in run.members)
        saves.commit(fleet, job, save.checkpoint, _images(run), answer)
    transitions.run_on(fleet, job, run)


def _flaw(job: Job, run: Run, pending: Checkpoint) -> Failure | None:
    """Say why the images are no checkpoint. A gang's must all have been held until released."""
    unsaved = [
        (rank, member.answer and member.answer.failure)
        for rank, member in enumerate(run.members)
        if (image := _image_in(member.answer, run)) is None or image.method != pending.method
    ]
    early = [
        (rank, report.failure)
        for rank, member in enumerate(run.members if isinstance(run.phase, Releasing) else ())
        if (report := member.report) and (report.failure or report.answered != run.serial)
    ]
    # Report a lasting cause first: the other members were only cancelled because of it.
    for rank, failure in sorted(
        (*unsaved, *early),
        key=lambda each: (each[1] is None, (each[1] or _UNSAVED).kind is FailureKind.TRANSIENT),
    ):
        failure = failure or _UNSAVED
        where = f"rank {rank} on {run.members[rank].node}: " if job.is_gang else ""
        return failure.model_copy(update={"message": where + failure.message})
    return None


def _stop_members(fleet: Fleet, job: Job, run: Run, intent: Intent | None) -> None:
    """Stop those that are left. A stop calls off a save, but after a loss it may prove final."""
    pending = run.pending_checkpoint
    job.reservation, job.gc_pending = [], pending.store if pending else job.gc_pending
    if intent and not intent.fence:
        reason, kept = f"stopping, to {intent.action} ({intent.cause})", False
    else:
        reason = job.reason if run.started is None else "stopping the rest of the gang"
        # Ignore the intent: the save may have been started before the records were lost.
        unproven = isinstance(run.phase, Saving) and all(image.final for image in _images(run))
        unproven |= isinstance(run.phase, SavingOffline | Stopping)
        kept = unproven or bool(run.intent and run.intent.leaves)
    transitions.step(fleet, job, run, Stopping(intent, pending if kept else None), reason)


def _give_up(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """Take a member for gone without hearing so. It is stopped if it turns up."""
    rank = run.nodes.index(loss.node)
    member, who = run.members[rank], MemberId(job=job.uid, epoch=run.epoch, rank=rank)
    member.report = MemberReport(node=member.node, incarnation="", member=who, phase=Phase.BROKEN)
    member.given_up = True
    job.terminate(member, run.epoch, rank)
    _note_loss(fleet, job, run, loss)
    fleet.update(job)


def _note_loss(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    """Take the first loss as the cause, unless a later one is less the job's own doing."""
    if run.loss is None or _remoteness(loss) > _remoteness(run.loss):
        loss.during, run.loss = run.loss.during if run.loss else None, loss
        # The end of a start that has failed is logged at once, and says the same.
        if run.started is not None or (run.present and not isinstance(run.phase, Preparing)):
            fleet.record(job, "notice", loss.message, cause=loss.event.kind)


def _remoteness(loss: Loss) -> tuple[bool, bool]:
    return loss.event.kind != "job.failed", loss.event.reason != "exited"


def end(fleet: Fleet, job: Job, run: Run) -> None:
    """End a run whose members are all gone."""
    if run.loss and run.intent is None and not _has_run(run):
        _start_failed(fleet, job, run, run.loss)
        return
    reports = [member.report for member in run.members if member.report]
    last = max(reports, key=lambda report: report.phase is not Phase.EXITED)
    loss = run.loss or endings.loss_in(fleet, last)
    if pod := job.pod:
        pod_endings.conclude(fleet, job, run, pod, loss)
    else:
        endings.conclude(fleet, job, run, loss)


def _has_run(run: Run) -> bool:
    """Whether it has computed. Exits prove that it has, even if the journal lost its start."""
    return run.started is not None or all(member.exited for member in run.members)


def _start_failed(fleet: Fleet, job: Job, run: Run, loss: Loss) -> None:
    if loss.failure:
        starts.failed(fleet, job, run, loss.node, loss.failure)
    else:
        transitions.abandon_start(fleet, job, run)


def _left_saved(job: Job, run: Run) -> tuple[Image, ...]:
    """Return the final images with which all members have ended, whether asked to or not."""
    reports = (member.report for member in run.members)
    images = tuple(it.image for it in reports if it and it.image and it.phase is Phase.SAVED)
    if isinstance(run.phase, Preparing) or not is_whole(job.spec, images):
        return ()
    # A stop cancels a save that the engine commanded, but not an offline save.
    called_off = isinstance(run.phase, Stopping) and images[0].checkpoint != run.offline_checkpoint
    return () if called_off else images


def _may_yet_be_saved(run: Run) -> bool:
    """Whether every member that is gone had first written its part of a final checkpoint."""
    images = (_image_in(member.answer, run) for member in run.members if member.gone)
    return isinstance(run.phase, Saving) and all(image and image.final for image in images)


def _lacks_an_image(run: Run) -> bool:
    """Whether one has answered without an image. The others may be waiting for that one."""
    return any(member.report and not _image_in(member.answer, run) for member in run.members)


def _image_in(report: MemberReport | None, run: Run) -> Image | None:
    image, pending = report and report.image, run.pending_checkpoint
    return image if image and pending and image.checkpoint == pending.serial else None


def _images(run: Run) -> tuple[Image, ...]:
    return tuple(filter(None, (_image_in(member.answer, run) for member in run.members)))
