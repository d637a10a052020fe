"""The releases of each framework that the adapters are tested with."""

from __future__ import annotations

import re
from typing import NamedTuple

TESTED = {
    "Trainer": ((4, 47), (5, 27)),
    "Lightning": ((2, 2), (2, 6)),
    "accelerate": ((1, 1), (1, 16)),
}
"""The oldest and the newest, both of which .ci/run installs."""


class Framework(NamedTuple):
    name: str
    version: str

    def __str__(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def release(self) -> tuple[int, ...]:
        return tuple(int(each) for each in re.findall(r"\d+", self.version)[:2])

    @property
    def is_usable(self) -> bool:
        """A newer minor release is tried, since these seldom change how training is resumed."""
        if self.name not in TESTED:
            return True
        oldest, newest = TESTED[self.name]
        return oldest <= self.release < (newest[0] + 1,)

    @property
    def warning(self) -> str:
        if self.name not in TESTED:
            return ""
        oldest, newest = TESTED[self.name]
        if oldest <= self.release <= newest:
            return ""
        tested = " to ".join(f"{major}.{minor}" for major, minor in (oldest, newest))
        outcome = "is used all the same" if self.is_usable else "is off, so the job cannot use it"
        return f"{self} is untested: the adapter knows {tested}, and {outcome}"
