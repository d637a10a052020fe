"""Gives a job the adapters for frameworks, and reads what they report.

The job's Python need not have decamp, so their source is copied into its handshake folder. A CRIU
image holds that folder, and so keeps the release that its processes have already imported.
"""

import contextlib
import os
import stat
from collections.abc import Collection, Iterable
from importlib import resources
from pathlib import Path

from pydantic import Field

from decamp.events.values import Model
from decamp.executors.linux.descriptors import opened
from decamp.executors.state.member_dir import MemberFolder

FILES_AS_SAVED = "DECAMP_FILES_AS_SAVED"
"""Tells an adapter that the script will skip no stage that it had not skipped before its save."""

_SOURCE = "python"
_LONGEST_REPORT = 4096


class AdapterReport(Model):
    """What one process has written to `adapters/PID` in the handshake folder."""

    name: str = Field(pattern=r"^[ -~]{1,100}$")
    """The framework and its version."""
    saves: bool
    """Whether the process saves itself when `$DECAMP_ASKED` appears."""
    warning: str = Field(default="", pattern=r"^[ -~]{0,500}$")


def install(folder: MemberFolder, env: dict[str, str], handshake: Path) -> dict[str, str]:
    """Copy the adapters, and return `env` with them on Python's path. The job is yet to start."""
    decamp, top = resources.files("decamp"), folder.handshake / _SOURCE
    files = {
        f"_decamp/adapters/{each.name}": each.read_bytes()
        for each in (decamp / "adapters").iterdir()
        if each.name.endswith(".py")
    }
    files["sitecustomize.py"] = files.pop("_decamp/adapters/sitecustomize.py")
    files["_decamp/handshake.py"] = (decamp / "handshake.py").read_bytes()
    files["_decamp/__init__.py"] = b""
    for each in (top, top / "_decamp", top / "_decamp/adapters"):
        each.mkdir()
        each.chmod(0o755)
    for name, source in files.items():
        (top / name).write_bytes(source)
        (top / name).chmod(0o644)
    paths = (str(handshake / _SOURCE), env.get("PYTHONPATH"))
    return env | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def reports(folder: MemberFolder, inner_pids: Iterable[int]) -> list[AdapterReport]:
    """Read the reports of these live processes. The job owns the files, so no link is followed."""
    found = []
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError), opened(folder.adapters, flags | os.O_DIRECTORY) as within:
        for pid in inner_pids:
            with contextlib.suppress(OSError, ValueError), opened(str(pid), flags, within) as file:
                if stat.S_ISREG(os.fstat(file).st_mode):
                    found.append(AdapterReport.model_validate_json(os.read(file, _LONGEST_REPORT)))
    return found


def ready(found: Collection[AdapterReport]) -> str:
    """Name the adapter that would save the job now, if any."""
    return next((each.name for each in found if each.saves), "")
