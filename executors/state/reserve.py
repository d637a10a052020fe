"""Reserves space on the state folder's disk, so that a job can be saved when the disk is full."""

import contextlib
import errno
import math
import os
import threading
import time
from pathlib import Path

from anyio import to_thread

from decamp.events.values import format_size
from decamp.executors.state.member_dir import private

FOR_A_SAVE = 128 * 2**20
"""The space for a save. CRIU's files are seldom larger, as most memory bypasses the disk."""
FOR_A_RECORD = 256 * 2**10

_LEFT_FREE = 4 * FOR_A_RECORD
_TO_BEGIN = 5.0
"""How long freed space is left for the save that needs it, before the reserve is refilled."""


def is_lack_of_room(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


class Reserve:
    """A file that reserves disk space. It is freed late, or whatever filled the disk takes it."""

    def __init__(self, state_dir: Path) -> None:
        self._folder = state_dir
        self._file = state_dir / "reserve"
        self._lock = threading.Lock()
        self._needed_until = -math.inf

    async def give_up(self, needed: int) -> int:
        """Shrink the reserve until `needed` bytes are free, and return how many then are."""
        return await to_thread.run_sync(self._give_up, needed)

    async def refill(self) -> None:
        await to_thread.run_sync(self._refill)

    def drop(self) -> None:
        """Delete the reserve. This blocks."""
        with self._lock, contextlib.suppress(OSError):
            self._file.unlink()

    def warnings(self) -> tuple[str, ...]:
        """Return a warning if the disk is nearly full. This blocks."""
        if (room := self._free() + self._held()) >= 2 * FOR_A_SAVE:
            return ()
        return (
            f"its node's state folder is nearly full, so a save that needs more than "
            f"{format_size(room)} there fails as state_full; make room on the disk of "
            f"{self._folder}",
        )

    def _give_up(self, needed: int) -> int:
        with self._lock:
            if needed > FOR_A_RECORD:
                self._needed_until = time.monotonic() + _TO_BEGIN
            if (free := self._free()) >= needed or not (held := self._held()):
                return free
            kept = max(held - (needed - free) - FOR_A_RECORD, 0)
            with contextlib.suppress(OSError):
                os.truncate(self._file, kept)
            # Some file systems count the room as free only a moment later.
            return max(self._free(), free + held - self._held())

    def _refill(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            held = self._held()
            wanted = min(FOR_A_SAVE, held + self._free() - _LEFT_FREE)
            if wanted > held and time.monotonic() > self._needed_until:
                with open(self._file, "ab", opener=private) as file:
                    os.posix_fallocate(file.fileno(), 0, wanted)

    def _held(self) -> int:
        """Return the bytes really reserved, which may be none on a compressing or CoW disk."""
        try:
            status = self._file.stat()
        except OSError:
            return 0
        return min(status.st_size, status.st_blocks * 512)

    def _free(self) -> int:
        try:
            disk = os.statvfs(self._folder)
        except OSError:
            return 0
        if disk.f_files and not disk.f_ffree:
            return 0
        return (disk.f_bfree if os.geteuid() == 0 else disk.f_bavail) * disk.f_frsize
