"""Finds the mistakes in a condition that CEL's checker misses, and rewords those it reports."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import get_args

from decamp.events.kinds import ENGINE_KINDS
from decamp.events.model import Capacity, JobState, MethodChoice
from decamp.events.notices import check_kind
from decamp.events.values import did_you_mean, parse_duration
from decamp.rules.cel import CompileError, Compiler, EvaluationError, Mistake
from decamp.rules.problems import quote
from decamp.rules.variables import VARIABLES

_STRING_OR_COMMENT = re.compile(
    r"""//[^\n]*
      | \b[rR](?P<raw>'''|\"\"\"|'|").*?(?P=raw)
      | (?P<quote>'''|\"\"\"|'|")(?:\\.|[^\\])*?(?P=quote)""",
    re.VERBOSE | re.DOTALL,
)
# The patterns below search a masked condition, in which each string is a run of $.
_LAST_ARGUMENT = re.compile(r"[(,]\s*(\$+)\s*\)")
_NAME_AT_END = re.compile(r"\w*(?=\s*$)")
_PRESENCE_TEST = re.compile(r"\bhas\s*\(\s*(\w+\.\w+)\s*\)|\b(\w+\.\w+)\s*[=!]=\s*null\b")
_OWNER = re.compile(r"(?<![\w.])(event|target)\s*\.\s*\w")
_COMPARISON = re.compile(r"(?<![\w.])(\w+\.\w+)\s*(?:[=!]=\s*\$+(?!\$|\s*[.+])|in\s*\[[$,\s]*\])")
_HYPHENATED_LABEL = re.compile(r"\b(\w+\.labels)\.(\w+(?:[-/][a-zA-Z][\w.]*)+)")
_FOREIGN_OPERATOR = re.compile(r"(?i)(?<![\w.])(and|or|not)\b|(?<![=!<>&|])[=&|](?![=&|])")

_CHOICES = {
    "node.capacity": get_args(Capacity),
    "target.capacity": get_args(Capacity),
    "job.method": get_args(MethodChoice),
    "job.state": tuple(state.value for state in JobState),
}
_FUNCTIONS = (
    *("all", "contains", "double", "duration", "endsWith", "exists", "getDayOfWeek", "getHours"),
    *("has", "hasValue", "int", "lowerAscii", "matches", "orValue", "size", "split", "startsWith"),
    *("string", "timestamp"),
)
_OPERATORS = {"and": "&&", "or": "||", "not": "!", "=": "==", "&": "&&", "|": "||"}
_WORDS = {"True": "true", "False": "false"}


def misuses(text: str, compiler: Compiler, *, event: bool, target: bool) -> list[Mistake]:
    """Find mistakes that would compile, but then fail or give a wrong result on every run."""
    masked = _mask(text)
    return [
        *_out_of_place(masked, event=event, target=target),
        *_presence_tests(masked),
        *_bad_literals(text, masked, compiler),
        *_impossible_values(text, masked),
    ]


def reword(text: str, mistake: Mistake) -> Mistake:
    """CEL's complaint in a rule author's terms, with the fix where it can be guessed."""
    offset, message = mistake.offset, mistake.message
    for label in _HYPHENATED_LABEL.finditer(_mask(text)):
        if label.start() <= offset < label.end():
            return Mistake(label.start(), f"write this label as {label[1]}[{label[2]!r}]")
    if found := re.match(r"undeclared reference to '(.*?)'", message):
        return _unknown_name(text, offset, found[1])
    if found := re.match(r"found no matching overload for '(.*?)' applied to '(.*)'", message):
        return Mistake(offset, _wrong_types(found[1].strip("_@"), _type_names(found[2])))
    if message.startswith("Syntax error"):
        return _bad_syntax(text, offset, message.removeprefix("Syntax error: "))
    if "recursion limit" in message:
        return Mistake(0, "the condition is nested deeper than the limit of 32 levels")
    return Mistake(offset, _type_names(message)[:200])


def not_boolean(type_: str) -> Mistake:
    found = _type_names(type_)
    return Mistake(0, f"a condition must be true or false, but this gives {found}; compare it")


def on_one_line(text: str) -> str:
    """Remove a condition's comments and line breaks, leaving its strings unchanged."""
    return "".join(
        " " if part[0].isspace() else text[part.start() : part.end()]
        for part in re.finditer(r"\s+|\S+", _mask(text))
    ).strip()


def _mask(text: str) -> str:
    return _STRING_OR_COMMENT.sub(
        lambda found: (" " if found[0].startswith("//") else "$") * len(found[0]), text
    )


def _out_of_place(masked: str, *, event: bool, target: bool) -> Iterator[Mistake]:
    for found in _OWNER.finditer(masked):
        if found[1] == "target" and not target:
            message = "`target` exists only under 'restore'; the job's present node is `node`"
            yield Mistake(found.start(), message)
        elif found[1] == "event" and not event:
            yield Mistake(found.start(), "only a rule with 'on' has an `event`")


def _presence_tests(masked: str) -> Iterator[Mistake]:
    # On a dotted variable, the library's has() gives the value itself. And nothing is ever null.
    for found in _PRESENCE_TEST.finditer(masked):
        name = found[1] or found[2]
        if name == "event.deadline":
            yield Mistake(found.start(), "to ask whether there is one, write event.has_deadline")
        elif name in VARIABLES:
            yield Mistake(found.start(), f"{name} always has a value; has() is for labels")


