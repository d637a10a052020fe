"""Counts what is free on a node, and refuses a member for which that is not enough."""

from collections.abc import Collection, Container

from decamp.events.reports import Failure, FailureKind
from decamp.events.values import format_size
from decamp.policy.core.scheduler.request import PlacementRequest
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import node_port, offered
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.job_queue import QueueKey, queue_key
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.resources import Resources, asked_by, offered_by

NOMINATED = "nominated"


def taken_by(job: Job, node: Node) -> Resources:
    """Return what a job has of a node. It has the memory that it uses, if it asked for less."""
    uuids = {gpu.uuid for gpu in offered(node.info)}
    gpus = uuids.intersection(gpu for place in job.assignments for gpu in place.gpus)
    return _share(job, node.name, reusable=False)._replace(gpus=len(gpus))


def occupants(fleet: Fleet, node: Node) -> list[Job]:
    """List the jobs that may have something of a node, through another on its machine too."""
    holders = (fleet.index.holder.get(gpu.uuid) for gpu in offered(node.info))
    uids = dict.fromkeys((*fleet.index.jobs_at.get(node.name, ()), *filter(None, holders)))
    return [fleet.jobs[uid] for uid in uids]


def sharing(fleet: Fleet, node: Node) -> Collection[str]:
    """List a node and those that offer any of the same GPUs."""
    others = (name for gpu in offered(node.info) for name in fleet.index.sharing[gpu.uuid])
    return dict.fromkeys((node.name, *others))


def free(
    fleet: Fleet, node: Node, without: Container[str] = (), taker: Job | None = None
) -> Resources:
    """Count what is free, or would be without some jobs. A `taker` may have its own place again."""
    index, own = fleet.index, own_gpus(taker) if taker else ()
    gpus = sum(
        (gpu.uuid in own or (holder := index.holder.get(gpu.uuid)) is None or holder in without)
        and not is_faulty(fleet, gpu.uuid)
        for gpu in offered(node.info)
    )
    room = offered_by(node.info)._replace(gpus=gpus)
    if node.info.cpus is not None or node.info.memory is not None:
        for job in fleet.jobs_at(node):
            if job.uid not in without:
                room = room.minus(_share(job, node.name, reusable=job is taker))
    return room


def plainly_lacks(fleet: Fleet, node: Node, need: Resources) -> bool:
    """Whether the node has too little free for a newcomer. It is quick, and may miss some lack."""
    if fleet.index.free_gpus[node.name] < need.gpus:
        return True
    if (asked := fleet.index.asked.get(node.name)) is None:
        return False
    has = offered_by(node.info)
    too_few_cpus = need.millicpus > max(has.millicpus - asked.millicpus, 0)
    return too_few_cpus or need.memory > max(has.memory - asked.memory, 0)


def nominated(fleet: Fleet, node: Node, ahead_of: QueueKey) -> tuple[Resources, list[Job]]:
    """Sum what is kept on a node for the jobs ahead of a place in the queue, and list those."""
    total, queue = Resources(), fleet.queue
    nominees: list[Job] = []
    if not queue.nominations:
        return total, []
    for name in sharing(fleet, node):
        for job in map(fleet.jobs.__getitem__, queue.nominees.get(name, ())):
            # Each member counts once, however many executors that share GPUs are nominated for it.
            if queue_key(job) < ahead_of and sum(it is job for it in nominees) < job.spec.members:
                need = queue.nominations[job.uid][name]
                total = total.plus(need if name == node.name else Resources(need.gpus))
                nominees.append(job)
    return total, nominees


def nominees_with_port(fleet: Fleet, job: Job, node: Node) -> list[Job]:
    """List the node's nominees that are ahead of this job, and need the same port."""
    port = node_port(job.spec)
    nominees = nominated(fleet, node, queue_key(job))[1] if port else []
    return [each for each in nominees if node_port(each.spec) == port]


def free_for(fleet: Fleet, job: Job, node: Node, without: Container[str] = ()) -> Resources:
    """Count what a queued job may take, which is not what is kept for those ahead of it."""
    return free(fleet, node, without, job).minus(nominated(fleet, node, queue_key(job))[0])


def refuse_size(request: PlacementRequest, node: Node) -> Failure | None:
    """Refuse a node that would be too small even if it were empty."""
    need, has = request.need, offered_by(node.info)
    if need.millicpus > has.millicpus:
        message = f"it offers {_cpus(has)} CPUs; the job needs {_cpus(need)}"
        return Failure(code="too_few_cpus", message=message)
    if need.memory > has.memory:
        message = f"it offers {_memory(has)} of memory; the job needs {_memory(need)}"
        return Failure(code="too_little_memory", message=message)
    return None


def refuse_busy(fleet: Fleet, request: PlacementRequest, node: Node) -> Failure | None:
    """Refuse a node whose CPUs or memory are in use, or that is nominated for a job ahead."""
    job, need = request.job, request.need
    if request.ignore_usage or not (need.millicpus or need.memory or fleet.queue.nominations):
        return None
    room = free(fleet, node, request.without, job)
    lack = room.lack(need)
    # The messages leave out how much is free, or each heartbeat would make a new one to log.
    if lack.millicpus:
        return _busy("cpus_busy", f"fewer than the {_cpus(need)} CPUs that the job needs are free")
    if lack.memory:
        return _busy("memory_busy", f"less than the {_memory(need)} that the job needs is free")
    taken, nominees = nominated(fleet, node, queue_key(job))
    if nominees and room.minus(taken).covers(need):
        nominees = nominees_with_port(fleet, job, node)
    if nominees and node.name not in _places(job):
        first = min(nominees, key=queue_key)
        return _busy(NOMINATED, f"its room is kept for {first.name}, which is ahead in the queue")
    return None


def is_leaving(fleet: Fleet, job: Job, node: Node) -> bool:
    """Whether all that the job has of this node is about to be free."""
    run = job.run
    if any(fleet.nodes[each.node].absent for each in job.terminating) or job.discovered:
        return False
    if node.name in job.listeners or any(it.node in sharing(fleet, node) for it in job.reservation):
        return False
    return run is None or bool(run.intent and run.intent.leaves)


def own_gpus(job: Job) -> dict[str, None]:
    """Return the GPUs that a job may reserve although it holds them: those it leaves or goes to."""
    places = (*(job.run.members if job.run else ()), *job.reservation)
    return {gpu: None for place in places for gpu in place.gpus}


def is_faulty(fleet: Fleet, gpu: str) -> bool:
    faulty = fleet.faulty_gpus
    return bool(faulty) and any(gpu in faulty.get(it, ()) for it in fleet.index.sharing[gpu])


def _places(job: Job) -> Collection[str]:
    return [*(job.run.nodes if job.run else ()), *(place.node for place in job.reservation)]


def _share(job: Job, name: str, *, reusable: bool) -> Resources:
    """Sum a job's CPUs and memory on a node. Its next run follows this one, so they count once."""
    members = job.run.members if job.run else job.discovered.values()
    current = [it.memory for it in (*members, *job.reservation) if it.node == name]
    shares = [old.memory for old in job.terminating if old.node == name]
    total = Resources()
    for memory in (*shares, *([max(current)] if current and not reusable else ())):
        total = total.plus(asked_by(job.spec, memory))
    return total._replace(gpus=0)


def _busy(code: str, message: str) -> Failure:
    return Failure(code=code, message=message, kind=FailureKind.TRANSIENT)


def _cpus(amount: Resources) -> str:
    return f"{amount.millicpus / 1000:g}"


def _memory(amount: Resources) -> str:
    return format_size(amount.memory)
