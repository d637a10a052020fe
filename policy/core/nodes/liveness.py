"""When a silent node's jobs may be started elsewhere, if a rule asks for that at all."""

import bisect

from decamp.events.values import Instant
from decamp.policy.core.state import Intent, Job, Node, Run, lease_records
from decamp.policy.core.state.fleet import Fleet

MISSED_HEARTBEATS = 4

_OVERDUE_HEARTBEATS = 2
_AT_ONCE = 60.0
_MUCH_OF_THE_FLEET = 1 / 3
_LOOK_AGAIN = 15.0
_CLOCK_DRIFT = 1.01
_TIME_TO_FREEZE = 2.0


def lease_outlasted(job: Job, renewed: Instant) -> Instant:
    """By when a leased job is frozen, if no renewal counts from later than this."""
    if job.spec.lease is None:
        return 0.0
    return renewed + job.spec.lease * _CLOCK_DRIFT + _TIME_TO_FREEZE


def lease_ends(fleet: Fleet, job: Job, node: Node) -> Instant:
    return lease_outlasted(job, fleet.pulses[node.name].heard)


def hush(fleet: Fleet, job: Job, until: Instant) -> None:
    """A copy may live that our records lack. Until then, no other starts or has a lease renewed."""
    until = max(until, lease_outlasted(job, fleet.now))
    if until > max(job.hush_until, fleet.now):
        job.hush_until = until
        fleet.touch(job)


def all_heard_by(fleet: Fleet, node: Node) -> Instant:
    return fleet.now + MISSED_HEARTBEATS * node.info.heartbeat


def among(fleet: Fleet, run: Run) -> list[str]:
    """The silent nodes on which it has a member."""
    return [each.node for each in run.members if fleet.nodes[each.node].silent and not each.gone]


def note(fleet: Fleet, node: Node) -> None:
    """Keep count of the silences that neither a reclaim nor the end of an allocation explains."""
    if (was := fleet.silences.pop(node.name, None)) is not None:
        del fleet.onsets[bisect.bisect_left(fleet.onsets, was)]
        if not node.silent:
            fleet.pulses[node.name].last_silence = was, all_heard_by(fleet, node)
    if node.silent and _unexplained(node):
        since = fleet.silences[node.name] = node.conditions["node.silent"].since
        bisect.insort(fleet.onsets, since)
    fleet.near_onsets = None


def holding(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """When much of the fleet falls silent at once, the fault is likelier to be the network's."""
    since = fleet.silences.get(run.node_for(intent)) if intent.fence else None
    if since is None or lease_records.has_expired(fleet, job, run.node_for(intent)):
        return None
    together = _count_around(fleet.onsets, since)
    heard = sum(map(len, fleet.index.reaching.values()))
    too_many = max(_MUCH_OF_THE_FLEET * (together + heard), 1)
    if together <= too_many and together + _count_around(_near_onsets(fleet), since) <= too_many:
        return None
    fleet.wake(job, fleet.now + _LOOK_AGAIN)
    return (
        "much of the fleet fell silent at once, so the network is suspect; "
        "use `decamp node fence` on nodes that are really gone"
    )


def _near_onsets(fleet: Fleet) -> list[Instant]:
    """Of the nodes that are about to be found silent, or have only just come back.

    Heartbeats are staggered. So a partition begins, and ends, for one node after another.
    """
    if fleet.near_onsets is None or fleet.near_onsets[0] != fleet.now:
        onsets = []
        for name, node in fleet.nodes.items():
            pulse, beat = fleet.pulses[name], node.info.heartbeat
            overdue = fleet.now > pulse.heard + _OVERDUE_HEARTBEATS * beat
            onset, counts_until = pulse.last_silence
            if (overdue or fleet.now < counts_until) and not node.silent and _unexplained(node):
                onsets.append(pulse.heard + MISSED_HEARTBEATS * beat if overdue else onset)
        fleet.near_onsets = fleet.now, sorted(onsets)
    return fleet.near_onsets[1]


def _count_around(onsets: list[Instant], since: Instant) -> int:
    return bisect.bisect(onsets, since + _AT_ONCE) - bisect.bisect_left(onsets, since - _AT_ONCE)


def _unexplained(node: Node) -> bool:
    reclaimed = any(each.kind == "spot.reclaim" for each in node.conditions.values())
    return node.lost_at is None and not reclaimed and node.info.allocation is None
