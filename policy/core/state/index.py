"""Lookups derived from the state, so that no input needs a scan of the whole fleet.

Dictionaries with None values serve as sets throughout the core: their order is repeatable.
"""

from collections import OrderedDict, defaultdict
from typing import NamedTuple

from decamp.events.model import Gpu, JobSpec, JobState, NodeInfo
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.resources import Resources, asked_by
from decamp.policy.core.state.store_task import DrillTask


class _Footprint(NamedTuple):
    gpus: tuple[str, ...] = ()
    nodes: tuple[str, ...] = ()
    places: tuple[str, ...] = ()
    """The node of each of its assignments and listeners."""


def machine(info: NodeInfo) -> str:
    """Identify a node's machine. Executors that share a kernel and an address share its ports."""
    return f"{info.boot_id} {info.address}"


def bandwidth_group(info: NodeInfo) -> str:
    """Name what the node's saves compete for: the store's bandwidth, or the node's own."""
    return f"store {info.host.store}" if info.store_bandwidth else f"node {info.name}"


def offered(info: NodeInfo) -> tuple[Gpu, ...]:
    """The GPUs that jobs may be given."""
    gpus, uuids = info.host.gpus, info.offered_gpus
    return gpus if uuids is None else tuple(gpu for gpu in gpus if gpu.uuid in uuids)


def node_port(spec: JobSpec) -> int | None:
    """The port that a job takes on its node. One with addresses of its own takes none."""
    return spec.server.port if spec.server and not spec.addresses else None


def hosts(spec: JobSpec) -> tuple[str, ...]:
    return spec.addresses and tuple(address.partition("/")[0] for address in spec.addresses)


