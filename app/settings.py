"""Where a fleet is and how to log in to it, for the command line and the Python client alike.

Every command imports this, so it imports what it needs late.
"""

import difflib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from decamp.errors import FileError, Unavailable

if TYPE_CHECKING:
    from decamp.events.bus import Address

CREDENTIALS = {
    "nats-user": ("NAME", "The NATS user, and the name that notices are sent under."),
    "nats-password-file": ("FILE", "That user's password."),
    "nats-token-file": ("FILE", "A token, in place of a user."),
    "nats-creds": ("FILE", "A NATS .creds file, in place of a user."),
    "nats-ca": ("FILE", "The CA of the server's certificate. Demands TLS."),
    "nats-cert": ("FILE", "A client certificate."),
    "nats-key": ("FILE", "Its key, if that is not in the same file."),
}
BESIDE_THE_FILE = [key for key, (metavar, _) in CREDENTIALS.items() if metavar == "FILE"]
"""Options whose paths are relative to the config file, so that the files can be moved together."""
_KEYS = ("nats", "fleet", *CREDENTIALS)


@dataclass
class FleetSettings:
    nats: str | None = None
    fleet: str = "default"
    credentials: dict[str, Any] = field(default_factory=dict)
    """The keyword arguments for `Credentials`."""

    def set(self, key: str, value: str) -> None:
        """Take an option's value. Raises ValueError for a name that no fleet can have."""
        from decamp.events.subjects import Subjects

        if key == "fleet":
            self.fleet = Subjects(value).fleet
        elif key == "nats":
            self.nats = value
        else:
            name = key.removeprefix("nats-").replace("-", "_")
            self.credentials[name] = Path(value) if key in BESIDE_THE_FILE else value

    def find_address(self) -> "Address | None":
        from decamp.events.bus import Address
        from decamp.events.credentials import Credentials
        from decamp.folders import FleetFolder, state_home

        url = self.nats or FleetFolder(state_home(), self.fleet).url()
        return Address(url, self.fleet, Credentials(**self.credentials)) if url else None

    def address(self) -> "Address":
        if found := self.find_address():
            return found
        raise Unavailable(
            f"fleet {self.fleet!r} is not up on this machine; start it with `decamp up`, "
            "or name its NATS server with --nats or DECAMP_NATS"
        )


def variable_for(key: str) -> str:
    return "DECAMP_" + key.upper().replace("-", "_")


def find_address(**given: object) -> "Address":
    """Take each setting as it is given, or else from its variable, or else from the config file."""

    def look_up(key: str) -> object:
        value = given.get(key.replace("-", "_"))
        return os.environ.get(variable_for(key)) or None if value is None else value

    filed = _read(Path(str(config))) if (config := look_up("config")) else {}
    settings = FleetSettings()
    for key in _KEYS:
        if (value := look_up(key)) is not None or (value := filed.get(key)) is not None:
            settings.set(key, str(value))
    return settings.address()


def _read(path: Path) -> dict[str, str]:
    """Read the connection settings from a config file. Other keys are ignored unless misspelt."""
    from pydantic import create_model

    from decamp.rules.documents import Document
    from decamp.rules.problems import DocumentError
    from decamp.rules.source import Source

    fields: dict[str, Any] = dict.fromkeys(_KEYS, (str | None, None))
    model = create_model("Settings", version=(Literal[1], 1), **fields)
    try:
        document = Document(Source.read(path))
        for key in keys if isinstance(keys := document.data(), dict) else ():
            if key not in _KEYS and (close := difflib.get_close_matches(key, _KEYS, 1, 0.85)):
                document.report((key,), f"unknown key; did you mean {close[0]!r}?", key=True)
        values = document.read(model).model_dump(exclude_none=True)
    except DocumentError as error:
        raise FileError(str(error)) from None
    return values | {it: str(path.parent / values[it]) for it in BESIDE_THE_FILE if it in values}
