"""Checks and carries out requests, such as those of the command line."""

from dataclasses import replace

from decamp.events.api import JobRequest, NodeRequest, Pause, Pin, Request, Rescan, Submit, SyncPods
from decamp.events.compatibility import refuse_job
from decamp.events.model import JobState, Owner
from decamp.events.notices import Notice
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, methods
from decamp.policy.core.inputs import (
    authorization,
    dedupe,
    limits,
    membership,
    notices,
    pods,
)
from decamp.policy.core.intents import budgets, portability
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.recovery import adoption, rescan
from decamp.policy.core.runs import resumption, transitions
from decamp.policy.core.scheduler import fallback, placement, ports, replicas, running_processes
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementResult
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.intent import Intent, StartPlan, Verb
from decamp.policy.core.state.job import Ended, Job, Queued, Waiter
from decamp.policy.core.state.store_task import VerifyTask

_ACTIONS: dict[str, Verb] = {
    "checkpoint": "checkpoint",
    "move": "migrate",
    "suspend": "suspend",
    "cancel": "cancel",
}


def receive(fleet: Fleet, request: Request, bound_to: Owner | None) -> None:
    ticket = request.ticket
    if dedupe.lookup(fleet, "request", ticket) or ticket in fleet.jobs:
        return
    dedupe.remember(fleet, "request", ticket)
    if request.expires is not None and request.expires < fleet.now:
        raise Refused(
            "the request expired before an engine took it; if one is running, check the clocks"
        )
    if bound_to:
        authorization.check_request(fleet, request, bound_to)
    match request:
        case Submit():
            _submit(fleet, request)
        case JobRequest(verb="verify"):
            _verify(fleet, fleet.find_job(request.job), ticket)
        case JobRequest(verb="drill"):
            _drill(fleet, fleet.find_job(request.job), ticket, request.to)
        case JobRequest(verb="resume"):
            _resume(fleet, fleet.find_job(request.job), request)
        case JobRequest(verb="remove"):
            _remove(fleet, fleet.find_job(request.job), ticket)
        case JobRequest():
            _set_intent(fleet, fleet.find_job(request.job), request)
        case NodeRequest():
            _node(fleet, request)
        case Pin():
            _pin(fleet, fleet.find_job(request.job), request)
        case SyncPods():
            pods.sync(fleet, request)
        case Rescan():
            rescan.begin(fleet, ticket)
        case Pause():
            outcomes.close(fleet, ticket, True, budgets.set_paused(fleet, request.paused))


def _submit(fleet: Fleet, request: Submit) -> None:
    spec = request.spec
    if spec.pod:
        raise Refused("a pod's job cannot be submitted; label the pod with decamp/rescue=true")
    limits.check_submission(fleet, spec)
    if spec.name in fleet.jobs:  # A name wins over a UID when a job is looked up.
        raise Refused(f"{spec.name!r} is another job's UID; choose another name")
    if namesake := fleet.jobs.get(fleet.index.named.get(spec.name, "")):
        if not namesake.ended:
            raise Refused(
                f"a job named {spec.name!r} is {namesake.state}; choose another name, or cancel it"
            )
        fleet.due.jobs[namesake.uid] = None
    to = fleet.find_node(spec.node) if spec.node else None
    ports.check_addresses(fleet, spec)
    if failure := methods.refuse_spec(spec):
        raise Refused(f"{spec.name} could never be saved: {failure.message}")
    source = replicas.source_for(fleet, spec, request.warm_from) if request.warm_from else None
    lasting = (node for node in fleet.nodes.values() if node.info.allocation in (None, spec.name))
    refusals = (refuse_job(spec, node.info) for node in ([to] if to else lasting))
    if (first := next(refusals, None)) and all(refusals):
        raise Refused(f"{to.name if to else 'every node'} refuses {spec.name}: {first.message}")

    plan = StartPlan(Intent("recover", "manual", to=to.name if to else None), fleet.now, first=True)
    job = Job(request.ticket, spec, fleet.now, fleet.now, Queued(plan), warm_source=source)
    adopted = running_processes.locate(fleet, job, request.adopt) if request.adopt else None
    fleet.jobs[job.uid] = job
    job.allocated = to is not None and to.info.allocation is not None
    fleet.index.named[spec.name] = job.uid
    fleet.journal("specs", job.uid)
    fleet.update(job)
    fleet.record(job, "submitted", "submitted", cause="manual")
    outcomes.open_on(fleet, [(job, Waiter(request.ticket, 0, "start"))])
    if adopted and request.adopt:
        plan.adopt, job.warm_source = request.adopt, None
        transitions.place(fleet, job, [adopted], None)
        fleet.record(job, "placed", f"adopting process {plan.adopt.pid} on {adopted.node}")


