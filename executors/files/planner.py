"""Decides what a restore must do so that the job finds its files as they were. It changes nothing.

A file that differs is replaced only if the job itself left it so. Anybody else's stays, and if the
job cannot go on beside it, the restore is refused with that file's name.
"""

import os
from collections.abc import Iterable

from decamp.executors.files.changes import REPEAT_NS, Change
from decamp.executors.files.declared import Declared
from decamp.executors.files.history import SLACK_NS, History
from decamp.executors.files.index import IN_PLACE, Entry
from decamp.executors.files.likeness import Likeness, has_only_grown, is_same_program
from decamp.executors.files.mounts import ancestors
from decamp.executors.files.plan import Plan, Target
from decamp.executors.files.snapshot import look_at_all
from decamp.executors.files.wanted import JOURNALS, Wanted
from decamp.executors.linux import as_user

_IN_DOUBT = "has changed since the job's writes were last recorded, perhaps by the job"
_READ_FIRST = "was {} by the job, which may have read it first, and its checkpoint has no copy"


class Planner:
    def __init__(self, history: History, declared: Declared, target: Target) -> None:
        self._history, self._declared = history, declared
        self._target, self._scope = target, target.scope
        self._likeness = Likeness(history, declared)
        touched = filter(history.touched_by_job, history.changes)
        self._hidden_in_use = set(map(self._scope.hidden_top, touched))
        self._obstructed: set[str] = set()
        self._in_the_way: set[str] = set()
        """The links set aside to make room for a folder. Paths through them count as absent."""
        self._taken_back: set[str] = set()
        self._lost: list[Entry] = []
        self._deleted_folders: list[Entry] = []
        self._plan = Plan()

    def plan(self) -> Plan:
        owner = self._target.owner
        with as_user.of(owner):
            wanted = Wanted(self._history, self._declared, self._scope, self._plan).by_path()
        paths = sorted(filter(self._scope.covers, wanted))
        self._inodes = {each.inode for each in wanted.values()}
        found = look_at_all(paths, self._target.mounts, owner)
        same = {path for path in paths if is_same_program(wanted[path], found[path])}
        with as_user.of(owner):
            for path in paths:
                if path not in same:
                    self._decide(wanted[path], found[path])
            self._find_lost(found.values())
        self._check_untracked()
        return self._plan

    def _decide(self, wanted: Entry, now: Entry) -> None:
        if self._in_the_way and not self._in_the_way.isdisjoint(ancestors(wanted.path)):
            now = Entry(now.path, "absent")
        change = self._history.change_to(wanted, now)
        database, _, suffix = wanted.path.rpartition("-")
        if suffix in JOURNALS and database in self._taken_back:
            change = Change(now.path, now.mtime_ns, now.inode, by_job=True)
        only_read = wanted.use == "read" and not wanted.written_in
        removed_by_others = wanted.presumed and wanted.kind == "absent"
        if self._obstructed and not self._obstructed.isdisjoint(ancestors(wanted.path)):
            self._below_an_obstacle(wanted, now)
        elif self._must_not_share(wanted, now):
            self._plan.private.append(wanted)
        elif self._likeness.matches(wanted, now, change):
            return
        elif wanted.kind == "file" and only_read and not (change and change.by_job):
            self._give_privately(wanted)
        elif now.kind == "absent":
            self._missing(wanted, change)
        elif self._scope.excludes(wanted.path) or (removed_by_others and not change):
            self._plan.as_found.add(wanted.path)
        elif change and change.by_job:
            self._written_later(wanted, now, change)
        else:
            self._different(wanted, now, change)

    def _must_not_share(self, wanted: Entry, now: Entry) -> bool:
        """Whether a drill or replica needs a private copy of a file that another job may write."""
        if wanted.kind != "file" or wanted.use == "closed":
            return False
        if self._target.purpose == "drill":
            changing = wanted.written_in or wanted.use != "read"
            return bool(changing) and self._history.is_here(self._history.source, now, wanted.inode)
        taken = self._target.purpose == "replica" and now.kind != "absent"
        return taken and wanted.use in IN_PLACE and wanted.has_copy and bool(wanted.written_in)

    def _missing(self, wanted: Entry, change: Change | None) -> None:
        path, plan, volume = wanted.path, self._plan, self._history.source.volume(wanted.path)
        in_place = self._history.is_in_place(path)
        by_job = (
            (change and change.by_job)
            or any(map(self._history.touched_by_job, ancestors(path)))
            or not self._history.removed.isdisjoint((path, *ancestors(path)))
        )
        if path in self._declared.entries and wanted.has_copy and self._comes_back(path):
            plan.make.append(wanted)
            if self._is_unexplained(wanted, by_job=bool(by_job)):
                plan.remarks["was missing, and has been put back"].append(path)
        elif in_place and not by_job and wanted.use == "closed":
            # Somebody else has deleted it, as they might have with the job running.
            self._deleted_folders += [wanted] * (wanted.kind == "folder")
            own = wanted.kind == "file" and wanted.written_in and not self._scope.is_cache(path)
            if own and self._history.ran_on:
                plan.remarks["is gone, with no sign that the job deleted it"].append(path)
        elif wanted.kind == "folder" and volume.shared and not (in_place or wanted.written_in):
            self._obstructed.add(path)
            plan.problems["is not on this node; is its file system mounted?"].append(path)
        elif wanted.has_copy:
            plan.make.append(wanted)
            if path == self._scope.cwd and not wanted.written_in:
                plan.remarks["was not on this node, and holds only what the job wrote"].append(path)
        else:
            self._lost.append(wanted)

    def _comes_back(self, path: str) -> bool:
        """Whether to recreate a missing file. A job that ran on may have deleted it unreported.

        That is not assumed in a hidden folder that the job has left alone, such as `.git`.
        """
        if self._declared.is_bare(path) or not self._history.is_in_place(path):
            return True
        top = self._scope.hidden_top(path)
        return self._history.ran_on and (not top or top in self._hidden_in_use)

    def _is_unexplained(self, missing: Entry, *, by_job: bool) -> bool:
        expected = by_job or self._declared.is_bare(missing.path)
        return missing.kind == "file" and not expected and self._history.is_in_place(missing.path)

    def _written_later(self, wanted: Entry, now: Entry, change: Change) -> None:
        plan = self._plan
        in_time = now.mtime_ns <= change.mtime_ns + REPEAT_NS + SLACK_NS
        if now.kind != "folder" and (change.by_others or not in_time):
            if not change.by_others and self._history.is_after_the_record(now):
                self._refuse(wanted, _IN_DOUBT)
            elif wanted.kind == "absent" or has_only_grown(wanted, now):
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
        elif has_only_grown(wanted, now) and now.size > wanted.size:
            plan.truncate.append(wanted)
        elif wanted.path in self._history.read:
            self._refuse(wanted, _READ_FIRST.format("changed"))
        elif wanted.use == "closed" and self._was_written_anew(wanted, now, change):
            self._leave(wanted, "has been written anew since the checkpoint, and stays so")
        else:
            self._refuse(wanted, "was changed by the job after its checkpoint, which has no copy")

    def _different(self, wanted: Entry, now: Entry, change: Change | None) -> None:
        """Plan for a file that differs from the image, with no record that the job changed it."""
        plan, replica = self._plan, self._target.purpose == "replica"
        in_place = replica or self._history.is_here(self._history.source, now, wanted.inode)
        if in_place and not change and self._history.may_be_the_jobs(wanted, now):
            self._written_later(wanted, now, Change(now.path, now.mtime_ns, now.inode, now.size))
        elif not in_place and not change and (run := self._history.left_by(wanted, now)):
            superseded = run.moved_on and os.lstat(now.path).st_ctime_ns <= run.until_ns
            (plan.remove if superseded and not wanted.presumed else plan.set_aside).append(now)
            plan.of_others.update([now.path] * (wanted.presumed and now.kind != "folder"))
            self._in_the_way.update([now.path] * (now.kind == "link"))
            if wanted.kind != "absent":
                (plan.make if wanted.has_copy else self._lost).append(wanted)
        elif not change and self._history.has_travelled(now):
            plan.set_aside.append(now)
            plan.of_others.update([now.path] * (now.kind != "folder"))
            self._in_the_way.update([now.path] * (now.kind == "link"))
            if wanted.kind != "absent":
                (plan.make if wanted.has_copy else self._lost).append(wanted)
        elif wanted.kind == "folder":
            self._obstructed.add(wanted.path)
        elif wanted.kind in ("absent", "unknown"):
            return
        elif wanted.use == "closed" and in_place:
            self._changed_while_closed(wanted, now, change)
        elif self._scope.is_cache(wanted.path) or (wanted.use == "read" and in_place):
            if wanted.use != "closed":
                self._give_privately(wanted)
        elif wanted.use == "append" and in_place and self._is_in_doubt(wanted, now, change):
            self._refuse(wanted, _IN_DOUBT)
        elif wanted.use == "append" and (in_place or not wanted.written_in):
            self._leave(wanted, "has changed, and the job goes on appending to it")
        elif in_place:
            self._refuse(wanted, "is open for writing, and somebody else seems to have changed it")
        elif wanted.use == "closed" and self._scope.hidden_top(wanted.path):
            self._leave(wanted, "is another on this node, which stays")
        else:
            self._refuse(wanted, "is somebody else's file on this node; move it away")

    def _changed_while_closed(self, wanted: Entry, now: Entry, change: Change | None) -> None:
        if self._scope.is_cache(now.path):
            return
        if self._is_in_doubt(wanted, now, change):
            self._refuse(wanted, _IN_DOUBT)
        elif self._scope.declares(now.path) or (
            self._history.ran_on and wanted.written_in and not change
        ):
            self._leave(wanted, "has changed, with no sign that the job did it, and stays so")

    def _is_in_doubt(self, wanted: Entry, now: Entry, change: Change | None) -> bool:
        """Whether a lost run may have changed this file of the job's without recording it."""
        return bool(wanted.written_in) and not change and self._history.is_of_a_lost_run(now)

    def _below_an_obstacle(self, wanted: Entry, now: Entry) -> None:
        """Refuse a needed file whose path crosses a non-folder or a missing file system."""
        in_place = self._history.is_in_place(wanted.path)
        needed = wanted.written_in and wanted.kind != "absent" and not self._plan.problems
        if needed and not in_place and not self._likeness.matches(wanted, now, None):
            self._refuse(wanted, "cannot be put in place, since its folder is not one on this node")

    def _find_lost(self, found: Iterable[Entry]) -> None:
        """Plan for missing files with no copy in the image. The job may only have renamed them."""
        plan = self._plan
        written = {
            it.inode: it
            for it in found
            if it.kind == "file" and self._history.touched_by_job(it.path)
        }
        for wanted in self._lost:
            now = written.get(wanted.inode)
            same = now and now.stamp == wanted.stamp
            if now and (same or (now.size > wanted.size and has_only_grown(wanted, now))):
                del written[wanted.inode]
                plan.set_aside = [each for each in plan.set_aside if each is not now]
                plan.rename.append((now.path, wanted))
                plan.truncate += [wanted] * (not same)
            elif wanted.use != "closed":
                self._refuse_for_no_copy(wanted, "is missing")
            elif self._history.is_in_place(wanted.path):
                self._deleted_later(wanted)
            elif self._scope.is_cache(wanted.path):
                self._leave(wanted, "was left behind, as too large for a cache that travels")
            elif wanted.written_in:
                self._refuse(wanted, "was too large to travel; copy it to this node")
        needed = {folder for each in plan.make for folder in ancestors(each.path)}
        plan.make += (each for each in self._deleted_folders if each.path in needed)

    def _deleted_later(self, wanted: Entry) -> None:
        """Plan for a file that the job deleted later: refuse if it may have been an input."""
        unwatched = wanted.kind == "unknown" and not self._scope.hidden_top(wanted.path)
        if unwatched or wanted.path in self._history.read:
            self._refuse(wanted, _READ_FIRST.format("deleted"))
        else:
            self._leave(wanted, "was deleted by the job after its checkpoint, and stays so")

    def _check_untracked(self) -> None:
        later = (folder for each in self._history.own for folder in each.untracked)
        for folder in sorted({*self._history.index.untracked, *later}):
            stayed = self._history.is_in_place(folder) or self._history.source.volume(folder).shared
            if folder in self._history.index.untracked and not stayed:
                self._plan.problems["holds more of the job's files than can travel"].append(folder)
            elif self._history.ran_on:
                why = (
                    "holds more of the job's files than can be tracked, so they cannot all go back"
                )
                self._plan.problems[why].append(folder)

    def _give_privately(self, wanted: Entry) -> None:
        if wanted.has_copy:
            self._plan.private.append(wanted)
            if not self._scope.is_cache(wanted.path):
                why = "differs on this node, so the job keeps a private copy of what it had open"
                self._plan.remarks[why].append(wanted.path)
        else:
            self._refuse_for_no_copy(wanted, "is not as the job had it open")

    def _refuse_for_no_copy(self, wanted: Entry, what: str) -> None:
        """Refuse a file that the image lacks. The check before a move matches on this wording."""
        if self._history.source.volume(wanted.path).shared or self._history.is_in_place(
            wanted.path
        ):
            self._refuse(wanted, f"{what}, and the image has no copy of it")
        else:
            where = (
                f"lay on the own disk of {self._history.source.node}, and is too large to travel"
            )
            self._refuse(wanted, f"{where}; copy it to this node")

    def _leave(self, wanted: Entry, why: str) -> None:
        self._plan.as_found.add(wanted.path)
        self._plan.remarks[why].append(wanted.path)

    def _refuse(self, wanted: Entry, why: str) -> None:
        self._plan.as_found.add(wanted.path)
        self._plan.problems[why].append(wanted.path)

    def _was_moved_here(self, now: Entry, change: Change) -> bool:
        """Whether the job moved an older file here from an unknown place, so it cannot go back."""
        older = now.kind == "file" and now.mtime_ns < self._history.source.until_ns - SLACK_NS
        known = now.inode in self._inodes or now.stamp in self._declared.stamps
        return change.moved_here and older and not known

    def _was_written_anew(self, wanted: Entry, now: Entry, change: Change) -> bool:
        """Whether the job rewrote the file from scratch, and so will do that again."""
        if wanted.kind == "unknown":
            return not change.shortest or bool(self._scope.hidden_top(wanted.path))
        return now.inode != wanted.inode or change.shortest < wanted.size
