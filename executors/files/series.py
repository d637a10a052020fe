"""Whether a path continues a numbered series, as `step-3` does after `step-1` and `step-2`."""

import re
from collections.abc import Hashable, Iterable

_NUMBER = re.compile(r"([0-9a-f]*[0-9][0-9a-f]*)")


class Series:
    def __init__(self, paths: Iterable[str]) -> None:
        self._constants: dict[tuple[str, ...], list[str | None]] = {}
        """For each pattern of text between numbers, the numbers that are constant, or None."""
        for path in paths:
            parts = _NUMBER.split(path)
            numbers = self._constants.setdefault(tuple(parts[::2]), list(parts[1::2]))
            numbers[:] = (
                was if was == it else None for was, it in zip(numbers, parts[1::2], strict=True)
            )

    def of(self, path: str) -> Hashable | None:
        """Return a path's series, if it differs from one only in the numbers that vary there."""
        parts = _NUMBER.split(path)
        if (numbers := self._constants.get(text := tuple(parts[::2]))) is None:
            return None
        fits = all(was in (None, it) for was, it in zip(numbers, parts[1::2], strict=True))
        return text if fits else None
