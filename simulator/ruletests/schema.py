"""What a file of rule tests may say."""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from decamp.events.kinds import ENGINE_KINDS, KINDS
from decamp.events.model import (
    MAX_CPUS,
    MAX_MEMBERS,
    MAX_MEMORY,
    Capacity,
    JobState,
    Method,
    MethodChoice,
    NodeState,
)
from decamp.events.notices import Notice, check_kind
from decamp.events.values import Duration, Labels, Model, Name, Size, describe_invalid, did_you_mean
from decamp.simulator.world.hardware import CHIP, DRIVER, HEARTBEAT

VERSION = 1
LONGEST = 60 * 86400.0

_JOB_VERBS = ("checkpoint", "move", "suspend", "resume", "cancel", "verify")
_NODE_VERBS = ("drain", "cordon", "uncordon", "fence")


def _known_version(version: int) -> int:
    if version != VERSION:
        raise ValueError(f"this decamp reads tests of version {VERSION}, not version {version}")
    return version


def _within_reach(seconds: float) -> float:
    if seconds > LONGEST:
        raise ValueError("must lie within 60d of the test's start")
    return seconds


def _plausible(start: datetime) -> datetime:
    if not 2000 <= start.year < 3000:
        raise ValueError("must lie between the years 2000 and 3000")
    return start


def _listed(value: object) -> object:
    return value if isinstance(value, list | None) else [value]


def _bounded(value: object) -> object:
    if value == {}:
        raise ValueError("give 'at_least', 'at_most' or both")
    return value if isinstance(value, dict | None) else {"at_least": value, "at_most": value}


def _named_job(value: object) -> object:
    return {"job": value} if isinstance(value, str) else value


def _kind_of_call(kind: str) -> str:
    own = ("while", *ENGINE_KINDS)
    try:
        return kind if kind in own else check_kind(kind)
    except ValueError:
        hint = did_you_mean(kind[:100], (*own, *KINDS))
        hint = hint or f"; use {', '.join(own)} or the kind of a notice"
        raise ValueError(f"unknown kind {kind[:100]!r}{hint}") from None


Cpus = Annotated[float, Field(ge=0, le=MAX_CPUS)]
Memory = Annotated[Size, Field(le=MAX_MEMORY)]
Percent = Annotated[int, Field(ge=0, le=100)]


class _Keys(Model):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="after")
    def _has_no_blanks(self) -> Self:
        for key in sorted(self.model_fields_set):
            if getattr(self, key) is None:
                raise ValueError(f"{key!r} has no value; give it one, or remove it")
        return self


class NodeSpec(_Keys):
    capacity: Capacity = "on-demand"
    pool: Name | None = None
    labels: Labels = Field(default_factory=dict)
    gpus: int = Field(default=1, ge=0, le=64)
    cpus: Cpus | None = None
    memory: Memory | None = None
    price: float | None = Field(default=None, ge=0)
    gpu_type: Name = CHIP
    driver: Name = DRIVER
    criu: bool = True
    notice: Duration | None = None
    heartbeat: Duration = Field(default=HEARTBEAT, ge=1, le=3600)
    save_rate: Size = Field(default=400 * 10**6, gt=0)
    parallel_saves: int = Field(default=1, ge=1)


class JobSpec(_Keys):
    node: Name | None = None
    gpus: int = Field(default=1, ge=0, le=64)
    cpus: Cpus = 0.0
    memory: Memory = 0
    port: int | None = Field(default=None, ge=1, le=65535)
    members: int = Field(default=1, ge=1, le=MAX_MEMBERS)
    reconnects: bool = False
    priority: int = Field(default=50, ge=-(2**31), lt=2**31)
    labels: Labels = Field(default_factory=dict)
    method: MethodChoice = "auto"
    saves_itself: bool = False
    size: Size = 4 * 10**9
    save: Duration | None = None
    restore: Duration | None = None
    work: Duration | None = None
    uses_memory: Memory | None = None
    gpu_utilization: Percent = 100
    loopback: bool = False

    @model_validator(mode="after")
    def _listens_on_a_port(self) -> Self:
        if self.loopback and not self.port:
            raise ValueError("'loopback' says where the job listens; give it a 'port' too")
        return self


class NoticeSpec(_Keys):
    kind: Annotated[str, AfterValidator(check_kind)]
    node: Name | None = None
    job: Name | None = None
    deadline: Duration | None = None
    id: str | None = None
    reason: str = ""
    xid: int | None = None
    gpu: Name | None = None
    driver: Name | None = None
    labels: Labels = Field(default_factory=dict)

    @model_validator(mode="after")
    def _is_a_notice(self) -> Self:
        try:
            Notice.model_validate(self.model_dump(exclude={"deadline"}))
        except ValidationError as error:
            raise ValueError(describe_invalid(error)) from None
        return self


