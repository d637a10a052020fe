"""Records in the store what a job writes after each checkpoint, as it happens.

A dead node cannot be asked, yet a recovery must tell the files that the job went on to write from
other people's. So each run stores their names, in segments of a bounded size.
"""

import contextlib
import logging
import threading
import time
import zlib
from dataclasses import dataclass, field, replace

from decamp.events.manifest import Manifest
from decamp.events.model import MemberId
from decamp.executors.files.index import Entry, Json, Run
from decamp.executors.images import ImageError, buffers, layout
from decamp.executors.images.store import Store, open_store
from decamp.executors.state.member_dir import NodeConfig

log = logging.getLogger(__name__)

REPEAT_NS = 10 * 10**9
"""A file that is written again and again is recorded only this often."""

_SEGMENT = 1000
_LEAST_PAUSE = 0.2
_LONGEST_PAUSE = 5.0
_PAUSE_PER_WRITE = 10
_RETRY = 5.0
_MARGIN = 10.0
"""How late the next segment may be, as under a slow store, when its node dies."""


@dataclass(slots=True)
class Change:
    path: str
    mtime_ns: int = 0
    inode: int = 0
    shortest: int = 0
    """The smallest size that the file was seen to have, which shows whether it was rewritten."""
    by_job: bool = False
    by_others: bool = False
    moved_here: bool = False
    before: Entry | None = None
    """What was at the path, if the job had not written it before."""
    was_read: bool = False
    """Whether the job may have read the checkpoint-time version, of which there is no copy."""
    removed: bool = False
    """Whether some process on the node deleted or renamed it, where fanotify cannot say which."""

    def absorb(self, later: "Change") -> None:
        self.mtime_ns = max(self.mtime_ns, later.mtime_ns)
        self.inode = later.inode or self.inode
        self.shortest = min(self.shortest, later.shortest)
        self.by_job |= later.by_job
        self.by_others |= later.by_others
        self.was_read |= later.was_read
        self.removed |= later.removed
        self.before = self.before or later.before


@dataclass(slots=True)
class Segment:
    run: Run
    rank: int = 0
    ran: bool = True
    """False if the run only restored files, and the job had not started yet."""
    changes: list[Change] = field(default_factory=list)
    unrecorded: tuple[int, int] | None = None
    """The range of mtimes in which new files of the job's may be missing from the changes."""
    untracked: list[str] = field(default_factory=list)
    stored_ns: int = 0
    """What the run had written by this time is in this segment or an earlier one."""
    ended: bool = False
    """Whether the run has ended, so that it wrote nothing after this segment."""


class Unreadable(Exception):
    """A segment is damaged."""


_JSON = Json(Segment)


def read(store: Store, manifest: Manifest) -> list[Segment]:
    """Read the segments that any member has stored since this image, oldest first."""
    own_epoch, found = manifest.origin.epoch, []
    for key in store.list(layout.changes_folder(manifest.job)):
        if numbers := layout.changes_numbers(key):
            epoch, serial, *_ = numbers
            ran_on = epoch == own_epoch and serial >= manifest.checkpoint and not manifest.final
            if ran_on or epoch > own_epoch:
                found.append((numbers, key))
    return [_decode(store, manifest, key) for _, key in sorted(found)]


def write(store: Store, member: MemberId, serial: int, number: int, segment: Segment) -> None:
    key = layout.changes(member, serial, number)
    data = memoryview(zlib.compress(_JSON.encode(segment), 1))
    if secret := store.keyring.writer(member.job):
        data = secret.encrypt(data, key, buffers.new_buffer(len(data)))
    store.put(key, b"%b\n%b" % (secret.id.encode() if secret else b"", bytes(data)))


def _decode(store: Store, manifest: Manifest, key: str) -> Segment:
    key_id, _, body = store.get(key).partition(b"\n")
    data: memoryview | None = memoryview(body)
    if key_id:
        secret = store.keyring.find(key_id.decode(errors="replace"), manifest.job)
        data = secret.decrypt(memoryview(body), key, buffers.new_buffer(len(body)))
    if data and (key_id or not manifest.key_id):
        with contextlib.suppress(zlib.error, ValueError):
            return _JSON.decode(zlib.decompress(data))
    raise Unreadable(store.locate(key))


