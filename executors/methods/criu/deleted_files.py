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
"""A folder that every node has, as CRIU knows it."""

_COPIES = "deleted"
_FILE, _ID, _NAME = 3, 1, 6
_ORIGINAL, _STAND_IN, _KIND = 1, 2, 3
"""The fields of a record in `remap-fpath.img`. The kind of a link is 0."""


def carry(images: Path, links: Collection[str], owner: Owner) -> None:
    """After a dump. `links` are those of CRIU's own that stand for no lasting name."""
    entries = list(protobuf.read_all(images / "files.img"))
    records = filter(None, (protobuf.part(entry, _FILE) for entry in entries))
    names = {protobuf.numbers(it)[_ID]: os.fsdecode(protobuf.part(it, _NAME)) for it in records}
    names = {number: "/" + name.lstrip("/") for number, name in names.items()}
    stand_ins = _stand_ins(images)
    folders: dict[str, str] = {}
    for number, entry in enumerate(entries):
        if record := protobuf.part(entry, _FILE):
            own = protobuf.numbers(record)[_ID]
            source = names.get(stand_ins.get(own, own), "")
            if source in links or (is_deleted(source) and own not in stand_ins):
                folders[source] = folders.get(source) or _copy(source, images / _COPIES, owner)
                name = HANDSHAKE / folders[source] / Path(names[own]).name
                record = protobuf.replace(record, _NAME, bytes(name))
                entries[number] = protobuf.replace(entry, _FILE, record)
    if folders:
        protobuf.write_all(images / "files.img", entries)


def provide(images: Path, handshake: Path) -> list[Path]:
    """Before a restore. Return the copies, which are to be deleted after it."""
    folders = [each.rename(handshake / each.name) for each in (images / _COPIES).glob("*")]
    return [copy for folder in folders for copy in folder.iterdir()]


def new_folder() -> str:
    return f"copy-{secrets.token_hex(4)}"


def _stand_ins(images: Path) -> dict[int, int]:
    """By each deleted file's id, the id of the link that CRIU made for it, or 0 if it has none."""
    path = images / "remap-fpath.img"
    remaps = map(protobuf.numbers, protobuf.read_all(path) if path.exists() else ())
    return {each[_ORIGINAL]: 0 if each.get(_KIND) else each[_STAND_IN] for each in remaps}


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
