"""Which of the engine's decisions become Events on a pod. Its statuses say the rest."""

from typing import NamedTuple

from decamp.events.api import Decision

_REASONS = {
    "saved": ("Checkpointed", False),
    "save_failed": ("SaveFailed", True),
    "late": ("SaveLate", True),
    "start_failed": ("StartFailed", True),
    "cold_start": ("StartedAfresh", True),
    "remark": ("Remark", False),
}
_HOUR = 3600


class Event(NamedTuple):
    reason: str
    warning: bool
    key: str
    """Decisions with one key make one Event, so what recurs is told once an hour."""


def event_for(decision: Decision) -> Event | None:
    if decision.event not in _REASONS:
        return None
    reason, warning = _REASONS[decision.event]
    hour = int(decision.at.timestamp() // _HOUR)
    return Event(reason, warning, f"{decision.uid} {decision.code} {decision.cause} {hour}")
