"""The files near a job, as they were before it wrote to them.

A write is reported only after it has happened, which is too late to copy the file. So the shim
keeps copies of the small ones in its own memory. One leaves the node only if the job changes it.
"""

import base64
import contextlib
import itertools
import os
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from decamp.events.model import JobSpec
from decamp.executors.files.fanotify import CREATE, MADE, REMOVED
from decamp.executors.files.index import Entry, fingerprint, look, reading
from decamp.executors.files.mounts import Mounts, parent
from decamp.executors.files.scope import NAMELESS, Scope, is_deleted
from decamp.executors.linux import attributes
from decamp.executors.linux.libc import inode_and_birth

_MOST_NAMES = 2000
_TIMEOUT = 0.25
_FEWEST_FOLDERS = 8
"""This many are listed even after the timeout, so that a busy machine still gets copies."""
_LARGEST_COPY = 1024**2
_ALL_COPIES = 8 * 1024**2
_CLOCKS_DIFFER_BY = 2.0
_AT_ONCE = 2.0
_YOUNG = 60.0


@dataclass
class _Listing:
    entries: dict[str, Entry] = field(default_factory=dict)
    complete: bool = True
    """Whether `entries`, which is keyed by path, has everything that was in the folder."""
    replaced: bool = False
    """Whether the job removed an unlisted file, so that one it creates may not be new."""


