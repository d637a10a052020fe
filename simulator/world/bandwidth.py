"""Simulates transfers that share a node's rate and the store's bandwidth fairly.

Transfers with the same rate limit move at the same speed, and form one group (`_Convoy`). A start
or an end therefore updates each group once, however many transfers are under way.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field

from decamp.events.model import NodeInfo
from decamp.simulator.world.clock import Action, Clock, Timer


@dataclass(slots=True)
class _Convoy:
    limit: float
    speed: float = 0.0
    moved: float = 0.0
    """The bytes that a transfer would have moved, had it been here from the start."""
    count: int = 0
    ends: list[tuple[float, int, "Transfer"]] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Transfer:
    link: "Link"
    node: NodeInfo
    then: Action
    left: float
    """The bytes that remained when it last left a group."""
    convoy: _Convoy | None = None
    end: float = 0.0
    place: int = -1
    """The id of its current entry in the group's `ends`. Its other entries are stale."""

    def cancel(self) -> None:
        self.link.drop(self)


class Link:
    def __init__(self, clock: Clock, bandwidth: float | None) -> None:
        self._clock = clock
        self._bandwidth = bandwidth or math.inf
        self._convoys: dict[float, _Convoy] = {}
        self._by_node: dict[str, list[Transfer]] = {}
        self._places = itertools.count()
        self._as_of = clock.now
        self._timer: Timer | None = None

    def start(self, node: NodeInfo, size: float, then: Action) -> Transfer:
        transfer = Transfer(self, node, then, size)
        self._regroup(node, [*self._by_node.get(node.name, ()), transfer])
        return transfer

    def drop(self, transfer: Transfer) -> None:
        others = self._by_node.get(transfer.node.name, ())
        self._regroup(transfer.node, [each for each in others if each is not transfer])

    def _regroup(self, node: NodeInfo, transfers: list[Transfer]) -> None:
        elapsed, self._as_of = self._clock.now - self._as_of, self._clock.now
        for convoy in self._convoys.values():
            convoy.moved += convoy.speed * elapsed
        for transfer in self._by_node.pop(node.name, ()):
            self._leave(transfer)
        for transfer in transfers:
            self._by_node[node.name] = transfers
            self._enter(transfer, node.save_rate * min(node.parallel_saves / len(transfers), 1))
        self._retime()

    def _leave(self, transfer: Transfer) -> None:
        if convoy := transfer.convoy:
            transfer.left, transfer.convoy, transfer.place = transfer.end - convoy.moved, None, -1
            convoy.count -= 1
            if not convoy.count:
                del self._convoys[convoy.limit]

    def _enter(self, transfer: Transfer, limit: float) -> None:
        convoy = transfer.convoy = self._convoys.setdefault(limit, _Convoy(limit))
        convoy.count += 1
        transfer.end, transfer.place = convoy.moved + transfer.left, next(self._places)
        heapq.heappush(convoy.ends, (transfer.end, transfer.place, transfer))

    def _retime(self) -> None:
        """Share the bandwidth max-min fairly, and set a timer for the first transfer to end."""
        if self._timer:
            self._timer.cancel()
        spare, sharers = self._bandwidth, sum(each.count for each in self._convoys.values())
        firsts = []
        for limit, convoy in sorted(self._convoys.items()):
            convoy.speed = min(limit, spare / sharers)
            spare, sharers = spare - convoy.speed * convoy.count, sharers - convoy.count
            while convoy.ends[0][1] != convoy.ends[0][2].place:
                heapq.heappop(convoy.ends)
            end, place, transfer = convoy.ends[0]
            firsts.append(((end - convoy.moved) / convoy.speed, place, transfer))
        if firsts:
            seconds, _, first = min(firsts)
            self._timer = self._clock.after(seconds, lambda: self._finish(first))

    def _finish(self, transfer: Transfer) -> None:
        self.drop(transfer)
        transfer.then()
