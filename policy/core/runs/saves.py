"""A save, from its command to its committed checkpoint or its failure."""

from dataclasses import replace

from decamp.events.commands import Prefetch
from decamp.events.model import Image, JobState
from decamp.events.reports import Failure, FailureKind, MemberReport
from decamp.events.values import format_duration, format_size
from decamp.policy.core.checkpoints import estimates, methods, retention
from decamp.policy.core.intents import budgets, offline_saves
from decamp.policy.core.outputs import commands, outcomes, stats
from decamp.policy.core.runs import transitions
from decamp.policy.core.scheduler import placement
from decamp.policy.core.state import (
    Checkpoint,
    Intent,
    Job,
    Run,
    Step,
    Waiter,
    lease_records,
    name_nodes,
)
from decamp.policy.core.state.fleet import Fleet

_FIRST_RETRY = 5.0
_SLOWEST_RETRY = 600.0
_SLOWEST_RACING_RETRY = 10.0


def begin(fleet: Fleet, job: Job, run: Run, intent: Intent, choice: methods.Choice) -> None:
    transitions.take_step(fleet, job, run, Step.SAVING, intent)
    store = fleet.nodes[run.node].info.host.store
    run.draft = Checkpoint(run.serial, fleet.now, run.node, store, choice.method, job.progress)
    run.draft.base = _base(job, run.draft)
    run.estimate = estimates.save_seconds(fleet, job, run, choice.method)
    message = f"saving with {choice.method} ({choice.why})"
    message += f", expected to take {format_duration(run.estimate)}"
    if intent.deadline is not None and intent.deadline > fleet.now:
        message += f" of the {format_duration(intent.deadline - fleet.now)} left"
    if intent.cause == "periodic":
        stats.fired(fleet, intent.rule)
    fleet.say(job, "save", message, intent=intent, figures={"estimate": run.estimate})
    _aim(fleet, job, run, run.draft, intent)


def upgrade(fleet: Fleet, job: Job, run: Run, draft: Checkpoint, intent: Intent) -> None:
    """Let the save in progress serve a stronger intent, rather than queue another behind it."""
    run.intent = intent
    message = f"the save in progress will serve to {intent.action}"
    fleet.say(job, "save", message, intent=intent)
    _aim(fleet, job, run, draft, intent)


def commit(
    fleet: Fleet,
    job: Job,
    draft: Checkpoint,
    images: tuple[Image, ...],
    slowest: MemberReport | None,
) -> None:
    # A node that saved on its standing order used that order's number and method.
    draft = replace(draft, images=images, number=images[0].checkpoint, method=images[0].method)
    # A recall may have found it first.
    job.checkpoints = [*(each for each in job.checkpoints if each.number != draft.number), draft]
    fleet.out.records["images", job.uid] = None
    job.safe, job.failed_saves, job.retry_at = draft.progress, 0, 0.0
    job.proof.turn = None
    if transitions.is_final(job, images):
        lease_records.close_run(fleet, job, images[0].origin.epoch)
    stats.end_race(fleet, job, won=slowest is None or stats.in_time(fleet, job))
    sizes = f"{format_size(draft.size)} ({format_size(draft.stored)} stored)"
    message = f"checkpoint {draft.number} committed: {sizes}"
    figures: dict[str, float] = {"bytes": draft.size, "stored": draft.stored}
    if run := job.run:
        if not run.checking:  # The move that is being checked must not begin its methods anew.
            run.failed_methods.clear()
        run.lasting_failures.pop(draft.method, None)
        if (check := run.check) and check.stage == "saving":
            check.stage, check.checkpoint, check.saved_at = "drilling", draft.number, fleet.now
        for ruling in run.rulings.values():
            ruling.checkpoint = ruling.checkpoint and "done"
    if run and slowest:
        took = draft.seconds = slowest.seconds
        message += f" in {format_duration(took)} (estimated {format_duration(run.estimate)})"
        message += f"; {slowest.remark}" if slowest.remark else ""
        figures |= {"seconds": took, "estimate": run.estimate} | transitions.laps([slowest])
        estimates.learn_save(fleet, job, run, images, slowest)
    fleet.say(job, "saved", message, intent=run.intent if run else None, figures=figures)

    def is_served(waiter: Waiter) -> bool:
        return waiter.want == "checkpoint" and (waiter.too_early != draft.number or images[0].final)

    outcomes.answer(fleet, job, True, message, is_served)
    unserved = any(waiter.want == "checkpoint" for waiter in job.waiters)
    if job.order and job.order.action == "checkpoint" and not unserved:
        job.order = None
    fleet.touch(job)


