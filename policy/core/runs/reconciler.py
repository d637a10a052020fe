"""Reconciles one job: goes from all that is wanted of it to the one thing that it does next.

This is where a notice becomes a save. `intents.evaluation` turns the notices into intents, the
strongest one that nothing holds back is chosen here, and `save_scheduler` starts its save. To
reconcile a job changes nothing unless something is due, so it is always safe to do again.
"""

from dataclasses import replace

from decamp.events.kinds import traits
from decamp.events.model import Lease
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, methods, retention
from decamp.policy.core.intents import (
    budgets,
    evaluation,
    move_checks,
    portability,
    proof,
    rollout,
    targets,
    triggers,
)
from decamp.policy.core.nodes import leases, liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.runs import (
    members,
    pods,
    queued,
    resumption,
    save_scheduler,
    saves,
    starts,
    transitions,
    unanswered_saves,
)
from decamp.policy.core.scheduler import replicas
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import (
    Activating,
    Run,
    Running,
    Saving,
    Stopping,
    TerminatingMember,
)

_NEAR = 300.0


def reconcile(fleet: Fleet, job: Job) -> None:
    """Do whatever is due for one job, and set its timer for what is still ahead."""
    fleet.due.commands[job.uid] = None
    fleet.timers.cancel(("job", job.uid))
    fleet.saves.remove(job)
    queued.remove(fleet, job)
    _drop_terminating(fleet, job)
    replicas.release_source(fleet, job)
    fleet.due.listeners.update(dict.fromkeys(job.listeners))
    if job.spec.pod:
        if job.run and not job.run.present:
            members.end(fleet, job, job.run)
        pods.reconcile(fleet, job)
    if not job.live:
        triggers.update(fleet, job)
    if job.run and not job.run.present:
        pass  # It waits to hear how its pod has ended.
    elif run := job.live:
        _drive(fleet, job, run)
    elif asked := job.manual_intent:
        if job.run:
            transitions.end_run(fleet, job, job.run)
        transitions.follow(fleet, job, None, asked, fleet.now)
    elif job.run:
        starts.activate_if_ready(fleet, job, job.run)
    elif job.plan:
        queued.add(fleet, job)
    elif job.triggers:
        resumption.by_rule(fleet, job)
    if job.uid not in fleet.queue:
        queued.release(fleet, job)
    drills.expire(fleet, job)
    proof.drill_if_due(fleet, job)
    unanswered_saves.watch(fleet, job)
    leases.reconcile(fleet, job)
    retention.apply(fleet, job)


def _drop_terminating(fleet: Fleet, job: Job) -> None:
    for old in [each for each in job.terminating if each.until is not None]:
        # An earlier leader's clock may have been behind ours.
        until = max(old.until or 0.0, liveness.lease_outlasted(job, fleet.listening_since))
        if until > fleet.now:
            fleet.wake(job, until)
        else:
            job.terminating.remove(old)
            fleet.update(job)
    for old in [each for each in job.terminating if _is_beyond_reach(fleet, job, each)]:
        job.terminating.remove(old)
        fleet.update(job)


def _is_beyond_reach(fleet: Fleet, job: Job, old: TerminatingMember) -> bool:
    """Whether a dead node will never confirm the stop. A frozen copy is stopped when heard."""
    node = fleet.nodes[old.node]
    if old.until or not node.silent or Lease.FEATURE not in node.info.features:
        return False
    neighbours = (name for gpu in old.gpus for name in fleet.index.sharing.get(gpu, ()))
    unshared = all(fleet.nodes[name].absent for name in neighbours)
    return unshared and not lease_records.is_held_by(job, old.id)


