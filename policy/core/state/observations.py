"""What this leader has heard for itself. None of it is journalled, so a successor starts anew."""

from collections import Counter
from dataclasses import dataclass, field

from decamp.events.api import JobOutcome
from decamp.events.commands import Listener
from decamp.events.pods import WaitingPod
from decamp.events.reports import Failure, ListenerState
from decamp.events.values import Instant


@dataclass(slots=True)
class NodeLiveness:
    """What heartbeats have told of a node."""

    heard: Instant
    skew: float = 0.0
    gpu_free: dict[str, int] = field(default_factory=dict)
    refusals: dict[tuple[str, int], tuple[Failure, ...]] = field(default_factory=dict)
    """What stands in the way of a dump there, by job and epoch."""
    warnings: dict[tuple[str, int], tuple[str, ...]] = field(default_factory=dict)
    offline_saves_sent: Instant = 0.0
    listeners_sent: tuple[Listener, ...] | None = None
    listeners: dict[str, ListenerState] = field(default_factory=dict)
    """By job, as its last heartbeat gave them."""
    pods: dict[str, WaitingPod] = field(default_factory=dict)
    """By UID, the pods that its last heartbeat said are ready for a run."""
    last_silence: tuple[Instant, Instant] = (0.0, 0.0)
    """When it began, and until when it counts for the partition guard although it is over."""
    duplicate: str = ""
    """The incarnation of another executor that claims the node's name."""
    other: str = ""
    """The incarnation of the latest heartbeat under this name, if that was not the node's own."""


@dataclass(slots=True)
class LeaseWatch:
    """What has been read of a lease."""

    heard: Instant
    """The engine's last renewal counts from no later than this."""
    renewal: str | None = None
    since: Instant = 0.0
    """When that renewal was first reported."""
    renewing: bool = False
    expired: bool = False
    revoking: bool = False
    revoked: bool = False
    next_check: Instant = 0.0


@dataclass(slots=True)
class RescanProgress:
    """A `checkpoints rescan` under way."""

    awaited: set[str]
    """The stores and jobs that have yet to be reported on."""
    results: list[JobOutcome] = field(default_factory=list)


@dataclass(slots=True)
class RejectCounts:
    """How many of each sender's messages were malformed or refused."""

    counts: Counter[str] = field(default_factory=Counter)
    until: Instant = 0.0
    unpublished: Counter[str] = field(default_factory=Counter)


@dataclass(slots=True)
class Silences:
    """The nodes that are silent for no known reason, for the partition guard to count."""

    since: dict[str, Instant] = field(default_factory=dict)
    onsets: list[Instant] = field(default_factory=list)
    """The same times, in order."""
    near_onsets: tuple[Instant, list[Instant]] | None = None
    """A cache of the onsets of nodes that are nearly or were lately silent, and its time."""
