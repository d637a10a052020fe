"""Locks and restores a declared directory, which is saved and moved with its job.

The job works in the directory itself, so that its owner sees the results there, and a lock keeps
other members out. A restore treats its files as it does the job's others, if it knows who wrote
what there. If not, it swaps the contents for the image's: it fetches only what differs, moves what
is in the way to the directory's side folder, and puts that back if the member is never activated. A
marker file exists for as long as the directory is half restored.
"""

import contextlib
import errno
import logging
import os
import shutil
import stat
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from decamp.events.manifest import Stream
from decamp.events.model import JobSpec
from decamp.events.reports import FailureKind
from decamp.executors.files.declared import Declared
from decamp.executors.files.index import Entry, look
from decamp.executors.isolation import side_folders
from decamp.executors.isolation.directory_lock import DirectoryLock
from decamp.executors.linux import as_user
from decamp.executors.linux.descriptors import opened
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.exempt import Exempt
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.runtimes.trees import Tree

log = logging.getLogger(__name__)


def make_if_missing(path: Path, spec: JobSpec) -> None:
    """Create a directory and its parents with the job's owner and umask, not the shim's."""
    with as_user.of(spec.owner):
        for folder in (*reversed(path.parents), path):
            if not folder.is_dir():
                folder.mkdir(0o700, exist_ok=True)
                folder.chmod(folder.stat().st_mode & stat.S_ISGID | 0o777 & ~spec.umask)


@dataclass
class OthersFiles:
    """Other users' files in a directory, which a restore never replaces."""

    paths: list[Path] = field(default_factory=list)
    edited: list[str] = field(default_factory=list)
    """Those that differ from the image's, and that the job cannot have written."""
    in_doubt: list[str] = field(default_factory=list)
    """Those that the job may have written, or in whose place it needs something of another kind."""


