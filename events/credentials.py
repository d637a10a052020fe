"""A process's NATS credentials and TLS settings. Secrets are read from files."""

import contextlib
import importlib.util
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decamp.events import files
from decamp.events.text import decode


@dataclass(frozen=True)
class Credentials:
    """Each field is the option `--nats-<field>`."""

    user: str | None = None
    """Also the name under which notices and requests are sent."""
    password_file: Path | None = None
    token_file: Path | None = None
    creds: Path | None = None
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None

    @property
    def secrets(self) -> tuple[Path, ...]:
        """The files that jobs must not read. A CA is public, and may be the system's own."""
        files = (self.password_file, self.token_file, self.creds, self.key or self.cert)
        return tuple(file for file in files if file)

    def options(self) -> dict[str, Any]:
        """Build the options for nats-py's `connect`, or raise ValueError with cause and fix."""
        options: dict[str, Any] = {"tls": self._tls()}
        if self.password_file:
            if not self.user:
                raise ValueError("--nats-password-file needs --nats-user")
            options |= {"user": self.user, "password": _latest(self.password_file, "password-file")}
        if self.token_file:
            options["token"] = _latest(self.token_file, "token-file")
        if self.creds:
            text = _read(self.creds, "creds")
            if "BEGIN NATS USER JWT" not in text or "BEGIN USER NKEY SEED" not in text:
                raise ValueError(f"--nats-creds: {self.creds} lacks a NATS user's JWT and seed")
            if not importlib.util.find_spec("nkeys"):
                raise ValueError("--nats-creds needs an extra: pip install 'decamp[creds]'")
            options["user_credentials"] = str(self.creds)
        return options

    def _tls(self) -> ssl.SSLContext | None:
        if self.key and not self.cert:
            raise ValueError("--nats-key needs --nats-cert")
        if not (self.ca or self.cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except OSError as error:
            raise ValueError(f"--nats-ca: cannot use {self.ca}: {_why(error)}") from None
        if self.cert:
            try:
                # Without a password, OpenSSL would ask the terminal for one.
                context.load_cert_chain(self.cert, self.key, password="")
            except OSError as error:
                raise ValueError(
                    f"--nats-cert: cannot use {self.cert} with the key in "
                    f"{self.key or self.cert}: {_why(error)}"
                ) from None
        return context


def _latest(path: Path, option: str) -> Callable[[], str]:
    """Return a reader for each new connection, so that a secret can be changed with no restart."""
    secret = _read(path, option)

    def read() -> str:
        nonlocal secret
        with contextlib.suppress(ValueError):
            secret = _read(path, option)
        return secret

    return read


def _read(path: Path, option: str) -> str:
    try:
        text = decode(files.read_file(path, files.SECRET), "replace").strip()
    except OSError as error:
        raise ValueError(f"--nats-{option}: cannot read {path}: {error.strerror}") from None
    if not text:
        raise ValueError(f"--nats-{option}: {path} is empty")
    return text


def _why(error: OSError) -> str | None:
    if isinstance(error, ssl.SSLError):
        return "give PEM files that belong together and need no passphrase"
    return error.strerror