class Baseline:
    """Listings and copies of the files near a job. Call its methods with the owner's rights."""

    def __init__(self, spec: JobSpec, scope: Scope) -> None:
        self._scope = scope
        # The program's own folder, such as /usr/bin, would use up the time that a refresh has.
        words = (each for word in spec.command[1:] for each in re.split(r"[\s=<>;]+", word))
        self._named = [] if spec.bundle else [word for word in words if "/" in word][:20]
        self._listings: dict[str, _Listing] = {}
        self._earlier: dict[str, _Listing] = {}
        self._room = _ALL_COPIES
        self._since = time.time()
        self.changing: set[str] = set()
        """The files that changed between two refreshes."""
        self.just_written: Iterable[str] = ()
        """The last few that the job wrote on a network file system, even if they are gone."""

    def refresh(self, mounts: Mounts, in_use: Iterable[str]) -> None:
        """List the folders that the job writes in, works in or names, and then their subfolders."""
        self._earlier, self._listings, self._room = self._listings, {}, _ALL_COPIES
        self._since, give_up, names = time.time(), time.monotonic() + _TIMEOUT, _MOST_NAMES
        named = (os.path.realpath(os.path.join(self._scope.cwd, each)) for each in self._named)  # noqa: PTH118
        folders = (each if os.path.isdir(each) else parent(each) for each in named)  # noqa: PTH112
        unseen = deque(dict.fromkeys((self._scope.cwd, *in_use, *folders)))
        while unseen and names > 0:
            if len(self._listings) >= _FEWEST_FOLDERS and time.monotonic() > give_up:
                break
            if (folder := unseen.popleft()) not in self._listings and self._scope.tracks(folder):
                entries = self._list(folder, mounts, min(names, _MOST_NAMES // 2)).entries.values()
                names -= len(entries)
                unseen += (e.path for e in entries if e.kind == "folder" and not _is_hidden(e.path))
        self._earlier = {}

    def settle(self) -> None:
        """Recheck recent files, which may have been temporary. The job must be frozen."""
        young_ns = (self._since - _YOUNG) * 1e9
        for listing in list(self._listings.values()):
            for was in [each for each in listing.entries.values() if each.mtime_ns > young_ns]:
                if look(was.path).stamp != was.stamp:
                    self.update(was.path)

    def update(self, path: str) -> None:
        """Take a path's current state as its baseline, after a change no restore would undo."""
        if listing := self._listings.get(parent(path)):
            if was := listing.entries.pop(path, None):
                self._room += was.size if was.content else 0
            if len(listing.entries) >= _MOST_NAMES:
                listing.complete = False
            elif (entry := self._describe(look(path))).kind != "absent":
                listing.entries[path] = entry

    @property
    def folders(self) -> list[str]:
        return list(itertools.islice(self._listings, _MOST_NAMES))

    def without_copy(self) -> Iterator[Entry]:
        entries = (it for listing in self._listings.values() for it in listing.entries.values())
        return (each for each in entries if each.kind == "file" and not each.has_copy)

    def known(self, path: str) -> Entry | None:
        listing = self._listings.get(parent(path))
        entry = listing.entries.get(path) if listing else None
        return entry if entry and entry.kind != "unknown" else None

    def __contains__(self, path: str) -> bool:
        """Whether something existed at the path, even if nothing more is known of it."""
        return path in self._listings.get(parent(path), _Listing()).entries

    def has_listed(self, folder: str) -> bool:
        return folder in self._listings

    def listed(self, folder: str) -> list[str]:
        return list(self._listings.get(folder, _Listing()).entries)

    def on_network(self, mounts: Mounts) -> Iterator[str]:
        """Yield the paths in the listed folders that other machines can write to."""
        for folder in filter(lambda each: mounts.at(each).shared, self.folders):
            yield from filter(self._scope.tracks, _names(folder, _MOST_NAMES // 2) or ())

    def before(self, now: Entry, mounts: Mounts, events: int | None, *, own_folder: bool) -> Entry:
        """Return what was at a path before the job changed it. It is `absent` only on evidence.

        `events` is the mask of what the job did there, or None where name changes are not reported.
        `own_folder` says that the job created the parent folder.
        """
        path, folder = now.path, parent(now.path)
        if self._scope.is_cache(path):  # A restore never removes additions to a cache.
            return self.known(path) or Entry(path, "absent")
        listing = self._listings.get(folder) or self._list(
            folder, mounts, _MOST_NAMES // 2, late=True
        )
        if (was := self.known(path)) is None:
            if events is not None and events & REMOVED and not events & MADE:
                is_new, listing.replaced = False, True
                if len(listing.entries) < _MOST_NAMES:
                    listing.entries[path] = Entry(path, "unknown")
                else:
                    listing.complete = False
            elif listing.complete and path not in listing.entries:
                is_new = True
            elif events is None:
                is_new = self._looks_new(now)
            else:
                # A rename may have replaced a file, but only an empty folder.
                first = not events & REMOVED and (events & CREATE or now.kind == "folder")
                is_new = bool(events & MADE and (first or own_folder)) and not listing.replaced
            was = Entry(path, "absent" if is_new else "unknown")
        if was.kind == "absent" and now.kind == "folder":
            self._listings[path] = _Listing()
        elif events and events & REMOVED and "folder" in (was.kind, now.kind):
            self._listings.setdefault(path, _Listing(complete=False, replaced=True))
        return was

    def _looks_new(self, now: Entry) -> bool:
        """Guess from timestamps whether a file is new, where no event reports its creation."""
        since, folder = self._since - _CLOCKS_DIFFER_BY, parent(now.path)
        try:
            status, named_at = os.lstat(now.path), os.lstat(folder).st_mtime
        except OSError:
            return False
        if now.kind == "folder":
            inside = map(look, _names(now.path, _MOST_NAMES) or ())
            return named_at > since and all(each.mtime_ns / 1e9 > since for each in inside)
        # A program that updates a file safely keeps a journal or temporary file named after it.
        if any(each.startswith(now.path) and each != now.path for each in self.just_written):
            return False
        if born := inode_and_birth(now.path):
            return born[1] / 1e9 > since
        # Such a journal may have lost its name by the time that we hear of it.
        if any(each == NAMELESS or is_deleted(each) for each in self.just_written):
            return False
        # A new file's atime is its creation time, which is also its folder's mtime.
        made_just_now = status.st_mtime - _AT_ONCE < status.st_atime < named_at + _AT_ONCE
        return made_just_now and status.st_ctime == status.st_mtime

    def _list(self, folder: str, mounts: Mounts, most: int, *, late: bool = False) -> _Listing:
        """List a folder. If `late`, the job has written there, so newer files are unknown."""
        paths = _names(folder, most)
        listing = self._listings[folder] = _Listing(
            complete=paths is not None and len(paths) < most
        )
        earlier = self._earlier.get(folder, _Listing()).entries
        for path in paths or ():
            if path in mounts.host or not self._scope.tracks(path):
                continue
            listing.entries[path] = Entry(path, "unknown")
            with contextlib.suppress(OSError):
                if not late or self._is_old(path):
                    entry = self._renew(look(path), earlier.get(path))
                    if not late or self._is_old(path):  # The job may have written it meanwhile.
                        listing.entries[path] = entry
        return listing

    def _is_old(self, path: str) -> bool:
        return os.lstat(path).st_ctime < self._since - _CLOCKS_DIFFER_BY

    def _renew(self, entry: Entry, was: Entry | None) -> Entry:
        if was and was.stamp == entry.stamp:
            self._room -= was.size if was.content else 0
            return was
        if was and was.kind == "file":
            self.changing.add(entry.path)
        return self._describe(entry)

    def _describe(self, entry: Entry) -> Entry:
        if entry.kind == "file" and os.access(entry.path, os.W_OK, effective_ids=True):
            entry.fingerprint = fingerprint(entry.path, entry.size)
            if entry.size <= min(_LARGEST_COPY, self._room):
                with contextlib.suppress(OSError), reading(entry.path) as file:
                    if len(data := os.read(file, entry.size)) == entry.size:
                        entry.content = base64.b64encode(data).decode()
                        entry.attributes = attributes.read(entry.path)
                        self._room -= entry.size
        return entry


def _names(folder: str, most: int) -> list[str] | None:
    with contextlib.suppress(OSError), os.scandir(folder) as names:
        return [each.path for each in itertools.islice(names, most)]
    return None


def _is_hidden(path: str) -> bool:
    return path.rpartition("/")[2].startswith((".", "__pycache__"))
