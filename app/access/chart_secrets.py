"""The contents of the Helm chart's Secrets. The chart's templates know their names and keys.

Four are made once and never changed: `roster`, `image-key`, `http-token` and `webhook`. The others
follow from the roster. Each part mounts only its own, so a node's kubelet is given no other.
"""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from decamp.access.certificates import Authority
from decamp.access.credentials_dir import (
    Registry,
    Server,
    account_files,
    new_password,
    server_settings,
)
from decamp.access.roles import Role, accounts
from decamp.errors import DecampError
from decamp.events.subjects import Subjects

Files = dict[str, str]

_ACCOUNTS: dict[str, tuple[str, Role]] = {
    "engine": ("engine", "engine"),
    "controller": ("controller", "operator"),
    "source": ("kubernetes_source", "sender"),  # No node can have a name with an underscore.
    "agent": ("agent", "agent"),
}
"""Each part's account and its role."""
_SERVER_HOME, _SERVER_DATA = Path("/secrets"), Path("/data")


def nats_servers(namespace: str, count: int) -> tuple[Server, ...]:
    """The StatefulSet's pods, by the names that its headless Service gives them."""
    hosts = (f"decamp-nats-{number}.decamp-nats.{namespace}.svc" for number in range(count))
    return tuple(Server(host=host, port=4222) for host in hosts)


def new_roster(fleet: str, servers: Sequence[Server]) -> Files:
    authority = Authority()
    registry = Registry(
        fleet=fleet,
        servers=tuple(servers),
        server_dir=str(_SERVER_HOME),
        route_password=new_password(),
        ca=authority.certificate,
        parties={},
    )
    for name, role in _ACCOUNTS.values():
        registry.admit(name, role)
    issued = authority.issue(*(server.host for server in servers))
    return {
        "roster.json": registry.model_dump_json(indent=1),
        "ca.pem": authority.certificate,
        "cert.pem": issued.certificate,
        "key.pem": issued.key,
    }


def new_image_key() -> Files:
    return {"keys": secrets.token_hex(32) + "\n"}


def new_http_token() -> Files:
    return {"token": new_password()}


def new_webhook_certificate(host: str) -> Files:
    authority = Authority()
    issued = authority.issue(host)
    return {"ca.crt": authority.certificate, "tls.crt": issued.certificate, "tls.key": issued.key}


def of_parts(roster: Files, servers: Sequence[Server]) -> dict[str, Files]:
    """The files of NATS and of each of its clients, by the part's name."""
    try:
        registry = Registry.model_validate_json(roster["roster.json"])
        nats = {name: roster[name] for name in ("ca.pem", "cert.pem", "key.pem")}
    except (KeyError, ValidationError):  # The error's own text would quote passwords.
        raise DecampError(
            "the roster's Secret is damaged, or from a newer decamp; "
            "delete it to get new passwords, and then restart decamp's pods"
        ) from None
    if registry.servers != tuple(servers):
        count = len(registry.servers)
        raise DecampError(
            f"this fleet was installed with nats.replicas={count}, and NATS would lose its journal "
            f"if that changed; set nats.replicas={count}, or uninstall, and delete the roster's "
            "Secret and NATS's volume claims"
        )
    shared = {
        "accounts": accounts(Subjects(registry.fleet), registry.parties),
        "http": "127.0.0.1:8222",  # For the probe. It asks for no password.
    }
    for server in servers:
        settings = server_settings(registry, server, _SERVER_HOME, _SERVER_DATA) | shared
        nats[f"{server.host.partition('.')[0]}.conf"] = json.dumps(settings, indent=1) + "\n"
    clients = {part: account_files(registry, name) for part, (name, _) in _ACCOUNTS.items()}
    return {"nats": nats, **clients}
