"""Says why a run in a pod has ended. Its exit code cannot, since that may be an answer to SIGTERM.

So the run stays, with no member, until the controller has said what became of the pod.
"""

from dataclasses import replace

from decamp.policy.core.nodes import conditions
from decamp.policy.core.runs import endings, pods
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.pod import BoundPod
from decamp.policy.core.state.run import Loss, Run, Stopping
from decamp.rules import EventFacts

SNAPSHOT_DELAY = 10.0
"""A snapshot that comes this long after an exit was taken after it."""
_BROKEN_WAIT = 5.0
"""A launcher outlives a broken run, so there may never be news of its pod."""
_RESTART_WAIT = 330.0
"""Longer than the kubelet's longest pause before it restarts a container."""


def conclude(fleet: Fleet, job: Job, run: Run, pod: BoundPod, loss: Loss) -> None:
    """End a run whose member is gone, or leave it until more is known."""
    member, asked = run.members[0], job.manual_intent
    told = isinstance(run.phase, Stopping) and run.intent
    ordered = told and (told.action == "cancel" or not member.exited)
    by_itself = (pod.restarted or pod.exited) and not pod.preempted
    cancel = asked if asked and asked.action == "cancel" else None
    if pod.ended_by_itself and not pod.preempted and _went_with_its_container(fleet, run, loss):
        # To Kubernetes a failed probe or a lack of memory is the job's own failure, and what comes
        # next is a new start. A checkpoint would take the job, and its volumes, back in time.
        loss = replace(loss, event=replace(loss.event, reason="exited"))
    if member.given_up or ordered or by_itself:
        endings.conclude(fleet, job, run, loss)
    elif why := job.why_unwanted or (cancel and "it was cancelled"):
        job.manual_intent = cancel or pods.cancellation(fleet, why)
        job.exit_code = member.report.exit_code if member.report else None
        event = EventFacts(kind="pod", since=fleet.now, reason=why)
        endings.interrupt(fleet, job, run, Loss(loss.node, event, why))
    elif pod.disrupted or pod.preempted:
        reason = pod.reason or "it is gone"
        event = EventFacts("job.preempt", since=fleet.now, reason=reason, labels={"reason": reason})
        message = f"its pod was taken away ({reason}) before it was saved"
        fleet.record(job, "notice", message, cause=event.kind)
        endings.interrupt(fleet, job, run, Loss(loss.node, event, message))
    elif pod.ended or _has_waited(fleet, job, run, loss):
        endings.conclude(fleet, job, run, loss)
    else:
        fleet.explain(job, f"{loss.message}; waiting to hear how its pod has ended")


def _went_with_its_container(fleet: Fleet, run: Run, loss: Loss) -> bool:
    """Whether its container has ended, for which neither a save nor the node can be to blame."""
    node, report = fleet.nodes[loss.node], run.members[0].report
    if not (report and loss.failure and loss.failure.code == "container_ended"):
        return False
    stayed_up = report.incarnation == node.info.incarnation and not node.absent
    saving = run.intent or loss.during
    return stayed_up and not (saving or conditions.shutdown_expected(fleet, node))


def _has_waited(fleet: Fleet, job: Job, run: Run, loss: Loss) -> bool:
    if run.gone_at is None:
        run.gone_at = fleet.now
        fleet.update(job)
    wait = _RESTART_WAIT if _went_with_its_container(fleet, run, loss) else _BROKEN_WAIT
    due = max(run.gone_at, fleet.listening_since) + wait
    fleet.wake(job, due)
    return fleet.now >= due and not run.members[0].exited
