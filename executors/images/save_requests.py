"""Requests for a gang's offline save, by which its members' nodes reach each other with no engine.

A request lies in the folder of the checkpoint that it asks for, and is pruned with it. That number
is reserved for one run, so no other run obeys it.
"""

from typing import Literal

from pydantic import Field, ValidationError

from decamp.events.commands import OfflineSave
from decamp.events.values import Model
from decamp.executors.images import layout
from decamp.executors.images.store import Store


class _Request(Model):
    v: Literal[1] = 1
    epoch: int
    rank: int = Field(ge=0)


def write(store: Store, save: OfflineSave) -> None:
    request = _Request(epoch=save.member.epoch, rank=save.member.rank)
    key = layout.save_request(save.member.job, save.checkpoint)
    store.put(key, request.model_dump_json().encode())


def asked_by(store: Store, save: OfflineSave) -> int | None:
    """Return the rank whose node has asked for this save, if any has."""
    data = store.peek(layout.save_request(save.member.job, save.checkpoint))
    try:
        request = _Request.model_validate_json(data or b"")
    except ValidationError:
        return None
    return request.rank if request.epoch == save.member.epoch else None
