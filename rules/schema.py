"""The shape of a rule file. Its docstrings are what an editor shows."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    field_validator,
    model_validator,
)
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from decamp.events.kinds import ENGINE_KINDS, KINDS
from decamp.events.model import MethodChoice
from decamp.events.notices import check_kind
from decamp.events.values import Name, did_you_mean, parse_duration

VERSION = 1

Action = Literal[
    "checkpoint", "migrate", "yield", "suspend", "resume", "recover", "restart", "ignore"
]
Pack = Literal["make-room", "park-idle", "back-to-spot", "call-for-help"]
Otherwise = Literal["keep_waiting", "cold_start", "fail"]

_CUSTOM_PATTERN = re.compile(r"custom(\.[\w-]+)*\.\*")
_AMOUNT = re.compile(r"([0-9]{1,9})|([0-9]{1,3}(?:\.[0-9]{1,3})?) ?%")


@dataclass(frozen=True, slots=True)
class Amount:
    """A count, or a percentage of some total."""

    value: float
    percent: bool = False

    def of(self, total: int) -> int:
        """Apply the amount to a total. A percentage is rounded down, but to no less than one."""
        return max(1, int(self.value * total / 100)) if self.percent else int(self.value)

    def __str__(self) -> str:
        return f"{self.value:g}%" if self.percent else str(int(self.value))


def _amount(value: object) -> Amount:
    found = _AMOUNT.fullmatch(str(value))
    if found and found[1]:
        return Amount(int(found[1]))
    if found and 0 < float(found[2]) <= 100:
        return Amount(float(found[2]), percent=True)
    raise ValueError("must be a count, such as 4, or a percentage above 0% and up to 100%")


def _longer_than_zero(seconds: float) -> float:
    if seconds == 0:
        raise ValueError("must be longer than zero")
    return seconds


def _interval(value: object) -> float | Literal["auto"]:
    if value == "auto":
        return "auto"
    try:
        seconds = parse_duration(value)
    except ValueError as error:
        raise ValueError(f"{error}, or write auto") from None
    return _longer_than_zero(seconds)


def _kind_or_pattern(kind: str) -> str:
    if _CUSTOM_PATTERN.fullmatch(kind) or kind in ENGINE_KINDS:
        return kind
    if "*" in kind:
        raise ValueError("only custom kinds take a *, as in custom.*; list the others by name")
    if "," in kind:
        raise ValueError("several kinds go in brackets, as in [spot.reclaim, job.preempt]")
    hint = did_you_mean(kind[:100], (*KINDS, *ENGINE_KINDS))
    if any(repr(each) in hint for each in ENGINE_KINDS) and not kind.startswith("custom."):
        raise ValueError(f"unknown kind {kind[:100]!r}{hint}")
    return check_kind(kind)


def check_url(url: str) -> str:
    """Check a webhook's address. The messages never repeat it, as it may hold a secret."""
    try:
        parts = urlsplit(url)
        whole = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        whole = False
    if not whole or not url.isprintable() or " " in url:
        raise ValueError("must be an address such as https://scaler.example/hook")
    if parts.username is not None:
        raise ValueError("must not hold a user or a password; put a token in 'token_file'")
    return url


def _absolute(path: str) -> str:
    if not path.startswith("/") or not path.isprintable():
        raise ValueError("must be an absolute path on the engine's machine")
    return path


def _number(value: object) -> object:
    """Accept a quoted whole number, since templates quote theirs. Reject a boolean."""
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,9}", value) else value


def _as_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _either(*choices: dict[str, Any]) -> WithJsonSchema:
    return WithJsonSchema({"anyOf": list(choices)})


_NUMBER = BeforeValidator(_number)
_SECONDS: dict[str, Any] = {"type": "number", "minimum": 0}
_UNITS = {"type": "string", "pattern": r"^([0-9.]+|([0-9.]+ *(ms|[wdhms]) *)+)$"}
_CUSTOM = {"type": "string", "pattern": r"^custom\..+"}
_KIND = {"anyOf": [{"enum": [*KINDS, *ENGINE_KINDS, "custom.*"]}, _CUSTOM]}
_PACK = {"enum": list(get_args(Pack))}

Span = Annotated[float, BeforeValidator(parse_duration), _either(_UNITS, _SECONDS)]
PositiveSpan = Annotated[Span, AfterValidator(_longer_than_zero)]
Interval = Annotated[
    float | Literal["auto"], PlainValidator(_interval), _either({"const": "auto"}, _UNITS, _SECONDS)
]
CountOrPercentage = Annotated[
    Amount,
    PlainValidator(_amount),
    PlainSerializer(str),
    _either({"type": "integer", "minimum": 0}, {"type": "string", "pattern": r"^[0-9.]+ ?%?$"}),
]
Kinds = Annotated[
    tuple[Annotated[str, AfterValidator(_kind_or_pattern)], ...],
    BeforeValidator(_as_list),
    _either(_KIND, {"type": "array", "items": _KIND, "minItems": 1}),
]
Packs = Annotated[
    tuple[Pack, ...], BeforeValidator(_as_list), _either(_PACK, {"type": "array", "items": _PACK})
]
AbsolutePath = Annotated[str, AfterValidator(_absolute)]
Expression = Annotated[str, _either({"type": "string"}, {"type": "boolean"})]


