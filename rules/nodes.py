"""YAML values that remember where they were written, as indexes into the source."""

import re
from dataclasses import dataclass, field

from decamp.rules.source import Source

_WORDS = {
    spelling: value
    for word, value in (("null", None), ("~", None), ("", None), ("true", True), ("false", False))
    for spelling in (word, word.title(), word.upper())
}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}")
_BASED_INTEGER = re.compile(r"0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100}")
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,100}|[0-9]{1,100}(\.[0-9]{0,100})?)([eE][-+]?[0-9]+)?")
# What stands for one character of a value, by the way the value is quoted.
_CHARACTER = {
    "'": re.compile(r"''|.", re.DOTALL),
    '"': re.compile(r"\\(?:x..|u.{4}|U.{8}|.)|.", re.DOTALL),
}
_ANY_CHARACTER = re.compile(r".")
_BLANK = re.compile(r"\\?\s|\\[ntrvfNLP_]")


@dataclass(slots=True)
class Scalar:
    start: int
    end: int
    text: str
    style: str = ""
    """The quote or block indicator, if there is one."""

    @property
    def value(self) -> str | int | float | bool | None:
        """The value as YAML 1.2 reads it, in which `on`, `no` and dates are text."""
        if self.style:
            return self.text
        if _INTEGER.fullmatch(self.text):
            return int(self.text)
        if _BASED_INTEGER.fullmatch(self.text):
            return int(self.text, 0)
        if _FLOAT.fullmatch(self.text):
            return float(self.text)
        return _WORDS.get(self.text, self.text)

    def index_of(self, offset: int, source: Source) -> int:
        """Where in the source the character at `offset` of the text was written."""
        # Folding changes only white space, and anchors and block headers only come first: so
        # count the other characters, from the end.
        end = self.end - (self.style in _CHARACTER)
        units = _CHARACTER.get(self.style, _ANY_CHARACTER).finditer(
            source.text, self.start + (self.style == "'"), end
        )
        written = [unit.start() for unit in units if not _BLANK.fullmatch(unit[0])]
        from_end = max(1, sum(not character.isspace() for character in self.text[offset:]))
        return written[-from_end] if from_end <= len(written) else self.start


@dataclass(slots=True)
class Sequence:
    start: int
    items: list["Node"] = field(default_factory=list)


@dataclass(slots=True)
class Mapping:
    start: int
    values: dict[str, "Node"] = field(default_factory=dict)
    key_starts: dict[str, int] = field(default_factory=dict)


@dataclass(slots=True)
class Faulty:
    """Stands in for a value whose mistake has been reported."""

    start: int


Node = Scalar | Sequence | Mapping | Faulty
