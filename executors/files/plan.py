"""The file operations that a restore must perform, and the target that they are for."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from decamp.events.model import Owner
from decamp.executors.files.index import Entry
from decamp.executors.files.mounts import Mounts
from decamp.executors.files.scope import Scope

Purpose = Literal["run", "replica", "drill"]


@dataclass
class Plan:
    set_aside: list[Entry] = field(default_factory=list)
    """The current entries of what the job wrote after its checkpoint."""
    of_others: set[str] = field(default_factory=set)
    """The set-aside paths that the job did not write: older copies of files that travel."""
    remove: list[Entry] = field(default_factory=list)
    """What the job left here before a move, and has since replaced or deleted."""
    rename: list[tuple[str, Entry]] = field(default_factory=list)
    truncate: list[Entry] = field(default_factory=list)
    make: list[Entry] = field(default_factory=list)
    private: list[Entry] = field(default_factory=list)
    """Open files that the processes get copies of, while the node's files keep the paths."""
    as_found: set[str] = field(default_factory=set)
    """Open files that the processes reopen although they have changed."""
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """`problems` and `remarks` map each message to the paths that it is about."""


@dataclass(frozen=True)
class Target:
    node: str
    rank: int
    owner: Owner
    mounts: Mounts
    scope: Scope
    purpose: Purpose
