"""The folder that holds a declared directory's lock, and the files that restores set aside."""

import contextlib
import errno
import fcntl
import itertools
import os
from collections.abc import Container, Iterator
from pathlib import Path

from decamp.events.model import Owner
from decamp.executors.linux import as_user
from decamp.executors.linux.descriptors import opened

NAME = ".decamp"
LOCK = "lock"


def make(directory: Path) -> Path:
    """Create the side folder beside the directory if renames can reach there, or else inside."""
    beside, inside = _places(directory)
    if _share_a_mount(directory, directory.parent):
        with contextlib.suppress(OSError):
            beside.mkdir(0o700, exist_ok=True)
            # O_NOATIME proves that we own it, unless we are root, so root checks the owner.
            with opened(beside, os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME) as found:
                if os.geteuid() or os.fstat(found).st_uid in (0, directory.stat().st_uid):
                    return beside
    inside.mkdir(0o700, exist_ok=True)
    return inside


def overlapping(directory: Path, exempt: Container[bytes], owner: Owner) -> Path | None:
    """Return a directory around or within this one that a running member has locked, if any.

    Each takes its own lock before it looks for others', so of two at least one sees the other.
    """
    context = (each for each in directory.parents if not directory.is_relative_to(each / NAME))
    busy = [each for each in context if _is_at_work(each, owner)]
    return next(iter(busy or at_work_within(directory, exempt, owner)), None)


def at_work_within(directory: Path, exempt: Container[bytes], owner: Owner) -> list[Path]:
    with as_user.of(owner):
        locked = list(_locked_within(directory, exempt))
    return [each for each in locked if _is_at_work(each, owner)]


def is_side_folder(name: bytes) -> bool:
    return name.startswith(b".") and name.endswith(NAME.encode())


def _places(directory: Path) -> tuple[Path, Path]:
    return directory.parent / f".{directory.name}{NAME}", directory / NAME


def _share_a_mount(one: Path, other: Path) -> bool:
    try:
        os.rename(f"{one}/.", f"{other}/.")  # noqa: PTH104 (it always fails, and says why)
    except OSError as error:
        return error.errno != errno.EXDEV and one.stat().st_dev == other.stat().st_dev
    return False


def _locked_within(directory: Path, exempt: Container[bytes]) -> Iterator[Path]:
    unseen = [b""]
    while unseen:
        folder = directory / os.fsdecode(prefix := unseen.pop())
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for name in (each.name for each in entries if each.is_dir(follow_symlinks=False)):
                if not is_side_folder(os.fsencode(name)):
                    if (path := prefix + os.fsencode(name)) not in exempt:
                        unseen.append(path + b"/")
                    continue
                other = folder / name.removesuffix(NAME).removeprefix(".")
                if other != directory and other.name != ".." and folder / name in _places(other):
                    yield other


def _is_at_work(directory: Path, owner: Owner) -> bool:
    """Whether a member has locked the directory. Try as owner (for NFS), then as root."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    for side_folder, reader in itertools.product(_places(directory), (owner, None)):
        with (
            as_user.of(reader),
            contextlib.suppress(OSError),
            opened(side_folder, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY) as folder,
            opened(LOCK, flags, folder) as lock,
        ):
            # Ignore other users' locks, or any user could keep every job out of /tmp.
            if os.fstat(lock).st_uid in (0, owner.uid, directory.stat().st_uid):
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
    return False
