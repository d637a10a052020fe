"""Follows what a job writes for as long as it runs, and puts its files into each image."""

import heapq
import itertools
import stat
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from decamp.events.commands import Prepare
from decamp.events.values import format_size
from decamp.executors.files import contents, fanotify, held, scope
from decamp.executors.files.baseline import Baseline
from decamp.executors.files.changes import Change, Recorder
from decamp.executors.files.index import Aside, Entry, Index, Run, Use, look
from decamp.executors.files.mounts import Mounts, parent, within
from decamp.executors.files.scope import Allowance, Scope
from decamp.executors.files.snapshot import Snapshot, allowance_for
from decamp.executors.files.view import View
from decamp.executors.files.watcher import Activity, Watcher
from decamp.executors.images.transfer import Upload
from decamp.executors.linux import as_user, processes
from decamp.executors.protocol.failures import printable
from decamp.executors.state.member_dir import FileUsage, MemberFolder, NodeConfig

_BATCH_FOR = 0.05
"""How long events accumulate, so that they merge and do not wake us one by one."""
_FINISH_TIMEOUT = 2.0
_RUNS_REMEMBERED = 64
_RECENT_FOLDERS = 50
_RECENT_FILES = 1000
_WATCHED_FOR_READS = 4000
_PASSING_NS = 10**9 // 2
"""A new file younger than this may be a temporary file of the job's."""
_SHORTEST_POLL = 1.0
_REST_PER_POLL = 200
"""The ratio of idle time to polling time, which bounds the CPU that polling takes."""
_CHANGED = ~(fanotify.CLOSE_WRITE | fanotify.ON_FOLDER)


@dataclass(slots=True)
class _Written:
    epoch: int
    allowance: Allowance
    size: int = 0
    mtime_ns: int = 0
    presumed: bool = False


