"""CRIU's `link_remap` files, which stand for names that a job still holds but has unlinked.

Every POSIX semaphore is such a file. A dump leaves the links beside the files and a restore uses
them up, so left alone they would fail the next dump, and an image would restore only once. They
are removed after a dump, and made again for each restore.
"""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.files.scope import is_deleted
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, processes, safe_open
from decamp.executors.linux.descriptors import opened
from decamp.executors.protocol.failures import Failed

_PREFIX = "link_remap."


def collect(pids: Iterable[int], root: Path | None = None) -> dict[str, str | None]:
    """Find the links to these processes' files, each with a lasting name in its folder, if any.

    Here and below, `root` leads to the root of a job whose mounts are not ours.
    """
    links: dict[str, str | None] = {}
    for folder, inodes in _renamed_files(pids).items():
        with contextlib.suppress(OSError), _reached(folder, root) as place:
            names: dict[int, list[str]] = {inode: [] for inode in inodes}
            for entry in os.scandir(place):
                ours = entry.name.startswith(_PREFIX)
                inode = entry.stat(follow_symlinks=False).st_ino if ours else entry.inode()
                names.get(inode, []).append(str(folder / entry.name))
            for same in names.values():
                made = [name for name in same if Path(name).name.startswith(_PREFIX)]
                kept = (name for name in same if name not in made and not is_deleted(name))
                links |= dict.fromkeys(made, min(kept, default=None))
    return links


def remove(links: Iterable[str], root: Path | None = None) -> None:
    for link in map(Path, links):
        with contextlib.suppress(FileNotFoundError), _reached(link.parent, root) as place:
            (place / link.name).unlink()


@contextlib.contextmanager
def provided(links: Mapping[str, str], owner: Owner, root: Path | None = None) -> Iterator[None]:
    with opened(sandbox.ROOT, os.O_PATH) as ours, contextlib.ExitStack() as undo:

        def in_folder_of(link: str, change: Callable[[Path], None]) -> None:
            folder = Path(link if root else f"/proc/self/fd/{ours}{link}").parent
            with _reached(folder, root) as place, as_user.of(owner):
                change(place)

        def make(link: str, name: str) -> None:
            old, new = Path(name).name, Path(link).name
            in_folder_of(link, lambda it: os.link(it / old, it / new, follow_symlinks=False))

        def unmake(link: str) -> None:
            with contextlib.suppress(OSError):
                in_folder_of(link, lambda it: (it / Path(link).name).unlink())

        for link, name in links.items():
            try:
                make(link, name)
            except OSError as error:
                message = f"the job had {name} open, and it cannot be had on this node"
                raise Failed("restore_failed", f"{message}: {error.strerror}") from None
            undo.callback(unmake, link)
        yield
        undo.pop_all()


@contextlib.contextmanager
def _reached(folder: Path, root: Path | None) -> Iterator[Path]:
    if root is None:
        yield folder
    else:
        with safe_open.opened(folder, root=root) as found:
            yield found.path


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
