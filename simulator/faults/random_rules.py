"""Generates random rule files from fragments that together cover the whole rule language."""

from functools import lru_cache

from decamp.rules import RuleSet, parse_rules
from decamp.simulator.faults.rng import Rng

_SAME_ZONE = "require: \"target.labels['zone'] == node.labels['zone']\""
_IMPATIENT = "on: node.silent, do: recover"
_RULES = (
    "on: [spot.reclaim, job.preempt], when: job.priority < 10, do: ignore",
    f"on: spot.reclaim, do: migrate, restore: {{{_SAME_ZONE}, wait: 1m, otherwise: cold_start}}",
    "on: spot.reclaim, when: job.priority > 50, do: suspend",
    "on: spot.rebalance, do: migrate, restore: {prefer: [{when: target.capacity != 'spot'}]}",
    "on: job.preempt, do: suspend",
    "on: node.maintenance, before: 1m, do: migrate",
    "on: node.drain, when: job.checkpoints > 0, do: recover",
    "on: driver.upgrade, do: migrate, method: application",
    "on: gpu.fault, when: event.xid == 79, do: restart",
    _IMPATIENT,
    "on: node.silent, for: 40s, when: node.capacity == 'spot', do: recover",
    "on: node.lost, do: recover, restore: {wait: 2m, otherwise: fail}",
    "on: job.failed, when: job.restarts < 5, do: recover",
    "on: job.failed, when: \"job.labels['team'] == 'a'\", do: restart",
    "on: custom.*, do: checkpoint",
    "on: custom.*, for: 20s, do: migrate",
    "on: custom.*, do: restart",
)
_CALL = "call: {url: 'https://receiver.invalid/'}"
_BLOCKING = (
    "on: job.blocking, do: yield",
    "on: job.blocking, do: yield",
    "on: job.blocking, when: job.priority < 50, for: 30s, do: yield",
    f"on: job.blocking, when: event.waiting_priority > job.priority + 20, do: yield, {_CALL}",
    "on: job.blocking, when: job.priority < 10, do: suspend",
    "on: job.blocking, when: job.priority < 10, do: recover",
)
_PARKING = (
    "while: \"job.idle_time > duration('30s')\", do: suspend",
    "while: \"job.port > 0 && job.idle_time > duration('10s')\", do: suspend",
)
_ON_STATE = (
    "while: job.priority > 50, do: ignore",
    "while: \"node.capacity == 'on-demand'\", for: 20s, do: migrate, "
    "restore: {require: \"target.capacity == 'spot'\"}",
    "while: node.price > 2.0, do: migrate",
    "while: job.priority < 30, do: checkpoint",
    "while: \"job.run_time > duration('20s')\", do: checkpoint",
    "while: \"job.suspended_by != 'hand'\", for: 1m, do: resume",
    # These contradict the others, or each other.
    "while: 'true', do: resume",
    "while: job.priority == 50, for: 15s, do: suspend",
    "while: \"node.capacity == 'spot'\", do: migrate",
    "while: \"job.run_time > duration('40s')\", do: migrate",
    "while: job.priority == 20, for: 30s, do: restart",
    f"while: \"job.wait_time > duration('1m')\", {_CALL}",
    f"on: job.waiting, {_CALL}",
    f"on: [job.ended, rescue.failed], {_CALL}",
)
_INTERVALS = ("auto", "20s", "45s", "90s")
_BUSY_INTERVALS = ("auto", "90s", "4m")
"""These are longer, since the saves of many jobs would take most of a seed's time."""
_BUDGETS = (
    "{}",
    "{moves_at_once: 1, min_run_time: 1m}",
    "{moves_at_once: 50%, breaker: {moves: 2, within: 5m, rest: 3m}}",
)
_RETENTION = ("{}", "{keep_last: 1}", "{keep_last: 2, max_age: 2m}")
_BOOKS = 256
"""The number of distinct rule files of each kind. Seeds share them, because parsing one is slow."""


def draw(rng: Rng) -> tuple[str, RuleSet]:
    return _book(rng.randrange(_BOOKS // 2) * 2 + rng.impatient, busy=rng.busy)


@lru_cache(2 * _BOOKS)
def _book(number: int, *, busy: bool) -> tuple[str, RuleSet]:
    rng = Rng(number)
    rules = rng.sample(_RULES, rng.randint(0, 7))
    rules[:0] = [_IMPATIENT] * (number % 2)
    if busy:
        rules += rng.sample(_BLOCKING, rng.choice((0, 1, 1, 2, 2)))
        rules += rng.sample(_ON_STATE, rng.randint(0, 6))
        rules += rng.sample(_PARKING, rng.randint(0, 1))
    rules.append(f"every: {rng.choice(_BUSY_INTERVALS if busy else _INTERVALS)}, do: checkpoint")
    lines = [
        "rules:",
        *(f"  - {{name: r{index}, {rule}}}" for index, rule in enumerate(rules)),
        f"budgets: {rng.choice(_BUDGETS)}",
        f"retention: {rng.choice(_RETENTION)}",
    ]
    text = "\n".join(lines)
    return text, parse_rules(text)
