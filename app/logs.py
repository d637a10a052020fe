"""Reads a job's log from the best source that answers, and follows it across moves.

The sources are the node where the job runs or last ran, then other nodes (which read its newest
image, or a network file system), and last the file at the log's path on this machine.
"""

import contextlib
import itertools
import math
import os
import stat
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

import anyio
from anyio import to_thread

from decamp import errors
from decamp.client import Client
from decamp.errors import DecampError, Unavailable
from decamp.events.api import JobStatus
from decamp.events.bus import BusError, Forbidden
from decamp.events.logs import PIECE, LogPiece, LogRoute
from decamp.events.model import JobState

_POLL = 0.25
_OVERLAP = 1024
"""Each read repeats this much of the last, to show whether the log is still the same one."""
_REMEMBERED = 8 * 1024**2
_PAST_THE_END = 2**61
"""A read at this offset gives only the log's size."""
_OLD_ROLES = (
    "NATS does not let these credentials read logs from nodes. To update its roles, run "
    "`decamp access add DIR engine engine`, give each server its new nats.conf, and reload it twice"
)

Warn = Callable[[str], None]


async def read_log(
    client: Client,
    job: JobStatus,
    *,
    follow: bool,
    tail: int | None = None,
    warn: Warn,
    observe: Callable[[JobStatus], None] = lambda _: None,
) -> AsyncIterator[bytes]:
    """Yield the log's bytes, or those from its last `tail` lines on.

    While it follows, `observe` is given each new status of the job.
    """
    is_new = not _has_started(job)
    while follow and not (_has_started(job) or job.state.ended):
        await anyio.sleep(_POLL)
        job = await _refresh(client, job)
    if not _has_started(job):
        return
    reading = _Reading(client, job, warn, tail, is_new=is_new)
    while True:
        try:
            async for data in reading.read_new():
                yield data
        except Unavailable as error:
            if not (follow and reading.has_begun) or job.state.ended:
                raise
            reading.warn_once(f"{error}. Still trying")
        observe(job)
        if not follow or job.state.ended:
            return
        await anyio.sleep(_POLL)
        job = await _refresh(client, job)


def _has_started(job: JobStatus) -> bool:
    """Whether the job has ever run, and so has a log. It may have been cancelled while queued."""
    return job.epoch > 0 and job.state is not JobState.PENDING


async def _refresh(client: Client, job: JobStatus) -> JobStatus:
    with contextlib.suppress(BusError):  # The job runs on while the engine is away.
        return await client.job(job.uid)
    return job


class _Found(NamedTuple):
    piece: LogPiece
    source: int | None
    """As in `LogQuery`. None is this machine's file."""
    doubt: str = ""
    """Why the piece may come from an incomplete log. Empty if the log is complete."""


