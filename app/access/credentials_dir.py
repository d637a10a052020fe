"""The folder that `decamp access` keeps.

roster.json           the servers, the accounts and every password
servers/HOST-PORT/    for that server: nats.conf, and with TLS its certificate and key
parties/NAME/         for that account: decamp.yaml, its password, and with TLS the CA
"""

import contextlib
import fcntl
import ipaddress
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from decamp.access.roles import Account, Role, accounts
from decamp.errors import DecampError
from decamp.events.model import Owner
from decamp.events.subjects import Subjects
from decamp.events.values import Model, describe_invalid, did_you_mean
from decamp.folders import write_secret

ROUTE_PORT_OFFSET = 2000
"""Servers talk to each other this far above their clients' port: 6222 beside 4222."""

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@-]{0,252}")


class Server(Model):
    host: str
    port: int

    @property
    def name(self) -> str:
        return f"{re.sub('[^A-Za-z0-9]', '-', self.host)}-{self.port}"

    def endpoint(self, offset: int = 0) -> str:
        return f"{f'[{self.host}]' if ':' in self.host else self.host}:{self.port + offset}"

    def listens_on(self, offset: int = 0) -> str:
        """Return the bind address. A host name binds 0.0.0.0, since it may be a NAT address."""
        with contextlib.suppress(ValueError):
            ipaddress.ip_address("::1" if self.host == "localhost" else self.host)
            return self.endpoint(offset)
        return f"0.0.0.0:{self.port + offset}"


class Registry(Model):
    v: Literal[1] = 1
    fleet: str
    servers: tuple[Server, ...]
    server_dir: str | None
    """The path of each server's folder on its own machine, if it is copied elsewhere."""
    route_password: str
    ca: str | None
    parties: dict[str, Account]

    def admit(self, name: str, role: Role, owner: Owner | None = None) -> None:
        """An account that already exists keeps its password."""
        password = self.parties[name].password if name in self.parties else new_password()
        self.parties[name] = Account(role=role, password=password, owner=owner)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._registry = self.path / "roster.json"

    def of_server(self, server: Server) -> Path:
        return self.path / "servers" / server.name

    def config_of(self, account: str) -> Path:
        return self.path / "parties" / account / "decamp.yaml"

    def create(
        self, fleet: str, servers: Sequence[Server], *, tls: bool, server_dir: Path | None
    ) -> Registry:
        """Create the folder with two accounts: `engine`, and the operator `admin`."""
        self.path.mkdir(parents=True, exist_ok=True)
        if any(self.path.iterdir()):
            raise DecampError(f"{self.path} is not empty; name a new folder, or use `access add`")
        self.path.chmod(0o700)
        registry = Registry(
            fleet=fleet,
            servers=tuple(servers),
            server_dir=str(server_dir) if server_dir else None,
            route_password=new_password(),
            ca=self._certify(servers) if tls else None,
            parties={},
        )
        self._admit(registry, "engine", ["engine"], None)
        self._admit(registry, "operator", ["admin"], None)
        self._save(registry)
        return registry

    def add(self, role: Role, names: Sequence[str], owner: Owner | None) -> None:
        """Add accounts in a role. An account that already exists keeps its password."""
        with self._changing() as registry:
            self._admit(registry, role, names, owner)

    def remove(self, names: Sequence[str]) -> None:
        with self._changing() as registry:
            for name in dict.fromkeys(names):
                if registry.parties.pop(name, None) is None:
                    hint = did_you_mean(name, registry.parties)
                    raise DecampError(f"there is no account named {name!r}{hint}")
        for name in names:
            shutil.rmtree(self.config_of(name).parent, ignore_errors=True)

    def read(self) -> Registry:
        try:
            return Registry.model_validate_json(self._registry.read_bytes())
        except FileNotFoundError:
            raise DecampError(f"{self.path} has no roster; begin with `access init`") from None
        except ValidationError as error:
            newer = any(fault["loc"] == ("v",) for fault in error.errors())
            cause = "its version is newer; upgrade decamp" if newer else describe_invalid(error)
            raise DecampError(f"cannot read {self._registry}: {cause}") from None

    @contextlib.contextmanager
    def _changing(self) -> Iterator[Registry]:
        self.read()  # Report a missing folder before trying to lock it.
        lock = os.open(self.path, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)  # An autoscaler may add several nodes at once.
            registry = self.read()
            yield registry
            self._save(registry)
        finally:
            os.close(lock)

    def _admit(
        self, registry: Registry, role: Role, names: Sequence[str], owner: Owner | None
    ) -> None:
        for name in names:
            if not _NAME.fullmatch(name):
                raise DecampError(
                    f"{name!r} cannot name an account; use letters and digits, and . _ @ - between"
                )
            known = registry.parties.get(name)
            if known and known.role != role:
                raise DecampError(f"{name} has the role {known.role}; remove it first")
            if known and known.owner and not owner:
                raise DecampError(f"{name} is bound to a user; give --owner, or remove it first")
        for name in names:
            registry.admit(name, role, owner)
            for file, text in account_files(registry, name).items():
                _write(self.config_of(name).with_name(file), text)

    def _certify(self, servers: Sequence[Server]) -> str:
        """Issue the servers' certificates and return the CA's. The CA's key is never saved."""
        from decamp.access.certificates import Authority

        authority = Authority()
        for server in servers:
            folder, issued = self.of_server(server), authority.issue(server.host)
            _write(folder / "ca.pem", authority.certificate)
            _write(folder / "cert.pem", issued.certificate)
            _write(folder / "key.pem", issued.key)
        return authority.certificate

    def _save(self, registry: Registry) -> None:
        _write(self._registry, registry.model_dump_json(indent=1))
        shared = {"accounts": accounts(Subjects(registry.fleet), registry.parties)}
        for server in registry.servers:
            folder = self.of_server(server)
            home = Path(registry.server_dir or folder)
            settings = server_settings(registry, server, home, home / "data") | shared
            _write(folder / "nats.conf", json.dumps(settings, indent=1, ensure_ascii=False) + "\n")


