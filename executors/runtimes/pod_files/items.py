"""How an image lists the files that end with a pod. Unlike its streams, these have owners."""

from dataclasses import dataclass
from typing import Literal

from decamp.executors.files.index import Json

FOLDER = ".decamp-pod"
"""The image's folder for the list and the files' contents."""
LIST = f"{FOLDER}/items.json"
TOP = "."

Kind = Literal["file", "folder", "link", "fifo", "hard link", "deleted"]


@dataclass(slots=True)
class Item:
    path: str
    kind: Kind
    mode: int = 0
    uid: int = 0
    gid: int = 0
    atime_ns: int = 0
    mtime_ns: int = 0
    size: int = 0
    stream: str = ""
    sparse: bool = False
    target: str = ""
    """A link's text, or the path of a hard link's first name."""
    complete: bool = False
    """Whether the list has all that a folder holds, and not only changes to the container image."""
    attributes: dict[str, str] | None = None
    held: bool = False
    """Whether the job has a file of this name open or mapped, and so needs this very one."""


JSON = Json(dict[str, list[Item]])
"""The items of each part by its name, every folder before what it holds."""


def join(folder: str, name: str) -> str:
    return name if folder == TOP else f"{folder}/{name}"