class _Reading:
    """Reads one job's log. A gang's members may each append to a file on their own node's disk."""

    def __init__(
        self, client: Client, job: JobStatus, warn: Warn, tail: int | None, *, is_new: bool
    ) -> None:
        self._tail = tail
        self._is_new = is_new
        """The job had not started when the reading began."""
        self._client = client
        self._job = job
        self._warn = warn
        self._warned: set[str] = set()
        self._faults: list[str] = []
        """Why each source before the one in use has failed."""
        self._members = 1
        self._cursors: dict[int, Cursor] = {}
        self._files: dict[str, int] = {}
        """The rank under which each file is read."""
        self._sharing: set[int] = set()
        """The ranks whose file is read under another."""

    @property
    def has_begun(self) -> bool:
        return bool(self._cursors)

    def warn_once(self, words: str) -> None:
        if words not in self._warned:
            self._warned.add(words)
            self._warn(words)

    async def read_new(self) -> AsyncIterator[bytes]:
        """Yield what each file has gained, in the order of the ranks."""
        async for data in self._read_member(0):
            yield data
        for rank in range(1, self._members):
            try:
                async for data in self._read_member(rank):
                    yield data
            except Unavailable as error:
                self.warn_once(str(error))

    async def _read_member(self, rank: int) -> AsyncIterator[bytes]:
        """Yield a member's new output, up to the size first seen: the job may outpace this."""
        if rank in self._sharing:
            return
        cursor = self._cursors.get(rank) or await self._begin(rank, is_new=self._is_new)
        goal = math.inf
        source: int | None = 0  # A source that fails is skipped for the later pieces.
        while rank not in self._sharing and cursor.position < goal:
            piece, source, doubt = await self._find(rank, cursor.offset, source)
            if self._is_shared(rank, piece):
                return
            self._cursors[rank] = cursor
            if doubt:
                self.warn_once(f"{self._name(rank)} may be incomplete: {doubt}")
            goal, before = min(goal, piece.size), cursor.position
            data = cursor.advance(piece.data, piece.size, trusted=not doubt)
            if cursor.went_back:
                self._warn(
                    f"{self._name(rank)} no longer holds some of what was printed, as after a "
                    "recovery or a rotation; going on from where it differs"
                )
                if cursor.position == 0 and self._tail is not None:
                    cursor = self._cursors[rank] = await self._begin(rank, is_new=True)
                    continue
            if data:
                yield data
            if cursor.position == before and not cursor.went_back:
                return

    async def _begin(self, rank: int, *, is_new: bool) -> "Cursor":
        """Find where the last `tail` lines start, by reading backwards from the end.

        A log that `is_new` to a follower is printed whole unless it is large, so no line is missed.
        """
        if self._tail is None:
            return Cursor()
        piece, source, _ = await self._find(rank, _PAST_THE_END, 0)
        if self._is_shared(rank, piece) or (is_new and piece.size <= PIECE):
            return Cursor()
        if self._tail == 0:
            return Cursor(piece.size)
        wanted, end = self._tail, piece.size - 1  # A line break at the very end starts no line.
        while end > 0:
            start = max(end - PIECE, 0)
            piece, source, _ = await self._find(rank, start, source)
            before, *lines = piece.data[: end - start].rsplit(b"\n", min(wanted, PIECE))
            if len(lines) == wanted:
                return Cursor(start + len(before) + 1)
            wanted, end = wanted - len(lines), start
        return Cursor()

    def _is_shared(self, rank: int, piece: LogPiece) -> bool:
        if rank == 0 and piece.found_in == "network":
            self._sharing.update(
                each for each in range(1, self._members) if each not in self._cursors
            )
        first = self._files.setdefault(piece.file_id, rank) if piece.file_id else rank
        if first != rank and rank not in self._cursors:
            self._sharing.add(rank)
        return rank in self._sharing

    async def _find(self, rank: int, offset: int, first: int | None) -> _Found:
        """A piece from the first source that has one."""
        faults = self._faults = [] if first == 0 else self._faults
        for source in () if first is None else itertools.count(first):
            route, piece = await self._ask(rank, offset, source)
            if not piece.error:
                stale = route.stale_checkpoint if piece.found_in == "image" else None
                doubt = stale and f"{faults[0]}, so it ends at checkpoint {stale}"
                return _Found(piece, source, doubt or "")
            faults.append(piece.error)
            if not route.more:
                break
        cause = "; ".join(dict.fromkeys(faults))
        if rank == 0:
            try:
                piece = await to_thread.run_sync(_read_local, Path(self._job.log), offset)
                return _Found(piece, None, f"this is the file on this machine, since {cause}")
            except OSError as error:
                cause += f"; and on this machine, {self._job.log}: {error.strerror}"
        raise Unavailable(f"cannot read {self._name(rank)}: {cause}")

    async def _ask(self, rank: int, offset: int, source: int) -> tuple[LogRoute, LogPiece]:
        """Ask one source for a piece. A refusal raises; other failures set the piece's `error`."""
        try:
            route, piece = await self._client.log_piece(self._job.uid, rank, offset, source)
        except Forbidden:
            return LogRoute(), LogPiece(error=_OLD_ROLES)
        except BusError:
            return LogRoute(), LogPiece(error="the engine is away, or too old to find logs")
        if piece.refusal:
            kind = errors.Forbidden if piece.refusal == "forbidden" else DecampError
            raise kind(f"cannot read {self._name(rank)}: {piece.error}")
        self._members = max(self._members, route.members)
        return route, piece

    def _name(self, rank: int) -> str:
        member = f"member {rank} of " if rank else ""
        return f"the log of {member}{self._job.name}"


def _read_local(path: Path, offset: int) -> LogPiece:
    """Read a piece of a local log, reopening it since NFS may hide writes from an open file."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "not a regular file")
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        return LogPiece(data=os.pread(file.fileno(), PIECE, offset), size=size)


class Cursor:
    """A place in a log, with the last bytes that were printed of it.

    A recovery on another disk puts the log back to its checkpoint, and a rotation empties it. So
    what is read again is compared with what was printed, and only what differs is printed anew.
    """

    def __init__(self, start: int = 0) -> None:
        self.position = start
        """The log is known to hold what was printed up to here."""
        self.went_back = False
        """The last piece replaced some of what was printed."""
        self._start = start
        self._printed = bytearray()
        """The printed bytes, from offset `_start` on."""

    @property
    def offset(self) -> int:
        """Where to read next."""
        return max(self.position - _OVERLAP, self._start)

    def advance(self, data: bytes, size: int, *, trusted: bool) -> bytes:
        """Take what was read at `offset`, and return what to print.

        A source that is not trusted may be out of date, so it can only add to what was printed.
        """
        offset, self.went_back = self.offset, False
        known = bytes(self._printed[offset - self._start : offset - self._start + len(data)])
        same = _common_length(known, data)
        if same == len(known) and offset + same >= self.position and size >= self._start:
            return self._append(data[same:], offset + len(data))
        if not trusted:
            return b""
        if size >= self._start and offset + same < self.position:
            self.position = self._start  # Compare all of it, to find the first difference.
            return b""
        line = self._printed.rfind(b"\n", 0, max(min(offset + same, size) - self._start, 0)) + 1
        self._start = self._start if line else 0  # The difference may lie before all that is kept.
        del self._printed[line:]
        self.position, self.went_back = self._start + line, True
        return b""

    def _append(self, new: bytes, position: int) -> bytes:
        self._printed += new
        forgotten = max(len(self._printed) - _REMEMBERED, 0)
        del self._printed[:forgotten]
        self._start += forgotten
        self.position = position
        return new


def _common_length(known: bytes, data: bytes) -> int:
    if data.startswith(known):
        return len(known)
    return next(at for at, byte in enumerate(known) if byte != data[at])
