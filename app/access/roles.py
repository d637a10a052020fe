"""The roles, as nats-server accounts.

Permissions alone are not enough: the server does not check a message's reply subject, so any
sender could have JetStream's acknowledgement put in the journal. So the streams live in the
engine's account, and every other user has a separate account, which imports only the subjects of
its role. A reply can only reach the account that asked, which also keeps inboxes private.
Permissions repeat the imports, because only a permission violation returns an error.

Kubernetes makes nodes at any time, so its agents share one account, of the role `agent`. It has a
node's rights under any name, except the names of the nodes and senders that have accounts.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from decamp.events.logs import ALL_JOBS
from decamp.events.model import Owner
from decamp.events.senders import Sender
from decamp.events.subjects import Subjects, token
from decamp.events.values import Model

Role = Literal["engine", "operator", "sender", "node", "allocation", "agent"]

_FLEET = "fleet"
_ANY_NAME = "*"


class Account(Model):
    role: Role
    password: str
    owner: Owner | None = None
    """The Unix user that an operator is bound to."""

    @property
    def is_node(self) -> bool:
        return self.role in ("node", "allocation", "agent")

    @property
    def operates(self) -> bool:
        return self.role in ("operator", "allocation")


@dataclass
class _Rights:
    sends: dict[str, str] = field(default_factory=dict)
    """Maps each subject that the account may publish on to its name in the fleet's account."""
    hears: list[str] = field(default_factory=list)
    """The engine's subjects that the account may subscribe to."""
    receives: list[str] = field(default_factory=list)
    """Subjects that other accounts send to it on. The server forwards services, not streams."""

    def allow(self, *subjects: str) -> None:
        self.sends.update((subject, subject) for subject in subjects)


def accounts(subjects: Subjects, parties: dict[str, Account]) -> dict[str, Any]:
    """The value of `accounts` in a server's configuration."""
    engines = [
        _user(name, account) for name, account in parties.items() if account.role == "engine"
    ]
    imports: list[dict[str, Any]] = []
    fleet = {"jetstream": "enabled", "users": engines, "exports": _exports(subjects)}
    found = {_FLEET: fleet | {"imports": imports}}
    for name, account in parties.items():
        if account.role != "engine":
            nats_account, shared = f"{account.role}-{token(name)}", account.role == "agent"
            rights = _rights(subjects, _ANY_NAME if shared else token(name), account)
            denied = _taken(subjects, parties) if shared else _Rights()
            found[nats_account] = _account(name, account, rights, denied)
            imports += [
                {"service": {"account": nats_account, "subject": it}} for it in rights.receives
            ]
    return found


def _taken(subjects: Subjects, parties: dict[str, Account]) -> _Rights:
    """A node's subjects under the names that belong to other accounts."""
    taken = _Rights()
    for name, account in parties.items():
        if account.role in ("node", "allocation", "sender"):
            rights = _rights(subjects, token(name), Account(role="node", password=""))
            taken.allow(*(each for each in rights.sends if each != _any_output(subjects)))
            taken.hears += rights.hears
    return taken


def _rights(subjects: Subjects, name: str, account: Account) -> _Rights:
    """`name` is a subject's token: an escaped name, or a wildcard."""

    def own(topic: str, *stamp: str) -> str:
        return ".".join((subjects.of(topic), name, *stamp))

    rights, log_stream = _Rights(), subjects.stream("story")
    outcomes, own_outcomes = (
        f"$JS.API.DIRECT.GET.{log_stream}.{whose}.*"
        for whose in (subjects.of("outcome"), own("outcome"))
    )
    if account.is_node or account.owner is None:  # Not bound users: a notice affects all jobs.
        stamp = Sender(name, account.is_node).stamp
        rights.sends[own("notice")] = own("notice", *stamp)
        rights.allow(own_outcomes)
    if account.is_node:
        rights.allow(*map(own, ("report", "heartbeat", "source")))
        rights.hears.append(own("command"))
    if account.role in ("node", "agent"):
        rights.allow(_any_output(subjects))
    if account.role == "sender":
        rights.allow(own("source"), outcomes)
        rights.hears.append(subjects.under("outcome"))
    if account.operates:
        stamp = Sender(name, owner=account.owner).stamp
        rights.sends[own("request")] = own("request", *stamp)
        rights.sends[own("log")] = own("log", *(stamp or [ALL_JOBS]))
        rights.receives.append(own("output", "*"))
        rights.allow(subjects.of("query"), outcomes)
        rights.allow(f"$JS.API.STREAM.MSG.GET.{log_stream}", f"$JS.API.STREAM.INFO.{log_stream}")
        rights.hears += [subjects.under("outcome"), subjects.under("decision")]
    return rights


def _any_output(subjects: Subjects) -> str:
    """A node may send to any reader, since each subscribes only to a ticket that it chose."""
    return f"{subjects.of('output')}.*.*"


def _exports(subjects: Subjects) -> list[dict[str, str]]:
    """List the fleet account's exports. Only accounts in this configuration can import them."""
    topics = ("notice", "request", "report", "heartbeat", "source", "log", "output")
    return [
        *({"service": subjects.under(topic)} for topic in topics),
        {"service": subjects.of("query"), "response_type": "stream"},  # Multi-part answers.
        {"service": "$JS.API.>"},
        *({"stream": subjects.under(topic)} for topic in ("command", "outcome", "decision")),
    ]


def _account(name: str, account: Account, rights: _Rights, denied: _Rights) -> dict[str, Any]:
    services = dict(rights.sends)
    if account.operates:
        # Without this one the server answers every call first: "JetStream not enabled".
        services["$JS.API.INFO"] = "$JS.API.INFO"
    imports: list[dict[str, Any]] = [
        {"service": {"account": _FLEET, "subject": theirs}, "to": ours}
        for ours, theirs in services.items()
    ]
    imports += [{"stream": {"account": _FLEET, "subject": each}} for each in rights.hears]
    permissions = {
        "publish": {"allow": list(rights.sends)},
        "subscribe": {"allow": [*rights.hears, *rights.receives, "_INBOX.>"]},
    }
    if denied.sends:
        permissions["publish"]["deny"] = list(denied.sends)
        permissions["subscribe"]["deny"] = denied.hears
    return {
        "users": [_user(name, account) | {"permissions": permissions}],
        "imports": imports,
        "exports": [{"service": each} for each in rights.receives],
    }


def _user(name: str, account: Account) -> dict[str, Any]:
    return {"user": name, "password": account.password}
