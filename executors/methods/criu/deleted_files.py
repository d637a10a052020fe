"""Deleted files that CRIU does not carry, because their file system still has a name for them.

NFS and FUSE rename a file that is deleted while it is open, and remove it when its last holder
ends. A file may also have a hard link in another folder. CRIU records such a name, or a link of its
own, which the next node will not find. So these files are copied, and the image names the copies.
"""

import os
import secrets
import shutil
from collections.abc import Collection
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files.index import reading
from decamp.executors.files.scope import is_deleted
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user
from decamp.executors.methods.criu import protobuf

HANDSHAKE = sandbox.ROOT / sandbox.HOME.relative_to("/")
"""The handshake folder by the path that CRIU sees, which exists on every node."""

_COPIES = "deleted"


def carry(images: Path, links: Collection[str], owner: Owner) -> None:
    """Copy deleted files into a dump. `links` are CRIU's links to files with no other name."""
    stand_ins = _stand_ins(images)
    folders: dict[str, str] = {}
    with protobuf.amending(images / "files.img") as entries:
        files = protobuf.files(entries, "reg")
        names = {file.id: "/" + os.fsdecode(file.name).lstrip("/") for file in files}
        for file in files:
            source = names.get(stand_ins.get(file.id, file.id), "")
            if source in links or (is_deleted(source) and file.id not in stand_ins):
                folders[source] = folders.get(source) or _copy(source, images / _COPIES, owner)
                file.name = bytes(HANDSHAKE / folders[source] / Path(names[file.id]).name)


def provide(images: Path, handshake: Path) -> list[Path]:
    """Move the copies to the handshake folder, and return them for deletion after the restore."""
    folders = [each.rename(handshake / each.name) for each in (images / _COPIES).glob("*")]
    return [copy for folder in folders for copy in folder.iterdir()]


def new_folder() -> str:
    return f"copy-{secrets.token_hex(4)}"


def _stand_ins(images: Path) -> dict[int, int]:
    """Map each deleted file's id to the id of the link that CRIU made for it, or to 0."""
    path = images / "remap-fpath.img"
    remaps = protobuf.read_all(path) if path.exists() else []
    return {each.orig_id: 0 if each.remap_type else each.remap_id for each in remaps}


def _copy(source: str, into: Path, owner: Owner) -> str:
    (folder := into / new_folder()).mkdir(parents=True)
    with (copy := folder / Path(source).name).open("xb") as new:
        root = os.open(sandbox.ROOT, os.O_PATH)  # The owner cannot reach it by its path.
        try:
            with (
                as_user.of(owner),
                reading(f"/proc/self/fd/{root}{sandbox.outside(source)}") as old,
            ):
                mode = os.fstat(old).st_mode
                shutil.copyfileobj(os.fdopen(old, "rb", closefd=False), new)
        finally:
            os.close(root)
    copy.chmod(mode & 0o777)
    return folder.name
