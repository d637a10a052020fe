"""The shape of a scenario file: a fleet, its jobs, and the trouble that comes to them."""

import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from decamp.events.model import MAX_CPUS, MAX_MEMBERS, MAX_MEMORY, Capacity
from decamp.events.values import Duration, Labels, Name, Size, format_size
from decamp.rules import DocumentError
from decamp.rules.documents import Document
from decamp.rules.problems import quote
from decamp.rules.schema import Packs
from decamp.rules.source import Source

VERSION = 1
MOST_NODES = 1_000_000
"""In a whole run, replacements included."""
MOST_EVENTS = 1_000_000
"""The arrivals of one kind of job in a whole run, and likewise the returns of its users."""

_SHIPPED = resources.files("decamp.simulator") / "scenarios"


def _share(value: object) -> float:
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(%?)", str(value), re.ASCII)
    if not found or (share := float(found[1]) / (100 if found[2] else 1)) > 1:
        raise ValueError("must be a share between 0% and 100%")
    return share


Share = Annotated[float, BeforeValidator(_share)]
Period = Annotated[Duration, Field(gt=0)]
Rate = Annotated[Size, Field(gt=0)]
Cpus = Annotated[float, Field(ge=0, le=MAX_CPUS)]
Memory = Annotated[Size, Field(le=MAX_MEMORY)]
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
    cpus: Cpus | None = None
    memory: Memory | None = None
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


class Use(_Section):
    """The mean lengths of the periods for which a user works with a job, and leaves it."""

    busy: Period
    idle: Period


class Jobs(_Section):
    name: Stem
    count: int = Field(default=1, ge=0, le=MOST_NODES)
    """How many are submitted at the start."""
    arrives_every: Period | None = None
    """The mean time between later ones."""
    work: Period | None = None
    """The mean running time after which one ends."""
    use: Use | None = None
    urgent: bool = False
    """Whether the report counts their waits apart. The core sees only their priority."""
    gpus: int = Field(default=1, ge=1, le=64)
    cpus: Cpus = 0.0
    memory: Memory = 0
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
    packs: Packs = ()
    """The rules under test, unless others are given."""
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
    for index, jobs in enumerate(scenario.jobs):
        for key, message in (*_misfit(jobs, scenario.pools), *_bad_counts(jobs, scenario.duration)):
            document.report(("jobs", index, key), message)
    for index, pool in enumerate(scenario.pools):
        if pool.losses and pool.nodes * scenario.duration / pool.losses.every > MOST_NODES:
            message = f"at this rate over {MOST_NODES:,} nodes are lost; shorten the scenario"
            document.report(("pools", index, "losses", "every"), message)
    return document.read(Scenario)


def _misfit(jobs: Jobs, pools: list[Pool]) -> Iterator[tuple[str, str]]:
    """Yield the first key, if any, that keeps these jobs from ever starting."""
    needs = {
        "gpus": f"{jobs.gpus} GPUs",
        "cpus": f"{jobs.cpus:g} CPUs beside its GPUs",
        "memory": f"{format_size(jobs.memory)} of memory beside its GPUs and CPUs",
    }
    for key, need in needs.items():
        pools = [
            it for it in pools if (has := getattr(it, key)) is None or has >= getattr(jobs, key)
        ]
        if not pools:
            yield key, f"no pool's nodes have {need}"
            return
    if jobs.members > sum(pool.nodes for pool in pools):
        yield "members", f"fewer than {jobs.members} nodes could take a member"


def _bad_counts(jobs: Jobs, seconds: float) -> Iterator[tuple[str, str]]:
    arrivals = seconds / jobs.arrives_every if jobs.arrives_every else 0
    returns = seconds / (jobs.use.busy + jobs.use.idle) if jobs.use else 0
    if not (jobs.count or arrivals):
        yield "count", "must be at least 1, unless 'arrives_every' brings jobs later"
    elif arrivals > MOST_EVENTS:
        yield "arrives_every", f"at this rate over {MOST_EVENTS:,} jobs come; shorten the scenario"
    elif (jobs.count + arrivals) * returns > MOST_EVENTS:
        yield "use", f"users would return over {MOST_EVENTS:,} times; shorten the scenario"
