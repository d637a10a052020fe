"""Takes in what the controller and the agents say of pods."""

from dataclasses import replace

from decamp.events.api import SyncPods
from decamp.events.notices import Notice
from decamp.events.pods import Pod
from decamp.events.reports import Heartbeat
from decamp.policy.core.inputs import limits
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.runs import pod_claims, pod_endings, pods
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.pod import BoundPod


def sync(fleet: Fleet, request: SyncPods) -> None:
    """Make the records agree with a snapshot of one group. To do so again changes nothing."""
    spec = request.spec
    if spec.pod is None or spec.members > 1:
        raise Refused("a snapshot of pods needs a spec that has a group, and one member")
    unknown = {pod.uid: pod for pod in request.pods}
    for job in pod_claims.jobs_of(fleet, spec):
        for bound in job.pods:
            _update(fleet, job, bound, unknown.pop(bound.uid, None))
    going_on = [pod for pod in unknown.values() if not pod.ended]
    new = [_bound(fleet, pod) for pod in going_on if pod.state in ("gated", "live")]
    if len(new) > sum(map(pod_claims.needs_pod, pod_claims.jobs_of(fleet, spec))):
        limits.check_submission(fleet, spec)
    pod_claims.assign(fleet, spec, new)

    jobs = pod_claims.jobs_of(fleet, spec)
    pod_claims.reclaim(fleet, jobs)
    needy = pod_claims.waiting(jobs)
    unmanaged = [pod for pod in going_on if pod.state == "unmanaged" and not pod.fresh]
    later = _replace_unmanaged(fleet, needy, unmanaged)
    # The owner still counts the pods that are to be replaced, and will then make as many more.
    later += sum(pod.awaits_replacement for job in jobs for pod in job.pods)
    # One that was found in the store has never had a pod on record, and its owner owes it none.
    surplus = needy[request.awaited + later :] if request.awaited is not None else []
    unawaited = {job.uid for job in surplus if job.pods or not job.checkpoints}
    for job in jobs:
        if job.pod_awaited == (job.uid in unawaited):
            job.pod_awaited = not job.pod_awaited
            fleet.update(job)
    outcomes.close(fleet, request.ticket, True, f"{len(request.pods)} pods are on record")


def observe_heartbeat(fleet: Fleet, beat: Heartbeat) -> None:
    observed = fleet.liveness[beat.node]
    before, observed.pods = observed.pods, {pod.uid: pod for pod in beat.pods}
    for pod in beat.pods:
        if before.get(pod.uid) != pod:
            fleet.due.jobs.update(fleet.index.pod_jobs.get(pod.uid, {}))


def observe_notice(fleet: Fleet, job: Job, notice: Notice) -> None:
    """Note an agent's word that the job's pod is being taken away, and not merely deleted."""
    pod = job.pod or job.last_pod
    if pod and notice.kind == "job.preempt" and notice.node == pod.node and not job.ended:
        pod.preempted |= "reason" in notice.labels
        pod.reason = pod.reason or notice.labels.get("reason", "")
        fleet.update(job)


def _bound(fleet: Fleet, pod: Pod) -> BoundPod:
    bound = BoundPod(pod.uid, pod.name)
    _copy(fleet, bound, pod)
    return bound


def _update(fleet: Fleet, job: Job, bound: BoundPod, pod: Pod | None) -> None:
    before = replace(bound)
    bound.listed = pod is not None
    if pod:
        _copy(fleet, bound, pod)
    # Other containers, or the pause before a restart, keep a pod from ending with its job.
    run = job.run
    if run and run.gone_at is not None and bound is job.pod and bound.wanted:
        bound.exited |= run.members[0].exited and (
            fleet.now >= run.gone_at + pod_endings.SNAPSHOT_DELAY
        )
    if bound == before:
        return
    fleet.update(job)
    if not job.ended and (bound.disrupted, bound.deleted) != (before.disrupted, before.deleted):
        name = job.pod_name(bound)
        if bound.deleted:
            fleet.record(job, "pod", f"pod {name} is deleted", node=bound.node)
        elif bound.disrupted and not bound.replace:
            message = f"pod {name} is taken away: {bound.reason or 'it is gone'}"
            fleet.record(job, "pod", message, node=bound.node)


def _copy(fleet: Fleet, bound: BoundPod, pod: Pod) -> None:
    if pod.attempt > bound.attempt:
        bound.attempt, bound.started = pod.attempt, False
        bound.began = bound.start_failed_at = None
    if pod.age and bound.began is None:
        bound.began = fleet.now - pod.age
    if pod.node and not bound.node:
        bound.node, bound.waiting_since = pod.node, fleet.now
    # How it ended is settled by then, and a Job that is resumed no longer shows why its pods went.
    settled = bound.state == "disrupted" or (bound.ended and bound.state == "live")
    bound.state = bound.state if settled else pod.state
    bound.name, bound.reason = pod.name, pod.reason or bound.reason
    bound.ended, bound.fresh = bound.ended or pod.ended, pod.fresh


def _replace_unmanaged(fleet: Fleet, needy: list[Job], unmanaged: list[Pod]) -> int:
    """Have a pod without a launcher make way for a job that has saved more than it has done.

    Return how many are left to run for now, because the last few had no launcher either.
    """
    youngest_last, later = sorted(unmanaged, key=lambda pod: -pod.age), 0
    for job in needy:
        under_way = any(it.replace and not it.over and it.state == "unmanaged" for it in job.pods)
        if not youngest_last or under_way or (job.pod and job.pod.ended_by_itself):
            continue
        work = job.progress_at(fleet.now) if job.live else job.saved_progress
        if work <= youngest_last[-1].age:
            continue
        if (pod := youngest_last.pop()).age < pod_claims.pause_for(job):
            later += 1
        else:
            job.pods.append(bound := _bound(fleet, pod))
            why = "it started without decamp, and its job has a checkpoint"
            pods.replace(fleet, job, bound, why)
    return later
