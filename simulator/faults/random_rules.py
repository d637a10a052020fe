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
_INTERVALS = ("auto", "20s", "45s", "90s")
_BUDGETS = (
    "{}",
    "{moves_at_once: 1, min_run_time: 1m}",
    "{moves_at_once: 50%, breaker: {moves: 2, within: 5m, rest: 3m}}",
)
_RETENTION = ("{}", "{keep_last: 1}", "{keep_last: 2, max_age: 2m}")
_BOOKS = 256
"""The number of distinct rule files. Seeds share them, because parsing one is slow."""


def draw(rng: Rng) -> tuple[str, RuleSet]:
    return _book(rng.randrange(_BOOKS // 2) * 2 + rng.impatient)


@lru_cache(_BOOKS)
def _book(number: int) -> tuple[str, RuleSet]:
    rng = Rng(number)
    rules = rng.sample(_RULES, rng.randint(0, 7))
    rules[:0] = [_IMPATIENT] * (number % 2)
    rules.append(f"every: {rng.choice(_INTERVALS)}, do: checkpoint")
    lines = [
        "rules:",
        *(f"  - {{name: r{index}, {rule}}}" for index, rule in enumerate(rules)),
        f"budgets: {rng.choice(_BUDGETS)}",
        f"retention: {rng.choice(_RETENTION)}",
    ]
    text = "\n".join(lines)
    return text, parse_rules(text)
