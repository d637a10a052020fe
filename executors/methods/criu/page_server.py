"""A page server for `criu dump`, which keeps some ranges of memory out of CRIU's image.

CRIU holds the job still until its last message is answered, which is the time to read them.
"""

import contextlib
import errno
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import page_filter
from decamp.executors.methods.criu.memory import Range

VERSIONS = ("4.2",)
"""The supported CRIU versions. The protocol has no version of its own, and has changed before."""

_PAGE_FILTER = (sys.executable, "-I", "-S", str(Path(page_filter.__file__).absolute()))
_SUCCESS = bytes(4)
_BUFFER = 16 * 1024**2
_SO_SNDBUFFORCE = 32


def speaks(criu_version: str) -> bool:
    return ".".join(criu_version.split(".")[:2]) in VERSIONS


class PageServer:
    """Serves one dump. Give `far_end` to CRIU, then `await_freeze`, `serve`, `finish` and `close`.

    Close `far_end` once CRIU has it. `EOFError` means that CRIU has given up.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._socket, self.far_end = socket.socketpair()
        with contextlib.suppress(PermissionError):
            self.far_end.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, _BUFFER)
        self._filter = subprocess.Popen(
            [*_PAGE_FILTER, str(self._socket.fileno()), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            pass_fds=[self._socket.fileno()],
            preexec_fn=processes.die_with_parent,
        )
        processes.renice(self._filter.pid)

    def await_freeze(self) -> None:
        """Wait for CRIU's first message, which comes once it has frozen every process."""
        first = self._socket.recv(page_filter.HEADER.size, socket.MSG_PEEK)
        if (
            len(first) < page_filter.HEADER.size
            or page_filter.HEADER.unpack(first)[0] == page_filter.CLOSE
        ):
            raise EOFError

    def serve(self, dropped: Iterable[Range]) -> None:
        """Start receiving pages, except these ranges, which must be sorted for each process."""
        by_process: dict[int, page_filter.Ranges] = {}
        for each in dropped:
            by_process.setdefault(each.inner_pid, []).append((each.start, each.end))
        assert self._filter.stdin
        with self._filter.stdin as commands:
            commands.write(marshal.dumps(by_process))

    def check(self) -> None:
        """Raise if the dump has failed."""
        if (status := self._filter.poll()) is None:
            return
        if status:
            assert self._filter.stdout
            number = int(self._filter.stdout.read() or errno.EIO)
            raise OSError(number, f"CRIU's pages could not be written: {os.strerror(number)}")
        # CRIU sends CLOSE after a failure too, but then has written no inventory.
        if not (self._folder / "inventory.img").exists():
            raise EOFError

    def finish(self) -> None:
        """Wait for the last pages, then let CRIU complete its image and release the job."""
        self._filter.wait()
        self.check()
        self._socket.sendall(_SUCCESS)

    def close(self) -> None:
        """Close the server. An unfinished dump fails, but its remaining output is drained.

        A broken pipe would kill CRIU while its code is in the job, and that would kill the job.
        """
        with self._filter:
            self._filter.kill()
        self._socket.shutdown(socket.SHUT_WR)
        with self._socket, contextlib.suppress(ConnectionError):
            while self._socket.recv(1024**2):
                pass
