"""The kinds of value that options take, as people write them."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar, get_args

import click
from click.shell_completion import CompletionItem
from pydantic import BaseModel, TypeAdapter, ValidationError

from decamp.api import arguments
from decamp.cli import name_completion
from decamp.cli.options import F, option
from decamp.events import values
from decamp.events.kinds import KINDS
from decamp.events.model import MethodChoice
from decamp.events.notices import check_kind
from decamp.jobfile import parse_memory, parse_signal, parse_variable

M = TypeVar("M", bound=BaseModel)

_NAME: TypeAdapter[str] = TypeAdapter(values.Name)
_LABEL_VALUE: TypeAdapter[str] = TypeAdapter(values.LabelValue)


def _parsed(
    metavar: str,
    parse: Callable[[str], object],
    offer: Callable[[click.Context], Iterable[str]] = lambda _: (),
) -> Any:
    """A click type made of a function that raises ValueError. A shell completes from `offer`."""

    class Parsed(click.types.StringParamType):
        name = metavar

        def convert(
            self, value: Any, param: click.Parameter | None, ctx: click.Context | None
        ) -> Any:
            try:
                return parse(value) if isinstance(value, str) else value
            except ValidationError as error:
                self.fail(values.describe_invalid(error), param, ctx)
            except ValueError as error:
                self.fail(str(error), param, ctx)

        def shell_complete(
            self, ctx: click.Context, param: click.Parameter, incomplete: str
        ) -> list[CompletionItem]:
            return [CompletionItem(word) for word in offer(ctx) if word.startswith(incomplete)]

    return Parsed()


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r} is not a label; write it like zone=us-east-1a")
    return _NAME.validate_python(key), _LABEL_VALUE.validate_python(value)


def _endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise ValueError(f"{text!r} is not an address; write it like 127.0.0.1:8080")
    return host.strip("[]"), int(port)


def _above_zero(parse: Callable[[str], float]) -> Callable[[str], float]:
    def checked(text: str) -> float:
        if (amount := parse(text)) <= 0:
            raise ValueError("must be more than zero")
        return amount

    return checked


NAME = _parsed("name", _NAME.validate_python)
JOB = _parsed("job", _NAME.validate_python, partial(name_completion.names, "jobs"))
NODE = _parsed("node", _NAME.validate_python, partial(name_completion.names, "nodes"))
KIND = _parsed("kind", check_kind, lambda _: KINDS)
LABEL = _parsed("key=value", _label)
VARIABLE = _parsed("name[=value]", parse_variable)
MEMORY = _parsed("size", parse_memory)
DURATION = _parsed("duration", values.parse_duration)
PERIOD = _parsed("duration", _above_zero(values.parse_duration))
RATE = _parsed("rate", _above_zero(values.parse_size))
DEADLINE = _parsed("when", arguments.instant)
SIGNAL = _parsed("signal", parse_signal)
ENDPOINT = _parsed("host:port", _endpoint)
METHOD = click.Choice(get_args(MethodChoice))


def timeout_option(function: F) -> F:
    return option(
        "--timeout", type=PERIOD, default="10m", show_default=True, help="How long to wait."
    )(function)


def method_option(function: F) -> F:
    return option("--method", type=METHOD, default="auto", help="How to save it.")(function)


def _with(function: F, *options: Callable[[F], F]) -> F:
    for add in reversed(options):
        function = add(function)
    return function


def scheduling_options(function: F) -> F:
    return _with(
        function,
        option(
            "--cpus",
            type=float,
            metavar="N",
            help="The CPUs to set aside for it, such as 4 or 0.5.",
        ),
        option("--memory", type=MEMORY, help="The memory to set aside for it, such as 32GiB."),
        option(
            "--priority",
            type=int,
            metavar="N",
            help="Higher starts and is saved first.  [default: 50]",
        ),
        option(
            "--label", "labels", type=LABEL, multiple=True, help="For rules, and to choose jobs by."
        ),
    )


def stopping_options(function: F) -> F:
    return _with(
        function,
        option(
            "--grace", type=DURATION, help="From SIGTERM to SIGKILL in a cancel.  [default: 30s]"
        ),
        option(
            "--lease",
            type=DURATION,
            help="Freeze it after this long without the engine, even if the store answers.",
        ),
    )


def server_options(function: F) -> F:
    return _with(
        function,
        option(
            "--port",
            type=int,
            metavar="N",
            help="The port it serves on, reserved wherever it runs.",
        ),
        option("--ready", metavar="URL", help="It counts as running once this answers."),
    )


def self_save_options(function: F) -> F:
    """Add the options for jobs that save themselves without the handshake."""
    return _with(
        function,
        option(
            "--saves-and-exits",
            is_flag=True,
            help="On its signal, TERM by default, it writes its own files and exits.",
        ),
        option("--resume-args", metavar="ARGS", help="Added to its command after such a save."),
        option(
            "--saved-code",
            "saved_codes",
            type=int,
            metavar="N",
            multiple=True,
            help="Its exit code after such a save, if not 0 or the signal's own.",
        ),
        option(
            "--adapters/--no-adapters",
            default=True,
            help="Let Trainer and Lightning save it.  [default: on]",
        ),
    )


def directory_option(function: F) -> F:
    words = "It travels with the job."
    return option("--directory", "directories", metavar="DIR", multiple=True, help=words)(function)


def exclude_option(function: F) -> F:
    words = "What the job writes below it neither travels nor goes back with it."
    return option("--exclude", metavar="PATH", multiple=True, help=words)(function)


def accept_files_option(function: F) -> F:
    words = "Go on although some of the job's files cannot be put back as they were."
    return option("--accept-files", is_flag=True, help=words)(function)


def io_uring_option(function: F) -> F:
    words = "Let the job use io_uring, which CRIU cannot save."
    return option("--io-uring", is_flag=True, help=words)(function)


def build(model: type[M], **fields: object) -> M:
    """Build a message from options. Options that were not given keep the model's defaults."""
    try:
        return arguments.build(model, **fields)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
