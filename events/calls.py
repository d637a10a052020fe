"""Calls: what a rule tells a webhook. Their JSON is a public contract."""

from decamp.events.api import Need
from decamp.events.model import JobState
from decamp.events.values import Instant, Model

MAX_WAITING_CALLS = 10_000
"""For each rule, so that a receiver that is down costs no other receiver its calls."""


class CallData(Model):
    """The `data` of the CloudEvent that a webhook receives."""

    rule: str
    """The rule that made the call."""
    job: str
    uid: str
    """The job's, since names are reused."""
    state: JobState
    node: str | None
    """Where the job is, or last was."""
    reason: str
    """What the rule saw as `event.reason`."""
    message: str
    """A sentence for people."""
    priority: int
    labels: dict[str, str]
    owner: int
    """The uid of the job's user."""
    exit_code: int | None = None
    need: Need | None = None
    """The hardware that the job waits for, if it does."""


class Call(Model):
    """One entry of the outbox. The receiver's address stays in the rules, as it may be secret."""

    id: str
    """The same for every attempt to deliver it."""
    kind: str
    """The kind of event, or `while`."""
    at: Instant
    data: CallData
