"""Wraps cel-expr-python and works around its quirks. No other module imports it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional, ext_strings

_TYPES = {
    "string": cel.Type.STRING,
    "int": cel.Type.INT,
    "double": cel.Type.DOUBLE,
    "bool": cel.Type.BOOL,
    "map": cel.Type.Map(cel.Type.STRING, cel.Type.STRING),
    "timestamp": cel.Type.TIMESTAMP,
    "duration": cel.Type.DURATION,
}
_LOCATED = re.compile(r"(?:^|^[A-Z_]+: )ERROR: <input>:(-?\d+):(-?\d+): (.*)", re.MULTILINE)
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")


@dataclass(frozen=True)
class Mistake:
    offset: int
    """In characters, from the start of the expression."""
    message: str


class CompileError(Exception):
    def __init__(self, mistakes: list[Mistake]) -> None:
        super().__init__(mistakes)
        self.mistakes = mistakes


class EvaluationError(Exception):
    """The expression has no value for this data."""


@dataclass(frozen=True, slots=True)
class Program:
    type: str
    """The type of the expression's result, such as `bool`."""
    reads: tuple[str, ...]
    _expression: Any

    def evaluate(self, data: Mapping[str, object]) -> object:
        # Most errors come back as a value, whose text is truthy; a few are raised.
        try:
            result = self._expression.eval(data=data)
            value = result.value()
        except (RuntimeError, UnicodeError) as error:
            raise EvaluationError(_STATUS.sub("", str(error))) from None
        if not isinstance(value, bool) and result.type() == cel.Type.ERROR:
            raise EvaluationError(_STATUS.sub("", str(value)))
        return value


class Compiler:
    def __init__(self, variables: Mapping[str, str]) -> None:
        """Declare variables by dotted name, like `job.priority`. A `job` map would accept typos."""
        self._names = tuple(variables)
        self._environment = cel.NewEnv(
            variables={name: _TYPES[type_] for name, type_ in variables.items()},
            extensions=[ext_optional.ExtOptional(), ext_strings.ExtStrings()],
        )

    def compile(self, text: str) -> Program:
        try:
            expression = self._environment.compile(text)
        except RuntimeError as error:
            raise CompileError(_mistakes(text, str(error))) from None
        # The library shows its checked tree only as protobuf, where a name follows its length.
        tree = expression.serialize()
        reads = tuple(name for name in self._names if bytes([len(name)]) + name.encode() in tree)
        return Program(expression.return_type().name().lower(), reads, expression)


def _mistakes(text: str, report: str) -> list[Mistake]:
    lines = text.split("\n")
    return [
        Mistake(
            sum(len(above) + 1 for above in lines[: max(int(line) - 1, 0)])
            + max(int(column) - 1, 0),
            _STATUS.sub("", message),
        )
        for line, column, message in _LOCATED.findall(report)
    ] or [Mistake(0, _STATUS.sub("", report.partition("\n")[0]))]
