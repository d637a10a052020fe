"""`decamp source`, and the options of every command that makes watchers."""

import dataclasses
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

import anyio
import click

from decamp import sources
from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.logging import log_options, start_logging
from decamp.cli.options import F, option
from decamp.cli.values import DURATION, NAME, PERIOD
from decamp.events.api import SourceName
from decamp.events.connection import connect
from decamp.events.sources.publisher import SourceConfig, Watcher
from decamp.sources import NODE_SOURCES, SourceSettings

ALL_SOURCES = get_args(SourceName)

_PATH = click.Path(path_type=Path)


def _url(*schemes: str) -> Callable[[click.Context, click.Parameter, str | None], str | None]:
    def check(ctx: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
        try:
            parts = urlsplit(text or "")
            if text is None or (parts.scheme in schemes and parts.hostname and parts.port != 0):
                return text
        except ValueError:
            pass
        raise click.BadParameter(f"{text!r} is not a URL; write it like {schemes[0]}://HOST")

    return check


def _with(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for each in reversed(options):
            function = each(function)
        return function

    return decorate


node_source_options = _with(
    option(
        "--metadata-url",
        metavar="URL",
        callback=_url("http"),
        help="Ask here instead of at the cloud's own metadata address.",
    ),
    option(
        "--gcp-preemption-notice",
        type=DURATION,
        help="The Spot VM's preemption notice duration.  [default: 0s]",
    ),
    option(
        "--azure-acknowledge",
        is_flag=True,
        help="Once no job is left here, start an event early, for every VM that it lists.",
    ),
)
fleet_source_options = _with(
    option("--sqs-queue", metavar="URL", callback=_url("https", "http"), help="The queue to read."),
    option(
        "--aws-endpoint",
        metavar="URL",
        callback=_url("https", "http"),
        help="Ask here instead of at AWS's own addresses.",
    ),
    option("--hook-limit", type=PERIOD, help="How long to hold a lifecycle hook.  [default: 1h]"),
    option("--kubeconfig", type=_PATH, help="By default, the pod's account or kubectl's file."),
    option("--namespace", type=NAME, help="Watch pods and workloads only in this namespace."),
)


def take_settings(given: dict[str, Any]) -> SourceSettings:
    """Remove the sources' options from a command's."""
    taken = {
        field.name: given.pop(field.name, None) for field in dataclasses.fields(SourceSettings)
    }
    return SourceSettings(**{key: value for key, value in taken.items() if value is not None})


def make_watchers(names: Sequence[SourceName], settings: SourceSettings) -> list[Watcher]:
    if len({"aws", "gcp", "azure"}.intersection(names)) > 1:
        raise click.UsageError("a machine is on one cloud: watch aws, gcp or azure")
    return [sources.make_watcher(name, settings) for name in dict.fromkeys(names)]


@command(epilog=f"SOURCE is one of {', '.join(ALL_SOURCES)}.")
@click.argument(
    "names", metavar="SOURCE...", type=click.Choice(ALL_SOURCES), nargs=-1, required=True
)
@option("--node", type=NAME, help="The fleet's name for this machine, for the node's sources.")
@option("--state-dir", type=_PATH, metavar="DIR", help="Keeps what was announced across restarts.")
@node_source_options
@fleet_source_options
@log_options
@session.asynchronous
async def source(
    names: tuple[SourceName, ...],
    node: str | None,
    state_dir: Path | None,
    log_level: str,
    log_format: str,
    **given: Any,
) -> None:
    """Watch a source of notices, apart from any executor.

    \b
    Example:
      decamp source kubernetes --state-dir /var/lib/decamp
    """
    local = [name in NODE_SOURCES for name in names]
    if any(local) and not all(local):
        raise click.UsageError("run a node's sources and the fleet's in separate processes")
    watchers = make_watchers(names, take_settings(given))
    start_logging(log_level, log_format)
    address = session.address()
    async with session.until_interrupted():
        node = node if all(local) else None
        instance = await sources.identify(watchers)
        post = SourceConfig(
            # Not the bare host name: that may be a node's, and a node may only report on itself.
            sender=address.credentials.user or node or f"source-{socket.gethostname()}",
            folder=(state_dir or session.local_folder().path) / "sources",
            node=node or (instance and socket.gethostname()),
            instance=instance,
        )
        async with (
            connect(address, f"decamp source {' '.join(names)}", patient=True) as connection,
            sources.watching(connection, watchers, post),
        ):
            await anyio.sleep_forever()
