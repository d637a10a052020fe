"""The restrictions that a job starts under: its submitter's resource limits, and no io_uring."""

import resource

from decamp.events.model import JobSpec


def granted(spec: JobSpec) -> dict[int, tuple[int, int]]:
    """Return the submitted limits that this system knows, as `setrlimit` takes them."""
    limits = {}
    for name, *values in spec.limits:
        if (number := getattr(resource, f"RLIMIT_{name}", None)) is not None:
            soft, hard = capped(number, *values)
            limits[number] = _signed(soft), _signed(hard)
    return limits


def capped(number: int, soft: int, hard: int) -> tuple[int, int]:
    """Lower a limit to the executor's own hard one, since a submitter may claim any.

    The results are unsigned, as the kernel's are.
    """
    hard = min(hard % 2**64, resource.getrlimit(number)[1] % 2**64)
    return min(soft % 2**64, hard), hard


def hides_io_uring(spec: JobSpec) -> bool:
    """Whether to deny the job io_uring, which CRIU cannot dump. A job it never saves keeps it."""
    return not spec.io_uring and (spec.method != "application" or spec.profile == "dumpable")


def _signed(value: int) -> int:
    return value if value < 2**63 else resource.RLIM_INFINITY
