"""Commands and groups that take the common options, wherever on the line those stand."""

import difflib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from decamp.cli.options import Common, Option
from decamp.settings import CREDENTIALS

_COMMON = {
    "nats": ("URL", "The NATS server, with any credentials. By default, a running `decamp up`."),
    "fleet": ("NAME", "The fleet, where several share a server.  [default: default]"),
    "config": ("FILE", "A YAML file of options."),
}


def _keep(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is None:
        return
    if ctx.resilient_parsing:
        ctx.ensure_object(Common).unread[parameter.name or ""] = value
    elif parameter.name == "config":
        from decamp.cli import config

        config.apply(Path(value), ctx)
    else:
        try:
            ctx.ensure_object(Common).set((parameter.name or "").replace("_", "-"), value)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None


class Command(click.Command):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.short_help = inspect.cleandoc(self.help or "").partition("\n")[0]
        self.params += [
            Option(
                [f"--{name}"],
                metavar=metavar,
                help=words,
                callback=_keep,
                expose_value=False,
                is_eager=name == "config",
                hidden=name in CREDENTIALS,  # They would bury each command's own options.
            )
            for name, (metavar, words) in (_COMMON | CREDENTIALS).items()
        ]


class Group(click.Group):
    """Takes the common options too, and hands them on as if they had followed the command."""

    command_class = Command

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params += [
            click.Option(
                [f"--{name}"], metavar=metavar, help=words, callback=_hand_on, expose_value=False
            )
            for name, (metavar, words) in (_COMMON | CREDENTIALS).items()
        ]

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        names = self.list_commands(ctx)
        unknown = args[0] not in names and not ctx.resilient_parsing
        if unknown and (close := difflib.get_close_matches(args[0], names, n=1)):
            ctx.fail(f"No such command {args[0]!r}. Did you mean {close[0]!r}?")
        name, command, rest = super().resolve_command(ctx, args)
        return name, command, [*ctx.meta.pop(__name__, ()), *rest]


def _hand_on(ctx: click.Context, parameter: click.Parameter, value: str | None) -> None:
    if value is not None:
        ctx.meta.setdefault(__name__, []).append(f"{parameter.opts[0]}={value}")


def command(**settings: Any) -> Callable[[Callable[..., None]], Command]:
    return click.command(cls=Command, **settings)


def group() -> Callable[[Callable[..., None]], Group]:
    return click.group(cls=Group)
