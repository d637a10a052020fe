"""Chooses jobs by name, label and state."""

from collections.abc import Iterable, Mapping
from typing import Self

from pydantic import Field

from decamp.api.arguments import build, name_of
from decamp.client import Client
from decamp.events.api import Answer, JobStatus, Query
from decamp.events.model import JobState
from decamp.events.values import Labels, Model

Names = str | Iterable[str]


class Selection(Model):
    """The jobs that have one of the names, all of the labels, and one of the states."""

    names: tuple[str, ...] | None = None
    """Names or UIDs. None is any job, and an empty tuple is no job."""
    labels: Labels = Field(default_factory=dict)
    states: tuple[JobState, ...] = ()

    @classmethod
    def of(
        cls, names: Names | None, labels: Mapping[str, str] | None, states: Names | None
    ) -> Self:
        """Read a method's arguments. An empty filter is refused, since it would match every job."""
        chosen = build(
            cls,
            names=None if names is None else [name_of("job", it) for it in _several(names)],
            labels=labels,
            states=None if states is None else _several(states),
        )
        for kind, given in (("labels", labels), ("states", states)):
            if given is not None and not getattr(chosen, kind):
                raise ValueError(f"{kind} is empty; give at least one, or leave it out")
        return chosen

    @property
    def is_everything(self) -> bool:
        return self.names is None and not (self.labels or self.states)

    @property
    def sole_name(self) -> str | None:
        """The name, if one name is all that was given."""
        if self.names is None or len(self.names) != 1 or self.labels or self.states:
            return None
        return self.names[0]

    def matches(self, job: JobStatus) -> bool:
        in_state = not self.states or job.state in self.states
        return in_state and self.labels.items() <= job.labels.items()

    async def status(self, client: Client) -> Answer:
        """The whole status, or only the matching jobs if anything narrows it."""
        if self.is_everything:
            return await client.status()
        return Answer(jobs=tuple(await self.find(client)))

    async def find(self, client: Client) -> list[JobStatus]:
        """List the matching jobs. A name that no job has raises `NotFound`."""
        if self.names is None:
            query = Query(about="status", labels=self.labels, states=self.states)
            jobs = list((await client.query(query)).jobs)
        else:
            jobs = [await client.job(name) for name in self.names]
        # An older engine ignores the labels and states, and answers with every job.
        return list({job.uid: job for job in jobs if self.matches(job)}.values())


def _several(given: Names) -> list[str]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
