"""CRIU's `link_remap` files, which stand for names that a job still holds but has unlinked.

Every POSIX semaphore is such a file. A dump leaves the links beside the files and a restore uses
them up, so left alone they would fail the next dump, and an image would restore only once. They
are removed after a dump, and made again for each restore.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files.scope import is_deleted
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.protocol.failures import Failed

_PREFIX = "link_remap."


def collect(pids: Iterable[int]) -> dict[str, str | None]:
    """Find the links to these processes' files, each with a lasting name in its folder, if any."""
    links: dict[str, str | None] = {}
    for folder, inodes in _renamed_files(pids).items():
        with contextlib.suppress(OSError):
            names: dict[int, list[str]] = {inode: [] for inode in inodes}
            for entry in os.scandir(folder):
                ours = entry.name.startswith(_PREFIX)
                names.get(entry.stat().st_ino if ours else entry.inode(), []).append(entry.path)
            for same in names.values():
                made = [name for name in same if Path(name).name.startswith(_PREFIX)]
                kept = (name for name in same if name not in made and not is_deleted(name))
                links |= dict.fromkeys(made, min(kept, default=None))
    return links


@contextlib.contextmanager
def provided(links: Mapping[str, str], owner: Owner) -> Iterator[None]:
    with opened(sandbox.ROOT, os.O_PATH) as root, contextlib.ExitStack() as undo:

        def remove(link: str) -> None:
            with as_user.of(owner), contextlib.suppress(OSError):
                os.unlink(link, dir_fd=root)

        for link, name in links.items():
            try:
                with as_user.of(owner):
                    within = {"src_dir_fd": root, "dst_dir_fd": root}
                    os.link(f".{name}", f".{link}", follow_symlinks=False, **within)
            except OSError as error:
                message = f"the job had {name} open, and it cannot be had on this node"
                raise Failed("restore_failed", f"{message}: {error.strerror}") from None
            undo.callback(remove, f".{link}")
        yield
        undo.pop_all()


def _renamed_files(pids: Iterable[int]) -> dict[Path, set[int]]:
    """Return the inodes of held files that were unlinked but still have a link, by folder."""
    found: dict[Path, set[int]] = {}
    for pid in pids:
        for handle in (*processes.entries(pid, "fd"), *processes.entries(pid, "map_files")):
            with contextlib.suppress(OSError):
                path = handle.readlink()
                unlinked = path.name.endswith(" (deleted)") or path.name.startswith(".nfs")
                if unlinked and (held := handle.stat()).st_nlink:
                    found.setdefault(path.parent, set()).add(held.st_ino)
    return found
