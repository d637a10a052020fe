"""The keys of a job file."""

from fields import described
from tables import table

from decamp.jobfile import JobFile

_LINE = "list of text or text"
_TYPES = {"cpus": "number", "memory": "size"}


def lines(_: str) -> list[str]:
    rows = []
    for key, shape, words in described(JobFile):
        shape = shape.removesuffix(" or null").replace(_LINE, "list, or a line for `/bin/sh`")
        usual = "duration" if shape == "number" else shape
        rows.append((f"`{key}`", _TYPES.get(key, usual), words))
    return table(("Key", "Type", "Meaning"), rows)
