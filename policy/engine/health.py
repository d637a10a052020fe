"""Tracks whether this engine is ready, as a leader or as a standby."""

import time
from typing import Literal

from decamp.policy.engine.quarantine import Quarantine

_STALLED_AFTER = 10.0
_STEADY_AFTER = 10.0


class Health:
    def __init__(self) -> None:
        self.role: Literal["starting", "standby", "leader"] = "starting"
        self.outage = ""
        """Why this engine cannot lead although no other does."""
        self.last_turn = 0.0
        self.quarantine = Quarantine()

    def stand_by(self) -> None:
        self.role, self.outage = "standby", ""

    def lead(self) -> None:
        self.role, self.outage, self.last_turn = "leader", "", time.time()

    def trouble(self) -> str | None:
        """Return why this engine is not ready, or None if it is."""
        if self.outage:
            return f"it cannot lead: {self.outage}"
        if self.role == "starting":
            return "it is starting"
        if time.monotonic() < self.quarantine.last + _STEADY_AFTER:
            kinds = ", ".join(sorted({kind for kind, _ in self.quarantine.subjects}))
            aside = f", and has set aside: {kinds}" if kinds else ""
            return f"it has just tripped a fault of its own{aside}; its log has more"
        if self.role == "leader" and time.time() > self.last_turn + _STALLED_AFTER:
            return "it leads, but NATS does not take its writes"
        return None
