"""Decides whether the file at a path still matches an image's entry for it."""

from decamp.executors.files.changes import Change
from decamp.executors.files.declared import Declared
from decamp.executors.files.history import History
from decamp.executors.files.index import HASHED_WHOLE, Entry, fingerprint, look


class Likeness:
    def __init__(self, history: History, declared: Declared) -> None:
        self._history, self._declared = history, declared

    def matches(self, wanted: Entry, now: Entry, change: Change | None) -> bool:
        if wanted.kind == "unknown":
            return not change
        if (wanted.kind, wanted.size) != (now.kind, now.size):
            return False
        if wanted.kind != "file":
            return wanted.fingerprint == now.fingerprint
        if (copy := self._declared.entries.get(wanted.path)) and copy.stream == wanted.stream:
            return wanted.path not in self._declared.lacking
        # A file that is only read may be another build, to which a package gave the same time.
        only_read = wanted.use == "read" and not wanted.written_in
        may_be_dirty = wanted.use == "map" and wanted.written_in and self._history.ran_on
        if wanted.mtime_ns == now.mtime_ns and not (only_read or may_be_dirty):
            # Programs such as `tar` set the time, so it counts only for the very same file.
            untouched = (
                not change and wanted.inode == now.inode and self._history.is_in_place(now.path)
            )
            return untouched or fingerprint(wanted.path, wanted.size) == wanted.fingerprint
        if wanted.size > HASHED_WHOLE and (change or not only_read):  # Samples could miss a write.
            suspect = self._history.is_here(
                self._history.source, now, wanted.inode
            ) or self._history.left_by(wanted, now)
            if change or suspect:
                return False
        return fingerprint(wanted.path, wanted.size) == wanted.fingerprint


def is_same_program(wanted: Entry, now: Entry) -> bool:
    """Compare a read-only file with root's rights, as needed for the Python of a job's init."""
    if wanted.kind != "file" or wanted.version or wanted.use != "read":
        return False
    alike = look(wanted.path).size == wanted.size
    return alike and fingerprint(wanted.path, wanted.size) == wanted.fingerprint


def has_only_grown(wanted: Entry, now: Entry) -> bool:
    files = wanted.kind == now.kind == "file" and now.size >= wanted.size
    return files and fingerprint(now.path, wanted.size) == wanted.fingerprint