def finish(
    fleet: Fleet, job: Job, run: Run, images: tuple[Image, ...], slowest: MemberReport | None
) -> None:
    """Take up final images, whether or not we asked for them. The run is over."""
    draft, intent = transitions.draft_of(fleet, job, run), run.intent
    ordered = run.draft is not None and images[0].checkpoint == draft.number
    if intent is None or not intent.leaves:
        intent = offline_saves.take_up(fleet, job, run)
    job.litter = job.litter if ordered or run.draft is None else draft.store
    commit(fleet, job, draft, images, slowest if ordered else None)
    transitions.give_up(fleet, job, run)
    transitions.follow(fleet, job, run, intent, draft.at)


def failed(fleet: Fleet, job: Job, run: Run, draft: Checkpoint, failure: Failure) -> None:
    """The job runs on. The next method is tried at once, if there is one."""
    intent = run.intent or Intent("checkpoint", "periodic")
    transitions.go_on(fleet, job, run)
    retention.sweep(fleet, job, draft.store)
    run.failed_methods[draft.method] = failure
    if failure.kind is not FailureKind.TRANSIENT:
        run.lasting_failures[draft.method] = failure
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure):
        refuse(fleet, job, run, intent, choice)
    else:
        fleet.say(job, "save_failed", f"{draft.method} failed: {failure.message}", intent=intent)


def refuse(fleet: Fleet, job: Job, run: Run, intent: Intent, failure: Failure) -> None:
    """No method is left. Tell those who wait, and try again later if it is still wanted."""
    racing = intent.deadline is not None and fleet.now < intent.deadline
    slowest = (
        _SLOWEST_RACING_RETRY
        if racing and failure.kind is FailureKind.TRANSIENT
        else _SLOWEST_RETRY
    )
    job.retry_at = fleet.now + min(_FIRST_RETRY * 2 ** min(job.failed_saves, 10), slowest)
    job.failed_saves += 1
    run.failed_methods.clear()
    if run.checking:
        run.check, job.berth = None, []
    if job.order and job.order.saves:
        job.order = None
    message = f"could not be saved, and runs on: {failure.message}"
    fleet.set_state(job, JobState.RUNNING, message)
    fleet.say(job, "save_failed", f"{message} [{failure.code}]", intent=intent)
    disappoint(fleet, job, message)


def disappoint(fleet: Fleet, job: Job, message: str) -> None:
    """Tell everyone who waits on a save that there was none."""
    wants = ("checkpoint", "migrate", "suspend")
    outcomes.answer(fleet, job, False, message, lambda waiter: waiter.want in wants)


def _base(job: Job, draft: Checkpoint) -> int | None:
    """If the newest is damaged, the fault may lie in a chunk that the older ones share with it."""
    for each in reversed(job.checkpoints):
        if (each.method, each.store) == (draft.method, draft.store):
            return None if each.fault else each.number
    return None


def _aim(fleet: Fleet, job: Job, run: Run, draft: Checkpoint, intent: Intent) -> None:
    """Reserve the next node while the save runs. The save does not wait for one."""
    if intent.leaves:
        run.check = None
    if intent.action == "migrate":
        wish = placement.rehearsal(fleet, job, run, intent, draft.method)
        wish.hurried, wish.first = True, [seat.node for seat in job.berth]  # Those just checked.
        job.berth = placement.search(fleet, wish).seats
    elif not run.checking:
        job.berth = []
    for rank, seat in enumerate(job.berth if intent.leaves else ()):
        if seat.node != run.members[rank].node:
            base, to = (
                commands.base_of(job, draft, rank),
                commands.address(fleet, fleet.nodes[seat.node]),
            )
            hint = Prefetch(job=job.uid, checkpoint=draft.number, rank=rank, base=base, **to)
            fleet.out.commands.append(hint)
    budgets.count(fleet, intent)
    bound = f", bound for {name_nodes(job.berth)}" if job.berth else ""
    fleet.set_state(job, JobState.CHECKPOINTING, f"{intent.action} ({intent.cause}){bound}")
