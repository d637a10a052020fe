"""How a wrapper ends."""

from dataclasses import dataclass

AGAIN = 75
"""The exit status that asks to be run again: EX_TEMPFAIL."""


@dataclass(frozen=True)
class Ending:
    code: int
    words: str
    suspend: bool = False
    """No allocation is to follow, so the engine should not wait for one."""
