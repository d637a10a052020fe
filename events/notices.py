"""Notices: what the outside world tells decamp. Their JSON is a public contract."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from decamp.events import cloudevents
from decamp.events.kinds import ENGINE_KINDS, KINDS, traits
from decamp.events.values import Labels, Model, Name, describe_invalid, did_you_mean

MAX_NOTICE_BYTES = 64 * 1024

_CUSTOM = re.compile(r"custom(\.[\w-]+)+")


class MalformedNotice(ValueError):
    """The payload is not a notice. The message says why."""


def check_kind(kind: str) -> str:
    if kind in KINDS or (len(kind) <= 253 and _CUSTOM.fullmatch(kind)):
        return kind
    if kind in ENGINE_KINDS:
        raise ValueError(f"only the engine can see {kind}, so it cannot be sent as a notice")
    hint = did_you_mean(kind[:100], KINDS) or f"; use one of {', '.join(KINDS)} or custom.NAME"
    raise ValueError(f"unknown kind {kind[:100]!r}{hint}")


def _in_range(deadline: datetime) -> datetime:
    if not datetime(1970, 1, 1, tzinfo=UTC) <= deadline < datetime(9000, 1, 1, tzinfo=UTC):
        raise ValueError("must lie between the years 1970 and 9000; leave it out if there is none")
    return deadline


class Notice(Model):
    # Schedulers number their jobs, and a script should not need to quote the number.
    model_config = ConfigDict(coerce_numbers_to_str=True)

    v: Literal[1] = 1
    kind: Annotated[str, AfterValidator(check_kind)]
    """Such as `spot.reclaim`."""
    node: Name | None = None
    """A node's name or its cloud instance id."""
    instance: Name | None = None
    """The cloud's id, where `node` is a name. It is matched first, since names are reused."""
    job: Name | None = None
    """A job's name or UID."""
    deadline: Annotated[AwareDatetime, AfterValidator(_in_range)] | None = None
    """When the node or the job goes."""
    id: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    """The same for every copy of one event. On `notice.cancel`, the notice to withdraw."""
    reason: Annotated[str, Field(max_length=4096)] = ""
    xid: int | None = Field(default=None, ge=0, lt=2**31)
    """The code of a `gpu.fault`."""
    gpu: Name | None = None
    """The faulty GPU's UUID or index."""
    driver: Name | None = None
    """The version that a `driver.upgrade` installs."""
    labels: Labels = Field(default_factory=dict)
    """For rules to read."""

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        if isinstance(labels := given.get("labels"), dict):
            given["labels"] = {key: value for key, value in labels.items() if value is not None}
        return given

    @model_validator(mode="after")
    def _has_target(self) -> Self:
        if self.node is None and traits(self.kind).needs_node:
            raise ValueError(f"{self.kind} needs a 'node'")
        if self.node is None and self.job is None:
            raise ValueError("no target: give a 'node' or a 'job'")
        return self


def read_notice(payload: bytes, headers: Mapping[str, str] | None = None) -> Notice:
    """Read a notice, bare or as the data of a CloudEvent."""
    if len(payload) > MAX_NOTICE_BYTES:
        raise MalformedNotice(f"{len(payload)} bytes is over the limit of {MAX_NOTICE_BYTES}")
    try:
        body, event_id = cloudevents.unwrap(payload, headers or {})
    except ValueError as error:
        raise MalformedNotice(str(error)) from None
    if not isinstance(body, dict):
        raise MalformedNotice('not a JSON object such as {"kind": "spot.reclaim", "node": "gpu-7"}')
    if isinstance(version := body.get("v"), int) and version > 1:
        raise MalformedNotice(f"this decamp reads notices of version 1, not version {version}")
    # A cancel's id names the notice to withdraw, which its envelope's does not.
    if body.get("id") is None and body.get("kind") != "notice.cancel":
        body["id"] = event_id
    try:
        return Notice.model_validate(body)
    except ValidationError as error:
        raise MalformedNotice(describe_invalid(error)) from None
