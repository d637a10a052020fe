"""The kernel's ways of reporting writes and reads, each as a stream of events on paths."""

import contextlib
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Literal, NamedTuple

from decamp.events.model import Owner
from decamp.executors.files.mounts import Mount
from decamp.executors.isolation.launch import INIT, INIT_ENV
from decamp.executors.linux import as_user, init, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import AT_FDCWD, checked, libc

MODIFY, CLOSE_WRITE, MOVED_FROM, MOVED_TO, CREATE, DELETE = 0x2, 0x8, 0x40, 0x80, 0x100, 0x200
ACCESS, CLOSE_NOWRITE = 0x1, 0x10
ON_FOLDER = 0x40000000
MADE, REMOVED = CREATE | MOVED_TO, DELETE | MOVED_FROM

Writer = Literal["job", "other", "unknown"]

_CLOEXEC_NONBLOCK_UNLIMITED = 0x1 | 0x2 | 0x10
_REPORT_FOLDER_AND_NAME = 0x400 | 0x800
_UNLIMITED_MARKS = 0x20
_ADD, _REMOVE, _FLUSH = 0x1, 0x2, 0x80
_DONT_FOLLOW, _MARK_MOUNT, _MARK_FILESYSTEM = 0x4, 0x10, 0x100
_EVENT = struct.Struct("=I4xQii")
_FSID, _HANDLE, _HANDLE_HEADER = 4, 12, 8
"""Offsets in the record that follows an event, and the size of an empty `file_handle`."""
_READ_SIZE = 256 * 1024
_LONGEST_EVENT = 1024
_RELAY = (*INIT[:-1], str(Path(__file__).absolute().with_name("relay.py")))
_RELAY_TIMEOUT = 10.0
_RELAY_BUFFER = 1024**2


class FileEvent(NamedTuple):
    descriptor: int
    name: str
    """The path through the mount that was used, so a sandbox path for the job's accesses."""
    mask: int
    status: os.stat_result
    pid: int


class _Group:
    def __init__(self, flags: int) -> None:
        opening = os.O_RDONLY | os.O_NONBLOCK | os.O_CLOEXEC
        group = libc.fanotify_init(_CLOEXEC_NONBLOCK_UNLIMITED | flags, opening)
        self.fd = checked(group, "fanotify")

    def _mark(self, kind: int, events: int, path: str) -> bool:
        mask = ctypes.c_uint64(events)
        return not libc.fanotify_mark(self.fd, _ADD | kind, mask, AT_FDCWD, os.fsencode(path))


class NameEvents(_Group):
    """Reports every write, creation, rename and deletion by this machine on a file system.

    It needs Linux 5.9 and file handles, which most local file systems have and NFS lacks.
    """

    def __init__(self) -> None:
        super().__init__(_REPORT_FOLDER_AND_NAME)
        self._mounts: dict[int, list[Mount]] = {}
        self._namespace: int | None = None
        self._relay: subprocess.Popen[bytes] | None = None

    def watch(self, mounts: list[Mount]) -> bool:
        """Watch one file system, given the host's mounts of it. Return whether that worked."""
        events = MODIFY | CLOSE_WRITE | MOVED_FROM | MOVED_TO | CREATE | DELETE | ON_FOLDER
        if marked := self._mark(_MARK_FILESYSTEM, events, mounts[-1].point):
            self._mounts[mounts[-1].fsid] = mounts[::-1]
        return marked

    def attach(self, pid: int) -> None:
        """Attribute to the job all events from this process's PID namespace."""
        with contextlib.suppress(OSError):  # It has ended already.
            self._namespace = os.open(f"/proc/{pid}/ns/pid", os.O_RDONLY)

    def read(self) -> Iterator[tuple[str, int, Writer, int]]:
        """Yield the path, mask, writer and pid of each pending event."""
        folders: dict[bytes, str | None] = {}
        for data, from_inside in self._read():
            for mask, pid, folder, name in _named_events(data):
                if folder not in folders:
                    folders[folder] = self._path_of(folder)
                if (path := folders[folder]) is not None:
                    yield f"{path}/{os.fsdecode(name)}", mask, _writer(pid, from_inside), pid

    @property
    def source(self) -> IO[bytes] | int:
        """The descriptor that becomes readable when there may be events."""
        return (self._relay and self._relay.stdout) or self.fd

    def _read(self) -> Iterator[tuple[bytes, bool]]:
        """Yield raw events, and whether they came through the relay, which ends with the job."""
        for _ in range(2):
            with contextlib.suppress(OSError, EOFError):
                self._relay = self._relay or self._start_relay()
                yield from ((data, True) for data in _ask(self._relay))
                return
            if relay := self._relay:
                relay.kill()
            self._relay = None
        with contextlib.suppress(BlockingIOError):
            while len(data := os.read(self.fd, _READ_SIZE)) > _READ_SIZE - _LONGEST_EVENT:
                yield data, False
            yield data, False

    def _start_relay(self) -> subprocess.Popen[bytes]:
        def spawn() -> subprocess.Popen[bytes]:
            if self._namespace is None:
                raise ProcessLookupError
            init.call("setns", self._namespace, init.CLONE_NEWPID)
            return subprocess.Popen(
                [*_RELAY, str(self.fd), str(_READ_SIZE)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=INIT_ENV,
                pass_fds=[self.fd],
                start_new_session=True,
            )

        with ThreadPoolExecutor(1) as thread:  # `setns` is permanent, so use a throwaway thread.
            relay = thread.submit(spawn).result()
        assert relay.stdout
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(relay.stdout, fcntl.F_SETPIPE_SZ, _RELAY_BUFFER)
        # A namespace's first process cannot end before all the others have been reaped.
        threading.Thread(target=relay.wait, daemon=True).start()
        return relay

    def _path_of(self, folder: bytes) -> str | None:
        """Resolve a folder's handle to its current path, which reflects renames since the event."""
        fsid, handle = int.from_bytes(folder[:8], "little"), folder[8:]
        for mount in self._mounts.get(fsid, ()):
            with contextlib.suppress(OSError), opened(mount.point, os.O_DIRECTORY) as start:
                if (found := libc.open_by_handle_at(start, handle, os.O_PATH | os.O_CLOEXEC)) < 0:
                    return None
                try:
                    path = Path(f"/proc/self/fd/{found}").readlink()
                    if os.path.samestat(os.fstat(found), path.stat()):
                        return str(path).rstrip("/")
                finally:
                    os.close(found)
        return None


class _OpenedEvents(_Group):
    """A fanotify group whose events each come with a descriptor of their file."""

    _AT_ONCE = 64

    def __init__(self, owner: Owner, flags: int = 0) -> None:
        super().__init__(flags)
        self._owner = owner
        self.dropped = False
        """Whether an event was lost because its file could not be opened, as after a deletion."""

    def read(self) -> Iterator[FileEvent]:
        """Yield each pending event. Its descriptor stays open until the next is requested."""
        while select.select([self.fd], [], [], 0)[0]:
            try:
                # The read opens each file, which a server must allow.
                with as_user.of(self._owner):
                    data = os.read(self.fd, self._AT_ONCE * _EVENT.size)
            except OSError:
                self.dropped = True
                continue
            for _, mask, file, pid in _EVENT.iter_unpack(data):
                try:
                    name, status = str(Path(f"/proc/self/fd/{file}").readlink()), os.fstat(file)
                except OSError:
                    self.dropped = True
                else:
                    yield FileEvent(file, name, mask, status, pid)
                with contextlib.suppress(OSError):
                    os.close(file)


class FileEvents(_OpenedEvents):
    """Reports the files that are written through certain mounts, on any file system.

    It reports no folders, renames or deletions.
    """

    def watch(self, mount: Mount) -> bool:
        """Watch a mount, and return whether that worked. This may block on a file server."""
        # A server may let only the owner read the top folder, which a mark requires.
        for reader in (None, self._owner):
            with as_user.on_files(reader):
                if self._mark(_MARK_MOUNT, MODIFY | CLOSE_WRITE, mount.point):
                    return True
        return False


class ReadEvents(_OpenedEvents):
    """Reports the reads and writes of certain files, by any process on this machine."""

    _AT_ONCE = 1
    """One event per read, since the kernel reports a drop only for a read's first event."""

    def __init__(self, owner: Owner) -> None:
        super().__init__(owner, _UNLIMITED_MARKS)

    def watch(self, path: str) -> bool:
        with as_user.on_files(self._owner):
            return self._mark(_DONT_FOLLOW, ACCESS | CLOSE_NOWRITE | MODIFY, path)

    def forget(self, descriptor: int, events: int) -> None:
        with as_user.on_files(self._owner):
            libc.fanotify_mark(self.fd, _REMOVE, ctypes.c_uint64(events), descriptor, None)

    def forget_all(self) -> None:
        libc.fanotify_mark(self.fd, _FLUSH, ctypes.c_uint64(0), AT_FDCWD, None)


def _writer(pid: int, from_inside: bool) -> Writer:
    if from_inside:
        return "job" if pid else "other"
    return "other" if processes.alive(pid) else "unknown"


def _named_events(data: bytes) -> Iterator[tuple[int, int, bytes, bytes]]:
    """Yield each event's mask, pid, folder (file system id and handle) and file name."""
    at = 0
    while at < len(data):
        size, mask, _, pid = _EVENT.unpack_from(data, at)
        record = data[at + _EVENT.size : (at := at + size)]
        name = _HANDLE + _HANDLE_HEADER + int.from_bytes(record[_HANDLE : _HANDLE + 4], "little")
        if record:
            yield mask, pid, record[_FSID:name], record[name:].partition(b"\0")[0]


def _ask(relay: subprocess.Popen[bytes]) -> Iterator[bytes]:
    """Yield the relay's pending events. If it was killed, yield what it had sent, then raise."""
    assert relay.stdin and relay.stdout
    answer = relay.stdout.fileno()

    def take(size: int) -> bytes:
        data = b""
        while len(data) < size:
            ready = select.select([answer], [], [], _RELAY_TIMEOUT)[0]
            if not (more := os.read(answer, size - len(data)) if ready else b""):
                raise EOFError
            data += more
        return data

    with contextlib.suppress(BrokenPipeError):
        relay.stdin.write(b"?")
    while size := int.from_bytes(take(4), "little"):
        yield take(size)