def _set_intent(fleet: Fleet, job: Job, request: JobRequest) -> None:
    to = fleet.find_node(request.to).name if request.to else None
    intent = Intent(
        _ACTIONS[request.verb], "manual", method=request.method, to=to, force=request.force
    )
    run = job.live
    there = {"suspend": JobState.SUSPENDED, "cancel": JobState.CANCELLED}.get(request.verb)
    if job.state is there and not (job.discovered or job.listeners):
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already {job.state}")
        return
    if run and to == run.node and job.state is JobState.RUNNING:
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already on {to}")
        return
    if isinstance(job.phase, Ended) and job.state is JobState.FAILED and intent.action == "cancel":
        _dismiss(fleet, job, job.phase, request.ticket)
        return
    if job.ended:
        raise Refused(f"{job.name} has already ended: {job.state}, {job.reason}")
    if (run is None or run.started is None) and intent.action in ("checkpoint", "migrate"):
        hint = "; `decamp resume` starts it" if job.state is JobState.SUSPENDED else ""
        raise Refused(f"{job.name} is {job.state}, not running{hint}")
    for busy in (job.manual_intent, run and run.intent):
        if busy and _stands_in_the_way(busy, intent):
            raise Refused(f"{job.name} is busy ({busy.action}, {busy.cause}); try again after that")

    if run and intent.saves:
        choice = methods.choose(fleet, job, run, portability.adjust(fleet, job, run, intent))
        if isinstance(choice, Failure):
            raise Refused(f"{job.name} cannot be saved: {choice.message}")
        # Those who ask during one save share the next, so they must agree on its method.
        other = (
            run.pending_checkpoint
            and request.method != "auto"
            and run.pending_checkpoint.method != choice.method
        )
        if other and intent.action == "checkpoint":
            raise Refused(f"{job.name} is being saved by another method; try again after that")
        if intent.action == "migrate" and (to or placer_of(job).knows_nodes):
            found = placement.search(
                fleet, placement.request_for_running(fleet, job, run, intent, choice.method)
            )
            if not found.assignments:
                message = "not moved by hand: no node can take it"
                fleet.record(job, "refused", message, intent=intent, reasons=found.reasons)
                raise Refused(
                    f"{job.name} stays on {run.where}, as no node can take it: {found.summary}"
                )

    job.manual_intent = intent
    job.retry_now()
    adoption.confirm(fleet, job)
    fleet.record(
        job,
        "asked",
        f"asked by hand to {request.verb}" + (f" to {to}" if to else ""),
        intent=intent,
    )
    under_way = run.pending_checkpoint.serial if run and run.pending_checkpoint else None
    waiter = Waiter(request.ticket, job.epoch, intent.action, too_early=under_way)
    outcomes.open_on(fleet, [(job, waiter)])


def _dismiss(fleet: Fleet, job: Job, ended: Ended, ticket: str) -> None:
    """Cancel a failed job. Its exit code stays on record, and retention now counts it as over."""
    if not ended.dismissed:
        ended.dismissed, job.since = True, fleet.now
        fleet.record(job, "asked", "asked by hand to cancel; it stays failed", cause="manual")
        fleet.update(job)
    message = f"{job.name} has failed ({job.reason}), and can no longer be resumed"
    outcomes.close(fleet, ticket, True, message)


def _remove(fleet: Fleet, job: Job, ticket: str) -> None:
    """Unlist an ended job and delete its checkpoints. Its record stays, to stop any stray copy."""
    if not isinstance(ended := job.phase, Ended):
        raise Refused(f"{job.name} is {job.state}; `decamp cancel` ends it, and then it can go")
    if pinned := [each for each in job.checkpoints if each.pinned]:
        raise Refused(f"{pinned[0]} of {job.name} is pinned; `decamp checkpoints unpin` lets it go")
    if fleet.lent_checkpoints(job):
        raise Refused(f"a replica may still start from {job.name}; try again once it has saved")
    if not ended.removed:
        ended.removed, ended.dismissed = True, job.state is JobState.FAILED
        if fleet.index.named.get(job.name) == job.uid:
            del fleet.index.named[job.name]
        fleet.record(job, "asked", "removed by hand, with its checkpoints", cause="manual")
        fleet.update(job)
    outcomes.close(fleet, ticket, True, f"{job.name} is removed, with its checkpoints")


def _stands_in_the_way(busy: Intent, asked: Intent) -> bool:
    same = (busy.action, busy.to) == (asked.action, asked.to)
    return busy.leaves and not same and asked.strength <= busy.strength