def _drive(fleet: Fleet, job: Job, run: Run) -> None:
    intent, held = _choose_intent(fleet, job, run, evaluation.intents(fleet, job, run))
    if silent := liveness.silent_nodes(fleet, run):
        members.note_silence(fleet, job, run, silent[0])
    if not isinstance(run.phase, Stopping):
        stats.set_deadline(fleet, job, intent)
    if intent and isinstance(run.phase, Running):
        intent = portability.adjust(fleet, job, run, intent)
    wanted, intent = intent, move_checks.advance(fleet, job, run, intent)
    if intent and (not intent.saves or _leaves_unready(fleet, job, run, intent)):
        # Nobody waits for a silent node to confirm a cancellation: nothing will replace the run.
        if silent and intent.action == "cancel":
            intent = replace(intent, fence=True, at=tuple(silent))
        stopping = run.intent if isinstance(run.phase, Stopping) else None
        if intent.fence or stopping is None or intent.strength > stopping.strength:
            members.stop(fleet, job, run, intent)
    elif isinstance(saving := run.phase, Saving):
        if intent and _upgrades(fleet, job, run, saving, intent):
            saves.upgrade(fleet, job, run, saving, intent)
        save_scheduler.add(fleet, job, run, saving.intent)
    elif isinstance(run.phase, Running) and intent and silent and job.is_gang:
        fleet.hold(job, f"its save waits for {silent[0]}, which is silent", intent)
    elif isinstance(run.phase, Running) and intent:
        _ask_to_save(fleet, job, run, intent)
    elif isinstance(run.phase, Running) and job.reason and not (wanted or held or job.failed_saves):
        job.reason = ""
        fleet.update(job)

    if silent and job.live and (wanted is None or wanted.saves):
        deadline = wanted.deadline if wanted else None
        if deadline is not None and deadline > fleet.now:
            fleet.wake(job, deadline)
        else:
            outcomes.not_saved(fleet, job, f"is not saved yet: {silent[0]} has gone silent")


def _leaves_unready(fleet: Fleet, job: Job, run: Run, intent: Intent) -> bool:
    """Whether to stop a server that has nothing to save yet, because its deadline is near."""
    unready = isinstance(run.phase, Activating) and job.spec.server and job.spec.server.ready
    if not (unready and intent.leaves and intent.deadline):
        return False
    fleet.wake(job, intent.deadline - _NEAR)
    return traits(intent.cause).rescue or fleet.now >= intent.deadline - _NEAR


def _choose_intent(
    fleet: Fleet, job: Job, run: Run, wanted: list[Intent]
) -> tuple[Intent | None, bool]:
    """Choose the strongest intent that nothing holds back, with the earliest deadline of any."""
    free, holds = [], []
    for intent in wanted:
        if isinstance(run.phase, Running) and (why := rollout.why_held(fleet, job, run, intent)):
            holds.append((why, intent))
            outcomes.refused_notice(fleet, job, intent.cause, f"stays: {why}")
        elif why := (
            liveness.why_held(fleet, job, run, intent)
            or move_checks.why_held(fleet, job, run, intent)
            or budgets.why_held(fleet, job, run, intent)
            or targets.why_held(fleet, job, run, intent)
        ):
            holds.append((why, intent))
        else:
            free.append(intent)
    if holds and isinstance(run.phase, Running) and not free:
        why, intent = holds[0]
        fleet.hold(job, f"its {intent.action} is held: {why}", intent)
    if not free:
        return None, bool(holds)
    best = max(free, key=lambda each: (each.strength, not each.voluntary))
    deadline = min((each.deadline for each in free if each.deadline is not None), default=None)
    if fenced := tuple(name for each in free if each.fence for name in each.at):
        best = replace(best, fence=True, at=fenced)
    if deadline != best.deadline:
        best = replace(best, deadline=deadline)
    return best, bool(holds)


def _upgrades(fleet: Fleet, job: Job, run: Run, saving: Saving, intent: Intent) -> bool:
    """Whether the save in progress is to serve this intent. A nearer deadline applies anyway."""
    doing, pending = saving.intent, saving.checkpoint
    sooner = intent.deadline is not None and intent.deadline < (doing.deadline or float("inf"))
    if intent.strength <= doing.strength:
        if sooner:
            doing.deadline = intent.deadline
            fleet.update(job)
        return False
    if rollout.why_held(fleet, job, run, intent):
        return False
    if intent.method == "auto":
        return True
    # One that asks for another method than this save's waits for a save of its own.
    choice = methods.choose(fleet, job, run, intent)
    return not isinstance(choice, Failure) and choice.method == pending.method


def _ask_to_save(fleet: Fleet, job: Job, run: Run, intent: Intent) -> None:
    if fleet.now < job.retry_at:
        fleet.wake(job, job.retry_at)
    elif isinstance(choice := methods.choose(fleet, job, run, intent), Failure):
        saves.refuse(fleet, job, run, intent, choice)
    else:
        save_scheduler.add(fleet, job, run, intent)
