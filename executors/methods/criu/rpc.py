"""A restore through CRIU's RPC protocol, in which CRIU announces each step and waits for an answer.

An action script would do the same, but cannot be started while links are not followed.
"""

import contextlib
import os
import select
import socket
from pathlib import Path

from decamp.executors.linux.libc import open_process
from decamp.executors.methods.criu import protobuf

BEGINNING = b"pre-restore"
NAMESPACES_MADE, MEMORY_MAPPED, CLEANED_UP = b"setup-namespaces", b"post-restore", b"pre-resume"

_RESTORE, _NOTIFY = 2, 6
_Request, _Response = protobuf.MESSAGES["request"], protobuf.MESSAGES["response"]
_NO_DESCRIPTOR = -1 % 2**64
_LONGEST_RESPONSE = 64 * 1024


class Restore:
    """Steps through one restore. Failures show only in CRIU's exit status and log."""

    def __init__(self, connection: socket.socket, criu: int, images: Path | int) -> None:
        """`criu` is the pid of a `criu swrk` that has the connection's other end.

        One in another PID namespace cannot open our descriptors, so it is told one of its own.
        """
        self._connection = connection
        self._ended = open_process(criu)
        self._opened = [self._ended]
        self._next = _Request(type=_RESTORE, opts={"notify_scripts": 1})
        if isinstance(images, int):
            self._next.opts.images_dir_fd = _NO_DESCRIPTOR
            self._next.opts.images_dir = b"/proc/self/fd/%d" % images
        else:
            self._opened.append(os.open(images, os.O_RDONLY | os.O_DIRECTORY))
            self._next.opts.images_dir_fd = self._opened[-1]
        self._concluded = False
        self.init = 0
        """The pid of the new init, once it is there."""
        self.cut_short = False
        """Whether CRIU ended without a result, so that its processes may still be running."""

    def run_until(self, step: bytes | None) -> bool:
        """Return True with CRIU waiting at that step, or False once it has ended."""
        while not self._concluded:
            data = self._exchange()
            response, self.cut_short = _Response.FromString(data), not data
            self._concluded = response.type != _NOTIFY
            self.init = response.notify.pid or self.init
            if response.notify.script == step:
                return True
        return False

    def abandon(self) -> None:
        """Have CRIU remove what it has made, unless it has ended."""
        self._next = _Request(type=_NOTIFY)
        self.run_until(None)

    def close(self) -> None:
        for descriptor in self._opened:
            os.close(descriptor)

    def _exchange(self) -> bytes:
        connection = self._connection
        with contextlib.suppress(ConnectionError):
            connection.send(self._next.SerializeToString())
            self._next = _Request(type=_NOTIFY, notify_success=1)
            # Its children may keep the connection open after it has been killed.
            ready = select.select([connection.fileno(), self._ended], [], [])[0]
            if connection.fileno() in ready:
                return connection.recv(_LONGEST_RESPONSE)
        return b""
