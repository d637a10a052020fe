"""Saves and loads one rank's part of a sharded model, as FSDP2 and tensor parallelism make.

PyTorch's distributed checkpoints need a disk that all ranks share. A job comes back with as many
ranks as it had, so each can keep its own shards instead, with no collective call.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_LAYOUT = "decamp.shard"
_PLAIN = (dict, OrderedDict)


def is_sharded(model: Any) -> bool:
    _reshard(model)
    return any(_is_shard(each) for each in model.parameters())


def file_in(folder: Path, rank: int) -> Path:
    return folder / f"shards-{rank}.pt"


def state_of(holder: Any) -> Any:
    """Return the `state_dict` of a module, an optimizer or the like, with plain tensors."""
    _reshard(holder)
    return to_local(holder.state_dict())


def load_into(holder: Any, state: Any) -> None:
    """Undo `state_of`."""
    _reshard(holder)
    if hasattr(holder, "param_groups"):
        parameters = [each for group in holder.param_groups for each in group["params"]]
        kept = {key: to_shards(it, parameters[key]) for key, it in state["state"].items()}
        state = {**state, "state": kept}
    else:
        now = holder.state_dict()
        state = {key: to_shards(it, now.get(key)) for key, it in state.items()}
    holder.load_state_dict(state)


def _reshard(holder: Any) -> None:
    """After an evaluation, FSDP2 leaves the outermost module's parameters gathered."""
    modules: Iterable[Any] = holder.modules() if hasattr(holder, "modules") else ()
    for module in modules:
        if hasattr(module, "_get_fsdp_state"):
            module.reshard()


def _is_shard(value: Any) -> bool:
    return hasattr(value, "to_local") and hasattr(value, "placements")


def to_local(value: Any) -> Any:
    if _is_shard(value):
        layout = (value.placements, value.shape, value.stride())
        return {_LAYOUT: layout, "local": value.to_local().detach()}
    if type(value) in _PLAIN:
        return {key: to_local(each) for key, each in value.items()}
    return value


def to_shards(value: Any, like: Any) -> Any:
    """`like` is a tensor on the device mesh to which the shards in `value` belong."""
    if type(value) not in _PLAIN:
        return value
    if _LAYOUT not in value:
        return {key: to_shards(each, like) for key, each in value.items()}
    from torch.distributed.tensor import DTensor

    placements, shape, stride = value[_LAYOUT]
    return DTensor.from_local(
        value["local"], like.device_mesh, placements, run_check=False, shape=shape, stride=stride
    )
