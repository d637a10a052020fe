"""How the ranks of a training agree, over the process group that the job already has."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from ..handshake import _SIZES
from .agreement import Agreement


class Ranks:
    def __init__(self, device: Any) -> None:
        """`device` is the one on which this rank trains."""
        import torch

        self._torch, self._distributed = torch, torch.distributed
        grouped = torch.distributed.is_available() and torch.distributed.is_initialized()
        self.rank: int = torch.distributed.get_rank() if grouped else 0
        self.size: int = torch.distributed.get_world_size() if grouped else 1
        self._device = torch.device("cpu")
        self._posted: set[str] = set()
        if self.size > 1 and "gloo" not in (backend := str(torch.distributed.get_backend())):
            offloaded = "nccl" in backend and device.type != "cuda"
            self._device = torch.device("cuda") if offloaded else device

    @property
    def has_outsiders(self) -> bool:
        """Whether a launcher has started ranks that are not in the process group."""
        return any(int(os.environ.get(name) or 1) > self.size for name in _SIZES)

    def post(self, facts: Iterable[str]) -> None:
        """Tell the other ranks what holds for this one. This is no collective call."""
        self._posted = set(facts)
        if self.size > 1:
            store = self._distributed.distributed_c10d._get_default_store()
            self._agreement = Agreement(store, self.rank, self.size, self._posted)

    def all_posted(self, fact: str, timeout: float) -> bool:
        """Say whether every rank has posted `fact`. All that ask get the same answer."""
        if self.size == 1:
            return fact in self._posted
        return self._agreement.all_posted(fact, timeout)

    def least(self, *numbers: int) -> list[int]:
        """Return the minimum of each number over all ranks. This is a collective call."""
        if self.size == 1:
            return list(numbers)
        vote = self._torch.tensor(numbers, dtype=self._torch.int32, device=self._device)
        self._distributed.all_reduce(vote, self._distributed.ReduceOp.MIN)
        return list(vote.tolist())

    def everyone(self, mine: bool) -> bool:
        return bool(self.least(int(mine))[0])

    def gather(self, mine: bytes | None) -> list[bytes | None]:
        """Return what each rank has passed. This is a collective call."""
        gathered = [mine] * self.size
        if self.size > 1:
            with self._on_device():
                self._distributed.all_gather_object(gathered, mine)
        return gathered

    def broadcast(self, mine: bytes, sender: int) -> bytes:
        """Return what the sender has passed. This is a collective call."""
        box = [mine]
        if self.size > 1:
            with self._on_device():
                self._distributed.broadcast_object_list(box, sender)
        return box[0]

    def _on_device(self) -> Any:
        on_gpu = self._device.type == "cuda"
        return self._torch.cuda.device(self._device) if on_gpu else contextlib.nullcontext()
