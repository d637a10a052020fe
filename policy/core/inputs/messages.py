"""What the core can be told, besides requests, reports and heartbeats."""

from dataclasses import dataclass

from decamp.events.api import Request
from decamp.events.model import Owner
from decamp.events.notices import Notice
from decamp.events.reports import Heartbeat, Report
from decamp.rules import RuleSet


@dataclass(frozen=True, slots=True)
class Noticed:
    """A notice, with what the bus knows of its delivery."""

    notice: Notice
    ticket: str
    """The same whenever this one message is delivered again."""
    sender: str = ""
    from_node: bool = False
    """The server vouches that the sender is a node, even one that has never registered."""


@dataclass(frozen=True, slots=True)
class Bound:
    """A request from an operator who may act only as one Unix user."""

    request: Request
    owner: Owner


@dataclass(frozen=True, slots=True)
class Unreadable:
    """A message that could not be parsed as the type that its subject implies."""

    what: str
    cause: str
    ticket: str
    sender: str = ""


@dataclass(frozen=True, slots=True)
class Listening:
    """The caller has just started or reconnected, so the nodes are not to blame for silence."""


@dataclass(frozen=True, slots=True)
class Reloaded:
    """The rule files have changed, and these are the new rules."""

    rules: RuleSet


@dataclass(frozen=True, slots=True)
class ReloadFailed:
    """The rule files have changed, and have mistakes."""

    cause: str


@dataclass(frozen=True, slots=True)
class CallAttempted:
    """An attempt to deliver a call has ended."""

    id: str
    error: str = ""
    """Empty if the receiver has taken the call. It is shown to users, so it holds no secret."""


Input = (
    Noticed
    | Bound
    | Unreadable
    | Listening
    | Reloaded
    | ReloadFailed
    | CallAttempted
    | Request
    | Report
    | Heartbeat
)
