"""A node, the notices that stand on it, and what has been learnt of its kind."""

from dataclasses import dataclass, field

from decamp.events.model import NodeInfo
from decamp.events.values import Instant

SPOT_NOTICE = 120.0


@dataclass(slots=True)
class Condition:
    """All the notices that say the same thing about a node, or about a job on it."""

    kind: str
    since: Instant
    round: Instant
    """When it was last announced afresh. What is done once, is done once a round."""
    notices: dict[str, Instant | None]
    """Each notice's id and deadline."""
    job: str | None = None
    runs: dict[str, int] | None = None
    """The jobs and epochs that it is still about. None if it is about the machine, and stands."""
    manual: bool = False
    everywhere: bool = False
    """It named a job and no node, so it is about all of a gang's."""
    reason: str = ""
    xid: int = 0
    gpu: str = ""
    driver: str = ""
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def deadline(self) -> Instant | None:
        return min((each for each in self.notices.values() if each is not None), default=None)


@dataclass(slots=True)
class Rate:
    """The bytes and seconds of recent saves, summed."""

    size: float = 0.0
    seconds: float = 0.0


@dataclass(slots=True)
class Node:
    info: NodeInfo
    registered_at: Instant
    conditions: dict[str, Condition] = field(default_factory=dict)
    cordoned: bool = False
    lost_at: Instant | None = None
    lost_why: str = ""
    rate: Rate = field(default_factory=Rate)
    past_incarnations: list[str] = field(default_factory=list)
    """Its last few incarnations, whose messages may still be on their way."""
    crashes: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The jobs that have lately failed here, with the GPUs that they held."""
    vacated: bool = False
    """It is an allocation, and its job has left it."""

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def silent(self) -> bool:
        return "node.silent" in self.conditions

    @property
    def absent(self) -> bool:
        return self.silent or self.lost_at is not None

    @property
    def pool(self) -> str:
        info = self.info
        chip = info.host.gpus[0].chip if info.host.gpus else "cpu"
        return info.pool or f"{info.capacity}/{chip}"

    @property
    def store(self) -> str:
        return self.info.host.store

    @property
    def under_reclaim(self) -> bool:
        return any(each.kind == "spot.reclaim" for each in self.conditions.values())

    @property
    def notice_window(self) -> float | None:
        """How much warning it gets before it is taken away."""
        if self.info.notice is None and self.info.capacity == "spot":
            return SPOT_NOTICE
        return self.info.notice

    def taken_at(self, condition: Condition) -> Instant:
        """The deadline of a reclaim or a preemption. Some, such as a taint, come without one."""
        return condition.deadline or condition.since + (self.notice_window or SPOT_NOTICE)


@dataclass(slots=True)
class Pool:
    """What has been seen of a kind of node, with older experience fading."""

    at: Instant
    running: int = 0
    exposure: float = 0.0
    """Seconds for which jobs have run there."""
    losses: float = 0.0
    """Runs that ended without time to save."""
    rates: dict[str, Rate] = field(default_factory=dict)
    """By store."""
