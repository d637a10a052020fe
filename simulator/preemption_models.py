"""Other ways to treat a job that blocks a more urgent one, as variants of the rules under test."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from decamp.events.values import format_duration
from decamp.policy.core.intents import blocking
from decamp.rules import Rule, RuleSet
from decamp.rules.schema import Action

NO_PREEMPTION = "no preemption"
KILL_AND_RESTART = "kill and restart"
KILL_UNSAVED = "kill, never saved"

_PREEMPTS = ("yield", "suspend", "recover", "restart")


class Model(NamedTuple):
    name: str
    assumes: str
    rules: RuleSet
    interval: float | None = None


def preempts(rules: RuleSet) -> bool:
    return any(rule.do in _PREEMPTS for rule in rules.on(blocking.KIND))


def models_of(rules: RuleSet, interval: float) -> list[Model]:
    """Each keeps the rules' rescues, parking and moves, so that it differs in little else."""
    periodic = Rule("fixed", on=(), do="checkpoint", every=interval)
    return [
        Model(
            NO_PREEMPTION,
            "The same rules and queue, but no job makes room for another.",
            replace(rules, rules=tuple(_answering_with("ignore", rules))),
        ),
        Model(
            KILL_AND_RESTART,
            f"The same rules, but every job saves each {format_duration(interval)}, and one that "
            "must make room is killed at once and loses the work since then.",
            _killing("recover", rules, periodic),
            interval,
        ),
        Model(
            KILL_UNSAVED,
            "The same rules, but no job saves periodically, and one that must make room is killed "
            "at once and starts from the beginning.",
            _killing("restart", rules),
        ),
    ]


def _killing(action: Action, rules: RuleSet, *periodic: Rule) -> RuleSet:
    kept = (rule for rule in _answering_with(action, rules) if rule.every is None)
    # The early save and its drill are decamp's own, so a model does not pay for them.
    return replace(rules, rules=(*kept, *periodic), proof=False)


def _answering_with(action: Action, rules: RuleSet) -> Iterator[Rule]:
    for rule in rules.rules:
        if not (blocking.KIND in rule.on and rule.do in _PREEMPTS):
            yield rule
            continue
        yield replace(rule, on=(blocking.KIND,), do=action)
        if others := tuple(kind for kind in rule.on if kind != blocking.KIND):
            yield replace(rule, on=others)
