"""Decides which job each pod belongs to. A pod has one job, and a job has one pod to run in."""

import hashlib
import itertools
from collections.abc import Sequence

from decamp.events.model import JobSpec, JobState
from decamp.events.pods import PodGroup, WaitingPod
from decamp.policy.core.runs import transitions
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Discovered, Ended, Job, Queued
from decamp.policy.core.state.pod import BoundPod

_FREE_REPLACEMENTS = 3
"""After this many pods in a row have been of no use to a job, its next ones are held back."""
_FIRST_PAUSE, _LONGEST_PAUSE = 10.0, 1800.0


def jobs_of(fleet: Fleet, spec: JobSpec) -> list[Job]:
    """List the jobs of the spec's group."""
    uids = fleet.index.pod_groups.get(spec.pod.id, ()) if spec.pod else ()
    return [fleet.jobs[uid] for uid in uids]


def needs_pod(job: Job) -> bool:
    """Whether the job would go on in a new pod of its group."""
    ending = job.manual_intent or (job.run and job.run.intent)
    if job.ended or isinstance(job.phase, Discovered) or (ending and ending.action == "cancel"):
        return False
    if job.next_pod or job.why_unwanted:
        return False
    pod = job.pod
    return pod is None or not pod.wanted or pod.restarted


def waiting(jobs: Sequence[Job]) -> list[Job]:
    """List the jobs that need a pod: first those that are sure to, then by their work."""

    def rank(job: Job) -> tuple[bool, float]:
        return job.pod is not None and job.pod.ended_by_itself, -job.progress

    return sorted(filter(needs_pod, jobs), key=rank)


def pause_for(job: Job) -> float:
    """Return how long to wait before another pod is tried for the job."""
    failures = job.pods_replaced - _FREE_REPLACEMENTS
    return backoff(_FIRST_PAUSE, failures, _LONGEST_PAUSE) if failures >= 0 else 0.0


def assign(fleet: Fleet, spec: JobSpec, pods: Sequence[BoundPod]) -> None:
    """Give each pod to a job of the group that needs one, or else to a new job."""
    jobs = jobs_of(fleet, spec)
    needy, count = iter(waiting(jobs)), sum(not job.ended for job in jobs)
    for pod in pods:
        if job := None if pod.fresh else next(needy, None):
            if pause := pause_for(job):
                pod.not_before = fleet.now + pause
            bind(fleet, job, pod, f"it is to go on in pod {job.pod_name(pod)}")
        else:
            count += 1
            job = _new_job(fleet, spec, pod, count)
            bind(fleet, job, pod, f"made for pod {job.pod_name(pod)}")


def bind(fleet: Fleet, job: Job, pod: BoundPod, message: str) -> None:
    job.pods.append(pod)
    job.pod_awaited = True
    fleet.update(job)
    fleet.record(job, "pod", message, node=pod.node)


def pass_on(fleet: Fleet, job: Job, pod: BoundPod) -> None:
    """Find another job for a pod in whose present container this one has never run."""
    job.pods.remove(pod)
    fleet.update(job)
    pod.epoch, pod.run_attempt, pod.computed, pod.exited = 0, None, False, False
    pod.not_before, pod.preempted = 0.0, False
    assign(fleet, job.spec, [pod])


def reclaim(fleet: Fleet, jobs: Sequence[Job]) -> None:
    """Give to jobs that have run the pods that went to new jobs before that need was known."""
    new = [job for job in jobs if isinstance(job.phase, Queued) and job.phase.plan.first]
    spare = [(job, pod) for job in new if (pod := job.next_pod) and not (pod.fresh or pod.started)]
    sure = (job for job in waiting(jobs) if job.last_pod and not job.last_pod.ended_by_itself)
    for job, (other, pod) in zip(sure, reversed(spare), strict=False):
        other.pods.remove(pod)
        _withdraw(fleet, other, job)
        bind(fleet, job, pod, f"it is to go on in pod {job.pod_name(pod)}")


def adopt(fleet: Fleet, job: Job, found: WaitingPod, node: str) -> None:
    """Give a job the pod in which it was found running, whatever the records have said."""
    pod = BoundPod(found.uid, found.uid, node, attempt=found.attempt)
    for other in jobs_of(fleet, job.spec):
        if known := next((each for each in other.pods if each.uid == found.uid), None):
            pod = known
            other.pods.remove(pod)
            fleet.update(other)
            if other is not job and isinstance(other.phase, Queued) and other.phase.plan.first:
                _withdraw(fleet, other, job)
    pod.epoch, pod.run_attempt, pod.computed, pod.exited = job.epoch, found.attempt, True, False
    pod.replace = ""
    job.pods.append(pod)
    fleet.update(job)


def _withdraw(fleet: Fleet, job: Job, real: Job) -> None:
    """Unlist a job that was made for a pod that turns out to be another job's."""
    reason = f"its pod belongs to the job {real.uid}"
    transitions.enter(fleet, job, Ended(JobState.CANCELLED, removed=True), reason)
    named = fleet.index.named
    if named.get(job.name) == job.uid:
        del named[job.name]
    named.setdefault(real.name, real.uid)


def _new_job(fleet: Fleet, spec: JobSpec, pod: BoundPod, count: int) -> Job:
    numbered = (f"{spec.name[:240]}-{number}" for number in itertools.count(max(count, 2)))
    name = next(it for it in itertools.chain([spec.name], numbered) if _is_free(fleet, spec, it))
    # With the time in it, it differs from that of a job that a lost journal had made for the pod.
    seed = f"{pod.uid} {pod.attempt} {fleet.now} {len(fleet.jobs)}"
    uid = hashlib.blake2b(seed.encode(), digest_size=10).hexdigest()
    plan = StartPlan(Intent("recover", "manual"), fleet.now, first=True)
    job = Job(uid, spec.model_copy(update={"name": name}), fleet.now, fleet.now, Queued(plan))
    fleet.jobs[uid], fleet.index.named[name] = job, uid
    fleet.journal("specs", uid)
    return job


def _is_free(fleet: Fleet, spec: JobSpec, name: str) -> bool:
    """Whether no job has the name, or only one that has ended and had a like-named owner."""
    if (namesake := fleet.jobs.get(fleet.index.named.get(name, name))) is None:
        return True
    ours, theirs = spec.pod, namesake.spec.pod
    if not (ours and theirs and namesake.ended):
        return False
    return _owner(ours) == _owner(theirs)


def _owner(group: PodGroup) -> tuple[str, ...]:
    return group.namespace, group.owner_kind, group.owner, group.index
