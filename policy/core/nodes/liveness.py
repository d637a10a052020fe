"""Decides when a silent node's jobs may be started elsewhere, if a rule asks for that at all."""

import bisect

from decamp.events.values import Instant
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run

MISSED_HEARTBEATS = 4

_OVERDUE_HEARTBEATS = 2
_AT_ONCE = 60.0
_MUCH_OF_THE_FLEET = 1 / 3
_POLL = 15.0
_CLOCK_DRIFT = 1.01
_TIME_TO_FREEZE = 2.0


def lease_outlasted(job: Job, renewed: Instant) -> Instant:
    """Say by when a job with `--lease` is frozen, if its last renewal was at this time."""
    if job.spec.lease is None:
        return 0.0
    return renewed + job.spec.lease * _CLOCK_DRIFT + _TIME_TO_FREEZE


def lease_ends(fleet: Fleet, job: Job, node: Node) -> Instant:
    return lease_outlasted(job, fleet.liveness[node.name].heard)


def block_start(fleet: Fleet, job: Job, until: Instant) -> None:
    """Start no copy and renew no lease for a while, since a copy may live that the records lack."""
    until = max(until, lease_outlasted(job, fleet.now))
    if until > max(job.start_blocked_until, fleet.now):
        job.start_blocked_until = until
        fleet.update(job)


def all_heard_by(fleet: Fleet, node: Node) -> Instant:
    return fleet.now + MISSED_HEARTBEATS * node.info.heartbeat


def silent_nodes(fleet: Fleet, run: Run) -> list[str]:
    """List the silent nodes on which a run has a member."""
    return [each.node for each in run.members if fleet.nodes[each.node].silent and not each.gone]


def track_silence(fleet: Fleet, node: Node) -> None:
    """Keep count of the silences that neither a reclaim nor the end of an allocation explains."""
    if (was := fleet.silences.since.pop(node.name, None)) is not None:
        del fleet.silences.onsets[bisect.bisect_left(fleet.silences.onsets, was)]
        if not node.silent:
            fleet.liveness[node.name].last_silence = was, all_heard_by(fleet, node)
    if node.silent and _unexplained(node):
        since = fleet.silences.since[node.name] = node.conditions["node.silent"].since
        bisect.insort(fleet.silences.onsets, since)
    fleet.silences.near_onsets = None


def why_held(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Hold a fence while much of the fleet is silent, since the network is the likely fault."""
    since = fleet.silences.since.get(run.node_for(intent)) if intent.fence else None
    if since is None or lease_records.has_expired(fleet, job, run.node_for(intent)):
        return None
    together = _count_around(fleet.silences.onsets, since)
    heard = sum(map(len, fleet.index.reaching.values()))
    too_many = max(_MUCH_OF_THE_FLEET * (together + heard), 1)
    if together <= too_many and together + _count_around(_near_onsets(fleet), since) <= too_many:
        return None
    fleet.wake(job, fleet.now + _POLL)
    return (
        "much of the fleet fell silent at once, so the network is suspect; "
        "use `decamp node fence` on nodes that are really gone"
    )


def _near_onsets(fleet: Fleet) -> list[Instant]:
    """List the onsets of nodes that are about to be found silent, or have only just come back.

    Heartbeats are staggered, so a partition begins and ends for one node after another.
    """
    if fleet.silences.near_onsets is None or fleet.silences.near_onsets[0] != fleet.now:
        onsets = []
        for name, node in fleet.nodes.items():
            observed, beat = fleet.liveness[name], node.info.heartbeat
            overdue = fleet.now > observed.heard + _OVERDUE_HEARTBEATS * beat
            onset, counts_until = observed.last_silence
            if (overdue or fleet.now < counts_until) and not node.silent and _unexplained(node):
                onsets.append(observed.heard + MISSED_HEARTBEATS * beat if overdue else onset)
        fleet.silences.near_onsets = fleet.now, sorted(onsets)
    return fleet.silences.near_onsets[1]


def _count_around(onsets: list[Instant], since: Instant) -> int:
    return bisect.bisect(onsets, since + _AT_ONCE) - bisect.bisect_left(onsets, since - _AT_ONCE)


def _unexplained(node: Node) -> bool:
    return node.lost_at is None and not node.under_reclaim and node.info.allocation is None
