"""Loaded rules, and which of them applies to a job. Nothing here changes once it is built."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from decamp.events.api import Reason
from decamp.events.kinds import ENGINE_KINDS, KINDS
from decamp.events.model import MethodChoice
from decamp.rules.conditions import Condition
from decamp.rules.facts import Facts, NodeFacts
from decamp.rules.schema import Action, Budgets, Otherwise, Retention, Webhook

DEFAULT_WAIT = 15 * 60.0
_SHORTEST_POLL, _LONGEST_POLL = 1.0, 60.0


@dataclass(frozen=True, slots=True)
class Restore:
    wait: float = DEFAULT_WAIT
    otherwise: Otherwise = "keep_waiting"
    require: Condition | None = None
    prefer: tuple[tuple[Condition, float], ...] = ()

    @property
    def require_text(self) -> str | None:
        return None if self.require is None else self.require.text

    @property
    def has_preferences(self) -> bool:
        return bool(self.prefer)

    def refuse(self, facts: Facts, target: NodeFacts) -> str | None:
        """Why `require` rules the target out, if it does. One message serves many nodes."""
        if self.require is None or (result := self.require.test(facts, target)) is True:
            return None
        return _why_not(self.require, result)

    def score(self, facts: Facts, target: NodeFacts) -> float:
        """Sum the weights of the preferences that the target meets. An error counts as unmet."""
        return sum(
            (weight for when, weight in self.prefer if when.test(facts, target) is True), 0.0
        )


@dataclass(frozen=True, slots=True)
class Rule:
    name: str
    on: tuple[str, ...]
    do: Action | None
    """None if it only calls."""
    when: Condition | None = None
    before: float | None = None
    for_: float | None = None
    every: float | Literal["auto"] | None = None
    method: MethodChoice = "auto"
    restore: Restore = field(default_factory=Restore)
    while_: Condition | None = None
    call: Webhook | None = None

    def without_action(self) -> "Rule":
        return replace(self, do=None)

    def covers(self, kind: str) -> bool:
        return any(
            kind.startswith(own[:-1]) if own.endswith("*") else kind == own for own in self.on
        )


@dataclass(frozen=True, slots=True)
class Match:
    rule: Rule | None
    passed: tuple[Reason, ...] = ()
    """The rules that were tried first, and why each did not match."""


@dataclass(frozen=True, slots=True)
class RuleSet:
    rules: tuple[Rule, ...]
    budgets: Budgets = field(default_factory=Budgets)
    retention: Retention = field(default_factory=Retention)
    proof: bool = True
    periodic_for_all: Match | None = field(init=False, compare=False, repr=False)
    """The result of `match_periodic` if that does not depend on the facts, or else None."""
    on_state: tuple[Rule, ...] = field(init=False, compare=False, repr=False)
    """The rules that have a `while`."""
    state_poll: float | None = field(init=False, compare=False, repr=False)
    """How often to test those, if time alone can change their result."""
    calling: tuple[Rule, ...] = field(init=False, compare=False, repr=False)
    """The rules that make a call on an event."""
    _by_name: Mapping[str, Rule] = field(init=False, compare=False, repr=False)
    _by_kind: Mapping[str | None, tuple[Rule, ...]] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        kinds = {*KINDS, *ENGINE_KINDS, *(kind for rule in self.rules for kind in rule.on)}
        by_kind: dict[str | None, tuple[Rule, ...]] = {kind: self._covering(kind) for kind in kinds}
        by_kind[None] = tuple(rule for rule in self.rules if rule.every is not None)
        first = next(iter(by_kind[None]), None)
        object.__setattr__(self, "periodic_for_all", None if first and first.when else Match(first))
        object.__setattr__(self, "_by_kind", by_kind)
        object.__setattr__(self, "_by_name", {rule.name: rule for rule in self.rules})
        object.__setattr__(self, "on_state", tuple(rule for rule in self.rules if rule.while_))
        object.__setattr__(self, "state_poll", _poll_for(self.on_state))
        object.__setattr__(self, "calling", tuple(it for it in self.rules if it.call and it.on))

    def get(self, name: str) -> Rule | None:
        return self._by_name.get(name)

    def on(self, kind: str) -> tuple[Rule, ...]:
        """The rules that have an action for a kind of event, in order."""
        rules = self._by_kind.get(kind)
        return self._covering(kind) if rules is None else rules

    def match(self, facts: Facts) -> Match:
        """Return the first `on` rule that matches. The caller applies its `before` and `for`."""
        return _first(() if facts.event is None else self.on(facts.event.kind), facts)

    def match_for_all(self, kind: str) -> Match | None:
        """Return the result of `match` if that does not depend on the facts, or else None."""
        first = next(iter(self.on(kind)), None)
        return None if first and first.when else Match(first)

    def match_periodic(self, facts: Facts) -> Match:
        return _first(self._by_kind[None], facts)

    def changes_with_time(self, kind: str | None) -> bool:
        """Whether a match can change with no new notice. None asks about the `every` rules."""
        for rule in self._by_kind[None] if kind is None else self.on(kind):
            if rule.when is None:
                return False
            if rule.when.drifts:
                return True
        return False

    def _covering(self, kind: str) -> tuple[Rule, ...]:
        return tuple(rule for rule in self.rules if rule.do and rule.covers(kind))


def _poll_for(rules: Iterable[Rule]) -> float | None:
    """Test a `while` ten times within the shortest duration that any of them names."""
    drifting = [(rule.while_, rule.for_) for rule in rules if rule.while_ and rule.while_.drifts]
    spans = [span for condition, for_ in drifting for span in (*condition.durations, for_) if span]
    poll = min([_LONGEST_POLL, *(span / 10 for span in spans)])
    return max(poll, _SHORTEST_POLL) if drifting else None


def _first(rules: Iterable[Rule], facts: Facts) -> Match:
    passed: list[Reason] = []
    for rule in rules:
        if rule.when is None or (result := rule.when.test(facts)) is True:
            return Match(rule, tuple(passed))
        code = "false" if result is False else "error"
        passed.append(Reason(about=rule.name, code=code, message=_why_not(rule.when, result)))
    return Match(None, tuple(passed))


def _why_not(condition: Condition, result: bool | str) -> str:
    text = condition.text if len(condition.text) <= 200 else condition.text[:197] + "..."
    return f"`{text}` is false" if result is False else f"`{text}` failed: {result}"
