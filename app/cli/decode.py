"""`decamp decode`: what a provider's raw payload means."""

import json
import sys
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
from pydantic import AliasChoices, Field, ValidationError

from decamp.cli import output
from decamp.cli.command import command
from decamp.cli.options import option
from decamp.cli.values import NAME
from decamp.errors import DecampError
from decamp.events import files
from decamp.events.notices import read_notice
from decamp.events.sources import alertmanager, aws, azure, gcp, kubernetes, nvml
from decamp.events.sources.decoding import (
    Context,
    Decoder,
    MaybeTime,
    Payload,
    Undecodable,
    parse_json,
    parse_time,
    read_change,
)
from decamp.events.values import Duration, Name, describe_invalid

DECODERS: dict[str, Decoder] = {
    "aws": aws.decode,
    "gcp": gcp.decode,
    "azure": azure.decode,
    "kubernetes": kubernetes.decode,
    "alertmanager": alertmanager.decode,
    "cloudevents": lambda payload, context: [read_notice(payload, context.headers)],
    "nvml": nvml.decode,
}

_LARGEST = 16 * 1024**2


class _ContextFile(Payload):
    received_at: MaybeTime = None
    machine: Name | None = Field(None, alias="self")
    path: str = ""
    headers: dict[str, str] = Field(default_factory=dict)
    previous: Any = Field(None, validation_alias=AliasChoices("previous", "previous_value"))
    reservations: dict[str, list[str]] = Field(default_factory=dict)
    preemption_notice_seconds: Duration = 0.0


def _time(ctx: click.Context, parameter: click.Parameter, text: str | None) -> datetime | None:
    try:
        return parse_time(text)
    except Undecodable as error:
        raise click.BadParameter(f"{error}; write it like 2027-01-05T10:02:00Z") from None


@command(epilog=f"SOURCE is one of {', '.join(DECODERS)}. A FILE of - is stdin.")
@click.argument("source", metavar="SOURCE", type=click.Choice(list(DECODERS)))
@click.argument("file", type=click.Path(allow_dash=True, path_type=Path))
@option("--self", "machine", type=NAME, metavar="ID", help="The machine that asked for it.")
@option("--path", help="The metadata path that gave it. By default, judged by its shape.")
@option("--at", metavar="TIME", callback=_time, help="When it came. By default, now.")
@option("--context", type=click.Path(path_type=Path), help="JSON: headers, the previous reply.")
@option("--json", is_flag=True, expose_value=False, hidden=True)  # It prints nothing else anyway.
def decode(source: str, file: Path, context: Path | None, **given: Any) -> None:
    """Print the notices that a raw payload means, as a JSON array. It works offline.

    \b
    Example:
      decamp decode aws action.json --self i-0abc --path spot/instance-action
    """
    known = read_context(context, file.parent) if context else Context(datetime.now(UTC))
    known = replace(known, **{key: value for key, value in given.items() if value is not None})
    payload = _read(file)
    notices, fault = read_change(DECODERS[source], payload, known)
    if notices or not fault:
        output.say_json([notice.model_dump(mode="json") for notice in notices])
    if fault:
        raise DecampError(f"{file}: cannot be read as {source}: {fault}")


def read_context(file: Path, payloads: Path) -> Context:
    try:
        said = _ContextFile.model_validate(parse_json(_read(file)))
    except Undecodable as error:
        raise DecampError(f"{file}: {error}") from None
    except ValidationError as error:
        raise DecampError(f"{file}: {describe_invalid(error)}") from None
    return Context(
        at=said.received_at or datetime.now(UTC),
        machine=said.machine,
        path=said.path,
        headers=said.headers,
        previous=_previous(said.previous, file.parent, payloads),
        reservations=said.reservations,
        preemption_notice=said.preemption_notice_seconds,
    )


def _previous(said: object, *folders: Path) -> bytes | None:
    """Return the previous reply, given as JSON, as text, or as the name of a file."""
    if not isinstance(said, str):
        return None if said is None else json.dumps(said).encode()
    if said.endswith((".json", ".txt")) and said.isprintable():
        places = [folder / said for folder in folders]
        return _read(next(filter(Path.exists, places), places[0]))
    return said.encode(errors="replace")


def _read(file: Path) -> bytes:
    try:
        if str(file) == "-":
            return files.read_stream(sys.stdin.buffer, _LARGEST)
        return files.read_file(file, _LARGEST)
    except OSError as error:
        raise DecampError(f"cannot read {file}: {error.strerror}") from None
