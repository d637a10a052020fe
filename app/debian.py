"""Unpack programs from Debian's signed packages into a folder, without root.

They come from a suite newer than most machines run, because older releases of CRIU cannot start on
current kernels. A program that needs newer libraries than the machine's gets its own copies.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from decamp.errors import DecampError
from decamp.programs import version_of

SUITE = "forky"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_LAUNCHER = """#!/bin/sh
here=$(dirname "$(readlink -f "$0")")
exec "$here/{loader}" --library-path "$here" "$here/{name}" "$@"
"""


def obtain(names: Sequence[str], folder: Path) -> None:
    """Put each named package's program of the same name in `folder`/bin."""
    mirrors = _mirrors()
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".unpacking-", dir=folder) as scratch:
        work = Path(scratch)
        for mirror in mirrors:
            try:
                packages = _download(names, mirror, work)
                break
            except DecampError:
                if mirror == mirrors[-1]:
                    raise
        for package in packages:
            _run("dpkg-deb", "--extract", package, work / "root")
        for name in names:
            entry = _bundle(name, work / "root", work / name)
            shutil.rmtree(folder / name, ignore_errors=True)
            (work / name).rename(folder / name)
            (work / "link").symlink_to(Path("..", name, entry))
            (work / "link").replace(folder / "bin" / name)


def _mirrors() -> list[str]:
    """The sources in apt's own configuration that look like Debian's main archive."""
    if not shutil.which("apt-get"):
        raise DecampError("this machine has no apt")
    listed = _run(
        "apt-get", "indextargets", "--no-release-info", "--format", "$(COMPONENT) $(REPO_URI)"
    )
    mirrors = re.findall(r"^main (\S*/debian(?:\.list)?/*)$", listed, re.MULTILINE)
    if not mirrors or not _KEYRING.exists():
        raise DecampError("apt's sources name no Debian mirror")
    return list(dict.fromkeys(mirrors))


def _download(names: Sequence[str], mirror: str, work: Path) -> list[Path]:
    """Fetch packages and all they depend on, through an apt whose state is kept in `work`."""
    for part in ("lists/partial", "cache/archives/partial", "empty"):
        (work / part).mkdir(parents=True, exist_ok=True)
    (work / "nothing").touch()
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {SUITE} main\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": work / "empty",
        "Dir::Etc::Preferences": work / "nothing",
        "Dir::Etc::PreferencesParts": work / "empty",
        "Dir::State": work,
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": work / "nothing",
        "Dir::Cache": work / "cache",
        "Debug::NoLocking": "true",
        "APT::Default-Release": "",
        "APT::Install-Recommends": "false",
        "APT::Update::Error-Mode": "any",
        "APT::Sandbox::User": "root",
        "Acquire::Languages": "none",
    }
    # Disable apt's hooks, which maintain the machine's own package lists.
    hooks = ("Pre-Invoke", "Post-Invoke", "Post-Invoke-Success")
    (work / "apt.conf").write_text("".join(f"#clear APT::Update::{hook};\n" for hook in hooks))
    apt = ["apt-get", "-qq", "-c", str(work / "apt.conf")]
    apt += [f"-o{key}={value}" for key, value in settings.items()]
    _run(*apt, "update")
    _run(*apt, "install", "--download-only", *names)
    return sorted((work / "cache/archives").glob("*.deb"))


def _bundle(name: str, root: Path, bundle: Path) -> str:
    """Copy a program and what it needs into one folder. Returns the name of the file to run."""
    program = next(root.glob(f"usr/*bin/{name}"), None)
    if program is None:
        raise DecampError(f"Debian's package {name} holds no program of that name")
    bundle.mkdir()
    shutil.copy(program, bundle)
    if version_of(bundle / name):
        return name
    loader = next(root.glob("usr/lib/*-linux-gnu*/ld*.so*"))
    needs = _run(loader, "--library-path", loader.parent, "--list", program)
    for library in re.findall(rf"({re.escape(str(loader.parent))}/\S+)", needs):
        shutil.copy(library, bundle)
    (bundle / "launch").write_text(_LAUNCHER.format(loader=loader.name, name=name))
    (bundle / "launch").chmod(0o755)
    if not version_of(bundle / "launch"):
        raise DecampError(f"Debian's {name} does not start on this machine")
    return "launch"


def _run(*command: str | Path) -> str:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        text=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    if done.returncode:
        said = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        raise DecampError(f"{Path(command[0]).name} failed: {said[0]}")
    return done.stdout
