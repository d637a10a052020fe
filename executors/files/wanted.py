"""What should lie at each path that a restore has to look at."""

import contextlib
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import replace

from decamp.executors.files.declared import Declared
from decamp.executors.files.history import History
from decamp.executors.files.index import IN_PLACE, Entry, look
from decamp.executors.files.mounts import parent
from decamp.executors.files.plan import Plan
from decamp.executors.files.scope import Scope
from decamp.executors.files.series import Series

JOURNALS = ("journal", "shm", "wal")
"""The endings of SQLite's files beside a database."""

_SMALLEST_PAGE = 512


class Wanted:
    """Works out each path's wanted state, noting doubts in the plan. Needs the owner's rights."""

    def __init__(self, history: History, declared: Declared, scope: Scope, plan: Plan) -> None:
        self._history, self._declared, self._scope, self._plan = history, declared, scope, plan

    def by_path(self) -> dict[str, Entry]:
        wanted = {each.path: each for each in self._not_in_the_image()}
        self._add_the_image(wanted)
        wanted |= {path: Entry(path, "absent") for path in self._unrecorded(set(wanted))}
        wanted = {path: Entry(path, "absent") for path in self._journals(wanted)} | wanted
        self._add_surplus(wanted)
        self._leave_hidden_folders(wanted)
        return wanted

    def _not_in_the_image(self) -> Iterator[Entry]:
        """Yield the earlier state of the paths that the job first wrote after its checkpoint."""
        for segment in reversed(self._history.own):
            yield from (each.before for each in segment.changes if each.before)

    def _add_the_image(self, wanted: dict[str, Entry]) -> None:
        """Add the image's entries, which for a declared directory are complete and have copies."""
        tracked = {each.path: each for each in self._history.index.entries}
        for path in self._declared.surplus:
            if path in wanted and wanted[path].kind == "unknown":
                wanted[path] = Entry(path, "absent")
        for path, copy in self._declared.entries.items():
            known, before = tracked.get(path), wanted.get(path)
            if known and known.stamp == copy.stamp:
                tracked[path] = replace(known, stream=copy.stream, offset=0)
            elif known:
                tracked[path] = replace(copy, use=known.use, written_in=known.written_in)
            elif before and before.stamp == copy.stamp:
                wanted[path] = replace(before, stream=copy.stream, content=None)
            elif not before or before.mtime_ns <= self._history.source.until_ns:
                wanted[path] = copy  # Otherwise somebody else changed it before the job did.
        wanted |= tracked

    def _add_surplus(self, wanted: dict[str, Entry]) -> None:
        """Handle the paths in a declared directory that this node has and the image does not."""
        for now in (look(path) for path in self._declared.surplus if path not in wanted):
            if self._history.has_travelled(now):  # It has been deleted on another node.
                wanted[now.path] = Entry(now.path, "absent")
            elif self._history.ran_on and now.kind == "file" and not self._scope.is_cache(now.path):
                why = "is new, with no record that the job made it, and stays"
                self._plan.remarks[why].append(now.path)

    def _unrecorded(self, recorded: set[str]) -> Iterator[str]:
        """Yield the files that a lost run made and did not record, judged by names and times."""
        history = self._history
        if history.source.moved_on and not history.own:
            return
        recorded.update(history.changes)
        new = {each.path for each in self._not_in_the_image() if each.kind == "absent"}
        own = {*(each.path for each in history.index.entries if each.written_in), *new}
        series = Series(own)
        late, doubtful, others = defaultdict[Hashable, list[str]](list), set(), set()
        unseen = sorted({*map(parent, own), *new})
        while unseen:
            with contextlib.suppress(OSError), os.scandir(folder := unseen.pop()) as names:
                for path in (each.path for each in names if each.path not in recorded):
                    one = series.of(path) or (folder if folder in new else None)
                    if one is None or self._scope.is_cache(path) or not self._scope.tracks(path):
                        continue
                    now = look(path)
                    if any(history.in_last_instant(now, each) for each in history.cut_short):
                        late[one].append(path)
                        if now.kind == "folder":
                            unseen.append(path)
                            new.add(path)
                    elif history.is_after_the_record(now):
                        late[one].append(path)
                        doubtful.add(one)
                    elif now.mtime_ns > history.source.until_ns:
                        others.add(one)
        maybe = "may have been made by the job after its checkpoint"
        for one, paths in late.items():
            if one in others:  # Somebody else numbers files in the same way.
                self._plan.remarks[f"{maybe}, and stays"] += paths
            elif one in doubtful:
                self._plan.problems[f"{maybe}; if so, move it away"] += paths
            else:
                yield from paths

    def _journals(self, wanted: dict[str, Entry]) -> Iterator[str]:
        """Yield the paths of possible SQLite journals: one may go unrecorded, and be applied."""
        for path, entry in wanted.items():
            may_change = path in self._history.changes or entry.use in IN_PLACE
            if may_change and entry.size and not entry.size % _SMALLEST_PAGE:
                yield from (f"{path}-{suffix}" for suffix in JOURNALS)

    def _leave_hidden_folders(self, wanted: dict[str, Entry]) -> None:
        """Skip hidden folders such as `.git` that a partial rollback would break."""
        top_of, in_place = self._scope.hidden_top, self._history.is_in_place
        tops = {top_of(each.path) for each in wanted.values() if each.kind == "unknown"} - {""}
        for entry in list(wanted.values()) if tops else ():
            if (top := top_of(entry.path)) in tops and entry.use == "closed" and in_place(top):
                del wanted[entry.path]
        why = "cannot go back whole, so the job's later changes there stay"
        self._plan.remarks[why] += sorted(filter(in_place, tops))
