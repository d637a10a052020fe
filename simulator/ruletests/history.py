"""Counts what has been done to a job, from the decisions about it."""

from collections import Counter
from collections.abc import Iterable

from decamp.events.api import Decision
from decamp.policy.core.intents import blocking


def count(history: Iterable[Decision]) -> Counter[str]:
    """Count by the key that expects it. A yield or a move that was called off does not count."""
    counts: Counter[str] = Counter()
    running, suspended, node = False, False, None
    for each in history:
        if each.event == "saved":
            counts["saves"] += 1
        elif each.event == "running":
            counts["resumes"] += suspended
            counts["moves"] += node not in (None, each.node)
            running, suspended, node = True, False, each.node
        elif each.event in ("waiting", "placed", "suspended"):
            counts["yields"] += running and each.cause == blocking.KIND
            counts["suspensions"] += each.event == "suspended" and not suspended
            running, suspended = False, suspended or each.event == "suspended"
    return counts
