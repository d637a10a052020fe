"""Decides what a restore must do so that the job finds its files as they were. It changes nothing.

A file that differs is replaced only if the job itself left it so. Anybody else's stays, and if the
job cannot go on beside it, the restore is refused with that file's name.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from decamp.events.model import Owner
from decamp.executors.files.changes import REPEAT_NS, Change, Segment
from decamp.executors.files.index import HASHED_WHOLE, Entry, Index, Run, fingerprint, look
from decamp.executors.files.mounts import Mounts, ancestors, parent, within
from decamp.executors.files.scope import Scope
from decamp.executors.files.series import Series
from decamp.executors.files.snapshot import look_at_all
from decamp.executors.runtimes import rights

Purpose = Literal["run", "replica", "drill"]

_IN_PLACE = ("write", "map")
"""The uses by which a job may write anywhere in a file."""
_SLACK_NS = 2 * 10**9
_JOURNALS, _SMALLEST_PAGE = ("journal", "shm", "wal"), 512
_HIDDEN = re.compile(r"/\.[^/]*")


@dataclass
class Plan:
    set_aside: list[Entry] = field(default_factory=list)
    """What the job wrote after its checkpoint, as it is now."""
    remove: list[Entry] = field(default_factory=list)
    """What it left here before a move, and has since replaced or deleted."""
    rename: list[tuple[str, Entry]] = field(default_factory=list)
    truncate: list[Entry] = field(default_factory=list)
    make: list[Entry] = field(default_factory=list)
    private: list[Entry] = field(default_factory=list)
    """Held files that the processes get copies of, while their paths lead to the node's."""
    as_found: set[str] = field(default_factory=set)
    """Held files that the processes get although they have changed."""
    problems: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    remarks: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    """These two hold paths, by what there is to say of them."""


@dataclass(frozen=True)
class Target:
    node: str
    rank: int
    owner: Owner
    mounts: Mounts
    scope: Scope
    purpose: Purpose


