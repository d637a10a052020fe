"""Where a job can run, and why not elsewhere. It reserves nothing: callers do."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

from decamp.events.compatibility import refuse_job, refuse_restore
from decamp.events.model import Gpu, Image, Method, Origin
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.nodes import conditions
from decamp.policy.core.scheduler import ports
from decamp.policy.core.scheduler.request import NAMED_UP_TO, PlacementRequest, PlacementResult
from decamp.policy.core.state import Assignment, Intent, Job, Node, Run, facts
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import offered
from decamp.rules import Restore

_ENOUGH_CHOICES = 16
_MOST_IN_A_HURRY = 64


def rehearsal(fleet: Fleet, job: Job, run: Run, intent: Intent, method: Method) -> PlacementRequest:
    """What a running job will need once it is saved."""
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
    origin = facts.of_node(fleet, fleet.nodes[run.node_for(intent)])
    return PlacementRequest(
        job, intent, images, origin, intent.to, intent.at or [run.node], run.nodes
    )


def _sees_own_gpus_only(fleet: Fleet, job: Job, run: Run, rank: int) -> bool:
    """As the member's images say. Without any, assume that its node has hidden the other cards."""
    ours = (image for each in job.checkpoints for image in each.images)
    images = [image for image in ours if image.origin.epoch == run.epoch]
    if run.source and run.source.method == "criu":
        images += run.source.images
    member = run.members[rank]
    said = (image.origin.own_gpus_only for image in images if image.rank == rank)
    return next(said, fleet.nodes[member.node].info.host.can_isolate(member.gpus))


def restore_policy(fleet: Fleet, intent: Intent) -> Restore | None:
    """Looked up afresh each time, so that editing a rule frees the jobs that wait on it."""
    rule = fleet.rules.get(intent.rule) if intent.rule else None
    return rule.restore if rule else None


def search(fleet: Fleet, wish: PlacementRequest) -> PlacementResult:
    """The best seats for all of a job's members, or none."""
    found, count = PlacementResult(), wish.job.spec.members
    tried: set[str] = set()
    most = 0
    while True:
        seating = _Seating(fleet, wish, found, tried)
        if seating.fill():
            found.seats = [seating.seats[rank] for rank in range(count)]
            for seat in found.seats:
                found.refusals.pop(seat.node, None)
            return found
        most = max(most, len(seating.seats))
        if wish.images or not seating.seats:
            break
        tried.update(fleet.nodes[seat.node].info.host.store for seat in seating.seats.values())
    if count > 1:
        found.shortfall = f"it needs {count} nodes at once, and {most} would do"
    return found


def fits(
    fleet: Fleet, wish: PlacementRequest, name: str, image: Image | None, found: PlacementResult
) -> bool:
    """Whether one member could go there."""
    return _best_seat(fleet, wish, image, [name], [], found) is not None


class _Seating:
    """Gives each rank a node of its own, and all of them nodes of one store."""

    def __init__(
        self, fleet: Fleet, wish: PlacementRequest, found: PlacementResult, barred: set[str]
    ) -> None:
        self.seats: dict[int, Assignment] = {}
        self._fleet, self._wish, self._found, self._barred = fleet, wish, found, barred

    def fill(self) -> bool:
        wish = self._wish
        policy = restore_policy(self._fleet, wish.intent)
        # Members that nothing drives away stay, unless a rule has its own idea of what is best.
        stay = wish.intent.at and not (policy and policy.has_preferences)
        staying = [name if stay and name not in wish.intent.at else "" for name in wish.former]
        for rank, name in enumerate(wish.first or staying):
            if name in self._fleet.nodes and (seat := self._find(rank, [name])):
                self.seats[rank] = seat
        ranks = range(wish.job.spec.members)
        return all(rank in self.seats or self._seat(rank, set()) for rank in ranks)

    def _seat(self, rank: int, asked: set[int]) -> bool:
        """If no free node fits its image, another rank may be able to give up one that does."""
        if seat := self._find(rank, None):
            self.seats[rank] = seat
            return True
        for other in list(self.seats) if self._wish.images and self._has_spare() else ():
            if other not in asked:
                theirs = self.seats.pop(other)
                if seat := self._find(rank, [theirs.node]):
                    asked.update((rank, other))
                    self.seats[rank] = seat
                    if self._seat(other, asked):
                        return True
                    del self.seats[rank]
                self.seats[other] = theirs
        return False

    def _has_spare(self) -> bool:
        """Whether any node is left over, whatever images it could restore."""
        taken = list(self.seats.values())
        return bool(
            taken and _best_seat(self._fleet, self._wish, None, None, taken, PlacementResult())
        )

    def _find(self, rank: int, among: list[str] | None) -> Assignment | None:
        fleet, wish = self._fleet, self._wish
        if wish.to and rank == 0:
            among = [wish.to] if wish.to in (fleet.nodes if among is None else among) else []
        elif wish.to and among == [wish.to]:
            return None
        image, taken = wish.ranks[rank], list(self.seats.values())
        return _best_seat(fleet, wish, image, among, taken, self._found, self._barred)