def _resume(fleet: Fleet, job: Job, request: JobRequest) -> None:
    if job.manual_intent or (job.live and job.live.intent and job.live.intent.leaves):
        raise Refused(f"{job.name} is busy ({job.reason or job.state}); try again after that")
    if job.run and request.checkpoint is not None:
        raise Refused(f"{job.name} is {job.state}; suspend it before you choose a checkpoint")
    if job.live and job.plan is None:
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already running")
        return
    if job.ended and not fleet.is_resumable(job):
        raise Refused(f"{job.name} has already ended: {job.state}, {job.reason}")
    if job.state is JobState.FAILED and not (
        job.checkpoints or job.unconfirmed_checkpoint or request.cold
    ):
        raise Refused(f"{job.name} has no checkpoint; --cold starts it from the beginning")
    if job.state is JobState.FAILED:
        ports.check_addresses(fleet, job.spec)

    if job.run is None:
        to = fleet.find_node(request.to).name if request.to else None
        plan = StartPlan(Intent("recover", "manual", to=to), fleet.now)
        if request.checkpoint is not None:
            plan.checkpoint = _chosen(job, request.checkpoint, cold=request.cold)
        elif not to:
            plan = resumption.plan_for(fleet, job, plan.intent)
        plan.may_start_cold = request.cold
        if to:
            needed = (
                None if request.cold else next(iter(fallback.candidates(fleet, job, plan)), None)
            )
            wanted = replace(fallback.request_for(fleet, job, plan, needed), to=to)
            if not (found := placement.search(fleet, wanted)).assignments:
                raise Refused(f"{job.name} cannot resume on {found.summary}")
        job.rule_actions, job.pods_replaced = [], 0
        for pod in job.pods:
            pod.not_before = 0.0
        job.restarts, plan.first = 0, job.state is JobState.PENDING
        adoption.confirm(fleet, job)
        transitions.enqueue(fleet, job, plan)
        fleet.record(job, "asked", "asked by hand to resume", intent=plan.intent)
    if job.plan and request.accept_files and not job.plan.accept_files:
        job.plan.accept_files, job.plan.attempts = True, []
        if job.run and not job.live:  # This try was begun without it.
            transitions.abandon_start(fleet, job, job.run)
        fleet.update(job)
    outcomes.open_on(fleet, [(job, outcomes.until_running(job, request.ticket))])


def _chosen(job: Job, number: int, *, cold: bool) -> int:
    """Return the serial of the checkpoint that a user knows by this number."""
    if cold:
        raise Refused("--cold and --checkpoint ask for different things; give only one")
    for checkpoint in job.checkpoints:
        if checkpoint.number == number and checkpoint.fault:
            raise Refused(f"checkpoint {number} of {job.name} is damaged: {checkpoint.fault}")
        if checkpoint.number == number:
            return checkpoint.serial
    raise Refused(f"{job.name} has no checkpoint {number}; `decamp checkpoints list` shows them")


def _verify(fleet: Fleet, job: Job, ticket: str) -> None:
    if not job.checkpoints:
        raise Refused(f"{job.name} has no checkpoint to verify")
    store = job.checkpoints[-1].store
    if not fleet.index.reaching[store]:
        raise Refused(f"no node that reaches the store of {job.name} is in touch")
    serials = tuple(each.serial for each in job.checkpoints if each.store == store)
    job.add_task(VerifyTask(store, serials))
    outcomes.open_on(fleet, [(job, Waiter(ticket, job.epoch, "verify"))])


def _drill(fleet: Fleet, job: Job, ticket: str, to: str | None) -> None:
    if job.spec.pod:
        raise Refused(f"{job.name} can be restored only in a pod; `decamp move` tries that")
    if not job.good_checkpoints:
        raise Refused(f"{job.name} has no good checkpoint to drill; `decamp checkpoint` takes one")
    checkpoint, found = job.good_checkpoints[0], PlacementResult()
    for name in [fleet.find_node(to).name] if to else list(fleet.index.reaching[checkpoint.store]):
        if placement.can_restore(fleet, job, checkpoint, name, found):
            drills.start_by_hand(fleet, job, checkpoint, name, ticket)
            return
    why = found.summary if found.refusals else "none that reaches its store is in touch"
    raise Refused(f"no node can restore {checkpoint} of {job.name}: {why}")


def _node(fleet: Fleet, request: NodeRequest) -> None:
    node, ticket = fleet.find_node(request.node), request.ticket
    if request.verb == "drain":
        notice = Notice(kind="node.drain", node=node.name, reason="by hand")
        notices.receive(fleet, notice, ticket, manual=True)
        return
    if request.verb == "fence":
        notices.declare_lost(fleet, node, "it was fenced by hand", ticket, by_hand=True)
        return
    node.cordoned = request.verb == "cordon"
    message = (
        "takes no new jobs; those on it stay" if node.cordoned else membership.reopen(fleet, node)
    )
    fleet.update_node(node)
    fleet.record(node, request.verb, message, cause="manual")
    outcomes.close(fleet, ticket, True, f"{node.name} {message}")


def _pin(fleet: Fleet, job: Job, request: Pin) -> None:
    if request.checkpoint is not None:
        chosen = [each for each in job.checkpoints if each.number == request.checkpoint]
    elif request.pinned:
        chosen = job.good_checkpoints
    else:
        chosen = [each for each in reversed(job.checkpoints) if each.pinned]
    if not chosen:
        raise Refused(f"{job.name} has no such checkpoint; `decamp checkpoints list` shows them")
    chosen[0].pinned = request.pinned
    message = f"{chosen[0]} is {'pinned' if request.pinned else 'no longer pinned'}"
    fleet.update(job)
    fleet.record(job, "pinned", message, cause="manual")
    outcomes.close(fleet, request.ticket, True, f"{job.name}: {message}")
