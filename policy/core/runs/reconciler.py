"""One look at one job: from all that is wanted of it to the one thing it does next.

A look changes nothing unless something is due, so it is always safe to take another.
"""

from dataclasses import replace
from typing import get_args

from decamp.events.model import Lease
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, methods, retention
from decamp.policy.core.inputs import store_reports
from decamp.policy.core.intents import budgets, evaluation, move_checks, proof, rollout
from decamp.policy.core.nodes import conditions, leases, liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import gangs, lifecycle, save_scheduler, saves, starts, transitions
from decamp.policy.core.scheduler import replicas
from decamp.policy.core.state import (
    Checkpoint,
    Intent,
    Job,
    Run,
    Step,
    TerminatingMember,
    Verb,
    lease_records,
)
from decamp.policy.core.state.fleet import Fleet

_NEAR = 300.0
_STRENGTH = {verb: strength for strength, verb in enumerate(get_args(Verb))}


def review(fleet: Fleet, job: Job) -> None:
    fleet.owing[job.uid] = None
    fleet.timers.cancel(("job", job.uid))  # This look sets it again, for what is still ahead.
    save_scheduler.leave(fleet, job)
    starts.dequeue(fleet, job)
    _drop_strays(fleet, job)
    replicas.wean(fleet, job)

    if run := job.live:
        _drive(fleet, job, run)
    elif order := job.order:
        if job.run:
            transitions.give_up(fleet, job, job.run)
        transitions.follow(fleet, job, None, order, fleet.now)
    elif job.run:
        _prepare(fleet, job, job.run)
    elif job.comeback:
        starts.enqueue(fleet, job, job.comeback)
    drills.call_off(fleet, job)
    proof.drill_if_due(fleet, job)
    store_reports.look_behind_silence(fleet, job)
    leases.review(fleet, job)
    retention.apply(fleet, job)


def stronger(one: Intent, other: Intent) -> bool:
    return _STRENGTH[one.action] > _STRENGTH[other.action]


def _drop_strays(fleet: Fleet, job: Job) -> None:
    for stray in [each for each in job.strays if each.until is not None]:
        # An earlier leader's clock may have been behind ours.
        until = max(stray.until or 0.0, liveness.lease_outlasted(job, fleet.listening_since))
        if until > fleet.now:
            fleet.wake(job, until)
        else:
            job.strays.remove(stray)
            fleet.touch(job)
    for stray in [each for each in job.strays if _is_beyond_reach(fleet, job, each)]:
        job.strays.remove(stray)
        fleet.touch(job)


def _is_beyond_reach(fleet: Fleet, job: Job, stray: TerminatingMember) -> bool:
    """A dead node never confirms a stop. A copy that is only frozen is stopped when it is heard."""
    node = fleet.nodes[stray.node]
    if stray.until or not node.silent or Lease.FEATURE not in node.info.features:
        return False
    neighbours = (name for card in stray.gpus for name in fleet.index.sharing.get(card, ()))
    unshared = all(fleet.nodes[name].absent for name in neighbours)
    return unshared and not lease_records.is_held_by(job, stray.id)


def _prepare(fleet: Fleet, job: Job, run: Run) -> None:
    for member in run.members:
        closed = conditions.closed(fleet, fleet.nodes[member.node])
        faulty = any(card in cards for cards in fleet.faulty_gpus.values() for card in member.gpus)
        if closed or faulty:
            why = closed[1] if closed else "its card has a fault"
            fleet.say(job, "abandoned", f"not starting on {member.node} after all: {why}")
            transitions.give_up(fleet, job, run)
            return
    lifecycle.activate(fleet, job, run)


