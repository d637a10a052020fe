"""Who chooses a job's nodes: decamp, an outside scheduler such as Slurm, or Kubernetes."""

from decamp.events.pods import WaitingPod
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
    knows_nodes = True
    """The nodes that the job could go to are in the fleet before it goes there."""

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

    plans_ahead = knows_nodes = False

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


class PodPlacer(Placer):
    """Kubernetes places the job's pod. A search says only where the job could go on."""

    plans_ahead = False


def ready_pod(fleet: Fleet, job: Job) -> WaitingPod | None:
    """Return the job's next pod as its node sees it, once a run can begin there."""
    pod = job.next_pod
    if not (pod and (node := fleet.nodes.get(pod.node or ""))) or node.absent:
        return None
    ready = fleet.liveness[node.name].pods.get(pod.uid)
    return ready if ready and ready.attempt == pod.attempt else None


_OURS, _EXTERNAL, _PODS = Placer(), ExternalPlacer(), PodPlacer()


def placer_of(job: Job) -> Placer:
    return _PODS if job.spec.pod else _EXTERNAL if job.allocated else _OURS