class Index:
    def __init__(self) -> None:
        self.named: dict[str, str] = {}
        """The UID of the newest job of each name."""
        self.holder: dict[str, str] = {}
        """The job for which each GPU is reserved."""
        self.free_gpus: dict[str, int] = {}
        """How many of each node's GPUs are not reserved."""
        self.asked: dict[str, Resources] = {}
        """What the jobs on each node have asked for. They may have more than that, never less."""
        self.jobs_at: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs that are on a node, bound for it, or on their way from it."""
        self.placed: set[str] = set()
        self.by_priority: dict[int, OrderedDict[str, None]] = defaultdict(OrderedDict)
        """The jobs that are placed."""
        self.blocking: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs that are to make room for each waiting one."""
        self.listening: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs whose port each node keeps."""
        self.moving: set[str] = set()
        """Jobs in the middle of a voluntary move."""
        self.instances: dict[str, str] = {}
        self.sharing: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The nodes that see each GPU: several, if executors share a machine."""
        self.reaching: defaultdict[str, OrderedDict[str, None]] = defaultdict(OrderedDict)
        """The nodes in touch with us that reach each store."""
        self.with_feature: dict[tuple[str, str], OrderedDict[str, None]] = defaultdict(OrderedDict)
        """By store and feature, the nodes whose executors have it."""
        self.open: OrderedDict[str, None] = OrderedDict()
        """The nodes that take jobs."""
        self.with_room: OrderedDict[str, None] = OrderedDict()
        """Those of them that may have a free GPU."""
        self.machines: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self.allocations: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The nodes that a scheduler has given to each job name."""
        self.addresses: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs that have each address, and have not ended or may still have a process."""
        self.replicas: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs that may yet start from one of each job's checkpoints."""
        self.drilling: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs that have a drill under way on each node."""
        self.pod_groups: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The jobs of each group of pods that have not ended, or still have a pod."""
        self.pod_jobs: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The one job that each pod belongs to."""
        self._groups: dict[str, list[str]] = {}
        self._pods: dict[str, list[str]] = {}
        self._drills: dict[str, list[str]] = {}
        self._blocked: dict[str, list[str]] = {}
        self._listeners: dict[str, list[str]] = {}
        self._shares: dict[str, dict[str, Resources]] = {}
        self._sources: dict[str, str] = {}
        self._footprints: dict[str, _Footprint] = {}

    def update(self, job: Job) -> tuple[list[str], list[str]]:
        """Follow a change to a job. Returns the GPUs and the nodes that it has let go."""
        uid, run, plan = job.uid, job.run, job.plan
        # A gang is between two runs until its last members have stopped.
        under_way = run or job.state is JobState.RESTORING
        intent = (run and (run.checking or run.intent)) or (under_way and plan and plan.intent)
        self._follow_placement(job)
        (self.moving.add if intent and intent.voluntary else self.moving.discard)(uid)
        _follow(self.drilling, self._drills, uid, [task.node for task in job.tasks(DrillTask)])
        _follow(self.listening, self._listeners, uid, job.listeners)
        _follow(
            self.blocking, self._blocked, uid, [run.blocking.job] if run and run.blocking else []
        )
        if job.spec.pod:
            self.follow_pods(job)

        places = job.assignments
        for address in hosts(job.spec):
            self.addresses[address][uid] = None
            if job.ended and not places:
                _remove(self.addresses, address, uid)
        origin = list(plan.left) if plan else []
        gpus = tuple([gpu for place in places for gpu in place.gpus])
        nodes = tuple([place.node for place in places] + origin)
        held = (*nodes[: len(places)], *job.listeners)
        if self._footprints.get(uid) == (gpus, nodes, held):
            return [], []
        self._follow_shares(job)
        now, was = _Footprint(gpus, nodes, held), self._footprints.pop(uid, _Footprint())
        if nodes or held:
            self._footprints[uid] = now
        for node in was.nodes:
            if node not in now.nodes:
                _remove(self.jobs_at, node, uid)
        for node in now.nodes:
            self.jobs_at[node][uid] = None
        for gpu in now.gpus:
            if gpu not in self.holder:
                self._count(gpu, -1)
            self.holder[gpu] = uid
        freed = [gpu for gpu in dict.fromkeys(was.gpus) if gpu not in now.gpus]
        for gpu in freed:
            if self.holder.get(gpu) == uid:
                del self.holder[gpu]
                self._count(gpu, +1)
        left = list(was.places)
        for node in held:
            if node in left:
                left.remove(node)
        return freed, left

    def follow_pods(self, job: Job) -> None:
        pods, group = [pod.uid for pod in job.pods if pod.listed], job.spec.pod
        _follow(self.pod_jobs, self._pods, job.uid, pods)
        groups = [group.id] if group and (pods or not job.ended) else []
        _follow(self.pod_groups, self._groups, job.uid, groups)

    def follow_warm_source(self, job: Job) -> str | None:
        """Follow a change to a replica, and return the job whose checkpoint it no longer needs."""
        if job.warm_source:
            self._sources[job.uid] = job.warm_source.job
            self.replicas[job.warm_source.job][job.uid] = None
        elif source_job := self._sources.pop(job.uid, None):
            _remove(self.replicas, source_job, job.uid)
            return source_job
        return None

    def add_node(self, info: NodeInfo) -> None:
        if info.instance_id:
            self.instances[info.instance_id] = info.name
        if info.allocation:
            self.allocations[info.allocation][info.name] = None
        for feature in info.features:
            self.with_feature[info.host.store, feature][info.name] = None
        self.machines[machine(info)][info.name] = None
        for gpu in offered(info):
            self.sharing[gpu.uuid][info.name] = None
        self.free_gpus[info.name] = len({gpu.uuid for gpu in offered(info)}.difference(self.holder))

    def remove_node(self, info: NodeInfo) -> None:
        if info.instance_id and self.instances.get(info.instance_id) == info.name:
            del self.instances[info.instance_id]
        for gpu in info.host.gpus:
            _remove(self.sharing, gpu.uuid, info.name)
        self.reaching[info.host.store].pop(info.name, None)
        for feature in info.features:
            self.with_feature[info.host.store, feature].pop(info.name, None)
        _remove(self.allocations, info.allocation or "", info.name)
        _remove(self.machines, machine(info), info.name)
        self.close(info.name)
        self.free_gpus.pop(info.name, None)

    def close(self, name: str) -> None:
        self.open.pop(name, None)
        self.with_room.pop(name, None)

    def _follow_placement(self, job: Job) -> None:
        uid, priority = job.uid, job.spec.priority
        if job.run and uid not in self.placed:
            self.placed.add(uid)
            self.by_priority[priority][uid] = None
        elif not job.run and uid in self.placed:
            self.placed.remove(uid)
            del self.by_priority[priority][uid]
            if not self.by_priority[priority]:
                del self.by_priority[priority]

    def _follow_shares(self, job: Job) -> None:
        for name, share in self._shares.pop(job.uid, {}).items():
            if any(rest := self.asked.pop(name).minus(share)):
                self.asked[name] = rest
        share = asked_by(job.spec)._replace(gpus=0)
        if any(share) and job.assignments:
            self._shares[job.uid] = {place.node: share for place in job.assignments}
            for name in self._shares[job.uid]:
                self.asked[name] = self.asked.get(name, Resources()).plus(share)

    def _count(self, gpu: str, change: int) -> None:
        for name in self.sharing.get(gpu, ()):
            self.free_gpus[name] += change


def _follow(
    groups: dict[str, dict[str, None]], known: dict[str, list[str]], uid: str, names: list[str]
) -> None:
    """Put a job in just these groups. `known` says which each job is in."""
    if names != known.get(uid, []):
        for name in known.pop(uid, ()):
            _remove(groups, name, uid)
        for name in names:
            groups[name][uid] = None
            known.setdefault(uid, []).append(name)


def _remove(groups: dict[str, dict[str, None]], group: str, member: str) -> None:
    members = groups.get(group, {})
    members.pop(member, None)
    if not members:
        groups.pop(group, None)
