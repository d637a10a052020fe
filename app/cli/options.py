"""What all commands share: the common options, and where an option's value may come from."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click
from click.core import ParameterSource

from decamp.errors import FileError
from decamp.settings import FleetSettings, variable_for

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


F = TypeVar("F", bound=Callable[..., Any])

_PATHS = {"FILE": "file", "PATH": "file", "DIR": "dir", "URL_OR_DIR": "dir"}
_TOLD_TO_JOBS = ("job", "signal", "members", "port", "address")
"""Inside a job or its hooks, these DECAMP_ variables describe the job and do not set options."""


@dataclass
class Common(FleetSettings):
    """The common options' values, and what is known of the config file."""

    secret_config: Path | None = None
    """The config file, if it holds credentials."""
    places: Mapping[str, str] | None = None
    """The FILE:LINE:COL of each value that the config file gave."""
    unread: dict[str, str] = field(default_factory=dict)
    """The unparsed values during shell completion, which seldom needs them."""


def common() -> Common:
    return click.get_current_context().ensure_object(Common)


class Option(click.Option):
    """An option that may also come from DECAMP_<OPTION> or the config file.

    One that is `typed_only` may not, because the same name is set there for other commands.
    """

    def __init__(self, *args: Any, typed_only: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.key = next(name for name in self.opts if name.startswith("--")).removeprefix("--")
        self.typed_only = typed_only
        self.envvar = None if typed_only else variable_for(self.key)

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        if self.key in _TOLD_TO_JOBS and "DECAMP_SAVED" in os.environ:
            return None
        return super().resolve_envvar_value(ctx)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> "list[CompletionItem]":
        from click.shell_completion import CompletionItem

        if kind := _PATHS.get(self.metavar or ""):
            return [CompletionItem(incomplete, type=kind)]
        return super().shell_complete(ctx, incomplete)

    def handle_parse_result(
        self, ctx: click.Context, opts: Mapping[str, Any], args: list[str]
    ) -> tuple[Any, list[str]]:
        """Parse the option, and report a bad value against the variable or file that set it."""
        try:
            return super().handle_parse_result(ctx, opts, args)
        except click.BadParameter as error:
            places = ctx.ensure_object(Common).places or {}
            if self.name in opts or isinstance(error, click.MissingParameter):
                raise
            if self.resolve_envvar_value(ctx) is not None:
                error.param_hint = str(self.envvar)
            elif self.name in places:
                raise FileError(f"{places[self.name]}: {self.key}: {error.message}") from None
            raise


def option(*names: str, **settings: Any) -> Callable[[F], F]:
    return click.option(*names, cls=Option, **settings)


def json_option(function: F) -> F:
    return option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")(function)


def was_typed(name: str) -> bool:
    """Whether an option was on the command line, and not just set for all commands."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE
