"""Replaces methods of a framework."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from . import report
from .versions import Framework

_MARK = "_decamp_adapter"


def is_patchable(framework: Framework, needs: dict[Any, tuple[str, ...]]) -> bool:
    """Check that these classes have the methods that an adapter uses, and are not yet patched."""
    methods = {
        f"{owner.__name__}.{name}": getattr(owner, name, None)
        for owner, names in needs.items()
        for name in names
    }
    if lacking := [name for name, method in methods.items() if method is None]:
        warning = f"{framework} cannot save itself: the adapter needs {', '.join(lacking)}"
        report.publish(str(framework), False, warning)
    return not lacking and not any(hasattr(method, _MARK) for method in methods.values())


def is_usable(framework: Framework) -> bool:
    """Say whether to go on. In a release that is far from those tested, nothing is touched."""
    if not framework.is_usable:
        report.publish(str(framework), False, framework.warning)
    return framework.is_usable


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Make a method call `around`, with the original method before its own arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(wrapper, _MARK, True)
    setattr(owner, name, wrapper)


@contextlib.contextmanager
def replaced(instance: Any, **attributes: Any) -> Iterator[None]:
    """Give one object other attributes or methods for a while."""
    before = {name: vars(instance)[name] for name in attributes if name in vars(instance)}
    vars(instance).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            vars(instance).pop(name, None)
        vars(instance).update(before)
