"""Keeps one copy of the values that arrive again and again, such as the host in every image."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from hashlib import blake2b
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

from pydantic import BaseModel, WrapValidator, model_validator
from pydantic_core import to_json

from decamp.events.values import Model

T = TypeVar("T", bound=Hashable)

_first_copy = lru_cache(maxsize=4096, typed=True)(lambda value: value)
_set_of: Callable[[frozenset[str]], set[str]] = lru_cache(maxsize=256)(set)


class Interned(Model):
    """A base for models that must be small, as the engine holds hundreds of thousands of them."""

    @model_validator(mode="after")
    def _share_field_names(self) -> Self:
        """Share pydantic's set of given field names, which would be larger than the fields."""
        given = _set_of(frozenset(self.__pydantic_fields_set__))
        object.__setattr__(self, "__pydantic_fields_set__", given)
        return self


def common(value: T) -> T:
    """Return a recently seen equal value, or else this one, so that copies share memory."""
    return cast(T, _first_copy(value))


def intern_texts(texts: dict[str, str]) -> dict[str, str]:
    return dict(zip(map(_first_copy, texts), map(_first_copy, texts.values()), strict=True))


def read_once() -> WrapValidator:
    """Make a validator that returns the same object for the same JSON, while that object lives."""
    alive: WeakValueDictionary[bytes, BaseModel] = WeakValueDictionary()

    def read(given: Any, validate: Callable[[Any], BaseModel]) -> BaseModel:
        if not isinstance(given, dict):
            return validate(given)
        key = blake2b(to_json(given), digest_size=16).digest()
        return alive.get(key) or alive.setdefault(key, validate(given))

    return WrapValidator(read)
