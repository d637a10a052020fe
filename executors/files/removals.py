"""What is deleted or renamed on this node, in folders where fanotify does not report that.

inotify works on any file system, but does not say who did it.
"""

import contextlib
import itertools
import os
import struct
from collections.abc import Iterable, Iterator

from decamp.events.model import Owner
from decamp.executors.linux import as_user
from decamp.executors.linux.libc import checked, libc

_MOVED_FROM, _DELETE, _ONLY_FOLDER = 0x40, 0x200, 0x1000000
_MASK = _MOVED_FROM | _DELETE | _ONLY_FOLDER
_EVENT = struct.Struct("=i8xI")
_READ_SIZE = 256 * 1024
_MOST_FOLDERS = 2000
"""The most folders watched. A node's jobs share root's inotify limit, as low as 8,192."""


class Removals:
    def __init__(self, owner: Owner) -> None:
        self._owner = owner
        self.fd = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC), "inotify")
        self._folders: dict[int, str] = {}

    def watch(self, folders: Iterable[str]) -> None:
        """Watch the first `_MOST_FOLDERS` of these folders, instead of all earlier ones."""
        earlier, self._folders = self._folders, {}
        with as_user.of(self._owner):
            for folder in itertools.islice(folders, _MOST_FOLDERS):
                if (number := libc.inotify_add_watch(self.fd, os.fsencode(folder), _MASK)) >= 0:
                    self._folders[number] = folder
        for number in earlier.keys() - self._folders.keys():
            libc.inotify_rm_watch(self.fd, number)

    def read(self) -> Iterator[str]:
        with contextlib.suppress(BlockingIOError):
            while True:
                data, at = os.read(self.fd, _READ_SIZE), 0
                while at < len(data):
                    number, size = _EVENT.unpack_from(data, at)
                    name = data[at + _EVENT.size : (at := at + _EVENT.size + size)].rstrip(b"\0")
                    if name and (folder := self._folders.get(number)):
                        yield f"{folder.rstrip('/')}/{os.fsdecode(name)}"
