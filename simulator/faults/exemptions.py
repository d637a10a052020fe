"""The known exceptions to the checks. Each is counted, so that an increase is noticed."""

from collections import Counter
from enum import StrEnum


class Exemption(StrEnum):
    FALSE_LOSS = "two copies computed, since a node that was alive had been declared lost"
    LOST_RECORDS = "a job's checkpoints and stops went unchecked, since its records were lost"
    STALE_PRUNE = "a checkpoint was deleted on an order that the journal had lost"
    LEFT_IN_STORE = "an image that nobody awaited stayed in the store"
    SHARED_GPU = "a GPU was used by a copy that had been given up, and by another job"
    OVERCOMMITTED = "a node was overcommitted, beside a copy that was given up or forgotten"
    UNKNOWN_COPY = "a job's only copy was left alone, since the journal and its executor were lost"
    UNKNOWN_SHUTDOWN = "an exit with 0 was a success, since no notice of the shutdown stood"


class Exemptions:
    def __init__(self) -> None:
        self._granted: set[tuple[Exemption, str]] = set()

    def grant(self, kind: Exemption, job: str) -> None:
        self._granted.add((kind, job))

    def count(self) -> Counter[Exemption]:
        """Count the jobs that needed each exemption."""
        return Counter(kind for kind, _ in self._granted)
