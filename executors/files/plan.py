"""What a restore must do so that the job finds its files as they were, and for whom."""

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
    """What the job wrote after its checkpoint, as it is now."""
    of_others: set[str] = field(default_factory=set)
    """Those of these paths that the job did not write: older copies of its directories' files."""
    remove: list[Entry] = field(default_factory=list)
    """What it left here before a move, and has since replaced or deleted."""
    rename: list[tuple[str, Entry]] = field(default_factory=list)
    truncate: list[Entry] = field(default_factory=list)
    make: list[Entry] = field(default_factory=list)
    private: list[Entry] = field(default_factory=list)
    """Held files that the processes get copies of, while their paths lead to the node's."""
    as_found: set[str] = field(default_factory=set)
    """Held files that the processes get although they have changed."""
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """These two hold paths, by what there is to say of them."""


@dataclass(frozen=True)
class Target:
    node: str
    rank: int
    owner: Owner
    mounts: Mounts
    scope: Scope
    purpose: Purpose
