"""How long the core waits before it tries something again."""


def backoff(first: float, failures: int, longest: float) -> float:
    """Double the wait for each earlier failure."""
    return min(first * 2.0 ** min(failures, 10), longest)
