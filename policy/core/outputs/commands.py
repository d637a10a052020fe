"""Derives commands from the state, so that sending, resending and taking over are one path."""

from collections.abc import Hashable, Iterator
from typing import Any

from decamp.events.commands import (
    Activate,
    Command,
    Drill,
    Find,
    ListImages,
    Prepare,
    Probe,
    Prune,
    PutSpec,
    Release,
    Save,
    Stop,
    Verify,
)
from decamp.events.model import PACKS, Image, MemberId
from decamp.events.pods import WaitingPod
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import hosts
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import (
    Activating,
    Preparing,
    Releasing,
    Run,
    Running,
    Saving,
    SavingOffline,
    Stopping,
)
from decamp.policy.core.state.store_task import (
    DrillTask,
    FindTask,
    ListTask,
    PruneTask,
    PutSpecTask,
    StoreTask,
    VerifyTask,
)

LIFETIME = 300.0
_RESEND_TASK_AFTER = {
    "find": 10.0,
    "prune": 60.0,
    "verify": 300.0,
    "drill": 30.0,
    "put_spec": 30.0,
    "list": 30.0,
}
_SHORTEST_HOLD = 120.0
_SILENT_SLOWDOWN = 6


def send(fleet: Fleet, job: Job) -> None:
    """Send each command that the job's state calls for, unless it was sent lately."""
    before = fleet.resend_at.pop(job.uid, {})
    after: dict[Hashable, float] = {}
    for key, name, rank in _outstanding(job):
        node = fleet.nodes[name]
        if (at := before.get(key, 0.0)) <= fleet.now:
            fleet.out.commands.append(_member_command(fleet, job, node, key[0], rank))
            at = fleet.now + node.info.heartbeat * (_SILENT_SLOWDOWN if node.silent else 1)
        after[key] = at
    for serial, task in job.store_tasks.items():
        if (at := before.get(serial, 0.0)) <= fleet.now:
            at = fleet.now + _resend_after(fleet, job, task)
            if (to := _address_task(fleet, task)) is None:
                fleet.awaiting_store.setdefault(task.store, {})[job.uid] = None
                continue
            fleet.out.commands.append(_store_command(job, task, job=job.uid, serial=serial, **to))
        after[serial] = at
    if after:
        fleet.resend_at[job.uid] = after
        fleet.wake(job, min(after.values()))


def resend(fleet: Fleet, node: Node) -> None:
    """Send a node's commands again now, because it may have missed them."""
    for uid in fleet.index.jobs_at.get(node.name, ()):
        fleet.resend_at.pop(uid, None)
        fleet.due.commands[uid] = None


def address(fleet: Fleet, node: Node) -> dict[str, Any]:
    """Make the fields that every command to this node has."""
    expires = fleet.now + fleet.liveness[node.name].skew + LIFETIME
    return {"node": node.name, "incarnation": node.info.incarnation, "expires": expires}


def to_store(fleet: Fleet, store: str, needs: str | None = None) -> dict[str, Any] | None:
    """Address the nodes that reach a store in turn, so that one bad node cannot block a task."""
    reaching = fleet.index.reaching[store]
    name = next(iter(reaching), None)
    # During an upgrade few nodes have a new feature, so they are not looked for among all.
    if needs and name not in (able := fleet.index.with_feature[store, needs]):
        name = next((each for each in able if each in reaching), None)
        if name:
            able.move_to_end(name)
    if name is None:
        return None
    reaching.move_to_end(name)
    return address(fleet, fleet.nodes[name]) | {"store": store}


def base_image(job: Job, pending: Checkpoint, rank: int) -> Image | None:
    """Find the image whose chunks a member's next one may share."""
    base = job.checkpoint(pending.base)
    return base.images[rank] if base else None


def peers(fleet: Fleet, job: Job, run: Run) -> tuple[str, ...]:
    """List where each member is reached, by rank."""
    return hosts(job.spec) or tuple(fleet.nodes[name].info.address or name for name in run.nodes)


