"""What the client's methods take, and how it is read. A bad value raises ValueError."""

import contextlib
import os
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import TypedDict, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from decamp.events.limits import oversized_spec
from decamp.events.model import JobSpec, MethodChoice, Profile
from decamp.events.values import Name, as_datetime, describe_invalid, parse_duration
from decamp.jobfile import JobFile

M = TypeVar("M", bound=BaseModel)

Duration = float | str | timedelta
Path = str | os.PathLike[str]

_LIKE_A_UNIX_TIME = 1e9
_NAME: TypeAdapter[str] = TypeAdapter(Name)


class AdoptOptions(TypedDict, total=False):
    """The keys of a job file that a running process does not settle by itself."""

    node: str
    cpus: float
    memory: int | str
    priority: int
    labels: Mapping[str, str]
    grace: Duration
    lease: Duration
    directories: Sequence[Path]
    exclude: Sequence[Path]
    port: int
    ready: str
    ready_timeout: Duration


class JobOptions(AdoptOptions, total=False):
    """The keys of a job file."""

    cwd: Path
    env: Mapping[str, str]
    log: Path
    gpus: int
    method: MethodChoice
    signal: str
    saves_and_exits: bool
    resume_args: str | Sequence[str]
    saved_codes: Sequence[int]
    adapters: bool
    members: int
    addresses: Sequence[str]
    reconnects: bool
    bundle: Path
    pre_stop: str | Sequence[Path]
    post_ready: str | Sequence[Path]
    profile: Profile
    io_uring: bool
    gpu_library: bool
    versions: Mapping[str, str]


@contextlib.contextmanager
def plain_faults() -> Iterator[None]:
    """Turn a ValidationError into a ValueError without the input, which may hold an environment."""
    try:
        yield
    except ValidationError as error:
        raise ValueError(describe_invalid(error)) from None


def build(model: type[M], **fields: object) -> M:
    """Validate fields into a model. Fields that are None keep the model's defaults."""
    with plain_faults():
        return model.model_validate({k: _plain(v) for k, v in fields.items() if v is not None})


def sendable(job: JobFile, uid: str) -> JobSpec:
    with plain_faults():
        spec = job.spec(uid)
    if cause := oversized_spec(spec):
        raise ValueError(cause)
    return spec


def _plain(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    return [_plain(each) for each in value] if isinstance(value, list | tuple) else value


def name_of(kind: str, value: object) -> str:
    """Validate a name. This rejects None, which in a query would mean every job."""
    try:
        return _NAME.validate_python(value)
    except ValidationError as error:
        raise ValueError(f"{kind}: {describe_invalid(error)}") from None


def seconds(duration: Duration) -> float:
    return parse_duration(_plain(duration))


def instant(when: datetime | Duration) -> datetime:
    """A time, or a duration from now."""
    if isinstance(when, str) and re.match(r"\s*\d{4}-", when):
        try:
            when = datetime.fromisoformat(when.strip().upper())
        except ValueError:
            raise ValueError(
                f"{when!r} is not a time; write it like 2027-01-05T10:02:00Z"
            ) from None
    if isinstance(left := _plain(when), int | float) and left < 0:
        when = 0  # A notice whose deadline has passed must still be sent.
    if not isinstance(when, datetime):
        # Taken for a duration, it would put off the rescue by fifty years.
        if (ahead := seconds(when)) >= _LIKE_A_UNIX_TIME:
            raise ValueError(f"{when!r} looks like a Unix time; give the seconds that are left")
        return as_datetime(time.time() + ahead)
    if when.tzinfo is None:
        raise ValueError(f"{when.isoformat()} has no time zone; write it like 2027-01-05T10:02:00Z")
    return when
