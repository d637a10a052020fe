"""Merges the kernel's file events into what the job and others have written on this node."""

import contextlib
import os
import select
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from decamp.events.model import Owner
from decamp.executors.files import fanotify
from decamp.executors.files.fanotify import FileEvent, FileEvents, NameEvents
from decamp.executors.files.index import look
from decamp.executors.files.mounts import ancestors, holds_files, parent, within
from decamp.executors.files.reads import Reads
from decamp.executors.files.removals import Removals
from decamp.executors.files.scope import NAMELESS, Scope
from decamp.executors.files.view import View
from decamp.executors.linux import as_user, mount_table

_MARK_TIMEOUT = 2.0
_FOLLOWED = 256
_FOLLOW_FOR = 60.0
_FOLLOW_EVERY = 0.5
_JUST_WRITTEN = 16


@dataclass(slots=True)
class Activity:
    """What has happened at one path since the last `read`."""

    by_job: int = 0
    by_others: int = 0
    """`by_job` and `by_others` are fanotify masks."""
    shortest: int | None = None
    """The least size that the file was seen to have."""
    names_seen: bool = True
    """Whether a creation, rename or deletion of the path would have been reported."""


class Watcher:
    """Collects file events. Create it once the sandbox is built. `read` is not thread-safe."""

    def __init__(self, scope: Scope, owner: Owner, view: View) -> None:
        self._scope, self._owner, self._view = scope, owner, view
        self._files: FileEvents | None = None
        self._names: NameEvents | None = None
        self._removals: Removals | None = None
        self.reads: Reads | None = None
        self.failure: str | None = None
        """The error that keeps the watcher from seeing any writes."""
        try:
            self._files, self.reads = FileEvents(owner), Reads(owner, view)
        except OSError as error:
            self.failure = error.strerror
        with contextlib.suppress(OSError):
            self._names = NameEvents()
        with contextlib.suppress(OSError):
            self._removals = Removals(owner)
        self._job_folders = {scope.cwd, *view.folders}
        self._queued = deque[FileEvent]()
        self._queuing = threading.Lock()
        self._wake = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._followed: dict[str, tuple[int, float]] = {}
        self._followed_at = 0.0
        self.just_written = deque[str](maxlen=_JUST_WRITTEN)
        """The last few files that the job wrote where names are not reported, even if deleted."""
        self.likely_folders: list[str] = []
        """Where else to look for such a file, if it is renamed."""
        self._table = mount_table.OURS.open("rb")
        self._watch_mounts()
        if self._files and self.reads:
            groups = [self._files, self.reads]
            threading.Thread(target=self._queue_promptly, args=groups, daemon=True).start()

    def attach(self, init: int) -> None:
        if self._names and self._view.has_relay:
            self._names.attach(init)

    def wait(self, longest: float) -> None:
        """Wait until there may be events to read, for at most `longest` seconds."""
        groups = [self._wake, *([self._names.source] if self._names else [])]
        groups += [self._removals.fd] if self._removals else []
        select.select(groups, [], [], min(_FOLLOW_EVERY, longest) if self._followed else longest)
        with contextlib.suppress(BlockingIOError):
            os.eventfd_read(self._wake)

    def read(self, *, thorough: bool = False) -> dict[str, Activity]:
        """Return the activity since the last call. Unless `thorough`, a rename may show later."""
        found: dict[str, Activity] = {}
        self._read_names(found)
        self._read_files(found)
        if thorough or time.monotonic() > self._followed_at + _FOLLOW_EVERY:
            self._followed_at = time.monotonic()
            self._follow_renames(found)
        renamed = fanotify.MOVED_TO | fanotify.ON_FOLDER
        for folder, seen in [each for each in found.items() if each[1].by_job & renamed == renamed]:
            with as_user.of(self._owner):
                below = [f"{at}/{it}" for at, dirs, files in os.walk(folder) for it in dirs + files]
            for path in filter(self._scope.tracks, below):
                activity = found.setdefault(path, Activity(names_seen=seen.names_seen))
                activity.by_job |= fanotify.MOVED_TO
        return found

    def follow(self, path: str, inode: int) -> None:
        """Remember a path's inode, to find it if it is soon renamed where no event reports that."""
        self._followed.pop(path, None)
        self._followed[path] = inode, time.monotonic() + _FOLLOW_FOR

    def watch_removals(self, folders: Iterable[str]) -> None:
        """Watch for removals in those of these folders where `read` reports none."""
        if self._removals:
            unnamed = (it for it in folders if self.mounts.at(it).device not in self._named)
            self._removals.watch(filter(self._scope.tracks, unnamed))

    def removed(self) -> set[str]:
        """Return the watched paths that anybody on this node removed since the last call."""
        return set(self._removals.read() if self._removals else ())

    def _watch_mounts(self) -> None:
        self.mounts = table = self._view.mounts()
        self._folders: dict[str, str | None] = {}
        named = set()
        for device in {each.device for each in table.host.values() if not each.shared}:
            shown = [each for each in table.on_device(device) if holds_files(each.point)]
            if self._names and shown and self._names.watch(shown):
                named.add(device)
        self._named = named
        others = (
            each
            for each in table.of_sandbox
            if (each.device not in named or not self._view.has_relay)
            and each.kind != "autofs"
            and holds_files(table.on_host(each.point) or "/dev")
        )
        if files := self._files:
            # A dead file server that the job never uses must not keep it from starting. The threads
            # are new, since one that a restore has used is not in the sandbox's mount namespace.
            marking = [
                threading.Thread(target=files.watch, args=[it], daemon=True) for it in others
            ]
            give_up = time.monotonic() + _MARK_TIMEOUT
            for thread in marking:
                thread.start()
            for thread in marking:
                thread.join(max(give_up - time.monotonic(), 0.0))

    def _queue_promptly(self, files: FileEvents, reads: Reads) -> None:
        """Read events at once: an unread one holds its file, so NFS cannot remove the folder."""
        while True:
            if select.select([files.fd, reads.fd], [], [self._table])[2]:
                self._watch_mounts()
            reads.drain()
            self._queue()
            os.eventfd_write(self._wake, 1)

    def _queue(self) -> None:
        with self._queuing:
            for event in self._files.read() if self._files else ():
                self._view.note_writer(event.pid)
                self._queued.append(event)

    def _read_names(self, found: dict[str, Activity]) -> None:
        self._folders = {}
        for path, mask, reported, pid in self._names.read() if self._names else ():
            folder, _, name = path.rpartition("/")
            if (known := self._known_as(folder)) is None:
                continue
            if not self._scope.tracks(path := f"{known}/{name}"):
                continue
            activity = found.get(path) or found.setdefault(path, Activity())
            writer = self._view.writer(reported, pid, mask, self._queue)
            if writer == "job" or (writer == "unknown" and self._is_likely_the_jobs(path)):
                activity.by_job |= mask
                self._job_folders.add(known)
            else:
                activity.by_others |= mask

    def _known_as(self, folder: str) -> str | None:
        """Return the folder's alias that the job most likely uses, or None if it is untracked."""
        if folder not in self._folders:
            aliases = self.mounts.aliases(folder or "/")
            likely = (each for each in aliases if within(each, self._scope.cwd))
            tracked = aliases and all(map(self._scope.tracks, filter(holds_files, aliases)))
            self._folders[folder] = next(likely, aliases[0]).rstrip("/") if tracked else None
        return self._folders[folder]

    def _is_likely_the_jobs(self, path: str) -> bool:
        """Guess from its owner and place whether the job wrote a path, if the writer is unknown."""
        with contextlib.suppress(OSError):
            if self._owner.uid and os.lstat(path).st_uid != self._owner.uid:
                return False
        near = not self._job_folders.isdisjoint(list(ancestors(path))[:2])
        return near or (self._scope.cwd != "/" and within(path, self._scope.cwd))

    def _read_files(self, found: dict[str, Activity]) -> None:
        self._queue()
        if self._files and self._files.dropped:
            self._files.dropped = False
            self.just_written.append(NAMELESS)
        while self._queued:
            _, name, mask, status, _ = self._queued.popleft()
            if (path := self.mounts.on_host(name)) and self.mounts.at(path).device in self._named:
                continue  # The event has only shown who the writer is.
            if path and path not in self.just_written:
                self.just_written.append(path)
            if path and status.st_nlink and self._scope.tracks(path):
                activity = found.setdefault(
                    path, Activity(shortest=status.st_size, names_seen=False)
                )
                activity.by_job |= mask
                activity.shortest = min(activity.shortest or 0, status.st_size)
                self.follow(path, status.st_ino)

    def _follow_renames(self, found: dict[str, Activity]) -> None:
        """Find renamed files by inode. Most are renamed just after a write, within their folder."""
        now = time.monotonic()
        with as_user.of(self._owner):
            gone = {
                path: it for path, (it, _) in self._followed.items() if not os.path.lexists(path)
            }
            folders = {each for path in gone for each in (parent(path), parent(parent(path)))}
            places = {inode: entry for folder in folders for inode, entry in _list(folder)}
            if not places.keys() >= set(gone.values()):
                changed = filter(_has_new_names, set(self.likely_folders) - folders)
                places |= {inode: entry for folder in changed for inode, entry in _list(folder)}
        kept = [each for each in self._followed.items() if each[1][1] > now and each[0] not in gone]
        self._followed = dict(kept[-_FOLLOWED:])
        for path, inode in gone.items():
            found.setdefault(path, Activity(names_seen=False)).by_job |= fanotify.MOVED_FROM
            if (entry := places.get(inode)) and self._scope.tracks(entry.path):
                kind = fanotify.ON_FOLDER * entry.is_dir(follow_symlinks=False)
                activity = found.setdefault(entry.path, Activity(names_seen=False))
                activity.by_job |= fanotify.MOVED_TO | kind


def _has_new_names(folder: str) -> bool:
    return look(folder).mtime_ns / 1e9 > time.time() - _FOLLOW_FOR


def _list(folder: str) -> Iterator[tuple[int, os.DirEntry[str]]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from ((each.inode(), each) for each in entries)
