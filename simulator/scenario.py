"""The shape of a scenario file: a fleet, its jobs, and the trouble that comes to them."""

import re
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from decamp.events.model import MAX_MEMBERS, Capacity
from decamp.events.values import Duration, Labels, Name, Size
from decamp.rules import DocumentError
from decamp.rules.documents import Document
from decamp.rules.problems import quote
from decamp.rules.source import Source

VERSION = 1
MOST_NODES = 1_000_000
"""In a whole run, replacements included."""

_SHIPPED = resources.files("decamp.simulator") / "scenarios"


def _share(value: object) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(%?)", str(value), re.ASCII)
    if not found or (share := float(found[1]) / (100 if found[2] else 1)) > 1:
        raise ValueError("must be a share between 0% and 100%")
    return share


Share = Annotated[float, BeforeValidator(_share)]
Period = Annotated[Duration, Field(gt=0)]
Rate = Annotated[Size, Field(gt=0)]
Stem = Annotated[Name, Field(max_length=200)]
"""A name that leaves room for a number."""


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Losses(_Section):
    every: Period
    """A node's mean life."""
    burst: float = Field(default=1.0, ge=1, le=MOST_NODES)
    """How many nodes go together, on average."""
    replaced_after: Duration = 300.0


class Notices(_Section):
    ahead: Duration = 0.0
    missing: Share = 0.0
    late: Share = 0.0
    """Of those that are sent. A late one arrives anywhere between its time and the loss."""


class Rollout(_Section):
    driver: Name
    start: Duration
    """When the first batch goes down."""
    batch: int = Field(default=1, ge=1)
    every: Duration = 1800.0
    ahead: Duration = 1800.0
    downtime: Duration = 600.0


class Pool(_Section):
    name: Stem
    nodes: int = Field(ge=1, le=MOST_NODES)
    gpus: int = Field(default=1, ge=1, le=64)
    gpu_type: Name = "GPU"
    driver: Name = "580.65.06"
    capacity: Capacity = "spot"
    price: float = Field(default=1.0, ge=0, le=1e9)
    """Of one GPU for one hour."""
    link: Rate = 10**9
    """Bytes a second to the store, shared by a node's jobs."""
    labels: Labels = {}
    losses: Losses | None = None
    notice: Notices = Notices()
    rollout: Rollout | None = None


class Jobs(_Section):
    name: Stem
    count: int = Field(default=1, ge=1, le=MOST_NODES)
    gpus: int = Field(default=1, ge=1, le=64)
    members: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    """More than one make a gang. `gpus` and `size` are then each member's."""
    size: Annotated[Size, Field(gt=0, le=10**15)]
    priority: int = Field(default=50, ge=-(2**31), lt=2**31)
    labels: Labels = {}
    saves_itself: bool = False


class Scenario(_Section):
    version: Literal[1] = 1
    description: Annotated[str, Field(max_length=1000)] = ""
    duration: Period
    seeds: int = Field(default=3, ge=1, le=1000)
    restore: Duration = 120.0
    """What every start costs."""
    store_bandwidth: Rate | None = None
    pools: list[Pool] = Field(min_length=1)
    jobs: list[Jobs] = Field(min_length=1)


def shipped_scenarios() -> list[str]:
    return sorted(each.name.removesuffix(".yaml") for each in _SHIPPED.iterdir())


def read_scenario(name: str) -> Scenario:
    """A file, or else a scenario that comes with decamp. Raises DocumentError."""
    if name in shipped_scenarios() and not Path(name).is_file():
        return parse_scenario((_SHIPPED / f"{name}.yaml").read_text("utf-8"), name)
    return _checked(Document(Source.read(Path(name))))


def parse_scenario(text: str, name: str = "<scenario>") -> Scenario:
    return _checked(Document.parse(text, name))


def _checked(document: Document) -> Scenario:
    data = document.data()
    version = data.get("version") if isinstance(data, dict) else None
    if isinstance(version, int) and version > VERSION:
        message = f"version {version} is newer than this decamp reads ({VERSION}); upgrade decamp"
        raise DocumentError([document.problem(("version",), message)])
    scenario = document.read(Scenario)

    for key, entries in (("pools", scenario.pools), ("jobs", scenario.jobs)):
        names = [entry.name for entry in entries]
        for index, name in enumerate(names):
            if name in names[:index]:
                document.report((key, index, "name"), f"repeated name {quote(name)}")
    widest = max(pool.gpus for pool in scenario.pools)
    for index, jobs in enumerate(scenario.jobs):
        if jobs.gpus > widest:
            document.report(("jobs", index, "gpus"), f"no pool's nodes have {jobs.gpus} GPUs")
        elif jobs.members > sum(pool.nodes for pool in scenario.pools if pool.gpus >= jobs.gpus):
            message = f"fewer than {jobs.members} nodes could take a member"
            document.report(("jobs", index, "members"), message)
    for index, pool in enumerate(scenario.pools):
        if pool.losses and pool.nodes * scenario.duration / pool.losses.every > MOST_NODES:
            message = f"at this rate over {MOST_NODES:,} nodes are lost; shorten the scenario"
            document.report(("pools", index, "losses", "every"), message)
    return document.read(Scenario)
