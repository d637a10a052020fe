"""Searches for nodes that can take a job, and ranks them. It reserves nothing."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

from decamp.events.model import Image, Method, Origin
from decamp.events.reports import Failure
from decamp.policy.core.scheduler import feasibility, room
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.scheduler.request import NAMED_UP_TO, PlacementRequest, PlacementResult
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Assignment, Run
from decamp.rules import Restore

_ENOUGH_CHOICES = 16
_MOST_IF_BOUNDED = 64


def request_for_running(
    fleet: Fleet, job: Job, run: Run, intent: Intent, method: Method
) -> PlacementRequest:
    """Describe what a running job will need once it is saved."""
    images = [
        Image(
            job=job.uid,
            checkpoint=0,
            rank=rank,
            method=method,
            digest="",
            size=0,
            stored=0,
            final=True,
            origin=Origin(
                host=fleet.nodes[member.node].info.host,
                gpus=member.gpus,
                own_gpus_only=_sees_own_gpus_only(fleet, job, run, rank),
                gpu_bytes=member.gpu_bytes,
            ),
        )
        for rank, member in enumerate(run.members)
    ]
    origin = rule_context.of_node(fleet, fleet.nodes[run.node_for(intent)])
    # What the library does not carry goes to the GPU through the host's memory.
    by_driver = (it.gpu_bytes - it.block_bytes if method == "criu" else 0 for it in run.members)
    memory = max(it.memory + max(more, 0) for it, more in zip(run.members, by_driver, strict=True))
    return PlacementRequest(
        job, intent, images, origin, intent.to, intent.at or [run.node], run.nodes, memory=memory
    )


def _sees_own_gpus_only(fleet: Fleet, job: Job, run: Run, rank: int) -> bool:
    """Take it from the member's images, or else assume that its node hides the other GPUs."""
    ours = (image for each in job.checkpoints for image in each.images)
    images = [image for image in ours if image.origin.epoch == run.epoch]
    if run.source and run.source.method == "criu":
        images += run.source.images
    member = run.members[rank]
    said = (image.origin.own_gpus_only for image in images if image.rank == rank)
    return next(said, fleet.nodes[member.node].info.host.can_isolate(member.gpus))


def restore_policy(fleet: Fleet, intent: Intent) -> Restore | None:
    """Look up the rule's `restore` afresh, so that an edit frees the jobs that wait on it."""
    rule = fleet.rules.get(intent.rule) if intent.rule and not intent.anywhere else None
    return rule.restore if rule else None


def search(fleet: Fleet, request: PlacementRequest) -> PlacementResult:
    """Find the best nodes for all of a job's members, or none."""
    found, count = PlacementResult(), request.job.spec.members
    tried: set[str] = set()
    while True:
        attempt = _Search(fleet, request, found, tried)
        if attempt.fill():
            found.assignments = [attempt.assignments[rank] for rank in range(count)]
            for place in found.assignments:
                found.refusals.pop(place.node, None)
            return found
        if len(attempt.assignments) > len(found.partial):
            found.partial = [place.node for place in attempt.assignments.values()]
        if request.images or not attempt.assignments:
            break
        tried.update(fleet.nodes[place.node].store for place in attempt.assignments.values())
    if count > 1:
        found.shortfall = f"it needs {count} nodes at once, and {len(found.partial)} would do"
    return found


def fits(
    fleet: Fleet, request: PlacementRequest, name: str, image: Image | None, found: PlacementResult
) -> bool:
    """Whether one member could go there."""
    return _best_node(fleet, request, image, [name], [], found) is not None


def can_restore(
    fleet: Fleet, job: Job, checkpoint: Checkpoint, node: str, found: PlacementResult
) -> bool:
    """Whether the node could restore all the images, if it had GPUs free."""
    request = PlacementRequest(job, Intent("recover", "manual"), checkpoint.images)
    request.ignore_usage, request.memory = True, checkpoint.memory
    return all(fits(fleet, request, node, image, found) for image in checkpoint.images)


class _Search:
    """Gives each rank a node of its own, and all of them nodes of one store."""

    def __init__(
        self, fleet: Fleet, request: PlacementRequest, found: PlacementResult, barred: set[str]
    ) -> None:
        self.assignments: dict[int, Assignment] = {}
        self._fleet, self._request, self._found, self._barred = fleet, request, found, barred

    def fill(self) -> bool:
        request = self._request
        policy = restore_policy(self._fleet, request.intent)
        # Members that nothing drives away stay, unless a rule has its own idea of what is best.
        stay = request.intent.at and not (policy and policy.has_preferences)
        staying = [
            name if stay and name not in request.intent.at else "" for name in request.former
        ]
        for rank, name in enumerate(request.preferred or staying):
            if name in self._fleet.nodes and (place := self._find(rank, [name])):
                self.assignments[rank] = place
        ranks = range(request.job.spec.members)
        return all(rank in self.assignments or self._assign(rank, set()) for rank in ranks)

    def _assign(self, rank: int, asked: set[int]) -> bool:
        """Find a rank a node. If no free one fits its image, another rank may give up one that
        does.
        """
        if place := self._find(rank, None):
            self.assignments[rank] = place
            return True
        for other in list(self.assignments) if self._request.images and self._has_spare() else ():
            if other not in asked:
                theirs = self.assignments.pop(other)
                if place := self._find(rank, [theirs.node]):
                    asked.update((rank, other))
                    self.assignments[rank] = place
                    if self._assign(other, asked):
                        return True
                    del self.assignments[rank]
                self.assignments[other] = theirs
        return False

    def _has_spare(self) -> bool:
        """Whether any node is left over, whatever images it could restore."""
        taken = list(self.assignments.values())
        return bool(
            taken and _best_node(self._fleet, self._request, None, None, taken, PlacementResult())
        )

    def _find(self, rank: int, among: list[str] | None) -> Assignment | None:
        fleet, request = self._fleet, self._request
        if request.to and rank == 0:
            among = [request.to] if request.to in (fleet.nodes if among is None else among) else []
        elif request.to and among == [request.to]:
            return None
        among = placer_of(request.job).for_rank(fleet, request.job, rank, among)
        image, taken = request.ranks[rank], list(self.assignments.values())
        return _best_node(fleet, request, image, among, taken, self._found, self._barred)


