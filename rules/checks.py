"""What the schema cannot say about a rule: which keys go together, and whether its CEL is sound.

These checks read the file's plain data and step over whatever has the wrong shape, so that a rule
with one mistake still has its others reported.
"""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from decamp.rules.cel import CompileError
from decamp.rules.conditions import compile_condition
from decamp.rules.documents import Document, Where
from decamp.rules.match import Rule
from decamp.rules.schema import Action

_ACTIONS_WITH = {
    "every": (("checkpoint", "ignore"), "cannot be repeated on a timer"),
    "method": (("checkpoint", "migrate", "suspend"), "saves nothing"),
    "restore": (("migrate", "suspend", "recover", "restart"), "restores nothing"),
}


def rules_in(document: Document) -> Iterator[tuple[Where, dict[str, Any]]]:
    return _mappings_under(document.data(), (), "rules")


def check_rule(document: Document, where: Where, rule: dict[str, Any]) -> None:
    _check_trigger(document, where, rule)
    action = rule.get("do")
    for key, (actions, reason) in _ACTIONS_WITH.items():
        if key in rule and action in get_args(Action) and action not in actions:
            message = f"{key!r} does not go with {action}, which {reason}; it is for "
            document.report((*where, key), message + ", ".join(actions), key=True)

    periodic = "every" in rule and "on" not in rule
    _check_condition(document, (*where, "when"), rule, event=not periodic, target=False)
    if isinstance(restore := rule.get("restore"), dict):
        _check_condition(document, (*where, "restore", "require"), restore)
        for place, preference in _mappings_under(restore, (*where, "restore"), "prefer"):
            _check_condition(document, (*place, "when"), preference)


def shadows(rule: Rule, earlier: Sequence[Rule]) -> list[Rule]:
    """Return the earlier rules that together match every job that this rule could match."""
    wider = [other for other in earlier if other.when is None or other.when == rule.when]
    if rule.every is not None:
        return [other for other in wider if other.every is not None][:1]
    takers = [next((other for other in wider if other.covers(kind)), None) for kind in rule.on]
    return [] if None in takers else [taker for taker in dict.fromkeys(takers) if taker]


def _check_trigger(document: Document, where: Where, rule: dict[str, Any]) -> None:
    if "every" in rule:
        for key in rule.keys() & {"on", "before", "for"}:
            message = f"{key!r} is about a notice, so it does not go with 'every'"
            document.report((*where, key), message, key=True)
    elif rule.get("on") == []:
        document.report((*where, "on"), "'on' must name at least one kind")
    elif "on" not in rule and not document.was_misspelt((*where, "on"), (*where, "every")):
        document.report(where, "a rule needs 'on' (kinds of notice) or 'every' (an interval)")


def _check_condition(
    document: Document,
    where: Where,
    section: dict[str, Any],
    *,
    event: bool = True,
    target: bool = True,
) -> None:
    if isinstance(text := section.get(str(where[-1])), str):
        try:
            compile_condition(text, event=event, target=target)
        except CompileError as error:
            for mistake in error.mistakes:
                document.report(where, mistake.message, offset=mistake.offset)


def _mappings_under(
    section: object, where: Where, key: str
) -> Iterator[tuple[Where, dict[str, Any]]]:
    if isinstance(section, dict) and isinstance(entries := section.get(key), list):
        for index, entry in enumerate(entries):
            if isinstance(entry, dict):
                yield (*where, key, index), entry