class Recorder:
    """Stores one run's changes from a thread of its own, so that a slow store delays nothing.

    A file's first change is stored at once. While new files keep coming, they go in batches.
    """

    def __init__(
        self, node_config: NodeConfig, member: MemberId, run: Run, untracked: list[str]
    ) -> None:
        self._node_config, self._member, self._run, self._untracked = (
            node_config,
            member,
            run,
            untracked,
        )
        self._changed = threading.Condition()
        self._serial: int | None = None
        self._number = 0
        self._open: dict[str, Change] = {}
        self._recorded: dict[str, Change] = {}
        self._read: set[str] = set()
        self._unsent: dict[tuple[int, int], dict[str, Change]] = {}
        self._newest_ns = 0
        """The mtime of the latest new file that is not yet in a stored segment."""
        self._sending = self._ended = False
        self._store: Store | None = None
        threading.Thread(target=self._send_forever, daemon=True).start()

    def begin(self, serial: int, first: int = 0) -> None:
        """Start recording changes under this save's or restore's serial. Until then, none are."""
        with self._changed:
            if serial != self._serial:  # A save that is made final captures the job twice.
                self._serial, self._number, self._open, self._recorded = serial, first, {}, {}
                self._read = set()

    def announce(self) -> None:
        """Store a segment although no file has changed."""
        with self._changed:
            if self._serial is not None:
                self._unsent[self._serial, self._number] = self._open
                self._changed.notify_all()

    def note_read(self, path: str) -> None:
        """Note that the job read a file. This is stored only along with a change to that file."""
        with self._changed:
            self._read.add(path)
            if was := self._recorded.get(path):
                self.note(replace(was, before=None))

    def note(self, change: Change) -> None:
        with self._changed:
            change.was_read = change.path in self._read
            if self._serial is None or not _is_news(change, was := self._recorded.get(change.path)):
                return
            if was:
                change, later = replace(was, before=None), change
                change.absorb(later)
            elif change.by_job:
                self._newest_ns = max(self._newest_ns, change.mtime_ns)
            if len(self._open) >= _SEGMENT:
                self._number, self._open = self._number + 1, {}
            if earlier := self._open.get(change.path):
                change.before = earlier.before
            self._open[change.path] = self._recorded[change.path] = change
            self.announce()

    def end(self) -> None:
        """Mark the run as ended in its last segment."""
        with self._changed:
            self._ended = True
            self.announce()

    def flush(self, patience: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._unsent or self._sending), patience)

    def _send_forever(self) -> None:
        pause = _LEAST_PAUSE
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unsent)
                unsent, self._unsent, self._sending = self._unsent, {}, True
                segments = {name: list(changes.values()) for name, changes in unsent.items()}
                newest, self._newest_ns = self._newest_ns, 0
                ended = self._ended
            began = time.monotonic()
            gap = (newest, newest + int((pause + _MARGIN) * 1e9)) if newest and not ended else None
            sent = self._send(segments, gap, ended)
            with self._changed:
                self._unsent, self._sending = ({} if sent else unsent) | self._unsent, False
                self._changed.notify_all()
            if not sent:
                time.sleep(_RETRY)
            elif gap:
                each = (time.monotonic() - began) / len(segments)
                with self._changed:
                    self._changed.wait_for(lambda: self._ended, pause)
                pause = min(max(_LEAST_PAUSE, _PAUSE_PER_WRITE * each), _LONGEST_PAUSE)
                with self._changed:  # Store it again, this time marked as complete.
                    self._unsent.setdefault(max(unsent), unsent[max(unsent)])

    def _send(
        self,
        segments: dict[tuple[int, int], list[Change]],
        gap: tuple[int, int] | None,
        ended: bool,
    ) -> bool:
        node_config, run, now_ns = self._node_config, self._run, time.time_ns()
        run = replace(run, volumes=dict(run.volumes), until_ns=now_ns + REPEAT_NS)
        try:
            store = self._store or open_store(
                node_config.store, node_config.access, expect=node_config.host.store
            )
            for name, changes in sorted(segments.items()):
                segment = Segment(run, self._member.rank, True, changes, None, self._untracked[:])
                if name == max(segments):
                    segment.unrecorded, segment.stored_ns, segment.ended = gap, now_ns, ended
                write(store, self._member, *name, segment)
        except ImageError as error:
            log.warning("what the job writes cannot be recorded for now: %s", error)
            self._store = None  # A `Store` that has hung stays failed, so reopen it.
            return False
        self._store = store
        return True


def _is_news(change: Change, was: Change | None) -> bool:
    return (
        was is None
        or change.mtime_ns > was.mtime_ns + REPEAT_NS
        or change.shortest < was.shortest
        or change.by_job > was.by_job
        or change.by_others > was.by_others
        or change.was_read > was.was_read
        or change.removed > was.removed
    )
