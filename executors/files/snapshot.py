"""Describes a job's files at one instant, and chooses those that an image can hold."""

import secrets
from collections import Counter
from collections.abc import Callable, Container, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from decamp.events.model import Owner
from decamp.executors.files import scope as limits
from decamp.executors.files.index import Entry, Use, fingerprint, look
from decamp.executors.files.mounts import Mounts, ancestors
from decamp.executors.files.scope import Allowance, Scope
from decamp.executors.linux import as_user, attributes

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16


def look_at_all(paths: Iterable[str], mounts: Mounts, owner: Owner) -> dict[str, Entry]:
    found = _for_each(look, paths, lambda path: mounts.at(path).shared, owner)
    return {entry.path: entry for entry in found}


def allowance_for(path: str, mounts: Mounts, scope: Scope) -> Allowance:
    """Return the size limits for a file that the job has written."""
    if scope.declares(path):
        return limits.DECLARED
    if mounts.at(path).shared:
        return limits.SHARED
    return limits.CACHED if scope.is_cache(path) else limits.LOCAL


class Snapshot:
    """Takes snapshots, and remembers the last so that an unchanged file is not read again."""

    def __init__(self, scope: Scope, owner: Owner, entries: Iterable[Entry] = ()) -> None:
        self._scope, self._owner = scope, owner
        self._last = {entry.path: entry for entry in entries}

    def holds(self, path: str) -> bool:
        return path in self._last

    def prepare(self, held: Mapping[str, Use], mounts: Mounts) -> None:
        """Hash read-only files while the job still runs, since a cold disk takes seconds."""
        read = [path for path, use in held.items() if use == "read" and path not in self._last]
        self._last |= {each.path: each for each in self._describe(read, held, (), mounts)}

    def take(
        self,
        written: Mapping[str, int],
        held: Mapping[str, Use],
        changed: Container[str],
        mounts: Mounts,
    ) -> list[Entry]:
        """Describe the job's files. `written` has epochs, `changed` the writes since last time."""
        paths = {*written, *held}
        folders = set[str]()
        for path in (*written, self._scope.log, *(path for path in held if held[path] != "read")):
            for folder in ancestors(path):
                if folder in folders:
                    break
                folders.add(folder)
        entries = self._describe(
            paths | set(filter(self._scope.covers, folders)), held, changed, mounts
        )
        for entry in entries:
            entry.written_in = written.get(entry.path, 0)
        own = (each for each in entries if each.written_in and each.kind in ("file", "folder"))
        _for_each(_add_attributes, own, lambda each: mounts.at(each.path).shared, self._owner)
        self._last = {entry.path: entry for entry in entries}
        return sorted(entries, key=lambda entry: entry.path)

    def choose(self, entries: Iterable[Entry], mounts: Mounts) -> list[Entry]:
        """Choose the files whose contents go into the image."""
        chosen, used = [], Counter[Allowance]()
        files = (each for each in entries if each.kind == "file" and each.version)
        for file in sorted(files, key=lambda each: each.size):
            allowance = self._allowance(file, mounts)
            if allowance and file.size <= min(allowance.each, allowance.total - used[allowance]):
                used[allowance] += file.size
                chosen.append(file)
        return chosen

    def _allowance(self, file: Entry, mounts: Mounts) -> Allowance | None:
        if self._scope.excludes(file.path) or self._scope.declares(file.path):
            return None
        if not file.written_in:
            in_cache = self._scope.is_cache(file.path) and not mounts.at(file.path).shared
            return limits.READ_FROM_CACHE if in_cache else limits.READ
        allowance = allowance_for(file.path, mounts, self._scope)
        # A restore needs an open cache file, so it gets the limits of other local files.
        return limits.LOCAL if allowance is limits.CACHED and file.use != "closed" else allowance

    def _describe(
        self, paths: Iterable[str], held: Mapping[str, Use], changed: Container[str], mounts: Mounts
    ) -> list[Entry]:
        """Describe these paths. Only a file that the owner can read gets a version, to be saved."""
        entries, unread = look_at_all(paths, mounts, self._owner), []
        for path, entry in entries.items():
            if entry.kind == "unknown" and held.get(path) == "read":
                entry = entries[path] = look(path)  # The init's own Python may be root's alone.
            entry.use, was = held.get(path, "closed"), self._last.get(path)
            # A write through a mapping shows neither as an event nor, always, in the file's time.
            quiet = (
                was and was.version and path not in changed and "map" not in (entry.use, was.use)
            )
            if was and quiet and was.stamp == entry.stamp:
                entry.fingerprint, entry.version = was.fingerprint, was.version
            elif entry.kind == "file":
                unread.append(entry)

        def waits(file: Entry) -> bool:
            return file.use != "closed" or mounts.at(file.path).shared

        _for_each(_identify, unread, waits, self._owner)
        for file in (each for each in unread if not each.version and each.use == "read"):
            file.fingerprint = fingerprint(file.path, file.size)
        return [each for each in entries.values() if each.kind != "unknown"]


def _identify(file: Entry) -> None:
    file.fingerprint = fingerprint(file.path, file.size)
    file.version = secrets.token_hex(8) if file.fingerprint else ""


def _add_attributes(entry: Entry) -> None:
    entry.attributes = attributes.read(entry.path)


def _for_each(
    work: Callable[[T], R], items: Iterable[T], waits: Callable[[T], bool], owner: Owner
) -> list[R]:
    """Map `work` over items with the owner's rights, in parallel for those that may block."""

    def do(some: list[T]) -> list[R]:
        with as_user.of(owner):
            return list(map(work, some))

    quick, slow = list[T](), list[T]()
    for item in items:
        (slow if waits(item) else quick).append(item)
    shares = filter(None, (quick, *(slow[first::_THREADS] for first in range(_THREADS))))
    with ThreadPoolExecutor(_THREADS) as pool:
        return [result for results in pool.map(do, shares) for result in results]