def _bad_literals(text: str, masked: str, compiler: Compiler) -> Iterator[Mistake]:
    """Try each literal that a function will parse, by running that function on it."""
    for found in _LAST_ARGUMENT.finditer(masked):
        literal = text[found.start(1) : found.end(1)]
        function, shown = _function_around(masked, found.start(1)), quote(literal.strip("'\""))
        if function == "duration":
            probe, message = f"duration({literal})", f"{shown} is not a duration in CEL; "
            message += _duration_hint(literal.strip("'\""))
        elif function == "timestamp":
            probe = f"timestamp({literal})"
            message = f"{shown} is not a timestamp; write it like '2027-01-05T10:02:00Z'"
        elif function == "matches":
            probe, message = f"''.matches({literal})", ""
        elif function.startswith("get"):
            probe = f"timestamp(0).getHours({literal})"
            message = f"{shown} is not a time zone; write it like 'Europe/Paris' or '+01:00'"
        else:
            continue
        try:
            compiler.compile(probe).evaluate({})
        except EvaluationError as error:
            yield Mistake(found.start(1), message or str(error)[:200].replace("\n", " "))
        except CompileError:
            continue  # Compiling the whole condition reports it.


def _function_around(masked: str, offset: int) -> str:
    depth = 0
    for index in reversed(range(offset)):
        depth += {")": 1, "(": -1}.get(masked[index], 0)
        if depth < 0:
            name = _NAME_AT_END.search(masked, max(index - 40, 0), index)
            return name[0] if name else ""
    return ""


def _duration_hint(literal: str) -> str:
    with suppress(ValueError):
        seconds = parse_duration(literal)
        count, unit = (seconds, "s") if seconds % 3600 else (seconds / 3600, "h")
        return f"write '{count:.12g}{unit}'"
    return "write it like '90s', '2m' or '1h30m'"


def _impossible_values(text: str, masked: str) -> Iterator[Mistake]:
    """Find comparisons that are well typed but never true, like `node.capacity == 'ondemand'`."""
    for comparison in _COMPARISON.finditer(masked):
        name = comparison[1]
        for found in re.compile(r"\$+").finditer(masked, *comparison.span()):
            literal = text[found.start() : found.end()].lstrip("rR").strip("'\"")
            if name in _CHOICES and literal not in (choices := _CHOICES[name]):
                hint = did_you_mean(literal.lower(), choices) or f"; it is {' or '.join(choices)}"
                yield Mistake(found.start(), f"{name} is never {quote(literal)}{hint}")
            elif name == "event.kind" and literal not in ENGINE_KINDS:
                try:
                    check_kind(literal)
                except ValueError as error:
                    yield Mistake(found.start(), str(error))


def _bad_syntax(text: str, offset: int, cause: str) -> Mistake:
    masked = _mask(text)
    if found := _FOREIGN_OPERATOR.search(masked):
        operator = _OPERATORS[found[0].lower()]
        return Mistake(found.start(), f"write {operator} in place of {found[0]}")
    if found := re.search(r"\b(\d+[smhd])+\b", masked):
        return Mistake(found.start(), "in a condition, a duration is written like duration('90s')")
    if not text[offset:].strip():
        cause = "the condition ends too soon"
    return Mistake(offset, f"syntax error: {cause[:200]}")


def _unknown_name(text: str, offset: int, name: str) -> Mistake:
    if text[offset : offset + 1] == "(":
        hint = did_you_mean(name, _FUNCTIONS)
        if name == "has":
            hint = "; write has(job.labels.team), or 'team' in job.labels"
        return Mistake(max(offset - len(name), 0), f"unknown function {quote(name)}{hint}")
    # CEL points at a name's last dot.
    start = text.rfind(name, 0, offset + len(name))
    owner, _, field = name.partition(".")
    fields = [known.partition(".")[2] for known in VARIABLES if known.startswith(f"{owner}.")]
    if name in _WORDS:
        hint = f"; write {_WORDS[name]}"
    elif fields:
        # The shared prefix would make every field look close.
        hint = did_you_mean(field, fields).replace("'", f"'{owner}.", 1)
        hint = hint or f"; {owner} has {', '.join(fields)}"
    else:
        whole = [known for known in VARIABLES if known.endswith(f".{name}")]
        hint = f"; did you mean {whole[0]!r}?" if whole else did_you_mean(name, VARIABLES)
        hint = hint or f"; if it is text, write {quote(name)}"
    return Mistake(offset if start < 0 else start, f"unknown variable {quote(name)}{hint}")


def _wrong_types(operator: str, types: str) -> str:
    message = f"{operator} cannot be applied to {types}"
    names = set(re.findall(r"\w+", types))
    if "optional_type" in names:
        return f"{message}; follow [?...] with .orValue('')"
    if names >= {"duration", "int"}:
        return f"{message}; a duration is written duration('90s')"
    if names >= {"timestamp", "string"}:
        return f"{message}; a time is written timestamp('2027-01-05T10:02:00Z')"
    if "string" in names and names & {"int", "double", "bool"}:
        return f"{message}; labels and versions are text in quotes, and numbers take none"
    if names >= {"int", "double"}:
        return f"{message}; write a double with a point, as in 2.0, and an int without"
    return message


def _type_names(text: str) -> str:
    return re.sub(r"google\.protobuf\.(\w+)", lambda found: found[1].lower(), text)
