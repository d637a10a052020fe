"""The input and the output of a search for nodes."""

from collections import Counter
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

from decamp.events.api import Reason
from decamp.events.model import Image
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.state.intent import FailedStart, Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.resources import Resources, asked_by
from decamp.policy.core.state.run import Assignment
from decamp.rules import NodeFacts

NAMED_UP_TO = 48
"""In a larger fleet, only nodes that may have room are asked, and refusals are summed."""


@dataclass(slots=True)
class PlacementRequest:
    """What a job needs of its next node."""

    job: Job
    intent: Intent
    images: Sequence[Image] = ()
    """To restore, one for each member. None for a start from nothing."""
    origin: NodeFacts | None = None
    to: str | None = None
    """The only node for its first member."""
    excluded: Sequence[str] = ()
    former: Sequence[str] = ()
    """Where each member was."""
    preferred: Sequence[str] = ()
    """The node to try first for each member."""
    attempts: Sequence[FailedStart] = ()
    bounded: bool = False
    """Something waits on the search, and finding no node is better than searching long."""
    ignore_usage: bool = False
    """Ask where it could run if other jobs were not there."""
    without: Container[str] = ()
    """Ask where it could run if these jobs were not there."""
    among: Sequence[str] | None = None
    """The only nodes to ask."""
    memory: int = 0
    """What each member is known to need, whatever it has asked for."""
    gpus: tuple[str, ...] | None = None
    """Those that the kubelet has given to the job's pod, on the node `to`."""
    veto: Callable[[Node], Failure | None] | None = None

    @property
    def need(self) -> Resources:
        return asked_by(self.job.spec, self.memory)

    @property
    def ranks(self) -> Sequence[Image | None]:
        """What each member starts from."""
        return self.images or [None] * self.job.spec.members


@dataclass(slots=True)
class PlacementResult:
    assignments: list[Assignment] = field(default_factory=list)
    refusals: dict[str, Failure] = field(default_factory=dict)
    unasked: int = 0
    """Nodes of a large fleet that were full or closed."""
    shortfall: str = ""
    """For a gang, how many of its members found a node."""
    partial: list[str] = field(default_factory=list)
    """The nodes that those members found."""

    @property
    def hopeful(self) -> bool:
        """Whether waiting may be all that it takes."""
        transient = any(each.kind is FailureKind.TRANSIENT for each in self.refusals.values())
        return transient or self.unasked > 0

    @property
    def reasons(self) -> list[Reason]:
        if len(self.refusals) <= NAMED_UP_TO and not self.unasked:
            return [
                Reason(about=name, code=each.code, message=each.message)
                for name, each in sorted(self.refusals.items())
            ]
        examples = {each.code: f"{name}: {each.message}" for name, each in self.refusals.items()}
        counts = Counter(each.code for each in self.refusals.values())
        summed = [(count, code, f"such as {examples[code]}") for code, count in counts.items()]
        if self.unasked:
            summed.append((self.unasked, "unavailable", "full, under notice, cordoned or gone"))
        return [
            Reason(about=f"{count} node{'s' * (count != 1)}", code=code, message=message)
            for count, code, message in sorted(summed, reverse=True)
        ]

    @property
    def summary(self) -> str:
        alike: dict[str, list[str]] = {}
        for reason in self.reasons:
            alike.setdefault(reason.message, []).append(reason.about)
        told = [f"{_few(names, ', ')}: {message}" for message, names in alike.items()]
        told[:0] = filter(None, [self.shortfall])
        return _few(told, "; ") or "no node has joined the fleet"


def _few(texts: list[str], between: str) -> str:
    return between.join(texts if len(texts) <= 4 else [*texts[:3], f"and {len(texts) - 3} more"])