def has_free_card(fleet: Fleet, node: Node) -> bool:
    return fleet.index.free_cards[node.name] > 0


def _best_seat(
    fleet: Fleet,
    wish: PlacementRequest,
    image: Image | None,
    among: Sequence[str] | None,
    taken: list[Assignment],
    found: PlacementResult,
    barred: Container[str] = (),
) -> Assignment | None:
    policy = restore_policy(fleet, wish.intent)
    known = None
    if policy and wish.origin and (policy.require_text or policy.has_preferences):
        known = facts.about(fleet, wish.job, wish.origin, wish.intent.event)
    if among is None and wish.job.allocated:
        among = list(fleet.index.allocations.get(wish.job.name, ()))
    sampling = among is None and len(fleet.nodes) > NAMED_UP_TO
    names: Iterable[str] = fleet.nodes if among is None else among
    top_score = sum(max(weight, 0.0) for _, weight in policy.prefer) if policy and known else 0.0
    if sampling:
        names = _best_first(fleet, wish, _likely(fleet, wish))

    ranked = []
    seated = {seat.node for seat in taken}
    for asked, name in enumerate(name for name in names if name not in seated):
        if wish.hurried and asked == _MOST_IN_A_HURRY:
            return None
        node = fleet.nodes[name]
        if node.info.host.store in barred:
            continue
        cards = _refusal(fleet, wish, node, taken) or _cards(fleet, wish, node, image, taken)
        if isinstance(cards, Failure):
            found.refusals[name] = cards
            continue
        score = 0.0
        if policy and known:
            target = facts.of_node(fleet, node)
            if why := policy.refuse(known, target):
                found.refusals[name] = Failure(code="require", message=why)
                continue
            score = policy.score(known, target)
        ranked.append((-score, _rank(fleet, wish, node), name, cards))
        if sampling and score >= top_score:
            break
    else:
        if sampling:
            found.unasked = len(fleet.nodes) - len(seated.union(found.refusals)) - len(ranked)
    if not ranked:
        return None
    *_, name, cards = min(ranked)
    fleet.index.open.move_to_end(name)  # The next sample then starts elsewhere.
    return Assignment(name, cards)


def _best_first(fleet: Fleet, wish: PlacementRequest, names: Iterator[str]) -> Iterator[str]:
    """Sorts a few at a time. To rank a node is much quicker than to check that it fits."""
    while few := list(itertools.islice(names, _ENOUGH_CHOICES)):
        yield from sorted(few, key=lambda name: _rank(fleet, wish, fleet.nodes[name]))


def _likely(fleet: Fleet, wish: PlacementRequest) -> Iterator[str]:
    index, job = fleet.index, wish.job
    if wish.patient or not job.spec.gpus:
        yield from index.open
        return
    own = {name: None for card in _own_cards(job) for name in index.sharing.get(card, ())}
    yield from own
    full = []
    try:
        for name in index.roomy:
            if not has_free_card(fleet, fleet.nodes[name]):
                full.append(name)
            elif name not in own:
                yield name
    finally:
        for name in full:
            del index.roomy[name]


