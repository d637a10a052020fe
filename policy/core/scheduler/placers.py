"""Who chooses a job's nodes: decamp, or an outside scheduler such as Slurm."""

from decamp.events.reports import Failure
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node

RANK = "decamp/rank"
"""The label of an allocation whose scheduler has already given it a rank in its gang."""


class Placer:
    """decamp chooses among all the nodes of the fleet."""

    plans_ahead = True
    """The next node can be known before the job stops, so a move can be checked first."""

    def candidates(self, fleet: Fleet, job: Job) -> list[str] | None:
        """List the only nodes that the job may take, or return None for all."""
        return None

    def for_rank(
        self, fleet: Fleet, job: Job, rank: int, among: list[str] | None
    ) -> list[str] | None:
        """Narrow a choice of nodes to those that this rank may take. None stands for all."""
        return among

    def refusal(self, node: Node) -> Failure | None:
        return None

    def why_waiting(self, fleet: Fleet, job: Job) -> str | None:
        """Say why there is no use in searching yet."""
        return None


class ExternalPlacer(Placer):
    """An outside scheduler grants allocations. To move the job is to save it, stop it and wait."""

    plans_ahead = False

    def candidates(self, fleet: Fleet, job: Job) -> list[str]:
        return list(fleet.index.allocations.get(job.name, ()))

    def for_rank(self, fleet: Fleet, job: Job, rank: int, among: list[str] | None) -> list[str]:
        names = self.candidates(fleet, job) if among is None else among
        return [it for it in names if fleet.nodes[it].info.labels.get(RANK, str(rank)) == str(rank)]

    def refusal(self, node: Node) -> Failure | None:
        if node.info.allocation is None:
            message = "the job runs only where a scheduler puts it"
            return Failure(code="not_allocated", message=message)
        return None

    def why_waiting(self, fleet: Fleet, job: Job) -> str | None:
        if sum(name in fleet.index.open for name in self.candidates(fleet, job)) < job.spec.members:
            return "it goes on when its scheduler gives it the next allocation"
        return None


_OURS, _EXTERNAL = Placer(), ExternalPlacer()


def placer_of(job: Job) -> Placer:
    return _EXTERNAL if job.allocated else _OURS
