"""What the leader and its followers tell each other. All tasks run the same release."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from decamp.allocation.task import TaskState
from decamp.events.commands import Command
from decamp.events.reports import Heartbeat, Report
from decamp.events.values import Model, Name, Uid


class Join(Model):
    type: Literal["join"] = "join"
    rank: int
    node: Name


class Update(Model):
    """A task's state, with the report that has changed it, so that the two never disagree."""

    type: Literal["update"] = "update"
    state: TaskState
    report: Annotated[Report, Field(discriminator="type")] | None = None


class Beat(Model):
    type: Literal["beat"] = "beat"
    beat: Heartbeat


class Signalled(Model):
    type: Literal["signalled"] = "signalled"
    number: int


class Ping(Model):
    type: Literal["ping"] = "ping"
    uptime: float


class Left(Model):
    """The job's processes in this task are gone."""

    type: Literal["left"] = "left"


class Begin(Model):
    """The leader holds the job's lock."""

    type: Literal["begin"] = "begin"
    uid: Uid
    lease: float | None


class Forward(Model):
    type: Literal["forward"] = "forward"
    command: Annotated[Command, Field(discriminator="type")]


class Pong(Model):
    type: Literal["pong"] = "pong"
    renewed: float | None
    """The follower's uptime by which the leader had last renewed the lock's lease, if any."""


class WatchJob(Model):
    type: Literal["watch_job"] = "watch_job"


class PassSigterm(Model):
    type: Literal["pass_sigterm"] = "pass_sigterm"
    grace: float


class End(Model):
    """Stop the job, answer with `Left`, and exit with this status once the link closes."""

    type: Literal["end"] = "end"
    code: int


ToLeader = Join | Update | Beat | Signalled | Ping | Left
ToFollower = Begin | Forward | Pong | WatchJob | PassSigterm | End
TO_LEADER: TypeAdapter[ToLeader] = TypeAdapter(Annotated[ToLeader, Field(discriminator="type")])
TO_FOLLOWER: TypeAdapter[ToFollower] = TypeAdapter(
    Annotated[ToFollower, Field(discriminator="type")]
)
