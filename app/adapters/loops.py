"""The adapter for a loop of the user's own, with plain PyTorch or with accelerate."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import Path
from typing import Any, TypeVar, overload

from . import best, gradients, randomness, saves, shards
from .origin import Origin
from .ranks import Ranks
from .saves import Save
from .training import Training
from .versions import Framework

Item = TypeVar("Item")

_STATES = "states.pt"
_GATHER_THEIR_STATE = ("FullyShardedDataParallel", "DeepSpeedEngine", "ZeroRedundancyOptimizer")


@overload
def resumable(items: Iterable[Item], *state: Any) -> Iterator[Item]: ...
@overload
def resumable(items: Iterable[Item], *state: Any, epochs: int) -> Iterator[tuple[int, Item]]: ...
def resumable(items: Iterable[Any], *state: Any, epochs: int | None = None) -> Iterator[Any]:
    """Yield `items`, save `state` between two of them when decamp asks, and resume from there.

    `state` is the model, the optimizer and whatever else has `state_dict` and `load_state_dict`.
    An `Accelerator` stands for all that it has prepared. With `epochs`, this goes through `items`
    that many times, calls `set_epoch` on a loader's sampler, and yields `(epoch, item)`.
    """
    for each in state:
        if not (_is_accelerator(each) or hasattr(each, "load_state_dict")):
            raise TypeError(f"resumable cannot save a {type(each).__name__}: it has no state_dict")
    if "DECAMP_ASKED" in os.environ:
        pairs = _Adapter(items, state, epochs).run()
    else:
        pairs = ((epoch, item) for epoch in _epochs(items, 0, epochs) for item in items)
    return (item for _, item in pairs) if epochs is None else pairs


def _epochs(items: Any, first: int, epochs: int | None) -> Iterator[int]:
    for epoch in range(first, 1 if epochs is None else epochs):
        for each in _with_samplers(items):
            if epochs is not None and hasattr(each, "set_epoch"):
                each.set_epoch(epoch)
        yield epoch


def _with_samplers(loader: Any) -> Iterator[Any]:
    yield loader
    for name in ("sampler", "batch_sampler"):
        if (inner := getattr(loader, name, None)) is not None:
            yield from _with_samplers(inner)


def _is_accelerator(value: Any) -> bool:
    return any(each.__name__ == "Accelerator" for each in type(value).__mro__)


def _parts_of(value: Any) -> list[Any]:
    if not _is_accelerator(value):
        return [value]
    scalers = [value.scaler] if value.scaler else []
    return [
        *value._models,
        *value._optimizers,
        *value._schedulers,
        *value._custom_objects,
        *scalers,
    ]


def _is_common(part: Any) -> bool:
    """Ranks keep their models and optimizers in step. Other parts, such as a cursor, may differ."""
    return hasattr(part, "named_parameters") or hasattr(part, "param_groups")


class _Adapter:
    def __init__(self, items: Iterable[Any], state: tuple[Any, ...], epochs: int | None) -> None:
        self._items, self._state, self._epochs = items, state, epochs
        self._accelerator = next(filter(_is_accelerator, state), None)
        self._parts: list[Any] = []
        self._epoch = self._position = self._count = 0
        self._has_stepped = False
        name, module = ("accelerate",) * 2 if self._accelerator else ("PyTorch", "torch")
        self._training = Training(Framework(name, str(__import__(module).__version__)), self)
        try:
            self._length = len(items) if isinstance(items, Sized) else None
        except TypeError:  # A loader has a length only if its dataset does.
            self._length = None

    def run(self) -> Iterator[tuple[int, Any]]:
        resumed = self._training.begin()
        optimizers = [getattr(it, "optimizer", it) for it in self._having("param_groups")]
        hooks = [
            each.register_step_post_hook(self._note_step)
            for each in optimizers
            if hasattr(each, "register_step_post_hook")
        ]
        self._counts_steps = bool(hooks)
        finished = False
        try:
            yield from self._iterate(self._load(*resumed) if resumed else None)
            finished = True
        except GeneratorExit:
            # This may be a `break` or an error in the loop's body, which only the exit tells apart.
            finished = True
            self._training.reopen_after_crash()
            raise
        finally:
            for hook in hooks:
                hook.remove()
            self._training.end(finished)

    def _iterate(self, saved: dict[str, Any] | None) -> Iterator[tuple[int, Any]]:
        for epoch in _epochs(self._items, self._epoch, self._epochs):
            if saved:
                self._restore_randomness(saved["at_epoch_start"])
            else:
                self._epoch, self._position = epoch, 0
            self._at_epoch_start = self._capture_randomness()
            if self._count and not saved:
                self._offer()
            rest = self._skip(self._position)
            if saved and self._position:
                randomness.restore(saved["now"])
            saved = None
            for item in rest:
                self._has_stepped = False
                yield epoch, item
                self._position += 1
                self._count += 1
                if self._position != self._length:
                    self._offer()

    def _skip(self, count: int) -> Iterator[Any]:
        """Draw again what was drawn before, which also brings a loader's workers to that point."""
        if isinstance(self._items, range):
            return iter(self._items[count:])
        rest = iter(self._items)
        for _ in itertools.islice(rest, count):
            pass
        return (item for item in rest)  # A second `iter` would start some iterators again.

    def _note_step(self, *_: object) -> None:
        self._has_stepped = True

    def _offer(self) -> None:
        # Without a step of the optimizer, gradients are being accumulated.
        self._training.offer(self._count, ready=self._has_stepped or not self._counts_steps)

    def _generators(self) -> list[Any]:
        found = (getattr(each, "generator", None) for each in _with_samplers(self._items))
        return [each for each in found if hasattr(each, "get_state")]

    def _capture_randomness(self) -> Any:
        return randomness.capture(), [each.get_state() for each in self._generators()]

    def _restore_randomness(self, state: Any) -> None:
        randomness.restore(state[0])
        for generator, each in zip(self._generators(), state[1]):
            generator.set_state(each)

    def _having(self, attribute: str) -> list[Any]:
        return [each for each in self._parts if hasattr(each, attribute)]

    def device(self) -> Any:
        import torch

        self._parts = [part for each in self._state for part in _parts_of(each)]
        weights = (
            each for model in self._having("named_parameters") for each in model.parameters()
        )
        return next((each.device for each in weights), torch.device("cpu"))

    def obstacle(self, ranks: Ranks) -> str:
        modules = [each for model in self._having("named_modules") for each in model.modules()]
        optimizers = [getattr(each, "optimizer", each) for each in self._having("param_groups")]
        for each in (*modules, *optimizers):
            if type(each).__name__ in _GATHER_THEIR_STATE:
                return f"resumable does not know {type(each).__name__}; use FSDP2, or Handshake"
        return ""

    def identity(self) -> Mapping[str, str]:
        settings = {"length": self._length, "epochs": self._epochs, "state": len(self._parts)}
        return saves.identify(self._having("named_parameters"), settings)

    def origin(self) -> Origin:
        return Origin.new(".", {})

    def best_checkpoints(self) -> list[best.Checkpoint]:
        return []

    def scripts_step(self) -> int:
        return 0

    def is_sharded(self) -> bool:
        return any(shards.is_sharded(each) for each in self._having("named_parameters"))

    def own_state(self) -> Mapping[str, object]:
        optimizers = self._having("param_groups")
        others = {f"part-{i}": it for i, it in enumerate(self._parts) if not _is_common(it)}
        return {
            "epoch": self._epoch,
            "position": self._position,
            "at_epoch_start": self._at_epoch_start,
            "now": randomness.capture(),
            "gradients": gradients.capture(optimizers if len(optimizers) > 1 else ()),
            **dict(zip(others, self._states_of(others.values()))),
        }

    def _states_of(self, parts: Iterable[Any]) -> list[Any]:
        """This may make collective calls."""
        sharded = self.is_sharded()
        return [shards.state_of(each) if sharded else each.state_dict() for each in parts]

    def write(self, folder: Path, rank: int, leads: bool) -> None:
        states = self._states_of(filter(_is_common, self._parts))
        if self.is_sharded():
            saves.dump(states, shards.file_in(folder, rank))
        elif leads:
            saves.dump(states, folder / _STATES)

    def _load(self, save: Save, own_state: dict[str, Any]) -> dict[str, Any]:
        shard = shards.file_in(save.folder, self._training.ranks.rank)
        common = iter(saves.load(shard if save.sharded else save.folder / _STATES))
        for index, part in enumerate(self._parts):
            # `own_state` lasts as long as the loop, so it must not keep tensors on the GPU.
            state = next(common) if _is_common(part) else own_state.pop(f"part-{index}")
            if save.sharded:
                shards.load_into(part, state)
            else:
                part.load_state_dict(state)
        gradients.restore(self._having("param_groups"), own_state.pop("gradients"))
        self._count, self._epoch = save.step, own_state["epoch"]
        self._position = own_state["position"]
        return own_state
