"""What the schema cannot say about a rule: which keys go together, and whether its CEL is sound.

These checks read the file's plain data and step over whatever has the wrong shape, so that a rule
with one mistake still has its others reported.
"""

from collections.abc import Iterator, Sequence
from typing import Any, get_args

from decamp.events.kinds import ENGINE_KINDS
from decamp.rules.cel import CompileError
from decamp.rules.conditions import compile_condition
from decamp.rules.documents import Document, Where
from decamp.rules.match import Rule
from decamp.rules.schema import Action

_ACTIONS_WITH = {
    "every": (("checkpoint", "ignore"), "cannot be repeated on a timer"),
    "method": (("checkpoint", "migrate", "yield", "suspend"), "saves nothing"),
    "restore": (
        ("migrate", "yield", "suspend", "resume", "recover", "restart"),
        "restores nothing",
    ),
}
_MOMENTS = ("job.ended", "rescue.failed")
_ONLY_CALLS = ("job.waiting", *_MOMENTS)
_MAKE_ROOM = ("yield", "suspend", "recover", "restart", "ignore")


def rules_in(document: Document) -> Iterator[tuple[Where, dict[str, Any]]]:
    return _mappings_under(document.data(), (), "rules")


def check_rule(document: Document, where: Where, rule: dict[str, Any]) -> None:
    _check_trigger(document, where, rule)
    action = rule.get("do")
    for key, (actions, reason) in _ACTIONS_WITH.items():
        if key in rule and action in get_args(Action) and action not in actions:
            message = f"{key!r} does not go with {action}, which {reason}; it is for "
            document.report((*where, key), message + ", ".join(actions), key=True)
    _check_action(document, where, rule)

    event = "on" in rule or not rule.keys() & {"every", "while"}
    _check_condition(document, (*where, "when"), rule, event=event, target=False)
    _check_condition(document, (*where, "while"), rule, event=False, target=False)
    if isinstance(restore := rule.get("restore"), dict):
        _check_condition(document, (*where, "restore", "require"), restore, event=event)
        for place, preference in _mappings_under(restore, (*where, "restore"), "prefer"):
            _check_condition(document, (*place, "when"), preference, event=event)


def shadows(rule: Rule, earlier: Sequence[Rule]) -> list[Rule]:
    """Return the earlier rules that together match every job that this rule could match."""
    if rule.call:
        return []
    if rule.while_:
        same = (it for it in earlier if it.while_ == rule.while_ and it.do in (rule.do, "ignore"))
        return [other for other in same if (other.for_ or 0.0) <= (rule.for_ or 0.0)][:1]
    wider = [it for it in earlier if it.do and (it.when is None or it.when == rule.when)]
    if rule.every is not None:
        return [other for other in wider if other.every is not None][:1]
    takers = [next((other for other in wider if other.covers(kind)), None) for kind in rule.on]
    return [] if None in takers else [taker for taker in dict.fromkeys(takers) if taker]


def _check_trigger(document: Document, where: Where, rule: dict[str, Any]) -> None:
    if "every" in rule:
        for key in rule.keys() & {"on", "before", "for"}:
            message = f"{key!r} is about a notice, so it does not go with 'every'"
            document.report((*where, key), message, key=True)
        for key in rule.keys() & {"while", "call"}:
            document.report((*where, key), f"{key!r} does not go with 'every'", key=True)
    elif "while" in rule:
        for key in rule.keys() & {"on", "before"}:
            message = f"{key!r} is about a notice, so it does not go with 'while'"
            document.report((*where, key), message, key=True)
        if "when" in rule and "on" not in rule:
            message = "'when' does not go with 'while'; join the two conditions with &&"
            document.report((*where, "when"), message, key=True)
    elif rule.get("on") == []:
        document.report((*where, "on"), "'on' must name at least one kind")
    elif "on" not in rule and not _misspelt(document, where, "on", "while", "every"):
        needs = "'on' (kinds of event), 'while' (a condition) or 'every' (an interval)"
        document.report(where, f"a rule needs {needs}")


def _check_action(document: Document, where: Where, rule: dict[str, Any]) -> None:
    action, on = rule.get("do"), rule.get("on")
    kinds = on if isinstance(on, list) else [on] if on else []
    if not (rule.keys() & {"do", "call"} or _misspelt(document, where, "do", "call")):
        document.report(where, "a rule needs 'do' (an action), 'call' (a webhook) or both")
    for key in rule.keys() & {"method", "restore"} if "do" not in rule and "call" in rule else ():
        document.report((*where, key), f"{key!r} needs a 'do'", key=True)
    if "before" in rule and (own := next((it for it in kinds if it in ENGINE_KINDS), None)):
        document.report((*where, "before"), f"{own} has no deadline to act before", key=True)
    if "for" in rule and (over := next((it for it in kinds if it in _MOMENTS), None)):
        document.report((*where, "for"), f"{over} is over at once, so 'for' cannot wait", key=True)
    if action in get_args(Action) and (why := _why_unsuited(str(action), kinds, rule)):
        document.report((*where, "do"), why)


def _why_unsuited(action: str, kinds: list[Any], rule: dict[str, Any]) -> str | None:
    """Say why an action cannot follow from what sets its rule off."""
    if only_calls := next((it for it in kinds if it in _ONLY_CALLS), None):
        return f"nothing can be done to a job on {only_calls}; write 'call' in place of 'do'"
    if "job.blocking" in kinds and action not in _MAKE_ROOM:
        return f"{action} does not make room; job.blocking takes {', '.join(_MAKE_ROOM)}"
    if action == "yield" and kinds != ["job.blocking"] and "every" not in rule:
        return "yield is only for job.blocking, which says whom the job makes room for"
    if action == "resume" and kinds:
        return "resume needs 'while', since no notice is about a suspended job"
    return None


def _misspelt(document: Document, where: Where, *keys: str) -> bool:
    return document.was_misspelt(*((*where, key) for key in keys))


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
