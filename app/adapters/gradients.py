"""Captures and restores gradients, which one optimizer may be accumulating as another steps."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from . import shards


def capture(optimizers: Iterable[Any]) -> dict[int, Any]:
    numbered = enumerate(_parameters(optimizers))
    return {index: shards.to_local(it.grad) for index, it in numbered if it.grad is not None}


def restore(optimizers: Iterable[Any], gradients: Mapping[int, Any]) -> None:
    for index, parameter in enumerate(_parameters(optimizers)):
        if index in gradients:
            parameter.grad = shards.to_shards(gradients[index], parameter).to(parameter.device)


def _parameters(optimizers: Iterable[Any]) -> list[Any]:
    return [it for each in optimizers for group in each.param_groups for it in group["params"]]
