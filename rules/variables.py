"""The variables of conditions: their types, and how each is read from the facts."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from decamp.events.values import as_datetime
from decamp.rules.facts import Facts, NodeFacts

Reader = Callable[[Facts, NodeFacts | None], object]
"""Takes the facts and the target, and gives a value for CEL, or None where there is none."""

# CEL's arithmetic on time overflows at 292 years, and a notice may name the year 8999.
_FARTHEST = 200 * 365 * 86400.0

_NODE = {
    "name": "string",
    "capacity": "string",
    "pool": "string",
    "labels": "map",
    "gpus": "int",
    "gpu_type": "string",
    "driver": "string",
    "reclaimed": "bool",
    "price": "double",
}
_FIELDS = {
    "event": {
        "kind": "string",
        "id": "string",
        "since": "timestamp",
        "reason": "string",
        "xid": "int",
        "xid_action": "string",
        "gpu": "string",
        "driver": "string",
        "exit_code": "int",
        "waiting_job": "string",
        "waiting_priority": "int",
        "labels": "map",
    },
    "job": {
        "name": "string",
        "priority": "int",
        "labels": "map",
        "gpus": "int",
        "members": "int",
        "owner": "int",
        "method": "string",
        "saves_itself": "bool",
        "size": "int",
        "restarts": "int",
        "checkpoints": "int",
        "run_time": "duration",
        "work_at_risk": "duration",
        "lease_expired": "bool",
        "state": "string",
        "cpus": "double",
        "memory": "int",
        "port": "int",
        "idle_time": "duration",
        "gpu_utilization": "int",
        "wait_time": "duration",
        "suspended_by": "string",
        "is_pod": "bool",
    },
    "node": _NODE,
    "target": _NODE,
}
_CONVERT: dict[str, Callable[[Any], object]] = {
    "string": str,
    "int": int,
    "double": float,
    "bool": bool,
    "map": dict,
    "timestamp": as_datetime,
    "duration": lambda seconds: timedelta(seconds=seconds),
}


@dataclass(frozen=True, slots=True)
class Variable:
    type: str
    read: Reader


def _field(owner: str, name: str, type_: str) -> Variable:
    convert = _CONVERT[type_]

    def read(facts: Facts, target: NodeFacts | None) -> object:
        record = target if owner == "target" else getattr(facts, owner)
        return None if record is None else convert(getattr(record, name))

    return Variable(type_, read)


def _deadline(facts: Facts, _: NodeFacts | None) -> object:
    if facts.event is None or facts.event.deadline is None:
        return None
    return as_datetime(min(facts.event.deadline, facts.now + _FARTHEST))


VARIABLES = {
    f"{owner}.{name}": _field(owner, name, type_)
    for owner, fields in _FIELDS.items()
    for name, type_ in fields.items()
} | {
    "event.deadline": Variable("timestamp", _deadline),
    "event.has_deadline": Variable("bool", lambda facts, _: _deadline(facts, None) is not None),
    "now": Variable("timestamp", lambda facts, _: as_datetime(facts.now)),
}

DRIFTING = frozenset(
    {"now", "job.run_time", "job.work_at_risk", "job.size", "job.checkpoints", "node.reclaimed"}
    | {"job.idle_time", "job.gpu_utilization", "job.wait_time"}
)
"""The variables that change while a job runs, with no notice to report the change."""
