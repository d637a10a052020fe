"""The layout of an adapter's save in $DECAMP_SAVE_DIR, and the training to which it belongs."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from . import shards
from .origin import Origin, difference

_WHOLE = "training"
_SUMMARY = "decamp.json"
_PER_RANK = "ranks.pt"
_LARGEST_TO_GATHER = 2**20
"""Bytes. Every rank holds what all have gathered, on its GPU in the case of NCCL."""


class Save(NamedTuple):
    folder: Path
    step: int
    sharded: bool
    identity: dict[str, str]
    origin: Origin

    def own_state(self, rank: int, device: object) -> dict[str, Any]:
        """Undo `pack`. What was on the rank's GPU goes to `device`, and the rest where it was."""
        was_on, values = self._packed(rank)
        moves = {} if was_on == "cpu" else {was_on: str(device)}
        return {
            name: load(self.folder / it if isinstance(it, str) else io.BytesIO(it), moves)
            for name, it in values.items()
        }

    def _packed(self, rank: int) -> Any:
        return load(io.BytesIO(load(self.folder / _PER_RANK)[rank]))

    def objection(self, identity: Mapping[str, str], origin: Origin, rank: int) -> str:
        """Say why this rank of a training must not load the save, if so."""
        saved = {**dict.fromkeys(identity, "unset"), **self.identity}
        # The other ranks may have seeds and data of their own, and resume only if the first does.
        other_stage = "" if rank else self.origin.objection(origin)
        if other := difference(saved, identity) or other_stage:
            return f"it is another training's, whose {other}"
        files = [self.folder / it for it in self._packed(rank)[1].values() if isinstance(it, str)]
        files += [shards.file_in(self.folder, rank)] if self.sharded else []
        if not all(each.exists() for each in files):
            return f'another node has the state of rank {rank}; give --node-rank "$DECAMP_RANK"'
        return ""


def identify(models: Iterable[Any], settings: Mapping[str, object]) -> dict[str, str]:
    """Describe a training by what stays the same when its command is run again.

    A script may skip the stages that it has finished, so that another training comes first.
    """
    parameters = (each for model in models for each in model.named_parameters())
    shapes = [(name, it.requires_grad, *it.size()) for name, it in parameters]
    model = hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]
    described = {"script": Path(sys.argv[0]).name, "model": model, **settings}
    return {name: str(value) for name, value in described.items()}


def find(save_dir: Path) -> Save | None:
    folder = save_dir / _WHOLE
    if not (folder / _SUMMARY).exists():
        return None
    summary = json.loads((folder / _SUMMARY).read_text())
    return Save(folder, origin=Origin(**summary.pop("origin")), **summary)


def draft_in(save_dir: Path, request: str) -> Path:
    return save_dir / f"{_WHOLE}.{request}"


def pack(own_state: Mapping[str, object], device: object, draft: Path) -> bytes:
    """Return a rank's state for `describe`, after writing its large values to this node's draft.

    These files are named by their content, so ranks with equal values may change places.
    """
    values: dict[str, bytes | str] = {}
    for name, value in own_state.items():
        values[name] = data = _to_bytes(value)
        if len(data) > _LARGEST_TO_GATHER:
            values[name] = file_name = f"own-{hashlib.sha256(data).hexdigest()[:32]}.pt"
            if not (draft / file_name).exists():
                partial = draft / f".{os.getpid()}"  # A restarted rank may find this draft again.
                partial.write_bytes(data)
                partial.replace(draft / file_name)
    return _to_bytes((str(device), values))


def describe(draft: Save, own_states: list[bytes | None]) -> None:
    """Every node keeps each rank's small state, since a launcher may number the nodes anew."""
    dump(own_states, draft.folder / _PER_RANK)
    summary = {"step": draft.step, "sharded": draft.sharded, "identity": draft.identity}
    (draft.folder / _SUMMARY).write_text(json.dumps({**summary, "origin": draft.origin._asdict()}))


def commit(draft: Path) -> None:
    """Make `draft` the save, and remove the last one and any other draft."""
    (draft / _SUMMARY).stat()
    whole = draft.with_name(_WHOLE)
    if whole.exists():
        whole.rename(draft.with_name(f"{draft.name}.replaced"))
    draft.rename(whole)
    for other in draft.parent.glob(f"{_WHOLE}.*"):
        shutil.rmtree(other, ignore_errors=True)


def _to_bytes(state: object) -> bytes:
    buffer = io.BytesIO()
    dump(state, buffer)
    return buffer.getvalue()


def dump(state: object, file: Path | io.BytesIO) -> None:
    import torch

    torch.save(state, file)


def load(file: Path | io.BytesIO, devices: Any = "cpu") -> Any:
    import torch

    return torch.load(file, map_location=devices, weights_only=False)  # The job itself wrote it.
