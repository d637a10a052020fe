"""Which files a job reads after a checkpoint that has no copy of them.

A job that goes back repeats what it did. If it only replaces such a file, as it does its last
model, it can go on beside the later one. If it reads the file first, it needs the earlier one.
"""

import threading
from collections.abc import Collection, Iterable

from decamp.events.model import Owner
from decamp.executors.files import fanotify
from decamp.executors.files.index import Entry, look
from decamp.executors.files.mounts import within
from decamp.executors.isolation import sandbox
from decamp.executors.linux import as_user, mount_table

_READ = fanotify.ACCESS | fanotify.CLOSE_NOWRITE
"""A read through a mapping shows only as the second."""


class Reads:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self._events = fanotify.ReadEvents(owner)
        self.fd = self._events.fd
        self._lock = threading.Lock()
        self._watched: dict[int, Entry] = {}
        """By inode, since a file may have been renamed by the time of its event."""
        self._settled: set[int] = set()
        """Those that the job has read or written anew."""
        self._found: list[str] = []
        self._in_place: dict[str, Entry] = {}
        """Those of them that are not known to have been deleted or replaced."""

    def watch(self, files: Iterable[Entry]) -> None:
        """These, in place of all earlier ones. The job is not running."""
        self.drain()
        with self._lock:
            self._events.forget_all()
            self._watched = {it.inode: it for it in files if self._events.watch(it.path)}
            self._in_place = {each.path: each for each in self._watched.values()}
            self._settled, self._found, self._events.dropped = set(), [], False

    def covers(self, file: Entry) -> bool:
        """Whether a read of it since the checkpoint would have been seen."""
        return file.inode in self._watched

    def drain(self) -> None:
        """Call it promptly: the kernel merges the events that wait, and their order is lost."""
        with self._lock:
            for event in self._events.read():
                self._judge(event)

    def take(self, changed: Iterable[str]) -> list[str]:
        """The paths that the job may have read since the last call. `changed` has those written."""
        gone = self._gone(self._in_place.keys() & changed)
        self.drain()
        with self._lock:
            found, self._found = self._found, []
            dropped, self._events.dropped = self._events.dropped, False
        if dropped:  # The event was of one of those that have just gone.
            found += (gone := self._gone(self._in_place))
        for path in gone:
            del self._in_place[path]
        return found

    def _gone(self, paths: Collection[str]) -> list[str]:
        with as_user.of(self._owner):
            return [path for path in paths if look(path).inode != self._in_place[path].inode]

    def _judge(self, event: fanotify.FileEvent) -> None:
        if not (was := self._watched.get(event.status.st_ino)) or was.inode in self._settled:
            return
        if not _is_the_jobs(event):  # Each of other people's reads would wake us.
            self._events.forget(event.descriptor, fanotify.ACCESS)
            return
        if event.mask & _READ:
            self._found.append(was.path)
        elif event.status.st_size > was.size:  # It still holds all that it held.
            return
        # Once the job has written it anew, what it reads there is its own later work.
        self._events.forget(event.descriptor, _READ | fanotify.MODIFY)
        self._settled.add(was.inode)


def _is_the_jobs(event: fanotify.FileEvent) -> bool:
    """Every job's sandbox lies at the same path, but in a mount namespace of its own."""
    return within(event.name, str(sandbox.ROOT)) and mount_table.is_ours(event.descriptor)
