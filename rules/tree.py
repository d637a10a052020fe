"""Parses YAML into nodes, within limits.

ruamel.yaml parses. The tree is built here, from its events, so that the limits hold before any
alias is expanded and so that one repeated key or tag does not hide the mistakes after it.
"""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NoReturn

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from decamp.events.values import did_you_mean
from decamp.rules.nodes import Faulty, Mapping, Node, Scalar, Sequence
from decamp.rules.problems import DocumentError, Problem, quote
from decamp.rules.source import Source

MAX_DEPTH = 32
MAX_VALUES = 20_000
MAX_CHARACTERS = 1_000_000

_DIRECTIVE = re.compile(r"^%YAML[ \t]+(?!1\.2\b)(\S+)", re.MULTILINE)
_TAG = re.compile(r"!\S*")
_TAG_BEFORE = re.compile(r"!\S*(?= +\Z)")
_ODD_SPACE = re.compile(r"(?<!\w)[\xa0\u2000-\u200b\u202f\u3000]")
_INDENTING_TAB = re.compile(r"^ *\t", re.MULTILINE)
_TAB = "a tab; YAML takes only spaces here"
_NO_SUCH_CHARACTER = "this escape stands for no Unicode character"
_HOW_TO_QUOTE = "put it all in double quotes, or on the lines below a >-"


@dataclass(frozen=True, slots=True)
class _Anchored:
    """A value that aliases can repeat, and what each repetition costs."""

    node: Node
    values: int
    characters: int
    height: int


def parse_tree(source: Source) -> tuple[Node, list[Problem]]:
    """The tree and its mistakes. Raises DocumentError for one that leaves no tree to check."""
    builder = _Builder(source)
    try:
        return builder.document(), builder.problems
    except MarkedYAMLError as error:
        fatal = _syntax_problems(source, error)
    except ReaderError as error:
        message = f"a control character (U+{error.character:04X}); remove it"
        fatal = [source.problem(error.position, message)]
    except (ValueError, OverflowError):
        # ruamel.yaml hands an escape such as \UFFFFFFFF straight to chr().
        escape = re.search(r"\\U(?!000|0010)", source.text)
        fatal = [source.problem(escape.start() if escape else 0, _NO_SUCH_CHARACTER)]
    raise DocumentError(sorted({*builder.problems, *fatal}))


def _syntax_problems(source: Source, error: MarkedYAMLError) -> list[Problem]:
    index = error.problem_mark.index
    if source.text[index : index + 1] == "\t":
        tabs = {index, *(found.end() - 1 for found in _INDENTING_TAB.finditer(source.text))}
        return [source.problem(tab, _TAB) for tab in tabs]
    if odd := _odd_space_near(source.text, index):
        name = unicodedata.name(odd[0]).lower()
        return [source.problem(odd.start(), f"a {name} (U+{ord(odd[0]):04X}); type a plain space")]
    if source.text.startswith("```", index):
        return [source.problem(index, "a Markdown fence; remove this line")]
    cause, context = str(error.problem), str(error.context)
    before = source.text[source.text.rfind("\n", 0, index) + 1 : index]
    if "quoted scalar" in context and "escape" not in cause:
        index, cause = error.context_mark.index, "this quote is never closed"
    elif "simple key" in context:
        index, cause = error.context_mark.index, "expected `key: value`, with a space after the :"
    elif "escape" in cause:
        cause += "; between double quotes, write a backslash twice"
    elif "flow" in context and error.context_mark.line != error.problem_mark.line:
        index, cause = error.context_mark.index, "this bracket is never closed"
    elif re.search(r": +\S", before) or re.search(r"tag|anchor|alias|block scalar", context):
        cause = cause.replace("expected <block end>, but found '<scalar>'", "text after a quote")
        cause += f"; if this is all one value, {_HOW_TO_QUOTE}"
    elif "block" in context or "not allowed here" in cause:
        cause = "this line does not fit with those above; check the indentation and the colons"
    return [source.problem(index, f"not valid YAML: {cause}")]


def _odd_space_near(text: str, index: int) -> re.Match[str] | None:
    """Find a non-ASCII space, as pasted from a web page, on the error's line or the one before."""
    start = text.rfind("\n", 0, max(text.rfind("\n", 0, index), 0)) + 1
    return _ODD_SPACE.search(text, start, index + 2)