class Planner:
    def __init__(self, index: Index, later: Sequence[Segment], target: Target) -> None:
        """`later` has what was recorded after the image."""
        self._index, self._later, self._target = index, later, target
        self._source, self._scope = index.runs[-1], target.scope
        self._ran_on = not self._source.moved_on or any(each.ran for each in later)
        self._own = [each for each in later if each.rank == target.rank]
        self._cut_short = [each for each in self._own if each.unrecorded]
        self._changes = defaultdict[str, list[tuple[Segment, Change]]](list)
        for segment in later:
            for change in segment.changes:
                self._changes[change.path].append((segment, change))
        self._obstructed: set[str] = set()
        self._in_the_way: set[str] = set()
        """What is set aside to make room for a folder. Nothing that lies through it counts."""
        self._taken_back: set[str] = set()
        self._lost: list[Entry] = []
        self._deleted_folders: list[Entry] = []
        self._plan = Plan()

    def plan(self) -> Plan:
        owner = self._target.owner
        wanted = {each.path: each for each in self._not_in_the_image()}
        wanted |= {each.path: each for each in self._index.entries}
        with rights.of(owner):
            wanted |= {path: Entry(path, "absent") for path in self._unrecorded(set(wanted))}
        wanted = {path: Entry(path, "absent") for path in self._journals(wanted)} | wanted
        self._leave_hidden_folders(wanted)
        paths = sorted(filter(self._scope.covers, wanted))
        self._inodes = {each.inode for each in wanted.values()}
        found = look_at_all(paths, self._target.mounts, owner)
        same = {path for path in paths if self._is_same_program(wanted[path], found[path])}
        with rights.of(owner):
            for path in paths:
                if path not in same:
                    self._decide(wanted[path], found[path])
            self._find_lost(found.values())
        self._check_untracked()
        return self._plan

    def _not_in_the_image(self) -> Iterator[Entry]:
        """What lay at the paths that the job first wrote after its checkpoint."""
        for segment in reversed(self._own):
            yield from (each.before for each in segment.changes if each.before)

    def _unrecorded(self, recorded: set[str]) -> Iterator[str]:
        """The files of a run's last instant: the next in a numbered series that is the job's."""
        if not self._cut_short:
            return
        recorded.update(self._changes)
        befores = (each for each in self._not_in_the_image() if each.kind == "absent")
        own = [*(each for each in self._index.entries if each.written_in), *befores]
        series = Series(each.path for each in own)
        for segment in self._cut_short:
            late, others = defaultdict[Hashable, list[str]](list), set()
            unseen = list({parent(each.path) for each in segment.changes})
            while unseen:
                with contextlib.suppress(OSError), os.scandir(unseen.pop()) as names:
                    for path in (each.path for each in names if each.path not in recorded):
                        if (one := series.of(path)) is None:
                            continue
                        if self._in_last_instant(now := look(path), segment):
                            unseen += [path] * (now.kind == "folder")
                            late[one].append(path)
                        elif now.mtime_ns > self._source.until_ns:
                            others.add(one)
            for one, paths in late.items():
                if one in others:  # Somebody else numbers files in the same way.
                    why = "may have been made by the job after its checkpoint, and stays"
                    self._plan.remarks[why] += paths
                else:
                    yield from paths

    def _journals(self, wanted: dict[str, Entry]) -> Iterator[str]:
        """SQLite's may be too short-lived to be recorded, and it would apply one that is left."""
        for path, entry in wanted.items():
            may_change = path in self._changes or entry.use in _IN_PLACE
            if may_change and entry.size and not entry.size % _SMALLEST_PAGE:
                yield from (f"{path}-{suffix}" for suffix in _JOURNALS)

    def _leave_hidden_folders(self, wanted: dict[str, Entry]) -> None:
        """One such as `.git` that cannot go back whole would be broken by going back in part."""
        tops = {self._hidden_top(each) for each in wanted.values() if each.kind == "unknown"} - {""}
        for entry in list(wanted.values()) if tops else ():
            top = self._hidden_top(entry)
            if top in tops and entry.use == "closed" and self._is_in_place(top):
                del wanted[entry.path]
        why = "cannot go back whole, so the job's later changes there stay"
        self._plan.remarks[why] += sorted(filter(self._is_in_place, tops))

    def _is_same_program(self, wanted: Entry, now: Entry) -> bool:
        """For what only root can read, such as the Python of a job's init."""
        if wanted.kind != "file" or wanted.version or wanted.use != "read":
            return False
        alike = look(wanted.path).size == wanted.size
        return alike and fingerprint(wanted.path, wanted.size) == wanted.fingerprint

    def _decide(self, wanted: Entry, now: Entry) -> None:
        if self._in_the_way and not self._in_the_way.isdisjoint(ancestors(wanted.path)):
            now = Entry(now.path, "absent")
        change = self._change_to(wanted, now)
        database, _, suffix = wanted.path.rpartition("-")
        if suffix in _JOURNALS and database in self._taken_back:
            change = Change(now.path, now.mtime_ns, now.inode, by_job=True)
        only_read = wanted.use == "read" and not wanted.written_in
        if self._obstructed and not self._obstructed.isdisjoint(ancestors(wanted.path)):
            self._below_an_obstacle(wanted, now)
        elif self._must_not_share(wanted, now):
            self._plan.private.append(wanted)
        elif self._matches(wanted, now, change):
            return
        elif wanted.kind == "file" and only_read and not (change and change.by_job):
            self._give_privately(wanted)
        elif now.kind == "absent":
            self._missing(wanted, change)
        elif self._scope.excludes(wanted.path):
            self._plan.as_found.add(wanted.path)
        elif change and change.by_job:
            self._written_later(wanted, now, change)
        else:
            self._different(wanted, now, change)

    def _must_not_share(self, wanted: Entry, now: Entry) -> bool:
        """The job that was saved, or another replica, may still be writing this very file."""
        if wanted.kind != "file" or wanted.use == "closed":
            return False
        if self._target.purpose == "drill":
            changing = wanted.written_in or wanted.use != "read"
            return bool(changing) and self._is_here(self._source, now, wanted.inode)
        taken = self._target.purpose == "replica" and now.kind != "absent"
        return taken and wanted.use in _IN_PLACE and wanted.has_copy and bool(wanted.written_in)

    def _matches(self, wanted: Entry, now: Entry, change: Change | None) -> bool:
        if wanted.kind == "unknown":
            return not change
        if (wanted.kind, wanted.size) != (now.kind, now.size):
            return False
        if wanted.kind != "file":
            return wanted.fingerprint == now.fingerprint
        # A file that is only read may be another build, to which a package gave the same time.
        only_read = wanted.use == "read" and not wanted.written_in
        may_be_dirty = wanted.use == "map" and wanted.written_in and self._ran_on
        if wanted.mtime_ns == now.mtime_ns and not (only_read or may_be_dirty):
            # Programs such as `tar` set the time, so it counts only for the very same file.
            untouched = not change and wanted.inode == now.inode and self._is_in_place(now.path)
            return untouched or fingerprint(wanted.path, wanted.size) == wanted.fingerprint
        if wanted.size > HASHED_WHOLE and (change or not only_read):  # Samples could miss a write.
            suspect = self._is_here(self._source, now, wanted.inode) or self._left_by(wanted, now)
            if change or suspect:
                return False
        return fingerprint(wanted.path, wanted.size) == wanted.fingerprint

    def _missing(self, wanted: Entry, change: Change | None) -> None:
        path, plan, volume = wanted.path, self._plan, self._source.volume(wanted.path)
        in_place = self._is_in_place(path)
        by_job = (change and change.by_job) or any(map(self._touched_by_job, ancestors(path)))
        if in_place and not by_job and wanted.use == "closed":
            # Somebody else has deleted it, as they might have with the job running.
            self._deleted_folders += [wanted] * (wanted.kind == "folder")
        elif wanted.kind == "folder" and volume.shared and not (in_place or wanted.written_in):
            self._obstructed.add(path)
            plan.problems["is not on this node; is its file system mounted?"].append(path)
        elif wanted.has_copy:
            plan.make.append(wanted)
            if path == self._scope.cwd and not wanted.written_in:
                plan.remarks["was not on this node, and holds only what the job wrote"].append(path)
        else:
            self._lost.append(wanted)

    def _written_later(self, wanted: Entry, now: Entry, change: Change) -> None:
        plan = self._plan
        in_time = now.mtime_ns <= change.mtime_ns + REPEAT_NS + _SLACK_NS
        if now.kind != "folder" and (change.by_others or not in_time):
            if wanted.kind == "absent" or self._has_only_grown(wanted, now):
                self._leave(
                    wanted, "has been added to by others too, so the job's later lines stay"
                )
            else:
                self._refuse(wanted, "has been changed both by the job and by somebody else")
        elif wanted.kind == "absent" and self._was_moved_here(now, change):
            self._refuse(wanted, "was moved there by the job after its checkpoint")
        elif wanted.has_copy:
            plan.set_aside.append(now)
            plan.make += [wanted] * (wanted.kind != "absent")
            self._taken_back.add(wanted.path)
            self._in_the_way.update([now.path] * (now.kind == "link"))
        elif self._has_only_grown(wanted, now) and now.size > wanted.size:
            plan.truncate.append(wanted)
        elif wanted.use == "closed" and self._was_written_anew(wanted, now, change):
            self._leave(wanted, "has been written anew since the checkpoint, and stays so")
        else:
            self._refuse(wanted, "was changed by the job after its checkpoint, which has no copy")

    def _different(self, wanted: Entry, now: Entry, change: Change | None) -> None:
        """No record says that the job has written it since."""
        plan, replica = self._plan, self._target.purpose == "replica"
        in_place = replica or self._is_here(self._source, now, wanted.inode)
        if in_place and not change and self._may_be_the_jobs(wanted, now):
            self._written_later(wanted, now, Change(now.path, now.mtime_ns, now.inode, now.size))
        elif not in_place and not change and (run := self._left_by(wanted, now)):
            superseded = run.moved_on and os.lstat(now.path).st_ctime_ns <= run.until_ns
            (plan.remove if superseded else plan.set_aside).append(now)
            self._in_the_way.update([now.path] * (now.kind == "link"))
            if wanted.kind != "absent":
                (plan.make if wanted.has_copy else self._lost).append(wanted)
        elif wanted.kind == "folder":
            self._obstructed.add(wanted.path)
        elif wanted.kind in ("absent", "unknown"):
            return
        elif wanted.use == "closed" and in_place:
            if (
                self._ran_on
                and wanted.written_in
                and not (change or self._scope.is_cache(now.path))
            ):
                self._leave(wanted, "has changed, with no sign that the job did it, and stays so")
        elif self._scope.is_cache(wanted.path) or (wanted.use == "read" and in_place):
            if wanted.use != "closed":
                self._give_privately(wanted)
        elif wanted.use == "append" and (in_place or not wanted.written_in):
            self._leave(wanted, "has changed, and the job goes on appending to it")
        elif in_place:
            self._refuse(wanted, "is open for writing, and somebody else seems to have changed it")
        elif wanted.use == "closed" and self._hidden_top(wanted):
            self._leave(wanted, "is another on this node, which stays")
        else:
            self._refuse(wanted, "is somebody else's file on this node; move it away")

    def _below_an_obstacle(self, wanted: Entry, now: Entry) -> None:
        """Something other than a folder lies on its path, or a file system is missing."""
        in_place = self._is_in_place(wanted.path)
        needed = wanted.written_in and wanted.kind != "absent" and not self._plan.problems
        if needed and not in_place and not self._matches(wanted, now, None):
            self._refuse(wanted, "cannot be put in place, since its folder is not one on this node")

    def _find_lost(self, found: Iterable[Entry]) -> None:
        """The image has no copy of these, but the job may only have finished and renamed them."""
        plan = self._plan
        written = {
            it.inode: it for it in found if it.kind == "file" and self._touched_by_job(it.path)
        }
        for wanted in self._lost:
            now = written.get(wanted.inode)
            same = now and now.stamp == wanted.stamp
            if now and (same or (now.size > wanted.size and self._has_only_grown(wanted, now))):
                del written[wanted.inode]
                plan.set_aside = [each for each in plan.set_aside if each is not now]
                plan.rename.append((now.path, wanted))
                plan.truncate += [wanted] * (not same)
            elif wanted.use != "closed":
                self._refuse_for_no_copy(wanted, "is missing")
            elif self._is_in_place(wanted.path):
                self._leave(wanted, "was deleted by the job after its checkpoint, and stays so")
            elif self._scope.is_cache(wanted.path):
                self._leave(wanted, "was left behind, as too large for a cache that travels")
            elif wanted.written_in:
                self._refuse(wanted, "was too large to travel; copy it to this node")
        needed = {folder for each in plan.make for folder in ancestors(each.path)}
        plan.make += (each for each in self._deleted_folders if each.path in needed)

    def _check_untracked(self) -> None:
        later = (folder for each in self._own for folder in each.untracked)
        for folder in sorted({*self._index.untracked, *later}):
            stayed = self._is_in_place(folder) or self._source.volume(folder).shared
            if folder in self._index.untracked and not stayed:
                self._plan.problems["holds more of the job's files than can travel"].append(folder)
            elif self._ran_on:
                why = "holds more of the job's files than can be tracked, so some stay as they are"
                self._plan.remarks[why].append(folder)

    def _give_privately(self, wanted: Entry) -> None:
        if wanted.has_copy:
            self._plan.private.append(wanted)
            if not self._scope.is_cache(wanted.path):
                why = "differs on this node, so the job keeps a private copy of what it had open"
                self._plan.remarks[why].append(wanted.path)
        else:
            self._refuse_for_no_copy(wanted, "is not as the job had it open")

    def _refuse_for_no_copy(self, wanted: Entry, what: str) -> None:
        """The check before a move tells the two cases apart by these words."""
        if self._source.volume(wanted.path).shared or self._is_in_place(wanted.path):
            self._refuse(wanted, f"{what}, and the image has no copy of it")
        else:
            where = f"lay on the own disk of {self._source.node}, and is too large to travel"
            self._refuse(wanted, f"{where}; copy it to this node")

    def _leave(self, wanted: Entry, why: str) -> None:
        self._plan.as_found.add(wanted.path)
        self._plan.remarks[why].append(wanted.path)

    def _refuse(self, wanted: Entry, why: str) -> None:
        self._plan.as_found.add(wanted.path)
        self._plan.problems[why].append(wanted.path)

    def _change_to(self, wanted: Entry, now: Entry) -> Change | None:
        """All that is recorded of this very file. Another member's writes are another's."""
        merged = None
        for segment, change in self._changes.get(now.path, ()):
            if self._is_here(segment.run, now, change.inode):
                ours = segment.rank == self._target.rank
                if not ours and change.by_job:
                    change = Change(change.path, shortest=change.shortest, by_others=True)
                elif not ours:
                    continue
                merged = merged or replace(change)
                merged.absorb(change)
        the_jobs = wanted.written_in or wanted.kind == "absent"
        if (
            the_jobs
            and not merged
            and any(self._in_last_instant(now, it) for it in self._cut_short)
        ):
            return Change(now.path, now.mtime_ns, now.inode, now.size, by_job=True)
        return merged

    def _in_last_instant(self, now: Entry, segment: Segment) -> bool:
        first, last = segment.unrecorded or (1, 0)
        return first <= now.mtime_ns <= last and self._is_here(segment.run, now, 0)

    def _touched_by_job(self, path: str) -> bool:
        return any(change.by_job for _, change in self._changes.get(path, ()))

    def _is_in_place(self, path: str) -> bool:
        """Whether it certainly lies on the file system that the saved run had there."""
        return self._target.mounts.shows(self._source.volume(path), path)

    def _is_here(self, run: Run, now: Entry, inode: int) -> bool:
        """Whether that run had at this path what this node has. A disk may change machines."""
        there, here = run.volume(now.path), self._target.mounts.at(now.path).volume
        same_disk = there.id == here.id and (inode == now.inode or run.node == self._target.node)
        return (
            there.shared or here.shared or same_disk or self._target.mounts.shows(there, now.path)
        )

    def _left_by(self, wanted: Entry, now: Entry) -> Run | None:
        """The run that left this older or later version on this node's own disk."""
        for run in (*reversed(self._index.runs[:-1]), *(each.run for each in self._own)):
            in_time = 0 < wanted.written_in <= run.epoch and now.mtime_ns <= run.until_ns
            if (in_time or now.kind == "folder") and self._is_here(run, now, 0):
                return run if wanted.written_in else None
        return None

    def _may_be_the_jobs(self, wanted: Entry, now: Entry) -> bool:
        """It held the file for writing, and was alive then, but may have had no time to say so."""
        alone = self._target.purpose == "run" and not self._scope.is_cache(wanted.path)
        alive = max(
            self._source.until_ns + REPEAT_NS, 0, *(each.run.until_ns for each in self._own)
        )
        in_time = now.kind == "file" and now.mtime_ns <= alive + _SLACK_NS
        return alone and self._ran_on and wanted.use in _IN_PLACE and in_time

    def _has_only_grown(self, wanted: Entry, now: Entry) -> bool:
        files = wanted.kind == now.kind == "file" and now.size >= wanted.size
        return files and fingerprint(now.path, wanted.size) == wanted.fingerprint

    def _was_moved_here(self, now: Entry, change: Change) -> bool:
        """From a place that nothing records, to which it cannot be put back."""
        older = now.kind == "file" and now.mtime_ns < self._source.until_ns - _SLACK_NS
        return change.moved_here and older and now.inode not in self._inodes

    def _was_written_anew(self, wanted: Entry, now: Entry, change: Change) -> bool:
        """Then the job will write it again."""
        if wanted.kind == "unknown":
            return not change.shortest or bool(self._hidden_top(wanted))
        return now.inode != wanted.inode or change.shortest < wanted.size

    def _hidden_top(self, file: Entry) -> str:
        """The hidden file or folder that it is or lies in, if any. Such hold no job's results."""
        below = len(self._scope.cwd.rstrip("/")) if within(file.path, self._scope.cwd) else 0
        found = _HIDDEN.search(file.path, below)
        return file.path[: found.end()] if found else ""