def endpoint(fleet: Fleet, job: Job) -> str | None:
    """Say where a job that declares a port is reached, if it runs."""
    run, port = job.run, job.spec.server and job.spec.server.port
    if not (run and port) or run.started is None or isinstance(run.phase, Stopping):
        return None
    return join_address(peers(fleet, job, run)[0], port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _outstanding(job: Job) -> Iterator[tuple[tuple[int, int, bool], str, int]]:
    """For each unanswered member, yield a key that changes with its command, its node and rank."""
    for old in job.terminating:
        yield (old.serial, old.id.rank, False), old.node, old.id.rank
    if (run := job.run) and not isinstance(run.phase, Running):
        final = run.intent is not None and run.intent.leaves
        for rank, member in enumerate(run.members):
            if member.report is None:
                yield (run.serial, rank, final), member.node, rank


def _member_command(fleet: Fleet, job: Job, node: Node, serial: int, rank: int) -> Command:
    common = address(fleet, node) | {"serial": serial}
    run = job.run
    if run is None or run.serial != serial:
        return Stop(member=next(it.id for it in job.terminating if it.serial == serial), **common)
    common["member"] = member = MemberId(job=job.uid, epoch=run.epoch, rank=rank)
    match run.phase:
        case Preparing():
            warm = job.warm_source if run.warm else None
            source = fleet.checkpoint_of(warm) if warm else run.source
            return Prepare(
                spec=job.spec,
                gpus=run.members[rank].gpus,
                image=source.images[rank] if source else None,
                peers=peers(fleet, job, run),
                accept_files=job.plan is not None and job.plan.accept_files,
                after_broken_save=job.broken_save,
                lease=lease_records.granted_to(job, member),
                adopt=job.plan.adopt if job.plan else None,
                pod=_waiting_pod(job, run),
                ended_leases=lease_records.closed_names(job, rank),
                **common,
            )
        case Activating():
            return Activate(**common)
        case Saving(intent, pending, estimate):
            # The hold allows for a gang's slowest member, and grows each time that a save fails.
            hold = max(3 * estimate, _SHORTEST_HOLD) * 2.0 ** min(job.failed_saves, 4)
            return Save(
                method=pending.method,
                final=intent.leaves or job.spec.exits_to_save(pending.method),
                number=pending.number,
                base=base_image(job, pending, rank),
                hold=hold if job.is_gang else None,
                **common,
            )
        case SavingOffline():
            return Probe(member=member, **address(fleet, node))
        case Releasing(offline=offline):
            return Release(offline=offline, **common)
        case Stopping(intent) if intent and intent.is_graceful:
            ends_job = job.spec.pod is not None and intent.action == "cancel"
            return Stop(grace=job.spec.grace, ends_job=ends_job, **common)
    return Stop(**common)


def _waiting_pod(job: Job, run: Run) -> WaitingPod | None:
    if (pod := job.pod) is None:
        return None
    attempt, gpus = pod.run_attempt or 0, run.members[0].gpus
    return WaitingPod(uid=pod.uid, attempt=attempt, gpus=gpus, started=pod.started)


def _resend_after(fleet: Fleet, job: Job, task: StoreTask) -> float:
    seconds = _RESEND_TASK_AFTER[task.name]
    if isinstance(task, FindTask) and job.live:
        # A manifest that has not come in the first minutes of a silence is less and less likely to.
        unheard = fleet.now - min(fleet.liveness[name].heard for name in job.live.nodes)
        return min(max(seconds, unheard / 10), _RESEND_TASK_AFTER["verify"])
    return seconds


def _address_task(fleet: Fleet, task: StoreTask) -> dict[str, Any] | None:
    if isinstance(task, DrillTask) and (node := fleet.nodes.get(task.node)):
        return address(fleet, node) | {"store": task.store}
    if isinstance(task, PruneTask) and (to := to_store(fleet, task.store, PACKS)):
        return to
    return to_store(fleet, task.store)


def _store_command(job: Job, task: StoreTask, /, **common: Any) -> Command:
    match task:
        case FindTask(checkpoints=serials):
            return Find(checkpoint=serials[0], also=next(iter(serials[1:]), None), **common)
        case ListTask():
            return ListImages(**common)
        case PutSpecTask():
            return PutSpec(spec=job.spec, **common)
        case PruneTask(keep=keep, leases=leases):
            return Prune(through=common["serial"], keep=keep, leases=leases, **common)
        case VerifyTask(checkpoints=serials):
            wanted = (each for each in job.checkpoints if each.serial in serials)
            return Verify(images=tuple(it for each in wanted for it in each.images), **common)
        case DrillTask(checkpoint=serial, rank=rank):
            drilled = job.checkpoint(serial)
            return Drill(spec=job.spec, images=drilled.images_of(rank) if drilled else (), **common)
