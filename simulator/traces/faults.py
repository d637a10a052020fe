"""InfiniteHBD's format: a JSON array of faults that take a node out of service until repaired."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Literal

from pydantic import Field, JsonValue, ValidationError

from decamp.events.values import Model, Name, describe_invalid
from decamp.rules.problems import quote
from decamp.simulator.traces.csv_reader import mistake
from decamp.simulator.traces.trace import LONGEST, Life, Trace

PUBLISHED_FLEET = 400

_DAY = 86400.0
_BETWEEN = re.compile(r"[\s,]*")


class _Event(Model):
    node_id: Name = Field(coerce_numbers_to_str=True)
    event_time: float = Field(ge=0, le=LONGEST / _DAY)
    event_type: Literal["fault_start", "fault_end"]
    fault_type: JsonValue = None

    @property
    def starts(self) -> bool:
        return self.event_type == "fault_start"


def read_faults(file: str, text: str, fleet_size: int | None) -> Trace:
    events = sorted(_events(file, text), key=lambda each: (each[1].event_time, not each[1].starts))
    if not (began := [event.event_time for _, event in events if event.starts]):
        raise mistake(file, 1, "the file holds no fault_start")
    # Only repairs follow the day of the last fault, and counting them would thin out the rate.
    end = (math.floor(began[-1]) + 1) * _DAY

    up_since = {event.node_id: 0.0 for _, event in events}
    faults: dict[str, Counter[str]] = {node: Counter() for node in up_since}
    lives = []
    for line, event in events:
        node, at = event.node_id, round(event.event_time * _DAY, 3)
        kind = json.dumps(event.fault_type, sort_keys=True)
        if not event.starts and not faults[node][kind]:
            raise mistake(file, line, f"this ends a fault of {quote(node)} that has not started")
        faults[node][kind] += 1 if event.starts else -1
        if event.starts and node in up_since:
            lives.append(Life(node, up_since.pop(node), at, "lost"))
        elif not faults[node].total() and at < end:
            up_since[node] = at
    lives += (Life(node, since, end, "survived") for node, since in up_since.items())

    size = fleet_size or max(PUBLISHED_FLEET, len(faults))
    if size < len(faults):
        raise mistake(file, 1, f"{len(faults)} nodes have faults, more than a fleet of {size}")
    lives += (Life(f"healthy-{n + 1}", 0.0, end, "survived") for n in range(size - len(faults)))
    note = f"The fleet is taken to have {size} nodes, of which {len(faults)} have faults."
    return Trace("faults", end, lives, notes=[note])


def _events(file: str, text: str) -> Iterator[tuple[int, _Event]]:
    """Yield each event with its line number. The brackets are optional, as in JSON Lines."""
    decoder = json.JSONDecoder()
    bracketed = text.lstrip().startswith("[")
    at, line, counted = text.index("[") + 1 if bracketed else 0, 1, 0
    while True:
        at = gap.end() if (gap := _BETWEEN.match(text, at)) else at
        line, counted = line + text.count("\n", counted, at), at
        if text[at : at + 1] == ("]" if bracketed else "") and not text[at + 1 :].strip():
            return
        try:
            value, at = decoder.raw_decode(text, at)
            yield line, _Event.model_validate(value)
        except ValidationError as error:
            raise mistake(file, line, f"not a fault event: {describe_invalid(error)}") from None
        except json.JSONDecodeError as error:
            raise mistake(file, error.lineno, f"not JSON: {error.msg.lower()}") from None
        except (RecursionError, ValueError):
            raise mistake(file, line, "not a fault event: too deep or too long") from None
