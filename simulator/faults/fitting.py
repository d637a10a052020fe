"""Works out where a queued job could start, without asking the core's scheduler."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from decamp.events.compatibility import refuse_restore
from decamp.events.model import Image, JobSpec, JobState, NodeInfo
from decamp.policy.core.scheduler.placement import restore_policy
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.intent import StartPlan
from decamp.policy.core.state.job import Job
from decamp.simulator.world import World


class Tenant(NamedTuple):
    """What one job has of one node."""

    job: str
    node: str
    gpus: tuple[str, ...] = ()
    cpus: float = 0.0
    memory: int = 0
    port: int | None = None


def tenant(uid: str, spec: JobSpec, node: str, gpus: tuple[str, ...], memory: int = 0) -> Tenant:
    return Tenant(uid, node, gpus, spec.cpus, max(spec.memory, memory), port_of(spec))


def port_of(spec: JobSpec) -> int | None:
    return spec.server.port if spec.server else None


def kept_ports(world: World) -> list[Tenant]:
    """List the ports that nodes keep for the clients of jobs that were parked there."""
    jobs = world.core.fleet.jobs.values()
    return [Tenant(it.uid, name, port=port_of(it.spec)) for it in jobs for name in it.listeners]


def is_ahead(job: Job, other: Job) -> bool:
    first, second = ((-it.spec.priority, it.submitted, it.uid) for it in (job, other))
    return first < second


def starts(job: Job, plan: StartPlan) -> Sequence[Checkpoint | None]:
    """List what the job may start from, best first."""
    cold = not job.checkpoints or plan.intent.action == "restart" or plan.may_start_cold
    current = [each for each in job.checkpoints if not each.passed_over] or job.checkpoints
    return [None] if cold else [each for each in reversed(current) if not each.fault]


def placements(
    world: World,
    job: Job,
    start: Checkpoint | None,
    tenants: Sequence[Tenant] = (),
    ahead: Sequence[Job] = (),
) -> Iterator[tuple[NodeInfo, ...]]:
    """Yield the nodes that have room beside these tenants, and for these waiting jobs too."""
    infos = [machine.info for machine in world.machines.values()]
    roomy = [info for info in infos if not lacking(world, info, job, tenants, ahead)]
    takers = [
        [info for info in roomy if suits(world, info, job, image, tenants)]
        for image in (start.images if start else [None] * job.spec.members)
    ]
    for chosen in itertools.product(*takers):
        if len({info.host.gpus or info.name for info in chosen}) == len(chosen):
            yield chosen


def is_open(world: World, name: str) -> bool:
    node = world.core.fleet.nodes.get(name)
    if node is None or name not in world.machines or node.absent:
        return False
    current = node.info.incarnation == world.machines[name].info.incarnation
    return current and not (node.conditions or node.cordoned)


def suits(
    world: World, info: NodeInfo, job: Job, image: Image | None, tenants: Sequence[Tenant] = ()
) -> bool:
    """Whether one member may go there, and its image would restore. If in doubt, say no."""
    fleet, plan = world.core.fleet, job.plan
    if plan is None or not is_open(world, info.name):
        return False
    if (policy := restore_policy(fleet, plan.intent)) and plan.origin:
        facts = rule_context.of_job(fleet, job, plan.origin, plan.intent.event)
        if policy.refuse(facts, rule_context.of_node(fleet, fleet.nodes[info.name])):
            return False
    if plan.intent.exclude_origin and plan.leaves(info.name):
        return False
    if (job.state is JobState.PENDING or plan.pinned) and plan.intent.to not in (None, info.name):
        return False
    return any(
        image is None or refuse_restore(image, info.host, uuids) is None
        for uuids in itertools.permutations(_free_gpus(world, info, tenants), job.spec.gpus)
    )


def lacking(
    world: World,
    info: NodeInfo,
    job: Job,
    tenants: Sequence[Tenant] = (),
    ahead: Iterable[Job] = (),
) -> set[str]:
    """Name what a node has too little of for one member, beside tenants and waiting jobs."""
    here = [each for each in tenants if each.node == info.name]
    claims = [job, *(other for other in ahead if _may_be_nominated(world, info, other))]
    ports = [it.port for it in here if it.job != job.uid] + [port_of(it.spec) for it in claims[1:]]
    cpus = sum(it.cpus for it in here) + sum(it.spec.cpus for it in claims)
    memory = sum(it.memory for it in here) + sum(map(_memory, claims))
    # A gang may have a member on each of the executors that share these GPUs.
    twins = sum(it.info.host.gpus == info.host.gpus for it in world.core.fleet.nodes.values())
    gpus = job.spec.gpus + sum(it.spec.gpus * min(it.spec.members, twins) for it in claims[1:])
    short = {
        "GPUs": gpus > len(_free_gpus(world, info, tenants)),
        "CPUs": cpus > (info.cpus or math.inf),
        "memory": memory > (info.memory or math.inf),
        "port": port_of(job.spec) in ports,
    }
    return {name for name in asks_for(job) if short[name]}


def asks_for(job: Job) -> set[str]:
    spec = job.spec
    asked = {"GPUs": spec.gpus, "CPUs": spec.cpus, "memory": _memory(job), "port": port_of(spec)}
    return {name for name, amount in asked.items() if amount}


def _may_be_nominated(world: World, info: NodeInfo, job: Job) -> bool:
    """Whether the node, or one that shares its GPUs, may be nominated. If in doubt, yes."""
    spec, gpus = job.spec, info.host.gpus
    large = [
        each
        for each in (node.info for node in world.core.fleet.nodes.values())
        if len(each.host.gpus) >= spec.gpus
        if spec.cpus <= (each.cpus or math.inf) and spec.memory <= (each.memory or math.inf)
    ]
    near = any(each.name == info.name or (gpus and each.host.gpus == gpus) for each in large)
    return near and len(large) >= spec.members


def _memory(job: Job) -> int:
    return max([job.spec.memory, *(each.memory for each in job.checkpoints)])


def _free_gpus(world: World, info: NodeInfo, tenants: Sequence[Tenant]) -> list[str]:
    taken = {uuid for each in tenants for uuid in each.gpus}
    taken.update(*world.core.fleet.faulty_gpus.values())
    return [gpu.uuid for gpu in info.host.gpus if gpu.uuid not in taken]
