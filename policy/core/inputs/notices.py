"""Turns notices into conditions on nodes, which `intents.evaluation` then asks the rules about.

Copies of one event merge, and the earliest deadline holds. The kinds of notice and their traits are
in `events.kinds`.
"""

from decamp.events import xids
from decamp.events.kubernetes.names import EVICTIONS
from decamp.events.model import JobState
from decamp.events.notices import Notice
from decamp.policy.core.inputs import dedupe, limits, membership, pods
from decamp.policy.core.intents import offline_saves
from decamp.policy.core.nodes import conditions, leases
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import late_faults
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.job import Job, Waiter
from decamp.policy.core.state.node import Condition, Node

_SAME_ROUND = 60.0
"""Notices without an id that come this close together are taken for copies."""
_MOST_NOTICES = 16


def target(fleet: Fleet, notice: Notice) -> tuple[Job | None, Node | None]:
    job = fleet.find_job(notice.job) if notice.job else None
    return job, _machine(fleet, notice) or _node_of(fleet, job)


def receive(fleet: Fleet, notice: Notice, ticket: str, *, manual: bool = False) -> None:
    job, node = target(fleet, notice)
    if node is None:
        where = f"{job.name} is {job.state}, on no node" if job else ""
        outcomes.close(fleet, ticket, True, f"{where}: nothing to do")
        return
    if notice.kind == "notice.cancel":
        _cancel(fleet, notice, ticket, node, job)
        return

    limits.check_notice(node, notice)
    # A machine that boots again may well be reclaimed again under the same id.
    scope = job.uid if job else f"{node.name}/{node.info.incarnation}"
    identity = notice.id or ticket
    deadline = notice.deadline.timestamp() if notice.deadline else None
    repeat = _seen_before(fleet, scope, notice.kind, identity, deadline)
    if not repeat:
        dedupe.remember(fleet, scope, notice.kind, identity, deadline=deadline)
        dedupe.forget(fleet, scope, "notice.cancel", identity)

    if job and not repeat:
        pods.observe_notice(fleet, job, notice)
    title = f"{notice.kind} on {node.name}"
    if notice.kind == "node.lost" and not repeat:
        declare_lost(fleet, node, notice.reason or "a node.lost notice says so", ticket)
        return
    if notice.kind == "node.ready" and not repeat:
        now_it = membership.reopen(fleet, node)
        fleet.record(node, "notice", f"node.ready: it {now_it}", cause=notice.kind)
    if notice.kind == "node.silent":
        key = notice.kind
        if not repeat:
            membership.fall_silent(fleet, node, notice.reason or "a node.silent notice says so")
    else:
        key = _merge(fleet, notice, node, job, identity, repeat=repeat, manual=manual)
    _await(
        fleet,
        ticket,
        f"{title} (a repeat)" if repeat else title,
        node,
        job,
        key,
        notice.kind,
        manual,
    )


def declare_lost(fleet: Fleet, node: Node, why: str, ticket: str, *, by_hand: bool = False) -> None:
    title = f"{node.name} is lost"
    waits = [
        (job, outcomes.until_running(job, ticket, "node.lost", "node.lost"))
        for job in fleet.jobs_at(node)
        if job.run and node.name in job.run.present
    ]
    if waits:
        outcomes.open_on(fleet, waits, title)
    else:
        outcomes.close(fleet, ticket, True, f"{title}; no job was there")
    leases.declare_lost(fleet, node, by_hand=by_hand)
    membership.lose(fleet, node, why)


def _machine(fleet: Fleet, notice: Notice) -> Node | None:
    """Find the machine that a notice names, whatever it is called now, and never its successor."""
    named, instance = fleet.nodes.get(notice.node or ""), notice.instance
    declared = named.info.instance_id if named else None
    if instance and instance != declared:
        if name := fleet.index.instances.get(instance):
            return fleet.nodes[name]
        if declared:
            raise Refused(f"{notice.node} is now the instance {declared}, and not {instance}")
    return fleet.find_node(notice.node) if notice.node else None


def _node_of(fleet: Fleet, job: Job | None) -> Node | None:
    """Find a job's node. One that is on its way still counts as being where it came from."""
    if job and job.plan and job.plan.origin and job.state is JobState.RESTORING:
        return fleet.nodes.get(job.plan.origin.name)
    return fleet.nodes[job.run.present[0]] if job and job.run and job.run.present else None


def _seen_before(
    fleet: Fleet, scope: str, kind: str, identity: str, deadline: float | None
) -> bool:
    """Whether it is a copy. An old id with a new deadline is not, once the old is past or
    withdrawn.
    """
    withdrawn = dedupe.lookup(fleet, scope, "notice.cancel", identity) is not None
    seen = dedupe.lookup(fleet, scope, kind, identity)
    if seen is None or seen.deadline is None or deadline is None:
        return withdrawn or seen is not None
    if withdrawn:
        return deadline <= fleet.now or abs(deadline - seen.deadline) <= _SAME_ROUND
    return not seen.deadline < fleet.now < deadline


