"""The file behind `--config`.

Its keys are options' names, and one file may serve every command: each takes the keys it knows.
Under a command's name are options for that command alone, which win over those outside.
"""

import functools
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import click
from pydantic import BaseModel, ConfigDict, Field, create_model

from decamp.cli.options import Common, Option
from decamp.cli.values import LABEL, VARIABLE
from decamp.errors import FileError
from decamp.rules import DocumentError
from decamp.rules.documents import Document, Where
from decamp.rules.source import Source
from decamp.settings import BESIDE_THE_FILE

_NOT_IN_A_FILE = ("config",)
_PAIRS = (LABEL, VARIABLE)
_ONLY_IN_ITS_SECTION = {("executor", key) for key in ("http", "http-token", "http-token-file")}
"""At the top level of a file, these keys apply to the engine and not to the executor."""


def apply(path: Path, ctx: click.Context) -> None:
    """Check the whole file, and make its values the defaults of the command being parsed."""
    try:
        document = Document(source := Source.read(path))
        # To know every key means importing every command, so this command's own are tried first.
        checked = document.validate(_model(ctx.command, ctx, version=Literal[1]))
        if checked is None or document.problems:
            checked = Document(source).read(
                _model(ctx.find_root().command, ctx, version=Literal[1])
            )
        content = checked.model_dump(by_alias=True, exclude_unset=True)
    except DocumentError as error:
        raise FileError(str(error)) from None
    names = {option.key: option.name or "" for option in _options(ctx.command, ctx)}
    defaults, places = {}, {}
    for where, section in _sections(content, _command_path(ctx)):
        for key in names.keys() & section.keys():
            if not where and (ctx.info_name, key) in _ONLY_IN_ITS_SECTION:
                continue
            value = _as_option(section[key], key, ctx)
            if value is not None:
                place = document.problem((*where, key), "")
                if key in BESIDE_THE_FILE:
                    value = str(path.parent / str(value))
                defaults[names[key]] = value
                places[names[key]] = f"{place.file}:{place.line}:{place.column}"
    ctx.default_map = defaults
    common = ctx.ensure_object(Common)
    common.places = places
    common.secret_config = path if _holds_credentials(content) else None


def _command_path(ctx: click.Context) -> list[str]:
    return [*_command_path(ctx.parent), ctx.info_name or ""] if ctx.parent else []


def _sections(content: dict[str, Any], path: list[str]) -> Iterator[tuple[Where, dict[str, Any]]]:
    """Yield the sections that apply to a command, the most general first."""
    yield (), content
    for depth, name in enumerate(path, start=1):
        if not isinstance(content.get(name), dict):
            return
        content = content[name]
        yield tuple(path[:depth]), content


def _as_option(value: object, key: str, ctx: click.Context) -> object:
    option = next(each for each in _options(ctx.command, ctx) if each.key == key)
    if isinstance(value, dict):
        # Some keys, such as `node` and `watch`, name a command too: this may be its section.
        return [f"{name}={text}" for name, text in value.items()] if option.type in _PAIRS else None
    return [value] if option.multiple and isinstance(value, str) else value


def _holds_credentials(section: dict[str, Any]) -> bool:
    return any(
        _holds_credentials(value)
        if isinstance(value, dict)
        else key == "http-token" or (key == "nats" and "@" in value)
        for key, value in section.items()
    )


def _subcommands(command: click.Command, ctx: click.Context) -> dict[str, click.Command]:
    if not isinstance(command, click.Group):
        return {}
    found = {name: command.get_command(ctx, name) for name in command.list_commands(ctx)}
    return {name: each for name, each in found.items() if each}


def _options(command: click.Command, ctx: click.Context) -> Iterator[Option]:
    """Yield the options of a command and of all its subcommands."""
    for parameter in command.params:
        if isinstance(parameter, Option) and not (
            parameter.typed_only or parameter.key in _NOT_IN_A_FILE
        ):
            yield parameter
    for each in _subcommands(command, ctx).values():
        yield from _options(each, ctx)


def _model(command: click.Command, ctx: click.Context, **more: Any) -> type[BaseModel]:
    """Build the model of a command's section. Values stay text, for the options' types to parse."""
    shapes = {key: [shape] for key, shape in more.items()}
    for option in _options(command, ctx):
        if option.type in _PAIRS:
            shapes[option.key] = [dict[str, str], list[str], str]
        elif option.multiple:
            shapes[option.key] = [list[str], str]
        else:
            shapes[option.key] = [bool if option.is_flag else str]
    for name, each in _subcommands(command, ctx).items():
        shapes.setdefault(name, []).append(_model(each, ctx))
    fields: dict[str, Any] = {
        f"key_{index}": (functools.reduce(operator.or_, shape), Field(default=None, alias=key))
        for index, (key, shape) in enumerate(sorted(shapes.items()))
    }
    return create_model("Section", __config__=ConfigDict(extra="forbid"), **fields)
