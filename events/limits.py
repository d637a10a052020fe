"""Sizes that keep a `Prepare` within one message.

It holds a job's spec and the `Host` that made its image, and twice a list of that host's GPUs.
"""

from decamp.events.model import Host, JobSpec
from decamp.events.values import Model, format_size

MAX_SPEC_BYTES = 160 * 1024
MAX_HOST_BYTES = 24 * 1024


def oversized_spec(spec: JobSpec) -> str | None:
    """Why a job cannot be submitted. It may name a variable, but shows no value."""
    if (size := _size(spec)) <= MAX_SPEC_BYTES:
        return None
    parts = {f"${name[:100]}": len(value) for name, value in spec.env.items()}
    parts["the command"] = sum(map(len, spec.command))
    return (
        f"the job's command, environment and labels take {format_size(size)}, over the limit of "
        f"{format_size(MAX_SPEC_BYTES)}; the largest part is {max(parts, key=parts.__getitem__)}: "
        "put that in a file, or leave it out"
    )


def oversized_host(host: Host) -> str | None:
    if (size := _size(host)) <= MAX_HOST_BYTES:
        return None
    return (
        f"the node's GPUs and declared versions take {format_size(size)}, over the limit of "
        f"{format_size(MAX_HOST_BYTES)}; give it fewer or shorter --declare values"
    )


def _size(value: Model) -> int:
    return len(value.model_dump_json().encode())
