"""Where decamp keeps a user's files, and how commands find the fleet of a running `decamp up`."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decamp.errors import DecampError


def _xdg(variable: str, default: str) -> Path:
    path = Path(os.environ.get(variable, ""))
    return path if path.is_absolute() else Path.home() / default


def tools_folder() -> Path:
    return _xdg("XDG_DATA_HOME", ".local/share") / "decamp" / "tools"


def default_store() -> Path:
    return tools_folder().with_name("store")


def state_home() -> Path:
    return _xdg("XDG_STATE_HOME", ".local/state")


@dataclass(frozen=True)
class FleetFolder:
    """The files of one local fleet."""

    home: Path
    """The folder that the fleet's processes get as XDG_STATE_HOME."""
    fleet: str

    @property
    def path(self) -> Path:
        return self.home / "decamp" / self.fleet

    @property
    def private(self) -> Path:
        """The folder for credentials and the server's data, which holds every job's environment."""
        return self.path / "private"

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Lock the fleet for this process. The lock is released however the process ends."""
        self.private.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.private.chmod(0o700)
        with (self.private / "lock").open("w") as lock:
            # A command that is looking for the fleet holds the lock for an instant.
            for _ in range(20):
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                time.sleep(0.02)
            else:
                raise DecampError(
                    f"fleet {self.fleet!r} is already up; stop that `decamp up`, "
                    "or name another fleet with --fleet"
                )
            self.forget("address")
            try:
                yield
            finally:
                self.forget("address")

    def url(self) -> str | None:
        """Return the running fleet's server URL with its credentials, or None if it is not up."""
        try:
            with (self.private / "lock").open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return self.recall("address").get("nats")
        except OSError:
            pass
        return None

    def remember(self, name: str, **fields: object) -> None:
        draft = self.private / f"{name}.new"
        write_secret(draft, json.dumps({"version": 1, **fields}))
        draft.replace(self.private / f"{name}.json")

    def recall(self, name: str) -> dict[str, Any]:
        path = self.private / f"{name}.json"
        try:
            fields: dict[str, Any] = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        if fields.get("version") != 1:
            raise DecampError(f"{path} has version {fields.get('version')}; upgrade decamp")
        return fields

    def forget(self, name: str) -> None:
        (self.private / f"{name}.json").unlink(missing_ok=True)


def write_secret(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text, encoding="utf-8")
