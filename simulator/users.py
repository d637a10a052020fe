"""The users of notebooks in a replay, who leave them idle and come back to them."""

from functools import partial

from decamp.events.api import JobRequest
from decamp.events.model import JobState
from decamp.events.values import Instant
from decamp.simulator.sharing import Sharing
from decamp.simulator.world import Client, World

_RETRY = 10.0


class User:
    """Connects until it is served. It resumes by hand a job for which nothing listens."""

    def __init__(self, world: World, uid: str, sharing: Sharing) -> None:
        self._world, self._uid, self._sharing = world, uid, sharing
        self._since: Instant | None = None
        """When it came back, while it has not been served."""
        self._client: Client | None = None

    def leave(self) -> None:
        self.stop_waiting()
        self._world.make_idle(self._uid)

    def come_back(self) -> None:
        self._world.make_busy(self._uid)
        self._since, self._client = self._world.clock.now, None
        self._try(self._since)

    def stop_waiting(self) -> None:
        """Record the wait. One that is not over counts as far as it has come."""
        if self._since is not None:
            served = self._client.served if self._client else None
            self._sharing.user_waits.append((served or self._world.clock.now) - self._since)
        self._since = None

    def _try(self, since: Instant) -> None:
        world, job = self._world, self._world.core.fleet.jobs.get(self._uid)
        if job is None or job.ended:
            self._since = None
            return
        if since != self._since:
            return
        if self._client is None or self._client.refused:
            self._client = world.connect(self._uid)
            if self._client.refused and job.state is JobState.SUSPENDED:
                self._sharing.resumed_by_hand += 1
                world.request(JobRequest, verb="resume", job=job.name)
        if self._client.served is None:
            world.clock.after(_RETRY, partial(self._try, since))
        else:
            self.stop_waiting()