def server_settings(registry: Registry, server: Server, home: Path, data: Path) -> dict[str, Any]:
    """All but the accounts, for a server that has its certificates in `home`."""
    files = {f"{each}_file": str(home / f"{each}.pem") for each in ("cert", "key", "ca")}
    tls = {"tls": files} if registry.ca else {}
    settings: dict[str, Any] = {
        "server_name": server.name,
        "listen": server.listens_on(),
        # By default a server acknowledges writes that a power failure would still lose.
        "jetstream": {"store_dir": str(data), "sync_interval": "always"},
        **tls,
    }
    if len(registry.servers) > 1:
        login = f"route:{registry.route_password}"
        settings["cluster"] = {
            "name": f"decamp-{registry.fleet}",
            "listen": server.listens_on(ROUTE_PORT_OFFSET),
            "advertise": server.endpoint(ROUTE_PORT_OFFSET),  # The name in its certificate.
            "authorization": {"user": "route", "password": registry.route_password},
            "routes": [f"nats://{login}@{s.endpoint(ROUTE_PORT_OFFSET)}" for s in registry.servers],
            "no_advertise": True,  # Clients already list each server by its certificate's name.
            **tls,
        }
    return settings


def account_files(registry: Registry, name: str) -> dict[str, str]:
    """What an account's folder holds."""
    return {
        "decamp.yaml": _account_config(registry, name),
        "password": registry.parties[name].password + "\n",
    } | ({"ca.pem": registry.ca} if registry.ca else {})


def _account_config(registry: Registry, name: str) -> str:
    scheme = "tls" if registry.ca else "nats"
    settings = {
        "nats": ",".join(f"{scheme}://{server.endpoint()}" for server in registry.servers),
        "fleet": registry.fleet,
        "nats-user": name,
        "nats-password-file": "password",
    } | ({"nats-ca": "ca.pem"} if registry.ca else {})
    lines = [f"{key}: {json.dumps(value)}\n" for key, value in settings.items()]
    if (account := registry.parties[name]).role in ("node", "allocation"):
        command = "exec" if account.operates else "executor"
        lines.append(f"{command}:\n  node: {json.dumps(name)}\n")
    return "".join(lines)


def new_password() -> str:
    return secrets.token_hex(24)


def _write(path: Path, text: str) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    write_secret(draft, text)
    draft.replace(path)
