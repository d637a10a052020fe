"""Drills: a node restores a checkpoint, isolated, and never lets it run.

They are asked for by hand, by `proof` and by `move_checks`. The result stays on the checkpoint.
"""

from typing import TypeVar

from decamp.events.reports import Failure, FailureKind, StoreReport
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import estimates
from decamp.policy.core.outputs import outcomes
from decamp.policy.core.scheduler import placement
from decamp.policy.core.scheduler.request import PlacementRequest, PlacementResult
from decamp.policy.core.state import Checkpoint, DrillResult, Intent, Job, StoreTask, Waiter
from decamp.policy.core.state.fleet import Fleet, Refused

_SHORTEST_TIMEOUT = 120.0
_FIRST_RETRY = 10.0
_SLOWEST_RETRY = 3600.0
_NODES_REMEMBERED = 16

_T = TypeVar("_T")


def begin(fleet: Fleet, job: Job, ticket: str, to: str | None) -> None:
    """Drill the newest checkpoint, for someone who waits to hear."""
    if not job.good_checkpoints:
        raise Refused(f"{job.name} has no good checkpoint to drill; `decamp checkpoint` takes one")
    checkpoint, found = job.good_checkpoints[0], PlacementResult()
    names = [fleet.find_node(to).name] if to else fleet.index.reaching[checkpoint.store]
    node = next((name for name in names if can_drill(fleet, job, checkpoint, name, found)), None)
    if node is None:
        why = found.summary if found.refusals else "none that reaches its store is in touch"
        raise Refused(f"no node can restore checkpoint {checkpoint.number} of {job.name}: {why}")
    serial = job.next_serial()
    job.chores[serial] = StoreTask("drill", checkpoint.store, (checkpoint.number,), node)
    fleet.say(job, "drill", f"drilling checkpoint {checkpoint.number} on {node}", cause="manual")
    outcomes.open_on(fleet, [(job, Waiter(ticket, job.epoch, "verify", errand=serial))])


def start(
    fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, cause: str, rank: int | None = None
) -> None:
    """Begin a drill that nobody asked for. It has a timeout, since nobody would interrupt it."""
    chore = StoreTask("drill", checkpoint.store, (checkpoint.number,), node, cause, rank)
    size = sum(image.size for image in checkpoint.images_of(rank))
    seconds = _SHORTEST_TIMEOUT + 5 * size / estimates.save_rate(fleet, fleet.nodes[node])
    # A node runs its drills one after another.
    chore.timeout = seconds * (1 + len(fleet.index.drilling.get(node, ())))
    chore.since = fleet.now
    job.chores[job.next_serial()] = chore
    what = f"rank {rank} of " if job.is_gang and rank is not None else ""
    fleet.say(job, "drill", f"drilling {what}checkpoint {checkpoint.number} on {node}", cause=cause)
    fleet.touch(job)


def can_drill(
    fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, found: PlacementResult
) -> bool:
    """The node must be able to restore the images, but needs no free card."""
    wish = PlacementRequest(job, Intent("recover", "manual"), checkpoint.images, patient=True)
    return all(placement.fits(fleet, wish, node, image, found) for image in checkpoint.images)


def under_way(job: Job) -> list[StoreTask]:
    return [chore for chore in job.chores.values() if chore.kind == "drill"]


def call_off(fleet: Fleet, job: Job) -> None:
    """Give up the drills that will never be answered."""
    for serial, chore in list(job.chores.items()):
        if chore.kind != "drill":
            continue
        node = fleet.nodes.get(chore.node or "")
        if node is None or node.absent:
            why = f"{chore.node} is out of touch"
        elif chore.timeout is not None and fleet.now >= chore.since + chore.timeout:
            why = f"{chore.node} has not answered in {format_duration(chore.timeout)}"
        else:
            fleet.wake(job, fleet.now + node.info.heartbeat)
            if chore.timeout is not None:
                fleet.wake(job, chore.since + chore.timeout)
            continue
        del job.chores[serial]
        failure = Failure(code="drill_unanswered", message=why, kind=FailureKind.TRANSIENT)
        _conclude(fleet, job, serial, chore, failure, f"the drill was given up: {why}")


def observe(fleet: Fleet, job: Job, chore: StoreTask, report: StoreReport) -> None:
    checkpoint = _checkpoint(job, chore)
    failure = report.damaged.get(checkpoint.number)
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
    message = f"checkpoint {checkpoint.number} {verdict}"
    _conclude(fleet, job, report.serial, chore, failure, message)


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
    proof.retry_at = fleet.now + min(_FIRST_RETRY * 2 ** min(proof.tries, 10), _SLOWEST_RETRY)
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
    fleet: Fleet, job: Job, serial: int, chore: StoreTask, failure: Failure | None, message: str
) -> None:
    record(fleet, job, _checkpoint(job, chore), chore.node or "", failure, message)
    fleet.say(job, "drilled", message, cause=chore.cause)
    outcomes.answer(fleet, job, failure is None, message, lambda waiter: waiter.errand == serial)
    fleet.touch(job)


def _checkpoint(job: Job, chore: StoreTask) -> Checkpoint:
    return next(each for each in job.checkpoints if each.number in chore.numbers)


def _remember(job: Job, by_node: dict[str, _T], node: str, value: _T) -> None:
    by_node.pop(node, None)
    by_node[node] = value
    if len(by_node) > _NODES_REMEMBERED + 2 * job.spec.members:  # Their targets and sources.
        del by_node[next(iter(by_node))]
