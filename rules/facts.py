"""What conditions can see. Instants are seconds since the epoch, and durations are seconds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from decamp.events import xids


@dataclass(slots=True)
class EventFacts:
    kind: str
    id: str = ""
    since: float = 0.0
    deadline: float | None = None
    reason: str = ""
    xid: int = 0
    gpu: str = ""
    driver: str = ""
    exit_code: int = 0
    labels: Mapping[str, str] = field(default_factory=dict)
    waiting_job: str = ""
    waiting_priority: int = 0
    """These two are set for `job.blocking`."""

    @property
    def xid_action(self) -> str:
        return xids.action(self.xid) if self.kind == "gpu.fault" else ""


@dataclass(slots=True)
class JobFacts:
    name: str
    priority: int = 50
    labels: Mapping[str, str] = field(default_factory=dict)
    gpus: int = 0
    members: int = 1
    owner: int = 0
    method: str = "auto"
    saves_itself: bool = False
    size: int = 0
    restarts: int = 0
    checkpoints: int = 0
    run_time: float = 0.0
    work_at_risk: float = 0.0
    lease_expired: bool = False
    """Its copy on the silent node is frozen or dead."""
    state: str = "running"
    cpus: float = 0.0
    memory: int = 0
    port: int = 0
    idle_time: float = 0.0
    gpu_utilization: int = 0
    wait_time: float = 0.0
    suspended_by: str = ""
    is_pod: bool = False


@dataclass(slots=True)
class NodeFacts:
    name: str
    capacity: str = "on-demand"
    pool: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    gpus: int = 0
    gpu_type: str = ""
    driver: str = ""
    reclaimed: bool = False
    """The deadline of a `spot.reclaim` has passed."""
    price: float = 0.0


@dataclass(slots=True)
class Facts:
    now: float
    job: JobFacts
    node: NodeFacts
    event: EventFacts | None = None