class Command(_Keys):
    verb: Literal[
        "checkpoint", "move", "suspend", "resume", "cancel", "verify",
        "drain", "cordon", "uncordon", "fence", "pause", "unpause",
    ]  # fmt: skip
    job: Name | None = None
    node: Name | None = None
    to: Name | None = None
    cold: bool = False

    @model_validator(mode="after")
    def _fits_its_verb(self) -> Self:
        needed = (
            {"job"} if self.verb in _JOB_VERBS else {"node"} if self.verb in _NODE_VERBS else ()
        )
        allowed = {"verb", *needed, *{"move": ["to"], "resume": ["to", "cold"]}.get(self.verb, ())}
        for key in set(needed) - self.model_fields_set:
            raise ValueError(f"{self.verb} needs a {key!r}")
        for key in sorted(self.model_fields_set - allowed):
            raise ValueError(f"{self.verb} takes no {key!r}")
        return self


class Reboot(_Keys):
    node: Name
    down: Duration = 60.0
    driver: Name | None = None


class Exit(_Keys):
    job: Name
    rank: int = Field(default=0, ge=0)
    code: int = Field(default=1, ge=0, le=255)


class Fail(_Keys):
    job: Name
    next: Literal["save", "restore"]
    times: int = Field(default=1, ge=1)


class Busy(_Keys):
    job: Name
    gpu_utilization: Percent | None = None


class Need(_Keys):
    gpus: int | None = None
    cpus: Cpus | None = None
    memory: Memory | None = None
    members: int | None = None
    chip: Name | None = None
    driver: Name | None = None


class Call(_Keys):
    rule: Name
    kind: Annotated[str, AfterValidator(_kind_of_call)] | None = None
    reason: str | None = None
    need: Need | None = None


class Count(_Keys):
    at_least: int = Field(default=0, ge=0)
    at_most: int | None = Field(default=None, ge=0)


class Time(_Keys):
    at_least: Duration = 0.0
    at_most: Duration | None = None


class Expect(_Keys):
    job: Name | None = None
    node: Name | None = None
    nodes: list[Name] | None = None
    state: Annotated[str, Field(max_length=64)] | None = None
    rule: Name | None = None
    method: Method | None = None
    checkpoints: Annotated[Count | None, BeforeValidator(_bounded)] = None
    saves: Annotated[Count | None, BeforeValidator(_bounded)] = None
    cold_starts: Annotated[Count | None, BeforeValidator(_bounded)] = None
    yields: Annotated[Count | None, BeforeValidator(_bounded)] = None
    suspensions: Annotated[Count | None, BeforeValidator(_bounded)] = None
    resumes: Annotated[Count | None, BeforeValidator(_bounded)] = None
    moves: Annotated[Count | None, BeforeValidator(_bounded)] = None
    calls: Annotated[Count | None, BeforeValidator(_bounded)] = None
    call: Call | None = None
    client: Literal["served", "waiting", "refused"] | None = None
    lost: Annotated[Time | None, BeforeValidator(_bounded)] = None
    says: Annotated[str, Field(min_length=1)] | None = None

    @property
    def states(self) -> list[str]:
        return [*JobState] if self.job else [*NodeState]

    @property
    def claims(self) -> list[str]:
        """The keys that say something of the job or, if none is named, of the node."""
        given = self.model_fields_set - {"job" if self.job else "node"}
        return [key for key in type(self).model_fields if key in given]

    @model_validator(mode="after")
    def _claims_something(self) -> Self:
        if not (self.job or self.node):
            raise ValueError("name the 'job' or the 'node' that it is about")
        if not self.claims:
            raise ValueError("it expects nothing; add a key such as 'state'")
        for key in () if self.job else sorted(set(self.claims) - {"state", "says"}):
            raise ValueError(f"{key!r} is about a job; name the 'job'")
        return self


class Step(_Keys):
    at: Annotated[Duration, AfterValidator(_within_reach)] | None = None
    notice: NoticeSpec | None = None
    command: Command | None = None
    join: dict[Name, NodeSpec] | None = None
    run: dict[Name, JobSpec] | None = None
    silence: Name | None = None
    reconnect: Name | None = None
    vanish: Name | None = None
    reboot: Reboot | None = None
    exit: Exit | None = None
    fail: Fail | None = None
    damage: Name | None = None
    idle: Name | None = None
    busy: Annotated[Busy | None, BeforeValidator(_named_job)] = None
    connect: Name | None = None
    receiver: Literal["down", "up"] | None = None
    expect: Expect | None = None

    @property
    def action(self) -> tuple[str, Any]:
        (key,) = self.model_fields_set - {"at"}
        return key, getattr(self, key)

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if len(given := sorted(self.model_fields_set - {"at"})) > 1:
            raise ValueError(f"a step does one thing; give {' and '.join(given)} a step each")
        if not given:
            raise ValueError(f"a step needs one of {', '.join(list(type(self).model_fields)[1:])}")
        return self


class Scenario(_Keys):
    name: Name
    start: Annotated[AwareDatetime, AfterValidator(_plausible)] | None = None
    nodes: dict[Name, NodeSpec] = Field(default_factory=dict)
    jobs: dict[Name, JobSpec] = Field(default_factory=dict)
    steps: list[Step] = Field(min_length=1)


class Suite(_Keys):
    version: Annotated[int, AfterValidator(_known_version)] = VERSION
    rules: Annotated[list[Path], BeforeValidator(_listed)]
    proof: bool = False
    nodes: dict[Name, NodeSpec] = Field(default_factory=dict)
    jobs: dict[Name, JobSpec] = Field(default_factory=dict)
    tests: list[Scenario] = Field(min_length=1)
