"""Where a command's time went."""

import time
from typing import Any


class Stopwatch:
    def __init__(self) -> None:
        self.laps: dict[str, float] = {}
        """Seconds by name, in order. They add up to the time until the last one ended."""
        self.remark = ""
        """Remarks for the job's owner, such as why the command was slow."""
        self._began = self._last = time.monotonic()

    def lap(self, name: str) -> None:
        """Name what has been done since the last lap."""
        now = time.monotonic()
        self.laps[name] = round(self.laps.get(name, 0.0) + now - self._last, 4)
        self._last = now

    def read(self) -> dict[str, Any]:
        """Return the times and the remark as `MemberStatus` fields."""
        seconds = time.monotonic() - self._began
        return {"seconds": seconds, "laps": dict(self.laps), "remark": self.remark}
