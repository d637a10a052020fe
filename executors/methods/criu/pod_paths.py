"""Fits the paths in a pod's image to the next pod, before a restore."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from decamp.events.kubernetes import names
from decamp.events.model import Owner
from decamp.executors.linux import as_user, mount_table, safe_open
from decamp.executors.methods.criu import protobuf
from decamp.executors.pods.container import PodContainer
from decamp.executors.protocol.failures import Failed

_WRITTEN_FOR_EACH_POD = ("/etc/hosts", "/etc/hostname", "/etc/resolv.conf", "/dev/termination-log")
_DATED = re.compile(r"/\.\.\d{4}_[\d_.]+(?=/|$)")
"""The folder that holds a projected volume's files, which is another after each update."""
_ANOTHERS = 1
_LONGEST_NAME = 107


def renew(images: Path, container: PodContainer, changed: Collection[str]) -> list[str]:
    """Give the job this pod's token, /etc/hosts and the like for those that it holds open.

    Return their paths. `changed` has more files that are to be opened as they are.
    """
    root = Path(f"/proc/{container.pid}/root")
    points = {Path(it.point) for it in mount_table.read(root.with_name("mountinfo"))}
    wanted = [*_WRITTEN_FOR_EACH_POD, str(names.INFO)]
    wanted += (str(each.path) for each in container.volumes if each.kind == "projected")
    places = points.intersection(_real(each, root) for each in wanted)
    renewed = {}
    with protobuf.amending(images / "files.img") as entries:
        for file in protobuf.files(entries, "reg"):
            name = os.fsdecode(file.name)
            if name in changed:
                file.ClearField("size")
            elif any(map(Path(name).is_relative_to, places)):
                if not (real := _real(_DATED.sub("/..data", name, count=1), root)):
                    continue  # An update had removed it, so the image has a copy if it is open.
                file.name, renewed[file.id] = bytes(real), str(real)
                file.ClearField("size")
    if (remaps := images / "remap-fpath.img").exists():
        with protobuf.amending(
            remaps
        ) as entries:  # After an update, the old file is a deleted one.
            entries[:] = [each for each in entries if each.orig_id not in renewed]
    return list(renewed.values())


def resolve_sockets(images: Path, root: Path, owner: Owner) -> None:
    """Name Unix sockets by paths without links, at which the owner could have made them.

    CRIU binds as root, and the links in the container's /proc lead to the node's files.
    """
    with protobuf.amending(images / "files.img") as entries:
        for sock in protobuf.files(entries, "usk"):
            if name := sock.name.partition(b"\0")[0]:
                path = Path("/", os.fsdecode(sock.name_dir), os.fsdecode(name))
                if sock.uflags & _ANOTHERS:
                    real = _real(str(path), root)
                else:
                    real = _place_for(path, root, owner)
                if real == path:
                    continue
                if real and len(bytes(real)) <= _LONGEST_NAME:
                    sock.name = bytes(real) + b"\0"
                elif sock.deleted or sock.uflags & _ANOTHERS:  # Nobody finds it by its name.
                    sock.name = b"/dev/shm/deleted-socket\0"
                else:
                    message = f"the job listens on {path}, which it could not make in this pod"
                    raise Failed("paths_redirected", message)
                sock.ClearField("name_dir")


def _place_for(path: Path, root: Path, owner: Owner) -> Path | None:
    with contextlib.suppress(OSError), safe_open.opened(path.parent, root=root, by=owner) as folder:
        real = folder.real / path.name
        with as_user.of(owner):
            return real if os.access(folder.path, os.W_OK, effective_ids=True) else None
    return None


def _real(path: str, root: Path) -> Path | None:
    with contextlib.suppress(OSError), safe_open.opened(path, root=root) as found:
        return found.real
    return None