def _drive(fleet: Fleet, job: Job, run: Run) -> None:
    intent, held = _merge(fleet, job, run, evaluation.intents(fleet, job, run))
    if silent := liveness.among(fleet, run):
        gangs.heed_silence(fleet, job, run, silent[0])
    if run.step is not Step.STOPPING:
        stats.race(fleet, job, intent)
    wanted, intent = intent, move_checks.advance(fleet, job, run, intent)
    if intent and (not intent.saves or _leaves_unready(fleet, job, run, intent)):
        # Nobody waits for a silent node to confirm a cancellation: nothing will replace the run.
        if silent and intent.action == "cancel":
            intent = replace(intent, fence=True, at=tuple(silent))
        stopping = run.intent if run.step is Step.STOPPING else None
        if intent.fence or stopping is None or stronger(intent, stopping):
            lifecycle.stop(fleet, job, run, intent)
    elif run.step is Step.SAVING and run.intent and run.draft:
        if intent and _upgrades(fleet, job, run, run.draft, run.intent, intent):
            saves.upgrade(fleet, job, run, run.draft, intent)
        save_scheduler.enter(fleet, job, run, run.intent)
    elif run.step is Step.RUNNING and intent and silent and job.is_gang:
        fleet.hold(job, f"its save waits for {silent[0]}, which is silent", intent)
    elif run.step is Step.RUNNING and intent:
        _ask_to_save(fleet, job, run, intent)
    elif run.step is Step.RUNNING and job.reason and not (wanted or held or job.failed_saves):
        fleet.set_state(job, job.state, "")

    if silent and job.live and (wanted is None or wanted.saves):
        deadline = wanted.deadline if wanted else None
        if deadline is not None and deadline > fleet.now:
            fleet.wake(job, deadline)
        else:
            saves.disappoint(fleet, job, f"is not saved yet: {silent[0]} has gone silent")


def _leaves_unready(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    """A server that is not ready yet has nothing to save, and a near deadline will not wait."""
    unready = run.step is Step.ACTIVATING and job.spec.server and job.spec.server.ready
    if not (unready and intent.leaves and intent.deadline):
        return False
    fleet.wake(job, intent.deadline - _NEAR)
    return intent.cause in evaluation.RESCUES or fleet.now >= intent.deadline - _NEAR


def _merge(fleet: Fleet, job: Job, run: Run, wanted: list[Intent]) -> tuple[Intent | None, bool]:
    """The strongest intent that nothing holds back, with the earliest deadline of any."""
    free, holds = [], []
    for intent in wanted:
        if run.step is Step.RUNNING and (why := rollout.holding(fleet, job, run, intent)):
            holds.append((why, intent))
            outcomes.answer(
                fleet,
                job,
                False,
                f"stays: {why}",
                lambda w: w.condition and w.condition.startswith("driver.upgrade"),
            )
        elif why := (
            liveness.holding(fleet, job, run, intent)
            or move_checks.holding(fleet, job, run, intent)
            or budgets.holding(fleet, job, run, intent)
        ):
            holds.append((why, intent))
        else:
            free.append(intent)
    if holds and run.step is Step.RUNNING and not free:
        why, intent = holds[0]
        fleet.hold(job, f"its {intent.action} is held: {why}", intent)
    if not free:
        return None, bool(holds)
    best = max(free, key=lambda each: (_STRENGTH[each.action], not each.voluntary))
    deadline = min((each.deadline for each in free if each.deadline is not None), default=None)
    if fenced := tuple(name for each in free if each.fence for name in each.at):
        best = replace(best, fence=True, at=fenced)
    if deadline != best.deadline:
        best = replace(best, deadline=deadline)
    return best, bool(holds)


def _upgrades(
    fleet: Fleet, job: Job, run: Run, draft: Checkpoint, doing: Intent, intent: Intent
) -> bool:
    sooner = intent.deadline is not None and intent.deadline < (doing.deadline or float("inf"))
    if not stronger(intent, doing):
        if sooner:
            doing.deadline = intent.deadline
            fleet.touch(job)
        return False
    if rollout.holding(fleet, job, run, intent):
        return False
    if intent.method == "auto":
        return True
    # One that asks for another method than this save's waits for a save of its own.
    choice = methods.choose(fleet, job, run, intent)
    return not isinstance(choice, Failure) and choice.method == draft.method


def _ask_to_save(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    if fleet.now < job.retry_at:
        fleet.wake(job, job.retry_at)
    elif isinstance(choice := methods.choose(fleet, job, run, intent), Failure):
        saves.refuse(fleet, job, run, intent, choice)
    else:
        save_scheduler.enter(fleet, job, run, intent)
