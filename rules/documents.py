"""Reads a YAML file into a pydantic model, or reports all its mistakes, each in its place."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from decamp.events.values import did_you_mean
from decamp.rules.nodes import Faulty, Mapping, Node, Scalar, Sequence
from decamp.rules.problems import DocumentError, Problem, Severity, quote
from decamp.rules.source import Source
from decamp.rules.tree import parse_tree

__all__ = ["Document", "DocumentError", "Problem", "parse_document", "read_document"]

M = TypeVar("M", bound=BaseModel)
Where = tuple[str | int, ...]
"""The keys and indexes that lead from the top of a document to a value."""

_WANTED = {
    "string": "text",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "path": "a path",
    "list": "a list",
    "tuple": "a list",
    "set": "a list",
    "frozen": "a list",
    "dict": "keys with values",
    "model": "keys with values",
    "dataclass": "keys with values",
}
_WRONG_TYPE = ("_type", "_parsing", "_from_float")
_WANT_TEXT = ("string_type", "path_type")


def read_document(path: Path, model: type[M]) -> M:
    """Read YAML into a model, or raise DocumentError. Use `extra="forbid"` to catch typos."""
    return Document(Source.read(path)).read(model)


def parse_document(text: str, model: type[M], name: str = "<text>") -> M:
    return Document.parse(text, name).read(model)


class Document:
    """A parsed file that gathers problems, for callers with checks beyond a model's."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._root, self.problems = parse_tree(source)
        self._as_text: set[Where] = set()
        self._misspelt: set[Where] = set()

    @classmethod
    def parse(cls, text: str, name: str) -> "Document":
        return cls(Source.decode(text.encode(errors="surrogatepass"), name))

    def read(self, model: type[M]) -> M:
        value = self.validate(model)
        if value is None or self.problems:
            raise DocumentError(sorted(set(self.problems)))
        return value

    def data(self) -> Any:
        """The content as plain dicts, lists and scalars."""
        return self._plain(self._root, ())

    def validate(self, model: type[M]) -> M | None:
        """The model if it can be built. Either way, what is wrong is added to `problems`."""
        value, faults = self._attempt(model)
        # Only the model knows where text is wanted: there, `100` and `true` mean what they say.
        if texts := {self._follow(f["loc"])[0] for f in faults if f["type"] in _WANT_TEXT}:
            self._as_text |= texts
            for where in texts:
                self._refuse_if_changed(where)
            value, faults = self._attempt(model)
        if value is None:
            self._report_faults(model, faults)
        else:
            self._refuse_coercions(self._root, (), value)
        return value

    def problem(
        self,
        where: Where,
        message: str,
        *,
        key: bool = False,
        offset: int | None = None,
        severity: Severity = "error",
    ) -> Problem:
        """A problem at a value, at its `key`, or at an `offset` in its text."""
        where, node = self._follow(where)
        parent = self._follow(where[:-1])[1]
        absent = isinstance(node, Scalar) and node.start == node.end
        if (key or absent) and where and isinstance(parent, Mapping):
            index = parent.key_starts[str(where[-1])]
        elif offset is not None and isinstance(node, Scalar):
            index = node.index_of(offset, self._source)
        else:
            index = node.start
        return self._source.problem(index, message, severity)

    def report(
        self, where: Where, message: str, *, key: bool = False, offset: int | None = None
    ) -> None:
        self.problems.append(self.problem(where, message, key=key, offset=offset))

    def was_misspelt(self, *keys: Where) -> bool:
        """Whether an unknown key has been reported as a likely attempt at one of these."""
        return not self._misspelt.isdisjoint(keys)

    def _attempt(self, model: type[M]) -> tuple[M | None, list[ErrorDetails]]:
        try:
            return model.model_validate(self.data()), []
        except ValidationError as error:
            return None, error.errors(include_url=False)

    def _plain(self, node: Node, where: Where) -> Any:
        match node:
            case Mapping(values=values):
                return {key: self._plain(value, (*where, key)) for key, value in values.items()}
            case Sequence(items=items):
                return [self._plain(item, (*where, index)) for index, item in enumerate(items)]
            case Scalar(value=value) if value is not None:
                return node.text if where in self._as_text else value
        return None

    def _follow(self, steps: Where) -> tuple[Where, Node]:
        """Follow a path as far as the file has it. pydantic adds steps, as for union branches."""
        where: Where = ()
        node = self._root
        for step in steps:
            if isinstance(node, Mapping) and step in node.values:
                where, node = (*where, step), node.values[str(step)]
            elif isinstance(node, Sequence) and isinstance(step, int) and step < len(node.items):
                where, node = (*where, step), node.items[step]
        return where, node

    def _refuse_if_changed(self, where: Where) -> None:
        node = self._follow(where)[1]
        if (
            isinstance(node, Scalar)
            and type(node.value) in (int, float)
            and str(node.value) != node.text
        ):
            message = f'YAML reads {node.text} as the number {node.value}; quote it: "{node.text}"'
            self.report(where, message)

    def _refuse_coercions(self, node: Node, where: Where, value: object) -> None:
        """Report values that a lenient model coerces: `true` to 1, or 580.10 to "580.1"."""
        if isinstance(value, BaseModel):
            fields = type(value).model_fields
            value = {field.alias or name: getattr(value, name) for name, field in fields.items()}
        if isinstance(node, Mapping) and isinstance(value, dict):
            for key in node.values.keys() & value.keys():
                self._refuse_coercions(node.values[key], (*where, key), value[key])
        elif isinstance(node, Sequence) and isinstance(value, list | tuple):
            for index, (item, result) in enumerate(zip(node.items, value, strict=False)):
                self._refuse_coercions(item, (*where, index), result)
        elif isinstance(node, Scalar) and where not in self._as_text:
            if isinstance(value, str):
                self._refuse_if_changed(where)
            elif isinstance(node.value, bool) and type(value) in (int, float):
                self.report(where, f"{_subject(where)} must be a number, not {node.text}")

    def _report_faults(self, model: type[BaseModel], faults: list[ErrorDetails]) -> None:
        """Report pydantic's errors, with one message for each mistake."""
        explained: set[Where] = set()
        # Of the faults that a union's branches find in one value, the deepest says the most.
        for fault in sorted(faults, key=lambda f: (-len(f["loc"]), f["type"] == "missing")):
            where, node = self._follow(fault["loc"])
            about = (*where, fault["loc"][-1]) if fault["type"] == "missing" else where
            if about in explained:
                continue
            explained |= {about[:length] for length in range(len(about) + 1)}
            if fault["type"] == "extra_forbidden":
                self._report_unknown_key(where, _keys_at(model, where[:-1]))
            elif fault["type"] == "missing":
                if not self.was_misspelt(about):
                    self.report(where, f"{_subject(about)} is missing")
            elif not isinstance(node, Faulty):
                self.report(where, _describe(fault, where, node), key="[key]" in fault["loc"])

    def _report_unknown_key(self, where: Where, known: list[str]) -> None:
        key = str(where[-1])
        hint = did_you_mean(key[:100].lower(), known)
        self._misspelt |= {(*where[:-1], name) for name in known if repr(name) in hint}
        hint = hint or f"; the keys here are {', '.join(known)}"
        may_be_secret = "call" in where[:-1] and not key.isidentifier()
        shown = "" if may_be_secret else f" {quote(key)}"
        self.report(where, f"unknown key{shown}{hint}", key=True)


