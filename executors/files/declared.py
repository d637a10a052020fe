"""Compares an image's copy of a job's declared directories with what this node has there.

They differ from the job's other files only in that the image has a copy of all that they hold.
"""

from dataclasses import dataclass, field
from functools import cached_property

from decamp.executors.files.index import Entry, Kind
from decamp.executors.files.mounts import within


@dataclass
class Declared:
    side_folder_of: dict[str, str] = field(default_factory=dict)
    """The folder for files set aside from each directory, by the directory's real path."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """The image's entries in the directories, by path."""
    lacking: set[str] = field(default_factory=set)
    """The image's files and links that this node does not have, byte for byte."""
    surplus: list[str] = field(default_factory=list)
    """The paths in the directories that this node has and the image does not."""
    bare: list[str] = field(default_factory=list)
    """The directories that hold no files on this node, or are half restored."""

    @cached_property
    def stamps(self) -> set[tuple[Kind, int, int]]:
        return {each.stamp for each in self.entries.values()}

    def is_bare(self, path: str) -> bool:
        return any(within(path, each) for each in self.bare)

    def directory_of(self, path: str) -> str | None:
        return next((each for each in self.side_folder_of if path.startswith(f"{each}/")), None)
