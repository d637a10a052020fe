"""The two long-running processes of a fleet. Neither imports the other's code."""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from decamp import programs, sources
from decamp.cli import session
from decamp.cli.command import command
from decamp.cli.logging import log_options, start_logging
from decamp.cli.options import F, common, option
from decamp.cli.sources import make_watchers, node_source_options, take_settings
from decamp.cli.values import DURATION, ENDPOINT, LABEL, MEMORY, NAME, PERIOD, RATE
from decamp.errors import DecampError, FileError, sole
from decamp.events.bus import Address, Bus
from decamp.events.connection import connect
from decamp.events.credentials import Credentials
from decamp.events.model import MAX_CPUS, Capacity
from decamp.events.sources.publisher import SourceConfig
from decamp.events.values import MAX_LABELS

if TYPE_CHECKING:
    from decamp.executors.agent.outside_scheduler import OutsideScheduler
    from decamp.http import Front

_PATH = click.Path(path_type=Path)


def http_options(words: str) -> Callable[[F], F]:
    where = option("--http", type=ENDPOINT, help=words)
    token = option(
        "--http-token", metavar="TOKEN", help="What HTTP's clients must send to be heard."
    )
    file = option("--http-token-file", type=_PATH, metavar="FILE", help="The same, from a file.")
    return lambda function: where(token(file(function)))


@command()
@option("--rules", type=_PATH, help="A rule file, or a folder of them. Reloaded when it changes.")
@http_options("Serve the page, metrics, probes and webhooks here. By default, nowhere.")
@log_options
@session.asynchronous
async def engine(rules: Path | None, log_level: str, log_format: str, **given: Any) -> None:
    """Run the engine, which decides. It creates the fleet's streams.

    \b
    Example:
      DECAMP_NATS=nats://user:password@nats-1:4222 decamp engine --rules /etc/decamp/rules
    """
    from decamp import page, webhooks
    from decamp.policy.engine import Metrics, serve
    from decamp.rules import RulesError, load_rules

    start_logging(log_level, log_format)
    try:
        if rules:
            load_rules(rules)  # Report mistakes at once, even if NATS is unreachable.
        front, metrics = _take_front(given), Metrics()
        address = session.address()
        routes = [*page.routes(front, metrics.health), *webhooks.routes(front)] if front else []
        served = front and front.served(metrics.registry, metrics.health.trouble, routes)
        async with (
            session.until_interrupted(),
            served or contextlib.nullcontext(),
            _connected(address, "decamp engine", front) as connection,
        ):
            with connection.permitted():
                await serve(connection, rules, metrics=metrics if front else None)
    except* RulesError as errors:
        raise FileError(str(sole(errors))) from None


_EXECUTOR_OPTIONS = (
    option("--node", type=NAME, required=True, help="This node's name, unique in the fleet."),
    option("--store", metavar="URL_OR_DIR", required=True, help="Where checkpoints are kept."),
    option(
        "--state-dir", type=_PATH, metavar="DIR", required=True, help="This executor's own folder."
    ),
    option("--label", "labels", type=LABEL, multiple=True, help="For rules to read."),
    option(
        "--capacity",
        type=click.Choice(get_args(Capacity)),
        default="on-demand",
        show_default=True,
        help="Whether the machine may be reclaimed.",
    ),
    option(
        "--cpus",
        type=click.FloatRange(0, MAX_CPUS),
        metavar="N",
        help="The CPUs that it offers to jobs. By default, all that it may use.",
    ),
    option(
        "--memory",
        type=MEMORY,
        metavar="SIZE",
        help="The memory that it offers to jobs. By default, all that it may use.",
    ),
    option(
        "--price", type=click.FloatRange(0), metavar="X", help="Its cost for an hour, for rules."
    ),
    option("--allow-root", is_flag=True, help="Run jobs that root submits, as root."),
    option(
        "--gpu-library/--no-gpu-library",
        default=True,
        help="Give jobs the library that shortens their pause.  [default: on]",
    ),
    option("--instance-id", type=NAME, metavar="ID", help="The cloud's id, which notices may use."),
    option(
        "--address", metavar="HOST", help="How other nodes reach it. By default, the host name."
    ),
    option(
        "--bridge", metavar="DEVICE", help="A Linux bridge, for jobs with addresses of their own."
    ),
    option("--pool", type=NAME, help="Names the nodes that are lost at the same rate as this one."),
    option("--notice", type=DURATION, help="The warning this node gets. By default, 2m on spot."),
    option("--save-rate", type=RATE, help="A save's speed until one is measured, such as 400MB/s."),
    option("--parallel-saves", type=click.IntRange(min=1), metavar="N", help="Saves run at once."),
    option("--store-bandwidth", type=RATE, help="The speed that all the store's nodes share."),
    option(
        "--store-timeout", type=PERIOD, help="How long the store may be silent. By default, 30s."
    ),
    option(
        "--key-file", type=_PATH, metavar="FILE", help="Encrypt images with the first key in it."
    ),
    option("--heartbeat", type=PERIOD, help="The time between heartbeats. A lease lasts for 16."),
    option("--declare", "versions", type=LABEL, multiple=True, help="A version images must match."),
    option("--private", type=_PATH, multiple=True, help="Credentials to hide from jobs."),
    option("--watch", type=click.Choice(sources.NODE_SOURCES), multiple=True, help="For notices."),
    node_source_options,
    http_options("Serve metrics and probes here. By default, nowhere."),
    log_options,
)


