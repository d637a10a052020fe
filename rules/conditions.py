"""Conditions: CEL that is checked when it is loaded, and explains itself when it fails."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache

from decamp.events.values import parse_duration
from decamp.rules import diagnosis
from decamp.rules.cel import CompileError, Compiler, EvaluationError, Mistake, Program
from decamp.rules.facts import Facts, NodeFacts
from decamp.rules.variables import DRIFTING, VARIABLES

MAX_LENGTH = 4096

_MISSING_KEY = re.compile(r'Key not found in map : "(.*)"', re.DOTALL)
_DURATION = re.compile(r"""duration\s*\(\s*['"]([^'"]+)""")


@dataclass(frozen=True, slots=True)
class Condition:
    text: str
    """As written, on one line."""
    _program: Program = field(compare=False, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        # A compiled program can be neither copied nor pickled, but can be compiled again.
        return compile_condition, (self.text,)

    @property
    def drifts(self) -> bool:
        return not DRIFTING.isdisjoint(self._program.reads)

    def reads(self, prefix: str) -> bool:
        """Whether it reads a variable whose name begins like this."""
        return any(name.startswith(prefix) for name in self._program.reads)

    @property
    def durations(self) -> list[float]:
        """The durations that it names, in seconds."""
        found = []
        for text in _DURATION.findall(self.text):
            with suppress(ValueError):  # CEL also knows negative ones, and nanoseconds.
                found.append(parse_duration(text))
        return found

    def test(self, facts: Facts, target: NodeFacts | None = None) -> bool | str:
        """Return True, False or an error message. Callers must test for a match with `is True`."""
        data = {}
        for name in self._program.reads:
            if (value := VARIABLES[name].read(facts, target)) is not None:
                data[name] = value
        try:
            return self._program.evaluate(data) is True
        except EvaluationError as error:
            return self._explain(str(error), data)

    def _explain(self, error: str, data: dict[str, object]) -> str:
        if missing := _MISSING_KEY.search(error):
            key = missing[1]
            lacking = [
                name for name, value in data.items() if isinstance(value, dict) and key not in value
            ]
            # Of several maps without the key, blame one that is seen to be asked for it.
            lacking.sort(key=lambda name: not re.search(rf"{name}\W+{re.escape(key)}", self.text))
            if lacking:
                return (
                    f"the {lacking[0].partition('.')[0]} has no label {key!r}; where it may be "
                    f"missing, write {lacking[0]}[?{key!r}].orValue('')"
                )
        if '"event.deadline"' in error:
            return "the notice has no deadline; put `event.has_deadline &&` before its use"
        if 'No value with name "event.' in error:
            return "there is no notice for `event` to describe"
        return error


def compile_condition(text: str, *, event: bool = True, target: bool = True) -> Condition:
    """Compile a condition, or raise CompileError. The flags allow `event` and `target` in it."""
    if len(text) > MAX_LENGTH:
        raise CompileError([Mistake(0, f"longer than the limit of {MAX_LENGTH:,} characters")])
    mistakes = diagnosis.misuses(text, _compiler(), event=event, target=target)
    try:
        program = _compile(text)
    except CompileError as error:
        reworded = [diagnosis.reword(text, mistake) for mistake in error.mistakes]
        raise CompileError(mistakes + reworded) from None
    if program.type != "bool" and not mistakes:
        mistakes = [diagnosis.not_boolean(program.type)]
    if mistakes:
        raise CompileError(mistakes)
    return Condition(diagnosis.on_one_line(text), program)


@cache
def _compiler() -> Compiler:
    return Compiler({name: variable.type for name, variable in VARIABLES.items()})


@lru_cache(maxsize=1024)
def _compile(text: str) -> Program:
    return _compiler().compile(text)
