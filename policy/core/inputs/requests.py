"""Commands given by hand."""

from decamp.events.api import JobRequest, NodeRequest, Pause, Pin, Request, Rescan, Submit
from decamp.events.compatibility import refuse_job
from decamp.events.model import JobState, Owner
from decamp.events.notices import Notice
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import drills, methods
from decamp.policy.core.inputs import authorization, limits, membership, notices, store_reports
from decamp.policy.core.intents import budgets
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.recovery import rescan
from decamp.policy.core.runs.reconciler import stronger
from decamp.policy.core.scheduler import fallback, placement, ports, replicas
from decamp.policy.core.state import Intent, Job, StartPlan, Verb, Waiter
from decamp.policy.core.state.fleet import Fleet, Refused

_ACTIONS: dict[str, Verb] = {
    "checkpoint": "checkpoint",
    "move": "migrate",
    "suspend": "suspend",
    "cancel": "cancel",
}


def receive(fleet: Fleet, request: Request, bound_to: Owner | None) -> None:
    ticket = request.ticket
    if outcomes.recall(fleet, "request", ticket) or ticket in fleet.jobs:
        return
    outcomes.remember(fleet, "request", ticket)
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
            store_reports.verify(fleet, fleet.find_job(request.job), ticket)
        case JobRequest(verb="drill"):
            drills.begin(fleet, fleet.find_job(request.job), ticket, request.to)
        case JobRequest(verb="resume"):
            _resume(fleet, fleet.find_job(request.job), request)
        case JobRequest():
            _order(fleet, fleet.find_job(request.job), request)
        case NodeRequest():
            _node(fleet, request)
        case Pin():
            _pin(fleet, fleet.find_job(request.job), request)
        case Rescan():
            rescan.rescan(fleet, ticket)
        case Pause():
            outcomes.close(fleet, ticket, True, budgets.set_paused(fleet, request.paused))


def _submit(fleet: Fleet, request: Submit) -> None:
    spec = request.spec
    limits.check_submission(fleet, spec)
    if elder := fleet.jobs.get(fleet.index.named.get(spec.name, "")):
        if not elder.state.ended:
            raise Refused(
                f"a job named {spec.name!r} is {elder.state}; choose another name, or cancel it"
            )
        fleet.jobs_due[elder.uid] = None
    to = fleet.find_node(spec.node) if spec.node else None
    ports.check_addresses(fleet, spec)
    if failure := methods.refuse_spec(spec):
        raise Refused(f"{spec.name} could never be saved: {failure.message}")
    seed = replicas.seed_for(fleet, spec, request.warm_from) if request.warm_from else None
    lasting = (node for node in fleet.nodes.values() if node.info.allocation in (None, spec.name))
    refusals = (refuse_job(spec, node.info) for node in ([to] if to else lasting))
    if (first := next(refusals, None)) and all(refusals):
        raise Refused(f"{to.name if to else 'every node'} refuses {spec.name}: {first.message}")

    job = fleet.jobs[request.ticket] = Job(request.ticket, spec, fleet.now, fleet.now, seed=seed)
    job.comeback = StartPlan(Intent("recover", "manual", to=to.name if to else None), fleet.now)
    job.allocated = to is not None and to.info.allocation is not None
    fleet.index.named[spec.name] = job.uid
    fleet.out.records["specs", job.uid] = None
    fleet.say(job, "submitted", "submitted", cause="manual")
    outcomes.open_on(fleet, [(job, Waiter(request.ticket, 0, "start"))])


def _order(fleet: Fleet, job: Job, request: JobRequest) -> None:
    to = fleet.find_node(request.to).name if request.to else None
    intent = Intent(
        _ACTIONS[request.verb], "manual", method=request.method, to=to, force=request.force
    )
    run = job.live
    there = {"suspend": JobState.SUSPENDED, "cancel": JobState.CANCELLED}.get(request.verb)
    if job.state is there and not job.found:
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already {job.state}")
        return
    if run and to == run.node and job.state is JobState.RUNNING:
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already on {to}")
        return
    if job.state is JobState.FAILED and intent.action == "cancel":
        _dismiss(fleet, job, request.ticket)
        return
    if job.state.ended:
        raise Refused(f"{job.name} has already ended: {job.state}, {job.reason}")
    if (run is None or run.started is None) and intent.action in ("checkpoint", "migrate"):
        hint = "; `decamp resume` starts it" if job.state is JobState.SUSPENDED else ""
        raise Refused(f"{job.name} is {job.state}, not running{hint}")
    for busy in (job.order, run and run.intent):
        if busy and _stands_in_the_way(busy, intent):
            raise Refused(f"{job.name} is busy ({busy.action}, {busy.cause}); try again after that")

    if run and intent.saves:
        choice = methods.choose(fleet, job, run, intent)
        if isinstance(choice, Failure):
            raise Refused(f"{job.name} cannot be saved: {choice.message}")
        # Those who ask during one save share the next, so they must agree on its method.
        other = run.draft and request.method != "auto" and run.draft.method != choice.method
        if other and intent.action == "checkpoint":
            raise Refused(f"{job.name} is being saved by another method; try again after that")
        if intent.action == "migrate" and (to or not job.allocated):
            found = placement.search(
                fleet, placement.rehearsal(fleet, job, run, intent, choice.method)
            )
            if not found.seats:
                message = "not moved by hand: no node can take it"
                fleet.say(job, "refused", message, intent=intent, reasons=found.reasons)
                raise Refused(
                    f"{job.name} stays on {run.where}, as no node can take it: {found.summary}"
                )

    job.order = intent
    job.retry_now()
    rescan.vouch(fleet, job)
    fleet.say(
        job,
        "asked",
        f"asked by hand to {request.verb}" + (f" to {to}" if to else ""),
        intent=intent,
    )
    under_way = run.draft.number if run and run.draft else None
    waiter = Waiter(request.ticket, job.epoch, intent.action, too_early=under_way)
    outcomes.open_on(fleet, [(job, waiter)])