def executor_options(function: F) -> F:
    for each in reversed(_EXECUTOR_OPTIONS):
        function = each(function)
    return function


@command()
@executor_options
@session.asynchronous
async def executor(log_level: str, log_format: str, **given: Any) -> None:
    """Run a node's executor, which acts. Its jobs outlive it.

    If it is told to stop while its machine shuts down or is reclaimed, it first stays until its
    jobs are saved. A second SIGTERM or SIGINT ends that wait.

    \b
    Example:
      decamp executor --node gpu-7 --store /mnt/checkpoints --state-dir /var/lib/decamp
    """
    start_logging(log_level, log_format)
    await run_executor(given)


async def run_executor(
    given: dict[str, Any], scheduler: "Callable[[Bus], OutsideScheduler] | None" = None
) -> None:
    """Run an executor, given the values of its options, until it is told to stop."""
    from decamp.executors.agent.agent import ExecutorError, Settings, serve
    from decamp.executors.agent.metrics import Metrics
    from decamp.stopping import Stopping

    os.environ["PATH"] = programs.search_path()
    given["private"] += (given["http_token_file"],)
    front, metrics = _take_front(given), Metrics()
    watchers = make_watchers(given.pop("watch"), take_settings(given))
    address = session.address()
    given["instance_id"] = given["instance_id"] or await sources.identify(watchers)
    settings = Settings(**_settings(given))
    on_notice, seen = sources.notice_channel()
    node, folder = settings.node, settings.state_dir / "sources"
    post = SourceConfig(node, folder, node, settings.instance_id, on_notice)
    stopping = Stopping(settings, watchers, post)
    try:
        async with (
            session.until_interrupted(stopping.prepare),
            front.served(metrics.registry, metrics.trouble) if front else contextlib.nullcontext(),
            _connected(address, f"decamp executor {settings.node}", front) as connection,
            sources.watching(connection, watchers, post),
            stopping.announcing(connection),
        ):
            outside = scheduler(connection) if scheduler else None
            await serve(connection, settings, seen, metrics, stopping.departure, outside)
    except* ExecutorError as errors:
        raise DecampError(str(sole(errors))) from None


def _take_front(given: dict[str, Any]) -> "Front | None":
    where, token, file = (given.pop(key) for key in ("http", "http_token", "http_token_file"))
    if where is None:
        return None
    from decamp.http import Front, read_token

    return Front(where[0], where[1], read_token(token, file))


@contextlib.asynccontextmanager
async def _connected(address: Address, name: str, front: "Front | None") -> AsyncIterator[Bus]:
    async with connect(address, name, patient=True) as bus:
        if front:
            front.bus = bus
        yield bus


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in given.items() if value is not None}
    for key in ("labels", "versions"):
        settings[key] = dict(given[key])
        if len(settings[key]) > MAX_LABELS:
            raise click.UsageError(f"a node can have at most {MAX_LABELS} {key}")
    if "://" not in given["store"]:
        settings["store"] = str(Path(given["store"]).absolute())
    settings["state_dir"] = given["state_dir"].absolute()
    private = [*given["private"], common().secret_config]
    private += Credentials(**common().credentials).secrets
    if not common().nats:  # The whole folder, or a job could save other nodes' state in its image.
        private.append(session.local_folder().path)
    settings["private"] = tuple(dict.fromkeys(path.resolve() for path in private if path))
    return settings
