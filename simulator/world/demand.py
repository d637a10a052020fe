"""What users ask of a job: whether it is busy, and the clients that connect to its port."""

from dataclasses import dataclass, field

from decamp.events.values import Instant


@dataclass(slots=True, eq=False)
class Client:
    """One connection to a job's port. It waits until it is served or refused."""

    connected: Instant
    node: str | None = None
    """The node whose listener has accepted it, if it did not reach the job itself."""
    served: Instant | None = None
    refused: bool = False


@dataclass(slots=True)
class Demand:
    """It belongs to the job and not to a copy, since it goes on while the job is suspended."""

    gpu_utilization: int
    """In percent, while the job is busy."""
    idle_since: Instant | None = None
    """None while the job is busy."""
    waiting: list[Client] = field(default_factory=list)

    def serve(self, now: Instant) -> None:
        """Answer the clients that wait. That is activity, so an idle job's idle time restarts."""
        if self.waiting and self.idle_since is not None:
            self.idle_since = now
        for client in self.waiting:
            client.served = now
        self.waiting = []

    def refuse(self, node: str | None) -> None:
        """Drop the clients that wait at this node's listener or, with None, at the job itself."""
        for client in self.waiting:
            client.refused = client.node == node
        self.waiting = [client for client in self.waiting if not client.refused]