def _dismiss(fleet: Fleet, job: Job, ticket: str) -> None:
    """Its exit code stays on record. From now on, retention counts it as over."""
    if not job.dismissed:
        job.dismissed, job.since = True, fleet.now
        fleet.say(job, "asked", "asked by hand to cancel; it stays failed", cause="manual")
        fleet.touch(job)
    message = f"{job.name} has failed ({job.reason}), and can no longer be resumed"
    outcomes.close(fleet, ticket, True, message)


def _stands_in_the_way(busy: Intent, asked: Intent) -> bool:
    same = (busy.action, busy.to) == (asked.action, asked.to)
    return busy.leaves and not same and not stronger(asked, busy)


def _resume(fleet: Fleet, job: Job, request: JobRequest) -> None:
    if job.order or (job.live and job.live.intent and job.live.intent.leaves):
        raise Refused(f"{job.name} is busy ({job.reason or job.state}); try again after that")
    if job.run and request.checkpoint is not None:
        raise Refused(f"{job.name} is {job.state}; suspend it before you choose a checkpoint")
    if job.live and job.comeback is None:
        outcomes.close(fleet, request.ticket, True, f"{job.name} is already running")
        return
    if job.state.ended and not fleet.is_resumable(job):
        raise Refused(f"{job.name} has already ended: {job.state}, {job.reason}")
    if job.state is JobState.FAILED and not (job.checkpoints or job.doubt or request.cold):
        raise Refused(f"{job.name} has no checkpoint; --cold starts it from the beginning")
    if job.state is JobState.FAILED:
        ports.check_addresses(fleet, job.spec)

    if job.run is None:
        to = fleet.find_node(request.to).name if request.to else None
        way = StartPlan(Intent("recover", "manual", to=to), fleet.now, may_start_cold=request.cold)
        if request.checkpoint is not None:
            way.checkpoint = _chosen(job, request.checkpoint, cold=request.cold)
        elif (parked := job.parked) and parked.intent.rule and not to:  # Its `restore` applies.
            way.intent.rule, way.intent.event = parked.intent.rule, parked.intent.event
            way.origin = parked.origin
        if to:
            needed = None if request.cold else next(iter(fallback.rungs(fleet, job, way)), None)
            wish = fallback.wish_for(fleet, job, way, needed)
            wish.to = to
            if not (found := placement.search(fleet, wish)).seats:
                raise Refused(f"{job.name} cannot resume on {found.summary}")
        job.comeback, job.parked, job.restarts = way, None, 0
        rescan.vouch(fleet, job)
        if job.state is not JobState.PENDING:
            fleet.set_state(job, JobState.RESTORING, "looking for a node")
        fleet.say(job, "asked", "asked by hand to resume", intent=way.intent)
    if job.comeback and request.accept_files:
        job.comeback.accept_files = True
        fleet.touch(job)
    waiter = Waiter(request.ticket, job.epoch - (job.run is not None), "recover")
    outcomes.open_on(fleet, [(job, waiter)])


def _chosen(job: Job, number: int, *, cold: bool) -> int:
    if cold:
        raise Refused("--cold and --checkpoint ask for different things; give only one")
    for checkpoint in job.checkpoints:
        if checkpoint.number == number and checkpoint.fault:
            raise Refused(f"checkpoint {number} of {job.name} is damaged: {checkpoint.fault}")
        if checkpoint.number == number:
            return number
    raise Refused(f"{job.name} has no checkpoint {number}; `decamp checkpoints list` shows them")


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
    fleet.touch_node(node)
    fleet.say(node, request.verb, message, cause="manual")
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
    message = (
        f"checkpoint {chosen[0].number} is {'pinned' if request.pinned else 'no longer pinned'}"
    )
    fleet.touch(job)
    fleet.say(job, "pinned", message, cause="manual")
    outcomes.close(fleet, request.ticket, True, f"{job.name}: {message}")
