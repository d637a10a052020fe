"""Processes that come back on a processor with more register state than they started on."""

from collections.abc import Iterable


def adapt(pids: Iterable[int]) -> None:
    """Make these restored, stopped processes safe on this processor, or raise."""
