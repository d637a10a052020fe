"""Works out who wrote each file, from an image and the changes recorded after it."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from decamp.executors.files.changes import REPEAT_NS, Change, Segment
from decamp.executors.files.index import IN_PLACE, Entry, Index, Run
from decamp.executors.files.plan import Target

SLACK_NS = 2 * 10**9
"""How far a file server's clock may be from a node's."""


class History:
    def __init__(self, index: Index, later: Sequence[Segment], target: Target) -> None:
        """`later` has what was recorded after the image, oldest first."""
        self.index, self._target, self._scope = index, target, target.scope
        self.source = index.runs[-1]
        self.ran_on = not self.source.moved_on or any(each.ran for each in later)
        self.own = [each for each in later if each.rank == target.rank]
        self.cut_short = [each for each in self.own if each.unrecorded]
        self.changes = defaultdict[str, list[tuple[Segment, Change]]](list)
        for segment in later:
            for change in (each for each in segment.changes if each.by_job or each.by_others):
                self.changes[change.path].append((segment, change))
        own = [change for segment in self.own for change in segment.changes]
        self.read = {each.path for each in own if each.was_read}
        """The files that the job will read again, and expect as they were at the checkpoint."""
        self.removed = {each.path for each in own if each.removed}

    def change_to(self, wanted: Entry, now: Entry) -> Change | None:
        """Merge the recorded changes to this file. Other members' writes count as `by_others`."""
        merged = None
        for segment, change in self.changes.get(now.path, ()):
            if self.is_here(segment.run, now, change.inode):
                ours = segment.rank == self._target.rank
                if not ours and change.by_job:
                    change = Change(change.path, shortest=change.shortest, by_others=True)
                elif not ours:
                    continue
                merged = merged or replace(change)
                merged.absorb(change)
        the_jobs = wanted.written_in or wanted.kind == "absent"
        if the_jobs and not merged and any(self.in_last_instant(now, it) for it in self.cut_short):
            return Change(now.path, now.mtime_ns, now.inode, now.size, by_job=True)
        return merged

    def in_last_instant(self, now: Entry, segment: Segment) -> bool:
        first, last = segment.unrecorded or (1, 0)
        return first <= now.mtime_ns <= last and self.is_here(segment.run, now, 0)

    def touched_by_job(self, path: str) -> bool:
        return any(change.by_job for _, change in self.changes.get(path, ()))

    def is_in_place(self, path: str) -> bool:
        """Whether the path is certainly on the same file system as in the saved run."""
        return self._target.mounts.shows(self.source.volume(path), path)

    def is_here(self, run: Run, now: Entry, inode: int) -> bool:
        """Whether that run used the same file system at this path. A disk may change machines."""
        there, here = run.volume(now.path), self._target.mounts.at(now.path).volume
        same_disk = there.id == here.id and (inode == now.inode or run.node == self._target.node)
        return (
            there.shared or here.shared or same_disk or self._target.mounts.shows(there, now.path)
        )

    def left_by(self, wanted: Entry, now: Entry) -> Run | None:
        """Return the run that left this older or later version on this node's own disk, if any."""
        for run in (*reversed(self.index.runs[:-1]), *(each.run for each in self.own)):
            in_time = 0 < wanted.written_in <= run.epoch and now.mtime_ns <= run.until_ns
            if (in_time or now.kind == "folder") and self.is_here(run, now, 0):
                return run if wanted.written_in else None
        return None

    def has_travelled(self, now: Entry) -> bool:
        """Whether an earlier image saved this version from this node, in a declared directory."""
        if self._scope.declares(now.path) and not self.is_here(self.source, now, 0):
            with contextlib.suppress(OSError):
                changed_ns = os.lstat(now.path).st_ctime_ns
                return any(
                    run.saved and changed_ns <= run.until_ns and self.is_here(run, now, 0)
                    for run in self.index.runs[:-1]
                )
        return False

    def is_after_the_record(self, now: Entry) -> bool:
        """Whether the file was written when the job may have been running without recording it.

        That is the time since the last segment of a run that never recorded its end.
        """
        if now.mtime_ns <= self.source.until_ns:
            return False
        for segment in reversed(self.own):
            if self.is_here(segment.run, now, 0):
                return not segment.ended and now.mtime_ns >= segment.stored_ns - SLACK_NS
        return not self.source.moved_on and self.is_here(self.source, now, 0)

    def is_of_a_lost_run(self, now: Entry) -> bool:
        """Whether the file was written after the start of a run that never recorded its end.

        A write through a mapping is found only by a poll, so even later segments may lack it.
        """
        here = [each for each in self.own if self.is_here(each.run, now, 0)]
        if not here or here[-1].ended:
            return self.is_after_the_record(now)
        starts = (it.stored_ns for it in here if it.run.epoch == here[-1].run.epoch and not it.ran)
        return now.mtime_ns > max(self.source.until_ns, next(starts, 0) - SLACK_NS)

    def may_be_the_jobs(self, wanted: Entry, now: Entry) -> bool:
        """Whether the job was alive with the file open to write, so may have done so unrecorded."""
        alone = self._target.purpose == "run" and not self._scope.is_cache(wanted.path)
        alive = max(self.source.until_ns + REPEAT_NS, 0, *(each.run.until_ns for each in self.own))
        in_time = now.kind == "file" and now.mtime_ns <= alive + SLACK_NS
        return alone and self.ran_on and wanted.use in IN_PLACE and in_time
