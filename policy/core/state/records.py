"""The journal's schema: the state as records, each small enough to write whole when it changes.

A job takes three. Its spec and its checkpoints' images are bulky and seldom change, and a rescue
should not wait for them to be written again.

A record's keys are its class's field names. `tests/upgrades/surface.txt` lists them, and any
change to a released format's needs a new `FORMAT` and a step in `migrations`.
"""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from pydantic import TypeAdapter

from decamp.events.calls import Call
from decamp.events.model import Image, JobSpec
from decamp.policy.core.state import migrations
from decamp.policy.core.state.durable import MoveBudget, Seen, State, Stats, Ticket
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node, Pool

FORMAT = 4
OLDEST_FORMAT = 3

Table = Literal[
    "specs", "images", "jobs", "nodes", "pools", "tickets", "seen", "calls", "brakes", "tally"
]
Key = tuple[Table, str]

TABLES: dict[Table, TypeAdapter[Any]] = {
    "specs": TypeAdapter(JobSpec),
    "images": TypeAdapter(list[tuple[Image, ...]]),
    "jobs": TypeAdapter(Job),
    "nodes": TypeAdapter(Node),
    "pools": TypeAdapter(Pool),
    "tickets": TypeAdapter(Ticket),
    "seen": TypeAdapter(Seen),
    "calls": TypeAdapter(Call),
    "brakes": TypeAdapter(MoveBudget),
    "tally": TypeAdapter(Stats),
}
_SINGLE = {"brakes": "budget", "tally": "stats"}
"""The tables that have one record, and the field of `State` that each holds."""
_SPEC_TO_COME = {"spec": JobSpec.model_construct(command=("-",))}  # type: ignore[call-arg]


def keys(state: State) -> Iterator[Key]:
    for table in TABLES:
        if table in _SINGLE:
            yield table, ""
        else:
            rows = getattr(state, "jobs" if table in ("specs", "images") else table)
            yield from ((table, name) for name in rows)


def encode(state: State, key: Key) -> bytes:
    """A record as JSON, or `null` if it has been deleted."""
    table, name = key
    value: object
    if table in _SINGLE:
        value = getattr(state, _SINGLE[table])
    elif table == "specs":
        value = state.jobs[name].spec if name in state.jobs else None
    elif table == "images":
        kept = state.jobs[name].checkpoints if name in state.jobs else ()
        value = [each.images for each in kept] or None
    else:
        value = getattr(state, table).get(name)
    return b"null" if value is None else TABLES[table].serializer.to_json(value)


def decode(table: Table, parsed: Any, format: int = FORMAT) -> Any:
    """Make a record from its parsed JSON, which takes several times the memory.

    An unknown key is an error, or a field that was renamed would silently lose its data.
    """
    if parsed is None:
        return None
    if format == 3:
        parsed = migrations.from_format_3(table, parsed)
    row = parsed | _SPEC_TO_COME if table == "jobs" else parsed
    return TABLES[table].validate_python(row, extra="forbid")


def assemble(records: Mapping[Key, Any]) -> State:
    """The state, from the last version of each record, decoded."""
    tables: dict[Table, dict[str, Any]] = {table: {} for table in TABLES}
    for (table, name), value in records.items():
        if value is not None:
            tables[table][name] = value
    for uid, job in tables["jobs"].items():
        job.spec = tables["specs"][uid]
        if uid in tables["images"]:
            _attach(job, tables["images"][uid])
    return State(
        jobs=tables["jobs"],
        nodes=tables["nodes"],
        pools=tables["pools"],
        tickets=tables["tickets"],
        seen=dict(sorted(tables["seen"].items(), key=lambda row: row[1].at)),
        calls=dict(sorted(tables["calls"].items(), key=lambda row: row[1].at)),
        budget=tables["brakes"].get("") or MoveBudget(),
        stats=tables["tally"].get("") or Stats(),
    )


def rebuild(records: Mapping[Key, Any], format: int = FORMAT) -> State:
    """The state, from the last version of each record as parsed JSON. Deleted ones are None."""
    return assemble({key: decode(key[0], parsed, format) for key, parsed in records.items()})


def _attach(job: Job, images: list[tuple[Image, ...]]) -> None:
    source = job.run and job.run.source
    for checkpoint, own in zip(job.checkpoints, images, strict=True):
        checkpoint.images = own
        if source and source.serial == checkpoint.serial:
            source.images = own