def has_free_gpu(fleet: Fleet, node: Node) -> bool:
    return fleet.index.free_gpus[node.name] > 0


def _best_node(
    fleet: Fleet,
    request: PlacementRequest,
    image: Image | None,
    among: Sequence[str] | None,
    taken: list[Assignment],
    found: PlacementResult,
    barred: Container[str] = (),
) -> Assignment | None:
    policy = restore_policy(fleet, request.intent)
    facts = None
    if policy and request.origin and (policy.require_text or policy.has_preferences):
        facts = rule_context.of_job(fleet, request.job, request.origin, request.intent.event)
    if among is None:
        among = request.among
    if among is None:
        among = placer_of(request.job).candidates(fleet, request.job)
    sampling = among is None and len(fleet.nodes) > NAMED_UP_TO
    names: Iterable[str] = fleet.nodes if among is None else among
    top_score = sum(max(weight, 0.0) for _, weight in policy.prefer) if policy and facts else 0.0
    if sampling:
        names = _best_first(fleet, request, _few_busy(fleet, request, _likely(fleet, request)))

    ranked = []
    used = {place.node for place in taken}
    for asked, name in enumerate(name for name in names if name not in used):
        if request.bounded and asked == _MOST_IF_BOUNDED:
            if request.veto:  # It is asked again and again, and should then see other nodes.
                _send_to_back(fleet, found.refusals)
            return None
        node = fleet.nodes[name]
        if node.store in barred:
            continue
        gpus = feasibility.refusal(fleet, request, node, taken) or feasibility.choose_gpus(
            fleet, request, node, image, taken
        )
        if request.veto and not isinstance(gpus, Failure):
            gpus = request.veto(node) or gpus
        if isinstance(gpus, Failure):
            found.refusals[name] = gpus
            continue
        score = 0.0
        if policy and facts:
            target = rule_context.of_node(fleet, node)
            if why := policy.refuse(facts, target):
                found.refusals[name] = Failure(code="require", message=why)
                continue
            score = policy.score(facts, target)
        ranked.append((-score, _sort_key(fleet, request, node), name, gpus))
        if sampling and score >= top_score:
            break
    else:
        if sampling:
            found.unasked = len(fleet.nodes) - len(used.union(found.refusals)) - len(ranked)
    if not ranked:
        return None
    *_, name, gpus = min(ranked)
    fleet.index.open.move_to_end(name)  # The next sample then starts elsewhere.
    return Assignment(name, gpus, memory=request.memory)


def _send_to_back(fleet: Fleet, names: Iterable[str]) -> None:
    for name in names:
        for nodes in (fleet.index.open, fleet.index.with_room):
            if name in nodes:
                nodes.move_to_end(name)


def _best_first(fleet: Fleet, request: PlacementRequest, names: Iterator[str]) -> Iterator[str]:
    """Sort a few nodes at a time, since ranking is much quicker than checking that one fits."""
    while few := list(itertools.islice(names, _ENOUGH_CHOICES)):
        yield from sorted(few, key=lambda name: _sort_key(fleet, request, fleet.nodes[name]))


def _few_busy(fleet: Fleet, request: PlacementRequest, names: Iterator[str]) -> Iterator[str]:
    """Leave out the nodes that plainly lack room, except a few to nominate and to give reasons."""
    job, need = request.job, request.need
    if request.ignore_usage or request.without:
        yield from names
        return
    own = {name for it in job.assignments for name in room.sharing(fleet, fleet.nodes[it.node])}
    wanted = max(_ENOUGH_CHOICES, 2 * job.spec.members)
    for name in names:
        if name in own or not room.plainly_lacks(fleet, fleet.nodes[name], need):
            yield name
        elif wanted:
            wanted -= 1
            yield name


def _likely(fleet: Fleet, request: PlacementRequest) -> Iterator[str]:
    index, job = fleet.index, request.job
    if request.ignore_usage or not job.spec.gpus:
        yield from index.open
        return
    own = {name: None for gpu in room.own_gpus(job) for name in index.sharing.get(gpu, ())}
    yield from own
    full = []
    try:
        for name in index.with_room:
            if not has_free_gpu(fleet, fleet.nodes[name]):
                full.append(name)
            elif name not in own:
                yield name
    finally:
        for name in full:
            del index.with_room[name]


def _sort_key(fleet: Fleet, request: PlacementRequest, node: Node) -> tuple[bool, bool, int, int]:
    """Rank a node, lowest first: away from trouble, then the tightest fit, to keep gaps large."""
    return (
        node.name in request.former
        or (request.origin is not None and request.origin.name == node.name),
        bool(node.conditions),
        fleet.index.free_gpus[node.name],
        len(fleet.index.jobs_at.get(node.name, ())),
    )
