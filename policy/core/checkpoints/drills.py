"""Runs drills, in which a node restores a checkpoint, isolated, and never lets it run.

They are asked for by hand, by `intents.proof` and by `intents.move_checks`. The result stays on the
checkpoint.
"""

from typing import TypeVar

from decamp.events.reports import Failure, FailureKind, StoreReport
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import estimates
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.state.backoff import backoff
from decamp.policy.core.state.checkpoint import Checkpoint, DrillResult
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job, Waiter
from decamp.policy.core.state.store_task import DrillTask

_SHORTEST_TIMEOUT = 120.0
_FIRST_RETRY = 10.0
_SLOWEST_RETRY = 3600.0
_NODES_REMEMBERED = 16

_T = TypeVar("_T")


def start_by_hand(fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, ticket: str) -> None:
    """Begin a drill whose result someone waits for."""
    serial = job.add_task(DrillTask(checkpoint.store, checkpoint.serial, node))
    fleet.update(job)
    fleet.record(job, "drill", f"drilling {checkpoint} on {node}", cause="manual")
    outcomes.open_on(fleet, [(job, Waiter(ticket, job.epoch, "verify", drill=serial))])


def start(
    fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, cause: str, rank: int | None = None
) -> None:
    """Begin a drill that nobody asked for. It has a timeout, since nobody would interrupt it."""
    size = sum(image.size for image in checkpoint.images_of(rank))
    seconds = _SHORTEST_TIMEOUT + 5 * size / estimates.save_rate(fleet, fleet.nodes[node])
    # A node runs its drills one after another.
    timeout = seconds * (1 + len(fleet.index.drilling.get(node, ())))
    job.add_task(
        DrillTask(checkpoint.store, checkpoint.serial, node, cause, rank, fleet.now, timeout)
    )
    what = f"rank {rank} of " if job.is_gang and rank is not None else ""
    fleet.record(job, "drill", f"drilling {what}{checkpoint} on {node}", cause=cause)
    fleet.update(job)


def expire(fleet: Fleet, job: Job) -> None:
    """Give up the drills that will never be answered."""
    for serial, task in list(job.store_tasks.items()):
        if not isinstance(task, DrillTask):
            continue
        node = fleet.nodes.get(task.node)
        if node is None or node.absent:
            why = f"{task.node} is out of touch"
        elif task.timeout is not None and fleet.now >= task.since + task.timeout:
            why = f"{task.node} has not answered in {format_duration(task.timeout)}"
        else:
            fleet.wake(job, fleet.now + node.info.heartbeat)
            if task.timeout is not None:
                fleet.wake(job, task.since + task.timeout)
            continue
        del job.store_tasks[serial]
        failure = Failure(code="drill_unanswered", message=why, kind=FailureKind.TRANSIENT)
        _conclude(fleet, job, serial, task, failure, f"the drill was given up: {why}")


def observe(fleet: Fleet, job: Job, task: DrillTask, report: StoreReport) -> None:
    checkpoint = _checkpoint(job, task)
    failure = report.damaged.get(checkpoint.serial)
    if failure and failure.kind is FailureKind.IMAGE:
        checkpoint.fault = failure.message
        verdict = f"is damaged: {failure.message}"
    elif failure:
        verdict = f"did not restore on {report.node}: {failure.message}"
    elif report.failure:
        failure = report.failure.model_copy(update={"kind": FailureKind.TRANSIENT})
        verdict = f"could not be tried on {report.node}: {failure.message}"
    elif checkpoint.method == "criu":
        verdict = f"restored on {report.node}, isolated and without a GPU, and was discarded"
    else:
        verdict = (
            f"was fetched and verified on {report.node}; "
            "only the job itself can load an application checkpoint"
        )
    message = f"{checkpoint} {verdict}"
    _conclude(fleet, job, report.serial, task, failure, message)


def record(
    fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, failure: Failure | None, message: str
) -> None:
    """Learn what a drill, or a real restore, shows of a checkpoint and its job."""
    proof, result = job.proof, DrillResult(fleet.now, failure)
    earlier = checkpoint.drills.get(node)
    if earlier is None or result.conclusive or not earlier.conclusive:
        _remember(job, checkpoint.drills, node, result)
    elsewhere = node != checkpoint.node
    if failure is None:
        proof.failed_on.pop(node, None)
        # To restore where it was made says little once another node has failed to.
        if elsewhere or not any(name in fleet.nodes for name in proof.failed_on):
            proof.state, proof.reason, proof.tries = "restored", message, 0
            proof.elsewhere |= elsewhere
        return
    proof.retry_at = fleet.now + backoff(_FIRST_RETRY, proof.tries, _SLOWEST_RETRY)
    proof.tries += 1
    if not result.conclusive:
        proof.reason = message if proof.state == "untested" else proof.reason
    elif failure.kind is FailureKind.IMAGE:
        proof.state, proof.reason, proof.elsewhere = "untested", message, False
    else:
        _remember(job, proof.failed_on, node, failure)
        if checkpoint.restore_failure:
            proof.state, proof.reason, proof.elsewhere = "failed", message, False


def _conclude(
    fleet: Fleet, job: Job, serial: int, task: DrillTask, failure: Failure | None, message: str
) -> None:
    record(fleet, job, _checkpoint(job, task), task.node, failure, message)
    code = failure.code if failure else None
    fleet.record(job, "drilled", message, code=code, cause=task.cause, node=task.node)
    outcomes.drilled(fleet, job, serial, failure is None, message)
    fleet.update(job)


def _remember(job: Job, by_node: dict[str, _T], node: str, value: _T) -> None:
    by_node.pop(node, None)
    by_node[node] = value
    if len(by_node) > _NODES_REMEMBERED + 2 * job.spec.members:  # Their targets and sources.
        del by_node[next(iter(by_node))]


def _checkpoint(job: Job, task: DrillTask) -> Checkpoint:
    return next(each for each in job.checkpoints if each.serial == task.checkpoint)