def _rank(fleet: Fleet, wish: PlacementRequest, node: Node) -> tuple[bool, bool, int, int]:
    """Lowest is best: away from trouble, then the tightest fit, so that large gaps stay whole."""
    return (
        node.name in wish.former or (wish.origin is not None and wish.origin.name == node.name),
        bool(node.conditions),
        fleet.index.free_cards[node.name],
        len(fleet.index.jobs_at.get(node.name, ())),
    )


def _refusal(
    fleet: Fleet, wish: PlacementRequest, node: Node, taken: list[Assignment]
) -> Failure | None:
    if closed := conditions.closed(fleet, node):
        return Failure(code=closed[0], message=closed[1])
    if node.name in wish.shun:
        return Failure(code="leaving", message="it is the node that the job is leaving")
    for attempt in wish.attempts:
        if attempt.node == node.name and attempt.until > fleet.now:
            return attempt.failure
    if wish.job.allocated and node.info.allocation is None:
        return Failure(code="not_allocated", message="the job runs only where a scheduler puts it")
    if taken and fleet.nodes[taken[0].node].info.host.store != node.info.host.store:
        return Failure(code="other_store", message="it uses another store than the other members")
    refusal = refuse_job(wish.job.spec, node.info)
    return refusal if refusal or wish.patient else ports.refuse_port(fleet, wish.job, node, taken)


def _cards(
    fleet: Fleet, wish: PlacementRequest, node: Node, image: Image | None, taken: list[Assignment]
) -> tuple[str, ...] | Failure:
    gpus, count = offered(node.info), wish.job.spec.gpus
    if len(gpus) < count:
        message = f"it has {len(gpus) or 'no'} GPUs; the job needs {count}"
        return Failure(code="too_few_gpus", message=message)
    own = {gpu.uuid for gpu in gpus} if wish.patient else _own_cards(wish.job)
    memory = {
        card: free for card, free in fleet.pulses[node.name].gpu_free.items() if card not in own
    }
    unusable = {card for seat in taken for card in seat.gpus}
    unusable.update(card for cards in fleet.faulty_gpus.values() for card in cards)
    free = [
        gpu
        for gpu in gpus
        if (gpu.uuid in own or gpu.uuid not in fleet.index.holder) and gpu.uuid not in unusable
    ]
    was = image.origin if image and image.method == "criu" else None
    # A node that could never take the job should say that, rather than that it is busy.
    choice = _pick(free if len(free) >= count else list(gpus), count, was, memory)
    failure = image and refuse_restore(image, node.info.host, choice, gpu_free=memory)
    if len(free) < count and (not failure or failure.kind is FailureKind.TRANSIENT):
        message = f"{len(free)} of its {len(gpus)} GPUs are free; the job needs {count}"
        return Failure(code="gpus_busy", message=message, kind=FailureKind.TRANSIENT)
    return failure or choice


def _pick(
    free: list[Gpu], count: int, was: Origin | None, memory: dict[str, int]
) -> tuple[str, ...]:
    """The very cards that an image knew if they are free, or else the emptiest of their type."""
    if was and {gpu.uuid for gpu in free}.issuperset(was.gpus):
        return was.gpus
    spare = sorted(free, key=lambda gpu: -memory.get(gpu.uuid, gpu.memory))
    if was is None:
        return tuple(gpu.uuid for gpu in spare[:count])
    chips = {gpu.uuid: gpu.chip for gpu in was.host.gpus}
    picked = []
    for card in was.gpus:
        picked.append(next((gpu for gpu in spare if gpu.chip == chips.get(card)), spare[0]))
        spare.remove(picked[-1])
    return tuple(gpu.uuid for gpu in picked)


def _own_cards(job: Job) -> dict[str, None]:
    """Those it may reserve although it holds them: the cards it is leaving, or is bound for."""
    seats: list[Assignment] = [*(job.run.members if job.run else ()), *job.berth]
    return {card: None for seat in seats for card in seat.gpus}
