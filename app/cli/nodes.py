"""Taking nodes out of service, and pausing voluntary moves."""

import click

from decamp.cli import session
from decamp.cli.command import command, group
from decamp.cli.options import json_option, option
from decamp.cli.values import NODE, timeout_option


@group()
def node() -> None:
    """Drain, cordon or fence a node.

    \b
    Example:
      decamp node drain gpu-7 --wait
    """


@node.command()
@click.argument("name", type=NODE)
@option("--wait", is_flag=True, help="Return when no job is left there; fail if one stays.")
@timeout_option
@json_option
def drain(name: str, wait: bool, timeout: float, as_json: bool) -> None:
    """Move every job off a node, and place none there until `uncordon`.

    \b
    Example:
      decamp node drain gpu-7 --wait --timeout 15m && reboot
    """
    session.carry_out(
        lambda fleet: fleet.drain(name, wait=wait, timeout=timeout), as_json, node=name
    )


@node.command()
@click.argument("name", type=NODE)
@timeout_option
@json_option
def cordon(name: str, timeout: float, as_json: bool) -> None:
    """Place no more jobs on a node. Those it has stay.

    \b
    Example:
      decamp node cordon gpu-7
    """
    session.carry_out(lambda fleet: fleet.cordon(name, timeout=timeout), as_json)


@node.command()
@click.argument("name", type=NODE)
@timeout_option
@json_option
def uncordon(name: str, timeout: float, as_json: bool) -> None:
    """Put a cordoned or drained node back in service.

    \b
    Example:
      decamp node uncordon gpu-7
    """
    session.carry_out(lambda fleet: fleet.uncordon(name, timeout=timeout), as_json)


@node.command()
@click.argument("name", type=NODE)
@timeout_option
@json_option
def fence(name: str, timeout: float, as_json: bool) -> None:
    """Declare a node dead, so that its jobs are recovered sooner.

    Their leases are revoked, and they start elsewhere as soon as a copy that still runs would
    have seen that in the store and ended itself. Without a fence, they wait for their leases to
    run out.

    Make sure that the node is dead: a copy that cannot reach the store runs on beside the new one
    until its lease runs out.

    \b
    Example:
      decamp node fence gpu-7
    """
    session.carry_out(lambda fleet: fleet.fence(name, timeout=timeout), as_json)


@command()
@timeout_option
@json_option
def pause(timeout: float, as_json: bool) -> None:
    """Hold voluntary moves. Rescues and commands given by hand still go ahead.

    \b
    Example:
      decamp pause
    """
    session.carry_out(lambda fleet: fleet.pause(timeout=timeout), as_json)


@command()
@timeout_option
@json_option
def unpause(timeout: float, as_json: bool) -> None:
    """Allow voluntary moves again.

    \b
    Example:
      decamp unpause
    """
    session.carry_out(lambda fleet: fleet.unpause(timeout=timeout), as_json)
