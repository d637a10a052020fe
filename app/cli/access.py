"""`decamp access`: the NATS servers' configuration, and each account's credentials."""

import os
import pwd
import re
from pathlib import Path
from typing import get_args

import click

from decamp.access.credentials_dir import ROUTE_PORT_OFFSET, Folder, Server
from decamp.access.roles import Role
from decamp.cli import output
from decamp.cli.command import group
from decamp.cli.options import common, json_option, option
from decamp.events.model import Owner

_ENDPOINT = re.compile(r"(?:([A-Za-z0-9][A-Za-z0-9.-]*)|\[([0-9a-fA-F:]+)\])(?::([0-9]{1,5}))?")
# A server's first reload creates a new account, and only its second connects that to the fleet.
_RELOAD = "Give each server its new nats.conf, and reload it twice: nats-server --signal reload"

_folder = click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))


@group()
def access() -> None:
    """Write NATS's configuration, and credentials for each role.

    \b
      engine      decides, and alone commands the nodes
      operator    runs jobs and sees the fleet; with --owner, as one Unix user only
      sender      sends notices, and waits for their outcomes
      node        obeys its own commands, and speaks only of itself
      allocation  is both a node and an operator, for `decamp exec`
      agent       is a node of any name that no other node or sender has, for Kubernetes

    \b
    Example:
      decamp access init secrets --server nats-1 --tls
      decamp access add secrets node gpu-1 gpu-2
    """


@access.command()
@_folder
@option(
    "--server",
    "endpoints",
    metavar="HOST[:PORT]",
    multiple=True,
    required=True,
    help="Once, or three times for a cluster.",
)
@option("--tls", is_flag=True, help="Make a CA and certificates, and demand TLS.")
@option("--server-dir", type=Path, metavar="DIR", help="Where each server will have its folder.")
def init(folder: Path, endpoints: tuple[str, ...], tls: bool, server_dir: Path | None) -> None:
    """Begin a folder, with the accounts `engine` and `admin`.

    \b
    Example:
      decamp access init secrets --server n1 --server n2 --server n3 --tls --server-dir /srv/nats
    """
    servers = list(dict.fromkeys(map(_server, endpoints)))
    if len(servers) not in (1, 3):
        raise click.UsageError("give one --server, or three different ones for a cluster")
    if server_dir and not server_dir.is_absolute():
        raise click.UsageError("--server-dir must be an absolute path")
    home = Folder(folder)
    registry = home.create(common().fleet, servers, tls=tls, server_dir=server_dir)
    for server in servers:
        here = home.of_server(server)
        copy = f"copy {here} to {server_dir}, then " if server_dir else ""
        output.say(f"On {server.host}: {copy}nats-server --config {server_dir or here}/nats.conf")
    for name in registry.parties:
        output.say(f"{name}: decamp --config {home.config_of(name)}")
    if not tls:
        output.remark("warning: without --tls, passwords and jobs' environments travel in clear")


@access.command()
@_folder
@click.argument("role", metavar="ROLE", type=click.Choice(get_args(Role)))
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@option("--owner", metavar="USER", help="Bind an operator to a Unix user, or UID:GID[:GROUP...].")
def add(folder: Path, role: Role, names: tuple[str, ...], owner: str | None) -> None:
    """Add accounts in a role: engine, operator, sender, node, allocation or agent.

    No other's secret changes. An operator or allocation without --owner is an administrator, who
    can run jobs as anyone.

    \b
    Examples:
      decamp access add secrets node gpu-1 gpu-2
      decamp access add secrets operator alice --owner alice
    """
    if owner and role not in ("operator", "allocation"):
        raise click.UsageError("only an operator or an allocation has an --owner")
    home = Folder(folder)
    home.add(role, names, _owner(owner) if owner else None)
    for name in names:
        output.say(f"{name}: decamp --config {home.config_of(name)}")
    output.say(_RELOAD)


@access.command()
@_folder
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
def remove(folder: Path, names: tuple[str, ...]) -> None:
    """Remove accounts. Added again, they get new passwords.

    \b
    Example:
      decamp access remove secrets gpu-2
    """
    Folder(folder).remove(names)
    output.say(_RELOAD)


@access.command("list")
@_folder
@json_option
def list_parties(folder: Path, as_json: bool) -> None:
    """List the accounts and their roles.

    \b
    Example:
      decamp access list secrets
    """
    parties = sorted(Folder(folder).read().parties.items())
    if as_json:
        shown = [
            {"name": name, **account.model_dump(exclude={"password"})} for name, account in parties
        ]
        output.say_json({"v": 1, "parties": shown})
    else:
        rows = [(name, it.role, str(it.owner.uid) if it.owner else "") for name, it in parties]
        output.table(("NAME", "ROLE", "OWNER"), rows)


def _server(text: str) -> Server:
    found = _ENDPOINT.fullmatch(text)
    if not found or not 0 < (port := int(found[3] or 4222)) < 65536 - ROUTE_PORT_OFFSET:
        raise click.UsageError(f"{text!r} is not a server; write it like nats-1 or 10.0.0.1:4222")
    return Server(host=found[1] or found[2], port=port)


def _owner(text: str) -> Owner:
    try:
        if ":" in text:
            uid, gid, *groups = map(int, text.split(":"))
        else:
            user = pwd.getpwnam(text)
            uid, gid, groups = user.pw_uid, user.pw_gid, os.getgrouplist(text, user.pw_gid)
        return Owner(uid=uid, gid=gid, groups=tuple(groups))
    except (KeyError, ValueError):
        raise click.UsageError(
            f"--owner: {text!r} is no user on this machine; name one, or write it like 1000:1000:44"
        ) from None