class Directory:
    def __init__(self, job: ProcessTree, spec: JobSpec, path: Path) -> None:
        """Create the directory if it is missing, and check that the owner can write to it."""
        self._job, self._owner = job, spec.owner
        self._undo: list[Callable[[], object]] = []
        make_if_missing(path, spec)
        with as_user.of(spec.owner):
            self.path = path.resolve()
            if self.path == self.path.parent:
                raise OSError(errno.EINVAL, "it is the root of the file system")
            if not os.access(self.path, os.W_OK, effective_ids=True):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            self.side_folder = side_folders.make(self.path)
        self._lock = DirectoryLock(self.path, self.side_folder, job.folder.member, spec.owner)
        self._incoming = self.side_folder / "incoming"
        self._note = self.side_folder / "unfinished"
        now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._aside = self.side_folder / f"replaced-{now}-{job.folder.member}"

    def claim(self, kind: FailureKind) -> None:
        """Lock the directory until the member ends. If another job has it, fail with `kind`."""
        with self._job.lock:
            self._lock.take(kind)
            self._job.directory_locks.append(self._lock)
            self._job.cleanup.callback(self._leave)

    def check_no_overlap(self, exempt: Exempt, kind: FailureKind) -> None:
        if other := side_folders.overlapping(self.path, exempt, self._owner):
            message = (
                f"{self.path} overlaps {other}, which travels with another job or member; "
                "give each a directory apart"
            )
            raise Failed("directory_busy", message, kind)

    def check_whole(self) -> None:
        """Raise if a restore left the directory half done, for a start that has no image."""
        with as_user.of(self._owner):
            if self._note.exists():
                message = (
                    f"a restore into {self.path} was cut short, and some of its files may be in "
                    f"{self.side_folder}/replaced-*; put it in order, and then remove {self._note}"
                )
                raise Failed("bad_directory", message, FailureKind.JOB)

    def compare(self, tree: Tree, exempt: Exempt, into: Declared) -> None:
        """Add the directory's contents in the image and on this node to `into`, for the planner."""
        streams, owner = [each for each in tree.streams if each.path not in exempt], self._owner
        leaves = [each for each in streams if each.kind != "folder"]
        lacking = tree.lacking(owner, leaves, self.path, modes=False)
        into.side_folder_of[str(self.path)] = str(self.side_folder)
        into.lacking.update(str(self._at(each.path)) for each in lacking)
        for each in streams:
            assert each.kind != "range"
            entry = Entry(str(self._at(each.path)), each.kind, each.mode, owner.uid, owner.gid)
            entry.size, entry.mtime_ns, entry.attributes = each.size, each.mtime_ns, each.attributes
            entry.fingerprint = os.fsdecode(each.target_path)
            entry.stream = f"{tree.name}/{each.name}" if each.kind == "file" else ""
            into.entries[entry.path] = entry
        with as_user.of(owner):
            found = list(self._contents(exempt))
            if self._note.exists() or all(each.kind == "folder" for each in found):
                into.bare.append(str(self.path))
        into.surplus += (each.path for each in found if each.path not in into.entries)

    @contextlib.contextmanager
    def being_filled(self, exempt: Exempt) -> Iterator[None]:
        """Mark the directory as half restored, so that missing files are not taken as deleted."""
        with self._job.lock, as_user.of(self._owner):
            self._note.touch(0o600)
            self._undo.append(partial(self._unmark_if_bare, exempt))
        yield
        self.keep()

    def find_others_files(self, tree: Tree, exempt: Exempt) -> OthersFiles:
        """Find other users' files for a `swap`, by uid, since no record says who wrote what."""
        streams = {str(self._at(it.path)): it for it in tree.streams if it.path not in exempt}
        own, found = {self._owner.uid, self._lock.file_owner()}, OthersFiles()
        kept: dict[str, Entry] = {}
        with as_user.of(self._owner):
            for entry in self._contents(exempt):
                stream = streams.get(entry.path)
                in_both = stream and stream.kind == entry.kind == "folder"
                if entry.uid in own or entry.kind == "absent" or in_both:
                    continue
                kept[entry.path] = entry
                for folder in map(str, Path(entry.path).parents):
                    if folder in streams and streams[folder].kind != "folder":
                        kept[folder] = look(folder)  # It cannot be replaced while it holds that.
        found.paths = list(map(Path, kept))
        expected = [streams[path] for path in kept.keys() & streams.keys()]
        lacking = tree.lacking(self._owner, expected, self.path, modes=False)
        with as_user.of(self._owner):
            for stream in lacking:
                entry = kept[str(self._at(stream.path))]
                writable = os.access(entry.path, os.W_OK, effective_ids=True)
                doubtful = entry.kind != stream.kind or (entry.kind == "file" and writable)
                (found.in_doubt if doubtful else found.edited).append(entry.path)
        return found

    def newer_than(self, time_ns: int, exempt: Exempt) -> list[Path]:
        with as_user.of(self._owner):
            found = (each for each in self._contents(exempt) if each.kind != "folder")
            return [Path(each.path) for each in found if each.mtime_ns > time_ns]

    def swap(self, tree: Tree, exempt: Exempt) -> Path | None:
        """Replace the contents with the image's. Return where the old ones were moved, if any."""
        streams = {each.path: each for each in tree.streams if each.path not in exempt}
        leaves = [each for each in streams.values() if each.kind != "folder"]
        lacking = tree.lacking(self._owner, leaves, self.path)
        fetched = {each.path: str(number) for number, each in enumerate(lacking)}
        flat = [each.model_copy(update={"name": fetched[each.path]}) for each in lacking]
        with as_user.of(self._owner):
            self._discard_incoming()  # A killed shim may have left it.
        tree.download_as(self._owner, flat, self._incoming)
        with self._job.lock, as_user.of(self._owner):
            in_the_way = list(self._in_the_way(b"", streams, fetched, exempt))
            if (in_the_way or fetched) and not self._note.exists():
                with opened(self._note, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as note:
                    os.fsync(note)
                self._undo.append(self._note.unlink)
            for path in in_the_way:
                (aside := self._aside / os.fsdecode(path)).parent.mkdir(parents=True, exist_ok=True)
                self._at(path).rename(aside)
                self._undo.append(partial(_put_back, aside, self._at(path)))
            for path, stream in streams.items():
                if path in fetched:
                    (self._incoming / fetched[path]).rename(at := self._at(path))
                    self._undo.append(partial(_take_away, at, _version(at)))
                elif stream.kind == "folder" and not self._at(path).exists():
                    self._at(path).mkdir(0o700)
                    self._undo.append(self._at(path).rmdir)
            for stream in reversed(streams.values()):
                self._finish(stream)
            return self._aside if self._aside.exists() else None

    def keep(self) -> None:
        """Make the restore permanent, since the job is about to run on it."""
        self._undo.clear()
        with as_user.of(self._owner):
            self._note.unlink(missing_ok=True)
            self._discard_incoming()

    def _contents(self, exempt: Exempt) -> Iterator[Entry]:
        """Yield the entries in the directory that its owner can see, except exempt ones."""
        unseen = [b""]
        while unseen:
            with contextlib.suppress(OSError):
                for name in os.listdir(bytes(self._at(folder := unseen.pop()))):  # noqa: PTH208
                    if (path := os.path.join(folder, name)) not in exempt:  # noqa: PTH118
                        yield (entry := look(str(self._at(path))))
                        unseen += [path] * (entry.kind == "folder")

    def _unmark_if_bare(self, exempt: Exempt) -> None:
        if all(each.kind == "folder" for each in self._contents(exempt)):
            self._note.unlink(missing_ok=True)

    def _in_the_way(
        self,
        folder: bytes,
        streams: Mapping[bytes, Stream],
        fetched: Mapping[bytes, str],
        exempt: Exempt,
    ) -> Iterator[bytes]:
        for entry in list(os.scandir(bytes(self._at(folder)))):
            path = os.path.join(folder, entry.name)  # noqa: PTH118
            stream, mode = streams.get(path), entry.stat(follow_symlinks=False).st_mode
            if path in exempt:
                continue
            if stat.S_ISDIR(mode):
                self._set_mode(self._at(path), mode | stat.S_IRWXU)
                wanted = stream.kind == "folder" if stream else exempt.lie_below(path)
                yield from self._in_the_way(path, streams, fetched, exempt) if wanted else [path]
            elif stream:
                if path in fetched or stream.kind == "folder":
                    yield path
            elif stat.S_ISREG(mode) or stat.S_ISLNK(mode):  # No image says what sockets were there.
                yield path

    def _finish(self, stream: Stream) -> None:
        path = self._at(stream.path)
        with contextlib.suppress(PermissionError):  # It may be a colleague's.
            if stream.kind == "folder":
                self._set_mode(path, path.stat().st_mode & ~0o777 | stream.mode)
            if (was := path.lstat()).st_mtime_ns != stream.mtime_ns:
                stamp = partial(os.utime, path, follow_symlinks=False)
                stamp(ns=(was.st_atime_ns, stream.mtime_ns))
                self._undo.append(partial(stamp, ns=(was.st_atime_ns, was.st_mtime_ns)))

    def _set_mode(self, path: Path, mode: int) -> None:
        if (was := path.stat().st_mode) != mode:
            path.chmod(stat.S_IMODE(mode))
            self._undo.append(partial(path.chmod, stat.S_IMODE(was)))

    def _discard_incoming(self) -> None:
        with contextlib.suppress(RecursionError):
            shutil.rmtree(self._incoming, ignore_errors=True)

    def _at(self, path: bytes) -> Path:
        return self.path / os.fsdecode(path)

    def _leave(self) -> None:
        if not self._lock.may_clear_up():
            return
        with as_user.of(self._owner):
            try:
                while self._undo:
                    self._undo.pop()()
            except OSError as error:
                log.error("what %s held is left in %s: %s", self.path, self._aside, error)
            self._discard_incoming()
            self._lock.remove()
            with contextlib.suppress(OSError):  # Only empty folders go.
                for folder, _, _ in os.walk(self._aside, topdown=False):
                    Path(folder).rmdir()
            with contextlib.suppress(OSError):
                self.side_folder.rmdir()


def _version(path: Path) -> tuple[int, int]:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns


def _take_away(path: Path, as_fetched: tuple[int, int]) -> None:
    with contextlib.suppress(FileNotFoundError):
        if _version(path) != as_fetched:
            raise FileExistsError(errno.EEXIST, "it has been written to since", str(path))
        path.unlink()


def _put_back(aside: Path, path: Path) -> None:
    if os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "it has been made since", str(path))
    aside.rename(path)