class Tracker:
    """Tracks one run's writes. Create it once the sandbox is built, before the job can write."""

    def __init__(
        self,
        folder: MemberFolder,
        view: View,
        command: Prepare,
        node_config: NodeConfig,
        paths: Scope,
        earlier: Index,
        asides: list[Aside],
    ) -> None:
        """`earlier` has the files that the job had written before this run."""
        self._folder, self._prepare, self.scope = folder, command, paths
        self._owner, self._epoch = command.spec.owner, command.member.epoch
        self._view = view
        self._lock = threading.Lock()
        self._watcher = Watcher(paths, self._owner, view)
        self._baseline = Baseline(command.spec, paths)
        self._baseline.just_written = self._watcher.just_written
        self._snapshot = Snapshot(paths, self._owner, earlier.entries)
        tracked = [] if self._watcher.failure else paths.directories
        self._run = Run(self._epoch, command.node, {}, directories=tracked, asides=asides)
        self._runs = earlier.runs[-_RUNS_REMEMBERED:]
        self._untracked = list(earlier.untracked)
        self._recorder = Recorder(node_config, command.member, self._run, self._untracked)
        self._written: dict[str, _Written] = {}
        self._declared = 0
        """How many of the written paths are in declared directories."""
        self._unsaved: set[str] = set()
        self._shared_with_others: set[str] = set()
        self._unexplained: dict[str, int] = {}
        """The files that the last poll found changed with no event, and their times before."""
        self._gone = OrderedDict[str, None]()
        """The last few paths the job made and removed. A removal can show before its event."""
        self._bytes, self._unsaved_bytes = Counter[Allowance](), Counter[Allowance]()
        self._moved_older_files = False
        """Whether the current batch of events has the job renaming a file that it did not write."""
        self._init: int | None = None
        self._job_is_gone = False
        """Whether all of the job's events have been read, so that any later one is not its own."""
        self._reported = FileUsage()
        self.warnings: list[str] = []
        """More for `status` to show during this run."""
        self._began_ns = time.time_ns()
        for path in (paths.log, *paths.directories):
            self._note_volume(path)
        for entry in earlier.entries:
            if entry.written_in and paths.covers(entry.path):
                written = self._add(entry.path, entry.written_in)
                written.presumed = entry.presumed
                self._account(written, entry, unsaved=bool(command.adopt or not command.image))
        self._refresh_baseline()
        if command.image:
            self._watch_removals(earlier.entries)
        # A job that starts anew on its own save reads its files in order to go on from them.
        if command.image and command.image.method == "criu":
            self._watch_reads(earlier.entries, {it.path for it in earlier.entries if it.has_copy})

    @property
    def mounts(self) -> Mounts:
        return self._watcher.mounts

    def start(self, init: int) -> None:
        """Start following the job's writes once its init exists. It may have written already."""
        self._init = init
        self._watcher.attach(init)
        self._note_volume(self.scope.log)  # Of all its files, this is the likeliest to last.
        if self._prepare.image:
            self._recorder.begin(self._prepare.serial, first=1)  # The restore stored segment 0.
            self._recorder.announce()
        self._report()
        threading.Thread(target=self._follow, args=[init], daemon=True).start()

    def prepare_save(self, pids: list[int]) -> None:
        """Hash open files and refresh the baseline while the job runs, to shorten its pause."""
        with self._lock:
            self._snapshot.prepare(self._held_by(pids), self.mounts)
            self._refresh_baseline()

    def capture(self, pids: Sequence[int], upload: Upload, take: contents.TakeFiles) -> None:
        """Add the frozen job's files to the upload. `pids` are the image's processes."""
        with self._lock:
            self._catch_up(thorough=True)
            uses = self._held_by(pids)
            self._catch_up_with_mappings(uses)
            with as_user.of(self._owner):
                self._baseline.settle()
            epochs = {path: each.epoch for path, each in self._written.items()}
            entries = self._snapshot.take(epochs, uses, self._unsaved, self.mounts)
            entries = [each for each in entries if self._is_worth_keeping(each)]
            for each in entries:
                each.presumed = each.path in self._written and self._written[each.path].presumed
            self._unsaved, self._unsaved_bytes = set(), Counter()
            self._recorder.begin(upload.checkpoint)
            for path in (each.path for each in entries if not each.written_in):
                self._note_volume(path)
            run = replace(self._run, until_ns=time.time_ns(), saved=True)
            index = Index([*self._runs, run], entries, self._untracked)
            carried = self._snapshot.choose(entries, self.mounts)
            contents.capture(upload, index, carried, self._owner, take)
            self._watch_removals(entries)
            self._watch_reads(entries, {each.path for each in carried})
            self._report()

    @property
    def sees_writes(self) -> bool:
        return not self._watcher.failure

    def written(self) -> list[str]:
        """List the paths that the job has written, apart from caches."""
        with self._lock:
            self._catch_up()
            return [path for path in self._written if not self.scope.is_cache(path)]

    def finish(self) -> None:
        """Record the last writes of a job that has ended, waiting only briefly."""

        def last_look() -> None:
            with self._lock:
                only_init_left = set(processes.family(self._init)) <= {self._init}
                self._catch_up(thorough=True)
                self._job_is_gone = only_init_left
            if not self._folder.commit_intent.exists():  # A final image implies the end.
                self._recorder.end()
            self._recorder.flush(_FINISH_TIMEOUT)

        (thread := threading.Thread(target=last_look, daemon=True)).start()
        thread.join(_FINISH_TIMEOUT)

    def _follow(self, init: int) -> None:
        poll_at = time.monotonic() + _SHORTEST_POLL
        while True:
            self._watcher.wait(max(poll_at - time.monotonic(), 0.0))
            with self._lock:
                self._catch_up()
                self._report()
            if time.monotonic() >= poll_at:
                began = time.thread_time()
                uses = self._held_by(processes.family(init))
                with self._lock:
                    self._poll(uses)
                cost = time.thread_time() - began
                poll_at = time.monotonic() + max(_SHORTEST_POLL, _REST_PER_POLL * cost)
            time.sleep(_BATCH_FOR)

    def _poll(self, uses: dict[str, Use]) -> None:
        """Find the writes that give no event: the job's through a mapping, and other machines'."""
        self._catch_up_with_mappings(uses)
        earlier, self._unexplained = self._unexplained, {}
        recent = itertools.islice(reversed(self._written), _RECENT_FILES)
        paths = {path for path in recent if self.mounts.at(path).shared}
        with as_user.of(self._owner):
            for now in map(look, paths.union(self._baseline.on_network(self.mounts))):
                written, known = self._written.get(now.path), self._baseline.known(now.path)
                expected = written.mtime_ns if written else known.mtime_ns if known else 0
                # One long write of the job's has no event until it ends.
                settled = now.kind == "file" and now.size <= scope.SHARED.each
                passing = not written and not known and time.time_ns() - now.mtime_ns < _PASSING_NS
                if (
                    passing
                    or not settled
                    or now.mtime_ns <= expected
                    or uses.get(now.path) == "map"
                ):
                    continue
                if earlier.get(now.path) == expected:
                    self._note_others(now.path)
                else:  # Its event may be on its way.
                    self._unexplained[now.path] = expected

    def _held_by(self, pids: Sequence[int]) -> dict[str, Use]:
        uses = held.find(pids, self.mounts, self.scope)
        if self._prepare.spec.bundle:  # What a container only reads is its bundle's to provide.
            return {
                path: use
                for path, use in uses.items()
                if use != "read" or path in self._written or self.scope.declares(path)
            }
        return uses

    def _refresh_baseline(self) -> None:
        recent = list(dict.fromkeys(map(parent, reversed(self._written))))[:_RECENT_FOLDERS]
        with as_user.of(self._owner):
            self._baseline.refresh(self.mounts, recent)
        self._watcher.likely_folders = self._baseline.folders
        self._shared_with_others |= self._baseline.changing.difference(self._written)
        self._baseline.changing.clear()

    def _watch_removals(self, saved: Sequence[Entry]) -> None:
        newest = sorted(saved, key=lambda each: -each.mtime_ns)
        own = (parent(each.path) for each in newest if each.written_in)
        self._watcher.watch_removals(dict.fromkeys((*self._baseline.folders, *own)))

    def _watch_reads(self, saved: Sequence[Entry], copied: Container[str]) -> None:
        """Watch for reads of closed files with no copy. A restore requires open ones anyway."""
        closed = (it for it in saved if it.kind == "file" and it.use == "closed" and it.size)
        near = (
            each
            for each in self._baseline.without_copy()
            if not self._snapshot.holds(each.path)
            # A command names the folder of the node's programs, which everybody reads all the time.
            and (self.mounts.at(each.path).shared or not each.mode & stat.S_IXUSR)
        )
        files = (
            each
            for each in itertools.chain(closed, near)
            if not (each.path in copied or self.scope.declares(each.path))
            and not self.scope.is_cache(each.path)
        )
        if reads := self._watcher.reads:
            reads.watch(heapq.nlargest(_WATCHED_FOR_READS, files, key=lambda it: it.mtime_ns))

    def _catch_up(self, *, thorough: bool = False) -> None:
        found, removed = self._watcher.read(thorough=thorough), self._watcher.removed()
        if self._job_is_gone:
            return
        # After the writes, so that no change is stored without the read that came before it.
        for path in self._watcher.reads.take({*found, *removed}) if self._watcher.reads else ():
            self._recorder.note_read(path)
        self._moved_older_files = any(
            each.by_job & (fanotify.MOVED_FROM | fanotify.CREATE) == fanotify.MOVED_FROM
            for path, each in found.items()
            if each.names_seen and path not in self._written
        )
        with as_user.of(self._owner):
            for path, activity in sorted(found.items()):  # Each folder before what it holds.
                if activity.by_job:
                    self._note_job(path, activity)
                elif activity.by_others & _CHANGED:
                    self._note_others(path)
            for path in sorted(removed):
                self._note_removed(path)
        # Keep all of this batch's paths, since the events of their removal may come in the next.
        while len(self._gone) > _RECENT_FILES + len(found):
            self._gone.popitem(last=False)

    def _catch_up_with_mappings(self, uses: dict[str, Use]) -> None:
        """Count writable shared mappings as writes, since they give no event until closed."""
        with as_user.of(self._owner):
            for path, use in uses.items():
                if use == "map" and self.scope.tracks(path):
                    self._note_job(path, Activity(by_job=fanotify.CLOSE_WRITE))

    def _note_job(self, path: str, activity: Activity) -> None:
        now, written, before = look(path), self._written.get(path), None
        if not written:
            if not activity.by_job & _CHANGED and not self._has_changed(now):
                return  # It was only opened for writing.
            events = activity.by_job if activity.names_seen else None
            made = events is None or events & fanotify.MADE or path in self._gone
            if now.kind in ("absent", "unknown") and made and not self._baseline.known(path):
                self._note_gone(path)
                return
            if events is None:
                self._note_folder(parent(path))
            own_folder = parent(path) in self._written
            before = self._baseline.before(now, self.mounts, events, own_folder=own_folder)
            unpublished = now.kind in ("absent", "unknown") and path not in self._baseline
            if unpublished or not self._has_room(path):
                return
            written = self._add(path, self._epoch)
            if self._may_have_been_read(before):
                self._recorder.note_read(path)
            if before.kind == "folder" and now.kind == "absent":  # Its files' events went with it.
                for inner in self._baseline.listed(path):
                    self._note_job(inner, Activity(by_job=fanotify.DELETE))
        changed = activity.by_job & _CHANGED or written.mtime_ns != now.mtime_ns
        written.presumed &= not changed
        self._account(written, now, unsaved=True)
        # What is added to a cache stays there, since other jobs may come to use it.
        if changed and (self._snapshot.holds(path) or not self.scope.is_cache(path)):
            self._recorder.note(self._change(now, activity, before))
        if now.kind == "absent" and not self._snapshot.holds(path):
            self._forget(path)
            if before is None:
                self._note_gone(path)

    def _may_have_been_read(self, before: Entry) -> bool:
        """Whether an earlier file with no copy, perhaps an input, was not watched for reads."""
        unwatched = not (self._watcher.reads and self._watcher.reads.covers(before))
        lost = before.kind == "file" and not before.has_copy
        return lost and unwatched and not self.scope.hidden_top(before.path)

    def _note_gone(self, path: str) -> None:
        self._gone[path] = None
        self._gone.move_to_end(path)

    def _note_removed(self, path: str) -> None:
        """Record a removal by an unknown process. A restore undoes it only if the path is empty."""
        before = None if path in self._written else self._baseline.known(path)
        known = before or self._snapshot.holds(path)
        if known and not self.scope.is_cache(path) and look(path).kind == "absent":
            self._recorder.note(Change(path, before=before, removed=True))
            for inner in self._baseline.listed(path):  # A folder's rename has one event.
                self._note_removed(inner)
            self._baseline.update(path)

    def _note_folder(self, folder: str) -> None:
        """Record a folder as the job's if the baseline lacks it, where no event reports that."""
        if folder in self._written or folder in self.mounts.host or folder == self.scope.cwd:
            return
        if self._baseline.has_listed(folder) or not self.scope.tracks(folder):
            return
        self._note_folder(parent(folder))
        now = look(folder)
        if self._baseline.before(now, self.mounts, None, own_folder=False).kind == "absent":
            self._note_job(folder, Activity(by_job=fanotify.CREATE))
            self._watcher.follow(folder, now.inode)

    def _note_others(self, path: str) -> None:
        if written := self._written.get(path):
            self._account(written, now := look(path))
            if now.kind != "absent":
                self._recorder.note(Change(path, 0, now.inode, now.size, by_others=True))
        else:
            self._baseline.update(path)

    def _change(self, now: Entry, activity: Activity, before: Entry | None) -> Change:
        others = activity.by_others & _CHANGED & ~fanotify.REMOVED
        unseen_others = not activity.names_seen and now.path in self._shared_with_others
        shortest = min(now.size, now.size if activity.shortest is None else activity.shortest)
        return Change(
            path=now.path,
            mtime_ns=now.mtime_ns or time.time_ns(),
            inode=now.inode,
            shortest=0 if activity.by_job & fanotify.MADE else shortest,
            by_job=True,
            by_others=bool(others) or unseen_others,
            moved_here=self._moved_older_files
            and activity.by_job & fanotify.MADE == fanotify.MOVED_TO,
            before=before,
        )

    def _has_changed(self, now: Entry) -> bool:
        was = self._baseline.known(now.path)
        return was.stamp != now.stamp if was else now.mtime_ns >= self._began_ns

    def _has_room(self, path: str) -> bool:
        """Whether another path can be tracked. Caches get half the limit, and overflow silently."""
        declared = self.scope.declares(path)
        count = self._declared if declared else len(self._written) - self._declared
        if self.scope.is_cache(path):
            return count < scope.MOST_FILES // 2
        if count < scope.MOST_FILES:
            return True
        if declared:  # The directory is still saved, and is rolled back as a whole.
            tracked = [each for each in self._run.directories if not within(path, each)]
            if tracked != self._run.directories:
                self._run.directories = tracked
                self._recorder.announce()
        elif not any(within(path, folder) for folder in self._untracked):
            self._untracked.append(self._note_volume(parent(path)))
            self._recorder.announce()
        return False

    def _is_worth_keeping(self, entry: Entry) -> bool:
        """Whether to index an entry. A deleted file matters only if an earlier run left a copy."""
        if written := self._written.get(entry.path):
            if entry.size != written.size and entry.use != "map":
                self._shared_with_others.add(entry.path)
            self._account(written, entry)
            if entry.kind == "absent":
                if written.epoch < self._epoch and not self.mounts.at(entry.path).shared:
                    return True
                self._forget(entry.path)
                self._baseline.update(entry.path)
        return entry.kind != "absent"

    def _add(self, path: str, epoch: int) -> _Written:
        self._note_volume(path)
        self._declared += self.scope.declares(path)
        self._written[path] = _Written(epoch, allowance_for(path, self.mounts, self.scope))
        return self._written[path]

    def _forget(self, path: str) -> None:
        del self._written[path]
        self._declared -= self.scope.declares(path)
        self._unsaved.discard(path)

    def _account(self, written: _Written, now: Entry, *, unsaved: bool = False) -> None:
        allowance = written.allowance
        self._bytes[allowance] += now.size - written.size
        if now.path in self._unsaved and written.size <= allowance.each:
            self._unsaved_bytes[allowance] -= written.size
        if unsaved:
            self._unsaved.add(now.path)
        if now.path in self._unsaved and now.size <= allowance.each:
            self._unsaved_bytes[allowance] += now.size
        written.size, written.mtime_ns = now.size, now.mtime_ns

    def _note_volume(self, path: str) -> str:
        mount = self.mounts.at(path)
        known = self._run.volumes.get(mount.point)
        if not known or not (known.witness or known.shared):
            self._run.volumes[mount.point] = self.mounts.witnessed(path)
        return mount.point

    def _report(self) -> None:
        warnings = list(self.warnings)
        if failure := self._watcher.failure:
            warnings.append(
                f"its node cannot see what it writes ({failure}), so only the files that it "
                "holds open travel with it; submit it with --directory for its output"
            )
        if self._untracked:
            warnings.append(
                f"it has written more than {scope.MOST_FILES:,} files, so later ones under "
                f"{printable(', '.join(self._untracked))} neither travel nor go back with it; "
                "submit it with --exclude for a folder that it can do without"
            )
        if (size := self._bytes[scope.LOCAL]) > scope.LOCAL.total:
            warnings.append(
                f"it has written {format_size(size)} on its node's own disk, and only "
                f"{format_size(scope.LOCAL.total)} can travel, so no other node can take it; "
                "submit it with --exclude or --directory for the largest folders"
            )
        unsaved = sum(min(size, each.total) for each, size in self._unsaved_bytes.items())
        if (usage := FileUsage(unsaved_bytes=unsaved, warnings=tuple(warnings))) != self._reported:
            self._view.report(self._folder, usage)
            self._reported = usage
