"""The folder that goes with a travelling directory. Its lock says that a member is at work."""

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
    """Beside it, out of the job's way, if files can be renamed to there. Or else inside it."""
    beside, inside = _places(directory)
    if _share_a_mount(directory, directory.parent):
        with contextlib.suppress(OSError):
            beside.mkdir(0o700, exist_ok=True)
            # Only its owner may open it so, or root, for whom it must not be just anybody's.
            with opened(beside, os.O_RDONLY | os.O_NOFOLLOW | os.O_NOATIME) as found:
                if os.geteuid() or os.fstat(found).st_uid in (0, directory.stat().st_uid):
                    return beside
    inside.mkdir(0o700, exist_ok=True)
    return inside


def overlapping(directory: Path, exempt: Container[bytes], owner: Owner) -> Path | None:
    """A directory around or within this one, in which a member is at work.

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
    """Only root can open another user's lock, and a file server may let only the owner in."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
    for side_folder, reader in itertools.product(_places(directory), (owner, None)):
        with (
            as_user.of(reader),
            contextlib.suppress(OSError),
            opened(side_folder, os.O_PATH | os.O_NOFOLLOW | os.O_DIRECTORY) as folder,
            opened(LOCK, flags, folder) as lock,
        ):
            # Or any user could keep every job out of /tmp.
            if os.fstat(lock).st_uid in (0, owner.uid, directory.stat().st_uid):
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True
    return False
