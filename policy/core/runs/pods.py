"""Reconciles a job with its pods: ends it if Kubernetes no longer wants it, lets its next pod go to
the scheduler, and has the pods replaced that are of no use to it.
"""

import math

from decamp.events.model import JobState
from decamp.events.pods import Steering
from decamp.events.reports import Failure
from decamp.policy.core.runs import pod_claims, transitions
from decamp.policy.core.scheduler import scheduling, steering
from decamp.policy.core.scheduler.placers import ready_pod
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Job, Queued, Suspended
from decamp.policy.core.state.pod import BoundPod
from decamp.rules import EventFacts

_SOONEST_POLL, _SLOWEST_POLL = 5.0, 60.0
_BUSY_POLL = 1.0
_AGENT_TIMEOUT = 180.0
"""How long a pod waits for an agent, which on a new node has its own image to pull."""
_OWN_START_TIMEOUT = 30.0
_MOST_AGENTLESS = 32


def reconcile(fleet: Fleet, job: Job) -> None:
    next_pod, ready = job.next_pod, ready_pod(fleet, job)
    if next_pod and ready and ready.started and not next_pod.started:
        next_pod.started = True
        fleet.update(job)
    if not job.ended:
        _end_if_unwanted(fleet, job)
    _forget_gone(fleet, job)
    for pod in list(job.pods):
        spent = pod.run_attempt is not None and not (pod is job.pod or pod.exited or pod.restarted)
        if spent and pod.wanted:
            replace(fleet, job, pod, "its job has left it", counts=not pod.computed)
        elif pod.usable and (job.ended or pod is not job.next_pod or _runs_well(job)):
            _give_up(fleet, job, pod)
    if not job.ended and (next_pod := job.next_pod):
        _prepare(fleet, job, next_pod)


def replace(fleet: Fleet, job: Job, pod: BoundPod, why: str, *, counts: bool = True) -> None:
    if not pod.replace:
        pod.replace = why
        job.pods_replaced += counts
        fleet.update(job)
        message = f"pod {job.pod_name(pod)} is to be replaced: {why}"
        fleet.record(job, "pod", message, node=pod.node)


def refused(fleet: Fleet, job: Job, refusal: Failure) -> None:
    """Deal with a pod in which the scheduler will not begin the job's run."""
    pod = job.next_pod
    assert pod and job.plan
    if steering.may_pass(refusal):
        fleet.wake(job, fleet.now + _BUSY_POLL)
    elif not job.plan.first:  # A new job's pod is left to run, if only unprotected.
        replace(fleet, job, pod, f"{pod.node} will not do: {refusal.message}")


def cancellation(fleet: Fleet, why: str) -> Intent:
    return Intent("cancel", "pod", event=EventFacts(kind="pod", since=fleet.now, reason=why))


def is_held(job: Job) -> bool:
    """Whether the job is to rest in the store, so that its next pod would only hold a place."""
    leaving = job.manual_intent or (job.run and job.run.intent)
    return isinstance(job.phase, Suspended) or bool(leaving and leaving.action == "suspend")


def _runs_well(job: Job) -> bool:
    return job.pod is not None and job.pod.wanted and not job.pod.restarted


def _forget_gone(fleet: Fleet, job: Job) -> None:
    """Drop the pods that no longer exist, except the one that the job runs or last ran in."""
    kept = [it for it in job.pods if it.listed or it is job.pod or it is job.last_pod]
    if len(kept) < len(job.pods):
        job.pods = kept
        fleet.update(job)


def _end_if_unwanted(fleet: Fleet, job: Job) -> None:
    pod, why = job.next_pod, job.why_unwanted
    never_ran = isinstance(job.phase, Queued) and job.phase.plan.first
    if why and job.live and not (job.pod and job.pod.deleted and job.pod.over):
        return  # Kubernetes stops it, so that its `preStop` and its grace period hold.
    if pod and pod.fresh and job.epoch and not (never_ran or pod is job.pod or _runs_well(job)):
        why = f"pod {job.pod_name(pod)} was asked to start afresh"
    elif never_ran and not pod and (last := job.pods[-1:]) and not last[0].replace:
        if last[0].deleted:
            why = "its pod was deleted"
        elif last[0].ended_by_itself or last[0].state == "unmanaged":
            why = "its pod ran without decamp"
    if not (why or job.run or job.pod_awaited) and all(each.over for each in job.pods):
        why = "its pod's owner will make no other"
    if why and job.run is None:
        transitions.end(fleet, job, JobState.CANCELLED, why)
    elif why and not (job.manual_intent and job.manual_intent.action == "cancel"):
        job.manual_intent = cancellation(fleet, why)
        fleet.update(job)


def _give_up(fleet: Fleet, job: Job, pod: BoundPod) -> None:
    """Let go of a pod that the job will not run in."""
    if job.ended and pod.start_failed_at is not None and job.state is JobState.FAILED:
        return  # Another job would fail there too.
    if job.ended and job.reason == transitions.BY_HAND and not pod.restarted:
        replace(fleet, job, pod, "its job was cancelled")
    else:
        pod_claims.pass_on(fleet, job, pod)


def _prepare(fleet: Fleet, job: Job, pod: BoundPod) -> None:
    """See the job's next pod on its way from the gate to a node."""
    if is_held(job):
        if pod.state == "live":
            replace(fleet, job, pod, "its job is suspended", counts=False)
    elif pod.steering is None:
        fleet.wake(job, pod.not_before)
        if fleet.now >= pod.not_before or pod.state == "live":
            # One that the controller has let go by itself was not steered.
            gated = pod.state == "gated"
            pod.steering = steering.for_next_pod(fleet, job) if gated else Steering()
            pod.waiting_since = fleet.now
            fleet.update(job)
    elif pod.node is None:
        if pod.state == "live" and pod.steering != Steering():
            _check_steering(fleet, job, pod, pod.steering)
    elif isinstance(job.phase, Queued):
        _check_node(fleet, job, job.phase.plan, pod, pod.node)


def _check_steering(fleet: Fleet, job: Job, pod: BoundPod, given: Steering) -> None:
    waited = fleet.now - pod.waiting_since
    fleet.wake(job, fleet.now + min(max(waited / 10, _SOONEST_POLL), _SLOWEST_POLL))
    if waited >= _SOONEST_POLL and (node := steering.wrongly_excluded(fleet, job, given)):
        replace(fleet, job, pod, f"it has no node, and is kept from {node}, which would now do")


def _check_node(fleet: Fleet, job: Job, plan: StartPlan, pod: BoundPod, name: str) -> None:
    """Replace a pod whose launcher would otherwise wait for ever."""
    node, due, why = fleet.nodes.get(name), math.inf, ""
    if pod.started:
        return
    if node and not node.absent:
        if pod.start_failed_at is not None:
            due, why = pod.start_failed_at + _OWN_START_TIMEOUT, "its job could not start in it"
    elif scheduling.has_work_to_restore(job):
        due = max(pod.waiting_since, fleet.listening_since) + _AGENT_TIMEOUT
        why = f"no agent of decamp is in touch on {name}"
    if fleet.now < due:
        if why:
            fleet.wake(job, due)
        return
    if node is None:
        plan.agentless = [*plan.agentless[-_MOST_AGENTLESS:], name]
    replace(fleet, job, pod, why)
