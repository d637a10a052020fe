"""Restores, tracks and saves one run's files, from its start or restore to its last save."""

import contextlib
import errno
import os
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.executors.files import changes, contents, log, retention, writes
from decamp.executors.files.changes import Change, Segment
from decamp.executors.files.declared import Declared
from decamp.executors.files.history import History
from decamp.executors.files.index import Aside, Entry, Index, Run, look
from decamp.executors.files.mounts import Mounts
from decamp.executors.files.plan import Plan, Purpose, Target
from decamp.executors.files.planner import Planner
from decamp.executors.files.restore import Restore
from decamp.executors.files.scope import Scope
from decamp.executors.files.tracker import Tracker
from decamp.executors.files.view import View
from decamp.executors.images import ImageError, transfer
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.linux import as_user
from decamp.executors.protocol.failures import Failed
from decamp.executors.state.member_dir import MemberFolder, NodeConfig

STREAMS = (contents.FOLDER, log.STREAM)
"""The names of the streams that hold these files in an image."""

_NAMED, _FOLDERS_NAMED = 5, 10
_WITHDRAW_TIMEOUT = 2.0
_TRANSIENT = (errno.EBUSY, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


class JobFiles:
    def __init__(
        self,
        folder: MemberFolder,
        command: Prepare,
        node_config: NodeConfig,
        mounts: Mounts | None = None,
        view: View | None = None,
    ) -> None:
        """`mounts` are the node's own, for a process that no longer sees them."""
        self._folder, self._prepare, self._node_config, self._spec = (
            folder,
            command,
            node_config,
            command.spec,
        )
        self._tracker: Tracker | None = None
        self._inherited = Index()
        self._index: Index | None = None
        self._later: list[Segment] = []
        self._asides: list[Aside] = []
        self._warnings: list[str] = []
        self._announced: tuple[Store, Segment] | None = None
        """The segment stored for this run, until the job starts running."""
        self._mounts, self._view = mounts, view or View()
        self.plan = Plan()
        """The restore's plan, which is empty until `restore` runs."""

    def read(self, store: Store, manifest: Manifest) -> None:
        """Begin a restore by reading the image's index and the changes recorded after it."""
        self._index = contents.read_index(store, manifest)
        if self._purpose(manifest) == "run" and (self._index or self._spec.directories):
            self._later = self._read_changes(store, manifest)

    def knows_who_wrote(self, directory: str) -> bool:
        """Whether the saved run, and every later one, has tracked its writes in this directory."""
        later = (it.run for it in self._runs_since() if it.rank == self._prepare.member.rank)
        runs = [self._index.runs[-1], *later] if self._index else []
        return bool(runs) and all(directory in run.directories for run in runs)

    def has_rested(self, manifest: Manifest) -> bool:
        """Whether the job has certainly not run since this image. False before version 3."""
        return manifest.final and manifest.v >= 3 and not self._runs_since()

    def restore(
        self, store: Store, manifest: Manifest, declared: Declared, elsewhere: Iterable[Path | str]
    ) -> list[str]:
        """Restore the image's files on this node, and return remarks for the job's owner.

        `elsewhere` has the paths that are restored in another way.
        """
        if (index := self._index) is None:
            if self._spec.directories and self._purpose(manifest) == "run":
                self._announce(store, self._this_run(Mounts()))
            return []
        target, later = (
            self._target(manifest, self._scope(elsewhere, declared.side_folder_of)),
            self._later,
        )
        index.runs[-1].moved_on = manifest.final or target.purpose != "run"
        history = History(index, later, target)
        plan = self.plan = Planner(history, declared, target).plan()
        if plan.problems and not self._prepare.accept_files:
            raise self._refusal(_sentences(plan.problems))
        self._inherited = _inherit(index, later, plan, target)
        last_ran = max(run.epoch for run in (index.runs[-1], *(it.run for it in later if it.ran)))
        written = {each.path for each in self._inherited.entries if each.written_in}
        restore = Restore(target, declared, written, f"{manifest.job}-{last_ran}-{manifest.rank}")
        moved = [each.path for each in (*plan.set_aside, *plan.truncate) if each.kind != "folder"]
        changed = {*history.changes, *moved, target.scope.log}
        of_others = self._not_ours_to_remove(history, restore.folders_set_aside(changed))
        with self._explaining():
            if target.purpose == "run":
                self._announce(store, self._this_run(target.mounts, written))
            restore.carry_out(plan, store, manifest)
            if target.purpose == "run":
                self._complete_log(store, manifest, target, restore)
        if target.purpose == "drill":
            transfer.verify(store, _only(manifest, (*STREAMS, *_trees(declared))))
        remarks = []
        if aside := restore.folders_set_aside(changed):
            remarks.append(
                f"what lay at {_some(moved) or 'its files'} has been moved to {_some(aside)}"
            )
        if target.purpose == "run":
            of_others.update(restore.folders_set_aside(plan.of_others))
            if kept := self._retain(set(aside) - of_others):
                self._announce(store, self._this_run(target.mounts, written))
                remarks.append(
                    f"its later files are kept for a week in {_some(kept, _FOLDERS_NAMED)}"
                )
        self._index, self._later = None, []
        return remarks + _sentences(plan.problems) + _sentences(plan.remarks)

    def withdraw(self) -> None:
        """When the member ends, record that the job never ran, if so. Wait only briefly."""

        def write(store: Store, segment: Segment) -> None:
            with contextlib.suppress(ImageError):
                self._announce(store, replace(segment, ended=True))

        if self._announced:
            (thread := threading.Thread(target=write, args=self._announced, daemon=True)).start()
            thread.join(_WITHDRAW_TIMEOUT)

    def take_over(self, written: Iterable[Entry], warning: str) -> None:
        """Count what an adopted job wrote earlier as this run's. This comes before `watch`."""
        epoch = self._prepare.member.epoch
        self._inherited = Index([], [replace(each, written_in=epoch) for each in written])
        self._warnings = [warning]

    def watch(self, directories: Iterable[str], elsewhere: Iterable[Path | str]) -> None:
        """Begin to track, once the sandbox is built and before any of the job's processes runs."""
        inherited, self._inherited = self._inherited, Index()
        scope = self._scope(elsewhere, directories)
        self._tracker = Tracker(
            self._folder,
            self._view,
            self._prepare,
            self._node_config,
            scope,
            inherited,
            self._asides,
        )
        self._tracker.warnings += self._warnings

    def start(self, init: int | None) -> None:
        self._announced = None
        if self._tracker and init:
            self._tracker.start(init)

    def prepare_save(self, pids: list[int]) -> None:
        if self._tracker:
            self._tracker.prepare_save(pids)

    def capture(self, pids: Sequence[int], upload: Upload, take: contents.TakeFiles) -> None:
        """Add the frozen job's files and log to the upload. `pids` are the image's processes."""
        if self._tracker:
            self._tracker.capture(pids, upload, take)
            path = self._tracker.scope.log
            if not self._tracker.mounts.at(path).shared:
                log.capture(path, self._spec.owner, take)

    def meter(self) -> writes.Meter | None:
        """Begin to measure what the job writes outside its save folder, if that can be seen."""
        if self._tracker and self._tracker.sees_writes:
            return writes.meter(self._tracker.written, self._spec.owner)
        return None

    def finish(self) -> None:
        """Record the job's last writes, which can be attributed only while its init lives."""
        if self._tracker:
            self._tracker.finish()

    def _scope(self, elsewhere: Iterable[Path | str], directories: Iterable[str]) -> Scope:
        return Scope(
            self._spec,
            (*elsewhere, *self._node_config.hidden, *self._node_config.spared),
            directories,
            self._view.folders or ("/",),
        )

    def _purpose(self, manifest: Manifest) -> Purpose:
        if self._node_config.drill:
            return "drill"
        return "run" if manifest.job == self._prepare.member.job else "replica"

    def _target(self, manifest: Manifest, scope: Scope) -> Target:
        return Target(
            node=self._prepare.node,
            rank=self._prepare.member.rank,
            owner=self._spec.owner,
            mounts=self._mounts or self._view.mounts(),
            scope=scope,
            purpose=self._purpose(manifest),
        )

    def _runs_since(self) -> list[Segment]:
        """Return the segments after the image, except of runs known never to have started."""
        return [each for each in self._later if each.ran or not each.ended]

    def _read_changes(self, store: Store, manifest: Manifest) -> list[Segment]:
        try:
            return changes.read(store, manifest)
        except changes.Unreadable as error:
            if self._prepare.accept_files:
                return []
            cause = f"the record of what it wrote after its checkpoint, {error}, is damaged"
            raise self._refusal([cause]) from None

    def _this_run(self, mounts: Mounts, written: Collection[str] = ()) -> Segment:
        """Build this run's first segment, to tell later runs that it began and what it did."""
        command, plan = self._prepare, self.plan
        used = {mounts.at(path) for path in (*written, *(each.path for each in plan.make))}
        run = Run(command.member.epoch, command.node, {it.point: it.volume for it in used})
        run.until_ns = max((each.mtime_ns for each in plan.make), default=0)
        run.asides = self._asides
        if self._index and self._node_config.sandboxed:
            run.directories = self._index.runs[-1].directories
        # A newer image has these files as they were before this restore rolled them back.
        own = (each for each in plan.set_aside if each.path not in plan.of_others)
        taken_back = [Change(it.path, it.mtime_ns, 0, it.size, by_job=True) for it in own]
        return Segment(run, command.member.rank, False, taken_back, stored_ns=time.time_ns())

    def _announce(self, store: Store, segment: Segment) -> None:
        changes.write(store, self._prepare.member, self._prepare.serial, 0, segment)
        self._announced = store, segment

    def _not_ours_to_remove(self, history: History, folders: Iterable[str]) -> set[str]:
        """Return those folders from earlier restore attempts that may hold other people's files."""
        runs = (history.source, *(each.run for each in history.own))
        known = {each.path: each for run in runs for each in run.asides}
        with as_user.of(self._spec.owner):
            strange = {
                it for it in folders if it not in known or not retention.is_untouched(known[it])
            }
        self._asides = [each for each in known.values() if each.path not in strange]
        return strange

    def _retain(self, folders: Collection[str]) -> list[str]:
        """Schedule these and earlier set-aside folders for removal. Return those that remain."""
        owner, state_dir, now = self._spec.owner, self._folder.path.parent.parent, time.time()
        with as_user.of(owner):
            asides = [*map(retention.seal, sorted(folders))]
        asides += (each for each in self._asides if each.path not in folders)
        retention.note(state_dir, asides, owner)
        retention.sweep(state_dir, now, owner)
        self._asides = [each for each in asides if now < each.since + retention.KEPT_FOR]
        with as_user.of(owner):
            return [each.path for each in self._asides if os.path.lexists(each.path)]

    def _complete_log(
        self, store: Store, manifest: Manifest, target: Target, restore: Restore
    ) -> None:
        path, owner, runs = target.scope.log, target.owner, self._inherited.runs
        size = next((each.size for each in manifest.streams if each.name == log.STREAM), 0)
        with as_user.of(owner):
            found = look(path)
        source = next(run for run in runs if run.epoch == manifest.origin.epoch)
        shared = target.mounts.at(path).shared or target.mounts.shows(source.volume(path), path)
        if not size or found.kind not in ("file", "absent"):
            return
        if found.kind == "file" and shared:
            return

        def is_ours() -> bool:
            """Whether an earlier run on this node wrote the log, perhaps past its checkpoint."""
            return any(run.node == target.node and found.mtime_ns <= run.until_ns for run in runs)

        while not log.complete(store, manifest, self._spec, self._folder.path, is_ours):
            with as_user.of(owner):
                restore.set_aside(path)

    def _refusal(self, causes: list[str]) -> Failed:
        remedy = "put that right, or go on regardless with `decamp resume --accept-files`"
        said = causes if self._node_config.drill else [*causes, remedy]  # A drill's job still runs.
        return Failed("files_changed", "; ".join(said), FailureKind.CHANGED)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path, user = error.filename2 or error.filename or "its files", self._spec.owner.uid
            message = f"user {user} cannot put {path} in place on this node: {error.strerror}"
            kind = FailureKind.TRANSIENT if error.errno in _TRANSIENT else FailureKind.CHANGED
            raise Failed("files_changed", message, kind) from error


def _inherit(index: Index, later: list[Segment], plan: Plan, target: Target) -> Index:
    """Build the index of the files that the new run takes over as the job's own."""
    private = {each.path for each in plan.private}
    entries = {each.path: each for each in index.entries if each.path not in private}
    if target.purpose == "replica":
        made = (replace(each, written_in=1) for each in plan.make if each.written_in)
        return Index([], list(made))
    own = [each for each in later if each.rank == target.rank]
    for segment in own:  # Note a lost run's new files, so later runs on its node remove them.
        for before in (each.before for each in segment.changes):
            if before and before.kind == "absent" and before.path not in entries:
                entries[before.path] = replace(before, written_in=segment.run.epoch)
    runs = [*index.runs, *{each.run.epoch: each.run for each in own}.values()]
    return Index(runs, list(entries.values()), index.untracked)


def _trees(declared: Declared) -> set[str]:
    """Return the image's names for the declared directories."""
    return {each.stream.partition("/")[0] for each in declared.entries.values()}


def _only(manifest: Manifest, names: Iterable[str]) -> Manifest:
    kept = (each for each in manifest.streams if each.name.partition("/")[0] in names)
    return manifest.model_copy(update={"streams": tuple(kept)})


def _sentences(paths_by_words: Mapping[str, list[str]]) -> list[str]:
    return [f"{_some(paths)} {words}" for words, paths in paths_by_words.items() if paths]


def _some(names: list[str], most: int = _NAMED) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")
