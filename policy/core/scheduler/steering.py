"""Says to which nodes Kubernetes may send a job's next pod.

An autoscaler knows a node's labels before it has made the node, so labels say what kind will do.
Names rule out only the nodes that are known not to.
"""

import re
from collections.abc import Sequence
from dataclasses import replace

from decamp.events.kubernetes.names import NODE_LABELS
from decamp.events.pods import PODS, Steering
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.scheduler import fallback, placement, scheduling
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run
from decamp.rules import EventFacts

PATIENCE = 60.0
"""For this long a pod is kept for the nodes that are preferred. They may have no room for it."""
_MOST_AVOIDED = 256
"""A pod that lands on a further node that will not do is replaced."""
_TARGET_LABEL = re.compile(r"""target\.labels\[['"](.+?)['"]\]""")


def for_next_pod(fleet: Fleet, job: Job) -> Steering:
    plan, nodes = job.plan, _pod_nodes(fleet)
    patient = plan is not None and fleet.now < plan.since + PATIENCE
    if job.live:
        request = _while_running(fleet, job, job.live)
    elif plan and not plan.first:
        checkpoint = scheduling.likely_checkpoint(fleet, job, plan)
        request = fallback.request_for(fleet, job, plan, checkpoint)
    else:
        # Without its agent a pod still runs, which is better than to wait.
        closed = [node for node in nodes if node.name not in fleet.index.open]
        choosy = patient and len(closed) < len(nodes)
        names = sorted(node.name for node in closed if choosy or not node.silent)
        return Steering(avoid=tuple(names[:_MOST_AVOIDED]))

    request = replace(request, ignore_usage=True, to=None)
    lately = {each.node for each in request.attempts if fleet.now < each.until + PATIENCE}
    request.attempts = [each for each in request.attempts if not may_pass(each.failure)]
    image, found = request.ranks[0], PlacementResult()
    fit = [node for node in nodes if placement.fits(fleet, request, node.name, image, found)]
    fit = [node for node in fit if node.name not in lately] or fit
    if plan and patient and plan.intent.cause != "job.preempt":  # Kubernetes knows what it freed.
        chosen = [node for node in fit if node.name == plan.intent.to]
        fit = chosen or [node for node in fit if not plan.leaves(node.name)] or fit
    labels = _labels(fleet, request, fit)
    good, kind = {node.name for node in fit}, Steering(labels=labels)
    names = sorted(node.name for node in nodes if node.name not in good and admits(kind, node))
    names[:0] = [name for name in (plan.agentless if plan else ()) if name not in fleet.nodes]
    return Steering(labels=labels, avoid=tuple(names[:_MOST_AVOIDED]))


def wrongly_excluded(fleet: Fleet, job: Job, given: Steering) -> str | None:
    """Name a node that the job could now go to, and that its pod has been kept from."""
    now = for_next_pod(fleet, job)
    missed = (node for node in _pod_nodes(fleet) if admits(now, node) and not admits(given, node))
    return None if now == given else next((node.name for node in missed), None)


def admits(steering: Steering, node: Node) -> bool:
    labels = node.info.labels
    right_kind = all(labels.get(key) in values for key, values in steering.labels.items())
    return right_kind and node.name not in steering.avoid


def may_pass(refusal: Failure) -> bool:
    """Whether a pod had better wait on a node that is refused for this reason."""
    return refusal.kind is FailureKind.TRANSIENT or fallback.needs_file(refusal)


def _pod_nodes(fleet: Fleet) -> list[Node]:
    groups = (names for (_, feature), names in fleet.index.with_feature.items() if feature == PODS)
    return [fleet.nodes[name] for names in groups for name in names]


def _while_running(fleet: Fleet, job: Job, run: Run) -> PlacementRequest:
    """Describe what the job will need. Its next pod may be here before its notice is."""
    intent = run.intent
    if intent is None or not intent.leaves:
        event = EventFacts(kind="job.preempt", since=fleet.now)
        facts = rule_context.of_job(fleet, job, rule_context.of_place(fleet, job), event)
        rule = fleet.rules.match(facts).rule
        intent = Intent("migrate", event.kind, event=event)
        if rule:
            intent.rule, intent.method = rule.name, rule.method
    choice = run.pending_checkpoint or methods.choose(fleet, job, run, intent)
    how = "criu" if isinstance(choice, Failure) else choice.method
    return replace(placement.request_for_running(fleet, job, run, intent, how), excluded=())


def _labels(
    fleet: Fleet, request: PlacementRequest, fit: Sequence[Node]
) -> dict[str, tuple[str, ...]]:
    """Collect the labels' values on the nodes that fit, and on the one that the job came from."""
    policy, origin = placement.restore_policy(fleet, request.intent), request.origin
    bound = any(image.method == "criu" for image in request.images)
    required = (policy and policy.require_text) or ""
    if not (bound or required):
        return {}
    examples = [dict(node.info.labels) for node in fit]
    if origin:
        facts = rule_context.of_job(fleet, request.job, origin, request.intent.event)
        if not (policy and policy.refuse(facts, origin)):
            examples.append(dict(origin.labels))
    keys = (*NODE_LABELS, *_TARGET_LABEL.findall(required))
    # A label that one of them lacks would rule that node out.
    shared = (key for key in keys if examples and all(key in each for each in examples))
    return {key: tuple(sorted({each[key] for each in examples})) for key in shared}
