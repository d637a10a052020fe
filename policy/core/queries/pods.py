"""Tells the controller what is wanted of each pod, and what to tell the pod's owner."""

from collections.abc import Iterator
from typing import Literal

from decamp.events.api import Answer, Query
from decamp.events.kubernetes.names import FRESH
from decamp.events.pods import PodStatus, Steering
from decamp.events.values import format_instant
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.intents import proof
from decamp.policy.core.runs import pods
from decamp.policy.core.scheduler import scheduling
from decamp.policy.core.scheduler.placers import ready_pod
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Discovered, Job, Queued
from decamp.policy.core.state.pod import BoundPod
from decamp.policy.core.state.run import Run

_JOBS_A_PIECE = 64

_Action = Literal["hold", "schedule", "replace", "remove"]


def statuses(fleet: Fleet, query: Query) -> Iterator[Answer]:
    groups = fleet.index.pod_groups
    uids = [uid for group in dict.fromkeys(query.groups) or groups for uid in groups.get(group, ())]
    for at in range(0, len(uids) or 1, _JOBS_A_PIECE):
        jobs = filter(None, map(fleet.jobs.get, uids[at : at + _JOBS_A_PIECE]))
        yield Answer(pods=tuple(status for job in jobs for status in _of_job(fleet, job)))


def _of_job(fleet: Fleet, job: Job) -> Iterator[PodStatus]:
    assert job.spec.pod
    common = PodStatus(group=job.spec.pod, job=job.name, uid=job.uid)
    restores = scheduling.has_work_to_restore(job)
    for pod in (each for each in job.pods if each.listed):
        run = job.live if pod is job.pod and not pod.restarted else None
        running = run is not None and run.started is not None
        action = _action(fleet, job, pod)
        code, message = _say(fleet, job, pod, run, action)
        fields = {
            "pod": pod.uid,
            "action": action,
            "steering": pod.steering or Steering(),
            "restores": restores and not running,
            "running": running,
            "protected": code in ("Protected", "Restored", "Saving"),
            "code": code,
            "message": message,
        }
        yield common.model_copy(update=fields)
    has_pod = job.next_pod or (job.pod and job.pod.wanted)
    if not (job.ended or has_pod or job.why_unwanted or isinstance(job.phase, Discovered)):
        message = f"Job {job.name} waits for its owner to make another pod."
        yield common.model_copy(
            update={"restores": restores, "code": "WaitingForPod", "message": message}
        )


def _action(fleet: Fleet, job: Job, pod: BoundPod) -> _Action:
    if pod is job.pod or pod.ended:
        return "schedule"
    ending = pod.state in ("disrupted", "deleted")
    if pod.node and pod.state != "unmanaged" and (pod.replace or ending):
        node = fleet.nodes.get(pod.node)
        vanished = node.absent if node else pod.computed
        # Only a lease shows that a command runs no more, and one that started by itself has none.
        leased = any(each.is_open and each.lease.node == pod.node for each in job.leases)
        idle = pod.computed or (scheduling.has_work_to_restore(job) and not pod.started)
        if vanished and idle and not leased:
            return "remove"
    if pod.replace and not ending:
        return "replace"
    held = pod.steering is None or pods.is_held(job)
    return "hold" if pod.state == "gated" and held and not job.ended else "schedule"


def _say(
    fleet: Fleet, job: Job, pod: BoundPod, run: Run | None, action: _Action
) -> tuple[str, str]:
    """Give a code and a sentence. They seldom change, since each change becomes an Event."""
    name, kept = f"Job {job.name}", job.good_checkpoints
    at = f"from {kept[0]}" if kept else "from the beginning"
    if run and run.started is not None:
        return _of_run(fleet, job, pod, run)
    if job.ended and not pod.replace:
        return job.state.title(), f"{name} is over ({job.state}): {job.reason}."
    if action == "remove":
        return "NodeLost", f"{pod.node} is out of touch, and job {job.name} runs there no more."
    if pod.computed and not (run or pod.usable or job.ended):
        if saved := job.final_save_in(pod):
            return "Saved", f"{name} was saved as {saved}, and goes on in another pod."
        return "Interrupted", f"{name} has stopped here without a save, and goes on {at}."
    if pod.replace:
        return "Replaced", f"This pod is replaced, because {pod.replace}."
    if not (pod.usable or pod is job.pod):
        return "Released", f"This pod is ending, so job {job.name} will not run in it."
    afresh = f"To start afresh instead, annotate this pod with {FRESH}=true."
    if pods.is_held(job):
        return (
            "Suspended",
            f"{name} is suspended; `decamp resume {job.name}` lets it go on. {afresh}",
        )
    if action == "hold":
        return "BackingOff", (
            f"{job.pods_replaced} pods in a row were of no use to job {job.name}, so this one is "
            f"held until {format_instant(pod.not_before)}; `decamp explain {job.name}` says why. "
            f"{afresh}"
        )
    if pod is job.pod and job.run and job.run.source:
        return "Restoring", f"{name} is being restored from {job.run.source}."
    why = _why_waiting(fleet, job, pod)
    if pod is job.pod or not scheduling.has_work_to_restore(job):
        code = "AgentSilent" if _lacks_agent(fleet, pod) else "Starting"
        return code, f"{name} is not protected yet: {why}."
    return "WaitingForCheckpoint", f"This pod waits to take over job {job.name}: {why}. {afresh}"


def _why_waiting(fleet: Fleet, job: Job, pod: BoundPod) -> str:
    if job.run and pod is not job.pod:
        return f"it has yet to be saved and stopped on {job.run.node}"
    if _lacks_agent(fleet, pod):
        return f"no agent of decamp is in touch on {pod.node}"
    if isinstance(job.phase, Queued) and job.phase.waits_for == "pod" and not ready_pod(fleet, job):
        return "this pod's container has yet to start, on a node with an agent of decamp"
    return job.reason or "it is about to start"


def _lacks_agent(fleet: Fleet, pod: BoundPod) -> bool:
    """It counts once the container runs. Until then a new node's agent may be on its way too."""
    node = fleet.nodes.get(pod.node or "")
    return pod.began is not None and (node is None or node.absent)


def _of_run(fleet: Fleet, job: Job, pod: BoundPod, run: Run) -> tuple[str, str]:
    name = f"Job {job.name}"
    if not run.present:
        return "Exited", f"{name} no longer runs here."
    if why := job.why_unwanted:
        return "Unwanted", f"{name} is not saved, because {why}."
    if fleet.nodes[run.node].absent:
        return "AgentSilent", f"decamp's agent on {run.node} is out of touch with the engine."
    if failure := methods.why_unsavable(fleet, job, run):
        return "Unsavable", f"{name} cannot be saved: {failure.message} [{failure.code}]."
    if proof.verdict(fleet, job)[0] == "unsavable":
        return "Unsavable", f"{name} may not be rescued: {job.proof.reason}."
    if (intent := run.intent) and intent.saves and intent.leaves:
        cause = "as asked by hand" if intent.cause == "manual" else f"because of {intent.cause}"
        return "Saving", f"{name} is being saved {cause}{f' ({pod.reason})' if pod.reason else ''}."
    if run.source:
        return "Restored", f"{name} goes on from {run.source}, and is saved if this pod is evicted."
    return "Protected", f"{name} runs here, and is saved if this pod is evicted."