class _Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _has_a_value(cls, value: object) -> object:
        # Taken as absent, a `when:` whose text was lost would match every job.
        if value is None:
            raise ValueError("must have a value")
        return value


class PreferenceSpec(_Section):
    when: Expression
    """A CEL condition on `target`."""
    weight: Annotated[float, Field(ge=-1e9, le=1e9), _NUMBER] = 1
    """Added to the score of each node for which the condition is true. It may be negative."""


class RestoreSpec(_Section):
    require: Expression | None = None
    """A CEL condition that a node, `target`, must meet to take the job."""
    prefer: tuple[PreferenceSpec, ...] = ()
    """Of the nodes that can take the job, the one with the highest score does."""
    wait: Span | None = None
    """How long to wait for a node that fits. By default 15m with keep_waiting, or else 0."""
    otherwise: Otherwise = "keep_waiting"
    """What to do when the wait is over."""


class Webhook(_Section):
    url: Annotated[str, AfterValidator(check_url)] | None = Field(default=None, repr=False)
    """Where to POST."""
    url_file: AbsolutePath | None = None
    """In place of `url`: a file that holds it, for an address that is itself a secret."""
    token_file: AbsolutePath | None = None
    """A file that holds a bearer token. Both files are read at each attempt."""
    format: Literal["cloudevents", "slack"] = "cloudevents"
    """The form of the body."""

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if (self.url is None) == (self.url_file is None):
            raise ValueError("needs either 'url' or 'url_file'")
        return self


class RuleSpec(_Section):
    name: Name
    """Unique among all files. A default rule's name replaces that rule."""
    on: Kinds = ()
    """The kinds of event that set the rule off."""
    while_: Expression | None = Field(default=None, alias="while")
    """In place of `on`: a CEL condition over job, node and now that sets the rule off."""
    every: Interval | None = None
    """In place of `on`: the running time between checkpoints, or auto."""
    when: Expression | None = None
    """A CEL condition over event, job, node and now."""
    before: Span | None = None
    """Act no earlier than this long before the notice's deadline."""
    for_: Span | None = Field(default=None, alias="for")
    """Act only once the event has stood, or the `while` has held, for this long."""
    do: Action | None = None
    """What to do with each job that the rule matches."""
    call: Webhook | None = None
    """A webhook to tell of each job that the rule matches, whichever rule's action wins."""
    method: MethodChoice = "auto"
    """How to save the job."""
    restore: RestoreSpec = RestoreSpec()
    """Where the job may come back, and what to do when it cannot."""


class Breaker(_Section):
    moves: CountOrPercentage = Amount(100)
    """This many voluntary moves trip the breaker."""
    within: PositiveSpan = 600.0
    """The time over which they are counted."""
    rest: Span = 1800.0
    """How long voluntary moves are then held."""


class Budgets(_Section):
    moves_at_once: CountOrPercentage = Amount(25, percent=True)
    """How many voluntary moves may be under way: a count, or a percentage of the jobs."""
    min_run_time: Span = 0.0
    """How long a job runs before it can be moved voluntarily."""
    breaker: Breaker = Breaker()
    """Stops a storm of voluntary moves."""


class Retention(_Section):
    keep_last: Annotated[int, Field(ge=1), _NUMBER] = 3
    """How many checkpoints of each job to keep."""
    max_age: PositiveSpan = 7 * 86400.0
    """Older checkpoints are removed, except those that a job may still need."""


class RuleFile(_Section):
    """Rules that tell decamp when to freeze a job, and where it comes back."""

    model_config = ConfigDict(title="decamp rules")

    version: Annotated[Literal[1], _NUMBER] = 1
    """The version of the rule language."""
    defaults: bool = True
    """Whether the default pack applies after these rules."""
    packs: Packs = ()
    """Ready-made rules to turn on. They apply after these rules, and before the default pack."""
    rules: tuple[RuleSpec, ...] = ()
    """For each job, the first rule that matches wins."""
    budgets: Budgets = Budgets()
    """Limits on voluntary moves. They never hold back a rescue or a manual command."""
    retention: Retention = Retention()
    """Which checkpoints to keep."""
    proof: bool = True
    """Whether new jobs are saved early and drilled, and moves that can wait are checked first."""


class _ForEditors(GenerateJsonSchema):
    """Describes what people write, and not the Python values that stand for a key left out."""

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"])

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        described, default = self.generate_inner(schema["schema"]), schema.get("default")
        if isinstance(default, Amount):
            default = str(default)
        return described | ({"default": default} if isinstance(default, str | int | float) else {})

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def json_schema() -> dict[str, Any]:
    """JSON Schema for editors. It checks the shape; only loading checks the conditions."""
    schema = RuleFile.model_json_schema(schema_generator=_ForEditors)
    return {"$schema": _ForEditors.schema_dialect} | schema
