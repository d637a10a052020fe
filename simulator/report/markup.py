"""Builds HTML and SVG, escaping all content that is not already `Markup`."""

import html
from collections.abc import Iterable

from decamp.events.text import spell_out


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"]


def tag(element: str, /, *content: Content, **attributes: str | float) -> Markup:
    """Build an element. In attribute names `_` becomes `-`, and a trailing one is dropped."""
    written = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for name, value in attributes.items()
    )
    if element in ("meta", "input"):
        return Markup(f"<{element}{written}>")
    return Markup(f"<{element}{written}>{_render(content)}</{element}>")


def _render(content: Content) -> str:
    if isinstance(content, Markup):
        return content
    return _escape(content) if isinstance(content, str) else "".join(map(_render, content))


def _value(value: str | float) -> str:
    return _escape(value) if isinstance(value, str) else f"{round(value, 2):g}"


def _escape(text: str) -> str:
    return html.escape(spell_out(text))