def _merge(
    fleet: Fleet,
    notice: Notice,
    node: Node,
    job: Job | None,
    identity: str,
    *,
    repeat: bool,
    manual: bool,
) -> str:
    """Add a notice to the condition that it belongs to, and return that condition's key."""
    kind, xid, gpu = notice.kind, notice.xid or 0, _faulty_gpu(node, notice)
    # A drain by hand stands apart, or it would take on the date of a scheduled one.
    whose = "manual" if manual else job.uid if job else ""
    if EVICTIONS in notice.labels:  # So does a cordon, which the rules treat otherwise.
        whose = f"{whose} {EVICTIONS}".strip()
    key = " ".join(filter(None, (kind, whose, str(xid or ""), gpu)))
    condition = node.conditions.get(key)
    if repeat and not (condition and identity in condition.notices):
        fleet.record(node, "repeat", f"a copy of a {kind} that is over or withdrawn", cause=kind)
        return key
    if condition is None:
        condition = Condition(
            kind, fleet.now, fleet.now, {}, job.uid if job else None, xid=xid, gpu=gpu
        )
        if not (notice.node and conditions.is_about_machine(kind, xid)):
            condition.runs = {}
    if not repeat and (notice.id or fleet.now - condition.round > _SAME_ROUND):
        condition.round = fleet.now
    condition.manual |= manual
    condition.everywhere |= not (notice.node or notice.instance)
    condition.reason = notice.reason or condition.reason
    condition.driver = notice.driver or condition.driver
    condition.labels = notice.labels or condition.labels
    _add_source(condition, identity, notice.deadline.timestamp() if notice.deadline else None)

    present = _present(fleet, node, job, gpu)
    if condition.runs is not None and not repeat:
        # Nearly every node.ready and notice.cancel has no rule, and is no part of a job's history.
        if kind in ("node.ready", "notice.cancel") and not fleet.rules.on(kind):
            return key
        condition.runs |= {each.uid: each.epoch for each in present}
    if condition.runs != {}:
        node.conditions[key] = condition
    fleet.update_node(node, and_its_jobs=job is None)
    if kind in offline_saves.kinds_for(node):
        fleet.due.offline_saves[node.name] = None

    what = conditions.describe(condition)
    note = " (a repeat)" if repeat else f": {notice.reason}" if notice.reason else ""
    fleet.record(node, "notice", what + note, cause=kind)
    for each in present:
        fleet.record(each, "notice", f"{what}, on {node.name}{note}", cause=kind)
        if repeat:
            each.retry_at = 0.0
        else:
            each.retry_now()
        fleet.revisit(each)
    if kind == "gpu.fault" and (condition.runs is None or xids.action(xid) == "restart"):
        late_faults.reconsider(fleet, node, condition)
    return key


def _add_source(condition: Condition, identity: str, deadline: float | None) -> None:
    notices = condition.notices
    known = [each for each in (notices.get(identity), deadline) if each is not None]
    notices[identity] = min(known, default=None)
    if len(notices) > _MOST_NOTICES:
        del notices[max(notices, key=lambda each: notices[each] or float("inf"))]


def _faulty_gpu(node: Node, notice: Notice) -> str:
    """Find the UUID that a fault names. If it names no known GPU, the whole node is suspect."""
    for position, gpu in enumerate(node.info.host.gpus if notice.kind == "gpu.fault" else ()):
        if notice.gpu in (gpu.uuid, str(position)):
            return gpu.uuid
    return ""


def _present(fleet: Fleet, node: Node, only: Job | None, gpu: str = "") -> list[Job]:
    return [
        job
        for job in fleet.jobs_at(node)
        if job.live
        and (only is None or only is job)
        and any(
            member.node == node.name and not member.gone and (not gpu or gpu in member.gpus)
            for member in job.live.members
        )
    ]


def _await(
    fleet: Fleet,
    ticket: str,
    title: str,
    node: Node,
    only: Job | None,
    key: str,
    kind: str,
    manual: bool,
) -> None:
    """Wait on the jobs that a condition concerns, and on those already on their way from it."""
    condition = node.conditions.get(key)
    present, waits = {job.uid for job in _present(fleet, node, None)}, []
    for job in fleet.jobs_at(node):
        plan = job.plan
        if condition and job.uid in present and job.live:
            if conditions.concerns(condition, job, job.live):
                own_key = conditions.key_for(job, node, key)
                waits.append((job, Waiter(ticket, job.epoch, None, own_key, kind)))
        elif plan and plan.leaves(node.name) and only in (None, job):
            waits.append((job, outcomes.until_running(job, ticket, key, kind)))
    if waits:
        outcomes.open_on(fleet, waits, title, node=node.name, must_empty=manual)
    else:
        outcomes.close(fleet, ticket, True, f"{title}: no job there is affected")


def _cancel(fleet: Fleet, notice: Notice, ticket: str, node: Node, job: Job | None) -> None:
    """Withdraw the notice with this id, or with none, every notice about the target."""
    scope = job.uid if job else f"{node.name}/{node.info.incarnation}"
    identity = notice.id or ticket
    if dedupe.lookup(fleet, scope, "notice.cancel", identity):
        outcomes.close(fleet, ticket, True, f"notice.cancel on {node.name} (a repeat)")
        return
    # This also swallows the notice itself, should it arrive after its cancellation.
    dedupe.remember(fleet, scope, "notice.cancel", identity)
    withdrawn = []
    for key, condition in list(node.conditions.items()):
        if not condition.notices or (job and condition.job != job.uid):
            continue
        if notice.id in condition.notices or (notice.id is None and not condition.manual):
            withdrawn.append(condition.kind)
            condition.notices.pop(identity, None)
            if notice.id is None or not condition.notices:
                del node.conditions[key]
    message = (
        f"withdrawn on {node.name}: {', '.join(withdrawn) or 'nothing, as no such notice stands'}"
    )
    for about in (node, *(_present(fleet, node, job) if withdrawn else ())):
        fleet.record(about, "withdrawn", message, cause="notice.cancel")
    fleet.update_node(node)
    if withdrawn and fleet.rules.on("notice.cancel"):
        key = _merge(fleet, notice, node, job, identity, repeat=False, manual=False)
        _await(fleet, ticket, message, node, job, key, notice.kind, False)
    else:
        outcomes.close(fleet, ticket, True, message)
