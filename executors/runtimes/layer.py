"""Packs a container's writable layer into an image, and unpacks it.

It is stored as an archive, since an image's own streams have no owners, set-id bits, hard links or
whiteouts. The rootfs under it is not stored, only a list of its files.
"""

import json
import os
import stat
import subprocess
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files.index import fingerprint, look
from decamp.executors.linux import as_user, processes, safe_open
from decamp.executors.protocol.failures import Failed, state_full

_ARCHIVE, _LISTING, _HELD = "layer.tar", "rootfs.json", "held.json"
# The overlay's other attributes hold one machine's inode numbers.
_ATTRIBUTES = ("trusted.overlay.opaque", "user.*", "security.capability", "system.posix_acl_*")


@dataclass(frozen=True)
class Listing:
    """A description of a rootfs's files. Both fields are keyed by path in the rootfs."""

    descriptions: dict[str, str]
    fingerprints: dict[str, str]
    """Hashes of the files that the job holds open, since it resumes reading at the same offset."""


def pack(layer: Path, rootfs: Path, owner: Owner, held: Collection[str], into: Path) -> None:
    into.mkdir(mode=0o700, parents=True, exist_ok=True)
    with _tar(layer, into, "--create", "--sparse", "--sort=name", ".") as tar:
        listing = _list(rootfs, owner, held)
        (into / _LISTING).write_text(json.dumps(listing.descriptions))
        (into / _HELD).write_text(json.dumps(listing.fingerprints))
        _finish(tar, "packed")


def unpack(folder: Path, layer: Path) -> Listing:
    """Extract the layer, and return the rootfs's listing from when the layer was packed."""
    layer.mkdir(mode=0o700, parents=True)
    with _tar(layer, folder, "--extract", "--same-permissions", "--same-owner") as tar:
        _finish(tar, "unpacked")
    held = (folder / _HELD).read_bytes() if (folder / _HELD).exists() else b"{}"  # An older image.
    return Listing(json.loads((folder / _LISTING).read_bytes()), json.loads(held))


def changes(was: Listing, rootfs: Path, owner: Owner) -> list[str]:
    """List the rootfs's paths that are gone or different. The job cannot depend on new ones."""
    now = _list(rootfs, owner, was.fingerprints)
    edited = was.fingerprints.items() - now.fingerprints.items()
    return sorted(dict(edited | (was.descriptions.items() - now.descriptions.items())))


def _list(rootfs: Path, owner: Owner, held: Collection[str]) -> Listing:
    """List a rootfs with the owner's rights, since the owner is told what has changed."""
    with safe_open.opened(rootfs) as top, as_user.of(owner):
        descriptions = dict(_describe(top.descriptor))
        files = {path: look(f"{top.path}{path}") for path in sorted(descriptions.keys() & held)}
        return Listing(
            descriptions,
            {path: fingerprint(it.path, it.size) for path, it in files.items() if it.size},
        )


def _describe(top: int) -> Iterator[tuple[str, str]]:
    """Yield each path with its type and size or target. Times differ between nodes."""
    for folder, folders, files, descriptor in os.fwalk(dir_fd=top):
        for name in (*folders, *files):
            try:
                status = os.stat(name, dir_fd=descriptor, follow_symlinks=False)
                detail: object = status.st_size if stat.S_ISREG(status.st_mode) else ""
                if stat.S_ISLNK(status.st_mode):
                    detail = os.readlink(name, dir_fd=descriptor)
            except (FileNotFoundError, PermissionError):
                continue
            yield f"{folder[1:]}/{name}", f"{stat.S_IFMT(status.st_mode):o} {detail}"


def _tar(layer: Path, folder: Path, *arguments: str) -> subprocess.Popen[bytes]:
    kept = ("--numeric-owner", "--xattrs", *(f"--xattrs-include={each}" for each in _ATTRIBUTES))
    # Without these, reading a file would change the archive, and no two images would share it.
    steady = "--pax-option=exthdr.name=%d/PaxHeaders/%f,delete=atime,delete=ctime"
    return subprocess.Popen(
        ["tar", f"--file={folder / _ARCHIVE}", f"--directory={layer}", steady, *kept, *arguments],
        stdin=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        env={"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C"},
        preexec_fn=processes.die_with_parent,
    )


def _finish(tar: subprocess.Popen[bytes], done: str) -> None:
    said = tar.communicate()[1].decode(errors="replace").strip()
    if tar.returncode and "No space left on device" in said:
        raise state_full()
    if tar.returncode:
        cause = " / ".join(said.splitlines()[:2])
        raise Failed("layer_failed", f"the container's layer could not be {done}: {cause}")
