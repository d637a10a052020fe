"""Checks whether one node can take one member, and with which of its GPUs."""

from decamp.events.compatibility import refuse_job, refuse_restore
from decamp.events.model import Gpu, Image, Origin
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.nodes import conditions
from decamp.policy.core.scheduler import ports, room
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import PlacementRequest
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import offered
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment


def is_new_pod(job: Job) -> bool:
    """Whether the job would start where it is in any case, so that to refuse only unprotects it."""
    return job.spec.pod is not None and job.plan is not None and job.plan.first


def refusal(
    fleet: Fleet, request: PlacementRequest, node: Node, taken: list[Assignment]
) -> Failure | None:
    """Say why the node cannot take the member, leaving its GPUs aside."""
    if not is_new_pod(request.job) and (closed := conditions.closed(fleet, node)):
        return Failure(code=closed[0], message=closed[1])
    if node.name in request.excluded:
        return Failure(code="leaving", message="it is the node that the job is leaving")
    for attempt in request.attempts:
        if attempt.node == node.name and attempt.until > fleet.now:
            return attempt.failure
    if failure := placer_of(request.job).refusal(node):
        return failure
    if taken and fleet.nodes[taken[0].node].info.host.store != node.store:
        return Failure(code="other_store", message="it uses another store than the other members")
    failure = refuse_job(request.job.spec, node.info) or room.refuse_size(request, node)
    if failure or request.ignore_usage:
        return failure
    return ports.refuse_port(fleet, request.job, node, taken, request.without)


def choose_gpus(
    fleet: Fleet,
    request: PlacementRequest,
    node: Node,
    image: Image | None,
    taken: list[Assignment],
) -> tuple[str, ...] | Failure:
    if request.gpus is not None:
        return _refuse_given(fleet, request.job, node, image, request.gpus) or request.gpus
    gpus, count = offered(node.info), request.job.spec.gpus
    if len(gpus) < count:
        message = f"it has {len(gpus) or 'no'} GPUs; the job needs {count}"
        return Failure(code="too_few_gpus", message=message)
    holder = fleet.index.holder
    own = {it.uuid for it in gpus if request.ignore_usage or holder.get(it.uuid) in request.without}
    own.update(room.own_gpus(request.job))
    memory = {
        gpu: free for gpu, free in fleet.liveness[node.name].gpu_free.items() if gpu not in own
    }
    unusable = {gpu for place in taken for gpu in place.gpus}
    unusable.update(gpu.uuid for gpu in gpus if room.is_faulty(fleet, gpu.uuid))
    free = [
        gpu
        for gpu in gpus
        if (gpu.uuid in own or gpu.uuid not in holder) and gpu.uuid not in unusable
    ]
    was = image.origin if image and image.method == "criu" else None
    # A node that could never take the job should say that, rather than that it is busy.
    choice = _pick(free if len(free) >= count else list(gpus), count, was, memory)
    failure = image and refuse_restore(image, node.info.host, choice, gpu_free=memory)
    if len(free) < count and (not failure or failure.kind is FailureKind.TRANSIENT):
        message = f"{len(free)} of its {len(gpus)} GPUs are free; the job needs {count}"
        return Failure(code="gpus_busy", message=message, kind=FailureKind.TRANSIENT)
    if request.job.spec.pod:  # Nothing is reserved, since the kubelet will choose.
        return failure or ()
    return failure or room.refuse_busy(fleet, request, node) or choice


def _refuse_given(
    fleet: Fleet, job: Job, node: Node, image: Image | None, gpus: tuple[str, ...]
) -> Failure | None:
    for gpu in gpus:
        if room.is_faulty(fleet, gpu) and not is_new_pod(job):
            return Failure(code="gpu_faulty", message=f"the pod was given {gpu}, which has a fault")
        # Whether pods share a GPU is for the kubelet to say.
        if not (holder := fleet.jobs[fleet.index.holder.get(gpu, job.uid)]).spec.pod:
            message = f"the pod was given {gpu}, which {holder.name} still holds"
            return Failure(code="gpus_busy", message=message, kind=FailureKind.TRANSIENT)
    free = fleet.liveness[node.name].gpu_free
    return refuse_restore(image, node.info.host, gpus, gpu_free=free) if image else None


def _pick(
    free: list[Gpu], count: int, was: Origin | None, memory: dict[str, int]
) -> tuple[str, ...]:
    """Pick the GPUs that an image knew if they are free, or else the emptiest of their type."""
    if was and {gpu.uuid for gpu in free}.issuperset(was.gpus):
        return was.gpus
    spare = sorted(free, key=lambda gpu: -memory.get(gpu.uuid, gpu.memory))
    if was is None:
        return tuple(gpu.uuid for gpu in spare[:count])
    chips = {gpu.uuid: gpu.chip for gpu in was.host.gpus}
    picked = []
    for uuid in was.gpus:
        picked.append(next((gpu for gpu in spare if gpu.chip == chips.get(uuid)), spare[0]))
        spare.remove(picked[-1])
    return tuple(gpu.uuid for gpu in picked)