class _Builder:
    def __init__(self, source: Source) -> None:
        self.problems: list[Problem] = []
        self._source = source
        self._anchors: dict[str, _Anchored] = {}
        self._values = self._characters = self._deepest = 0
        for found in _DIRECTIVE.finditer(source.text):
            self._report(
                found.start(),
                f"%YAML {found[1][:10]} is not supported (in 1.1, `on` and `no` are booleans); "
                "remove this line",
            )
        text = _DIRECTIVE.sub(lambda found: "#" + found[0][1:], source.text)
        self._events: Iterator[events.Event] = YAML(typ="safe", pure=True).parse(text)

    def document(self) -> Node:
        root = None
        for event in self._events:
            if not isinstance(event, events.DocumentStartEvent):
                continue
            node = self._node(next(self._events), 1)
            if isinstance(node, Scalar) and node.value is None:
                continue
            if root is not None:
                self._refuse(event.start_mark.index, "a second document; give it a file of its own")
            root = node
        if root is None:
            self._refuse(0, "the file is empty")
        return root

    def _node(self, event: events.Event, depth: int) -> Node:
        if isinstance(event, events.AliasEvent):
            return self._alias(event, depth)
        start = event.start_mark.index
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._spend(start, 1, len(getattr(event, "value", "")), depth)
        node: Node
        if isinstance(event, events.ScalarEvent):
            node = self._scalar(event)
        elif isinstance(event, events.SequenceStartEvent):
            node = Sequence(start, list(self._children(depth)))
        else:
            node = self._mapping(start, self._children(depth))
        if getattr(event, "ctag", None) is not None:
            node = self._tagged(start)
        if anchor := getattr(event, "anchor", None):
            self._anchors[anchor] = _Anchored(
                node, self._values - values, self._characters - characters, self._deepest - depth
            )
        self._deepest = max(self._deepest, deepest)
        return node

    def _scalar(self, event: events.ScalarEvent) -> Node:
        start = event.start_mark.index
        try:
            # JSON writes some characters as two escapes, which arrive as two halves.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeDecodeError:
            return self._report(start, _NO_SUCH_CHARACTER)
        return Scalar(start, event.end_mark.index, text, event.style or "")

    def _tagged(self, start: int) -> Faulty:
        # In `!a && b`, the && reads as an anchor, and the event starts there.
        text = self._source.text
        tag = _TAG_BEFORE.search(text, max(start - 200, 0), start) or _TAG.search(text, start)
        index, written = (tag.start(), tag[0]) if tag else (start, "!")
        return self._report(index, f"YAML reads {quote(written)} as a tag; {_HOW_TO_QUOTE}")

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _alias(self, event: events.AliasEvent, depth: int) -> Node:
        start = event.start_mark.index
        # An anchor is known only once its value is complete, so no value can hold itself.
        if found := self._anchors.get(event.anchor):
            self._spend(start, found.values, found.characters, depth + found.height)
            return found.node
        self._spend(start, 1, 0, depth)
        recent = islice(reversed(self._anchors), 20)
        hint = did_you_mean(event.anchor[:100], recent) or "; if it is text, quote it"
        return self._report(start, f"no anchor named {quote(event.anchor)} comes before{hint}")

    def _mapping(self, start: int, children: Iterator[Node]) -> Mapping:
        mapping = Mapping(start)
        merged: list[Node] = []
        for key, value in zip(children, children, strict=True):
            if isinstance(key, Faulty):
                continue
            if not isinstance(key, Scalar):
                self._report(key.start, "a key must be text; is this a template left unfilled?")
            elif key.text == "<<" and not key.style:
                merged += value.items if isinstance(value, Sequence) else [value]
            elif key.text in mapping.values:
                first = self._source.problem(mapping.key_starts[key.text], "").line
                self._report(key.start, f"repeated key {quote(key.text)}, first on line {first}")
            else:
                mapping.values[key.text], mapping.key_starts[key.text] = value, key.start
        for other in merged:
            if isinstance(other, Mapping):
                mapping.values = other.values | mapping.values
                mapping.key_starts = other.key_starts | mapping.key_starts
            elif not isinstance(other, Faulty):
                self._report(other.start, "<< merges only mappings, as in `<<: *name`")
        return mapping

    def _spend(self, index: int, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            self._refuse(index, f"nested deeper than the limit of {MAX_DEPTH} levels")
        for spent, limit, unit in (
            (self._values, MAX_VALUES, "keys and values"),
            (self._characters, MAX_CHARACTERS, "characters"),
        ):
            if spent > limit:
                self._refuse(index, f"over the limit of {limit:,} {unit}, with aliases expanded")

    def _report(self, index: int, message: str) -> Faulty:
        self.problems.append(self._source.problem(index, message))
        return Faulty(index)

    def _refuse(self, index: int, message: str) -> NoReturn:
        self._report(index, message)
        raise DocumentError(sorted(self.problems))
