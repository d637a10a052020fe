"""Detects which files a job reads after a checkpoint that has no copy of them.

A job that is rolled back repeats what it did. If it only replaces such a file, as it does its last
model, the later version does no harm. If it reads the file first, it needs the earlier one.
"""

import threading
from collections.abc import Collection, Iterable

from decamp.events.model import Owner
from decamp.executors.files import fanotify
from decamp.executors.files.index import Entry, look
from decamp.executors.files.view import View
from decamp.executors.linux import as_user

_READ = fanotify.ACCESS | fanotify.CLOSE_NOWRITE
"""The events that mean a read. A read through a mapping shows only as `CLOSE_NOWRITE`."""


class Reads:
    def __init__(self, owner: Owner, view: View) -> None:
        self._owner, self._view = owner, view
        self._events = fanotify.ReadEvents(owner)
        self.fd = self._events.fd
        self._lock = threading.Lock()
        self._watched: dict[int, Entry] = {}
        """The watched files by inode, since a file may be renamed before its event is read."""
        self._settled: set[int] = set()
        """The inodes that the job has read or rewritten."""
        self._found: list[str] = []
        self._in_place: dict[str, Entry] = {}
        """The watched files that are not known to have been deleted or replaced."""

    def watch(self, files: Iterable[Entry]) -> None:
        """Watch these files instead of all earlier ones. The job must not be running."""
        self.drain()
        with self._lock:
            self._events.forget_all()
            self._watched = {it.inode: it for it in files if self._events.watch(it.path)}
            self._in_place = {each.path: each for each in self._watched.values()}
            self._settled, self._found, self._events.dropped = set(), [], False

    def covers(self, file: Entry) -> bool:
        """Whether a read of this file since the checkpoint would have been seen."""
        return file.inode in self._watched

    def drain(self) -> None:
        """Handle pending events. Call it promptly: the kernel merges them and loses their order."""
        with self._lock:
            for event in self._events.read():
                self._judge(event)

    def take(self, changed: Iterable[str]) -> list[str]:
        """Return the paths the job may have read since the last call, given those `changed`."""
        gone = self._gone(self._in_place.keys() & changed)
        self.drain()
        with self._lock:
            found, self._found = self._found, []
            dropped, self._events.dropped = self._events.dropped, False
        if dropped:  # The lost event was for one of the files that have just vanished.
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
        if not self._view.is_the_jobs(event):  # Each of other people's reads would wake us.
            self._events.forget(event.descriptor, fanotify.ACCESS)
            return
        if event.mask & _READ:
            self._found.append(was.path)
        elif event.status.st_size > was.size:  # An append keeps the old content.
            return
        # Once the job has written it anew, what it reads there is its own later work.
        self._events.forget(event.descriptor, _READ | fanotify.MODIFY)
        self._settled.add(was.inode)