def _subject(where: Where) -> str:
    keys = [step for step in where if isinstance(step, str)]
    whole = quote(keys[-1]) if keys else "the file"
    return f"an entry of {whole}" if where and isinstance(where[-1], int) else whole


def _describe(fault: ErrorDetails, where: Where, node: Node) -> str:
    subject, kind = _subject(where), fault["type"]
    if isinstance(node, Scalar) and node.value is None:
        return f"{subject} has no value; give it one, or remove it"
    if where[-1:] == ("call",) and isinstance(node, Scalar):  # An address may be secret.
        return f"{subject} must be keys with values, as in call: {{url: ADDRESS}}"
    if isinstance(node, Scalar):
        found = quote(node.text)
    else:
        found = "a list" if isinstance(node, Sequence) else "keys with values"
    if kind in ("literal_error", "enum"):
        expected = str(fault["ctx"]["expected"])
        word = node.text[:100].lower() if isinstance(node, Scalar) else ""
        hint = did_you_mean(word, expected.split("'")[1::2])
        return f"{subject} must be {expected}, not {found}{hint}"
    if kind.endswith(_WRONG_TYPE) and (wanted := _WANTED.get(kind.partition("_")[0])):
        return f"{subject} must be {wanted}, not {found}"
    if kind in ("too_short", "string_too_short") and fault["ctx"]["min_length"] == 1:
        return f"{subject} must not be empty"
    message = fault["msg"].removeprefix("Value error, ")[:300]
    if message.startswith(("Input should ", "String should ")):
        return f"{subject} must {message.split(' ', 2)[2]}"
    if message.startswith("must "):
        return f"{subject} {message}"
    # Our own validators quote the value that they refuse; other messages need to be placed.
    speaks_for_itself = not where or (isinstance(node, Scalar) and found in message)
    return message if speaks_for_itself else f"{subject}: {message}"


def _keys_at(model: type[BaseModel], where: Where) -> list[str]:
    fields = _fields_of(model)
    for step in where:
        if step in fields:
            fields = _fields_of(*fields[str(step)])
    return list(fields)


def _fields_of(*annotations: Any) -> dict[str, list[Any]]:
    """The keys of every model in these types, and the types that each key can have."""
    fields: dict[str, list[Any]] = {}
    for model in _models_in(annotations):
        for name, field in model.model_fields.items():
            fields.setdefault(field.alias or name, []).append(field.annotation)
    return fields


def _models_in(annotations: tuple[Any, ...]) -> Iterator[type[BaseModel]]:
    for annotation in annotations:
        if arguments := get_args(annotation):
            yield from _models_in(arguments)
        elif isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield annotation
