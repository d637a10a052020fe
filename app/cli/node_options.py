"""The options by which `decamp up` describes its nodes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import click

from decamp.cli.daemons import executor
from decamp.cli.options import F, Option, option

_ONE_NODE = re.compile(r"(node-\d+):(.*)", re.DOTALL)
_HANDED_ON = {
    "label": ("KEY=VALUE", "For rules to read."),
    "capacity": ("KIND", "Either spot or on-demand.  [default: on-demand]"),
    "cpus": ("N", "The CPUs that a node offers."),
    "memory": ("SIZE", "The memory that a node offers."),
    "price": ("N", "What a node costs for an hour."),
}


class Setting(NamedTuple):
    node: str | None
    """None stands for every node."""
    value: str


class _Settings(click.types.StringParamType):
    """A value that the executor's option of the same name accepts, after an optional `node-N:`."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not isinstance(value, str) or not isinstance(param, Option):
            return value
        found = _ONE_NODE.fullmatch(value)
        setting = Setting(found[1], found[2]) if found else Setting(None, value)
        original = next(each for each in executor.params if each.opts == param.opts)
        original.type.convert(setting.value, param, ctx)
        return setting


def node_options(function: F) -> F:
    for key, (metavar, words) in reversed(_HANDED_ON.items()):
        # The same names in the environment or a config file are meant for jobs or real executors.
        function = option(
            f"--{key}",
            type=_Settings(),
            metavar=f"[NODE:]{metavar}",
            multiple=True,
            typed_only=True,
            help=words,
        )(function)
    return function


def executor_flags(
    nodes: Sequence[str], given: Mapping[str, Sequence[Setting]]
) -> dict[str, list[str]]:
    """Each node's flags. Its own come last, so that they win over those for every node."""
    flags: dict[str, list[str]] = {node: [] for node in nodes}
    for key, settings in given.items():
        for node, value in sorted(settings, key=lambda setting: setting.node is not None):
            if node and node not in flags:
                raise click.UsageError(
                    f"--{key} names {node}, but the last node is {nodes[-1]}; raise --nodes"
                )
            for each in [node] if node else nodes:
                flags[each].append(f"--{key}={value}")
    return flags
