"""One run's files, from its start or restore to its last save."""

import contextlib
import errno
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import Blame
from decamp.executors.failures import Failed
from decamp.executors.files import changes, contents, log
from decamp.executors.files.changes import Segment
from decamp.executors.files.index import Entry, Index, Run, look
from decamp.executors.files.mounts import Mounts
from decamp.executors.files.plan import Plan, Planner, Purpose, Target
from decamp.executors.files.restore import Restore
from decamp.executors.files.scope import Scope
from decamp.executors.files.tracker import Tracker
from decamp.executors.folder import MemberFolder, Site
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.runtimes import rights

STREAMS = (contents.FOLDER, log.STREAM)
"""Their names in an image."""

_NAMED = 5
_PASSING = (errno.EBUSY, errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ESTALE)


class JobFiles:
    def __init__(
        self, folder: MemberFolder, order: Prepare, site: Site, mounts: Mounts | None = None
    ) -> None:
        """`mounts` are the node's own, for a process that no longer sees them."""
        self._folder, self._order, self._site, self._spec = folder, order, site, order.spec
        self._tracker: Tracker | None = None
        self._inherited = Index()
        self._mounts = mounts
        self.plan = Plan()
        """Of the restore."""

    def restore(self, store: Store, manifest: Manifest, carried: Iterable[Path | str]) -> list[str]:
        """Put the image's files right on this node, and return what its owner should be told.

        `carried` has the paths that travel in another way.
        """
        if (index := contents.read_index(store, manifest)) is None:
            return []
        target = self._target(manifest, carried)
        index.runs[-1].moved_on = manifest.final or target.purpose != "run"
        later = self._read_changes(store, manifest) if target.purpose == "run" else []
        plan = self.plan = Planner(index, later, target).plan()
        if plan.problems and not self._order.accept_files:
            raise self._refusal(_sentences(plan.problems))
        self._inherited = _inherit(index, later, plan, target)
        last_ran = max(run.epoch for run in (index.runs[-1], *(it.run for it in later if it.ran)))
        written = {each.path for each in self._inherited.entries if each.written_in}
        restore = Restore(target, written, f"{manifest.job}-{last_ran}-{manifest.rank}")
        with self._explaining():
            if target.purpose == "run":
                self._announce(store, plan.make, target)
            restore.carry_out(plan, store, manifest)
            if target.purpose == "run":
                self._complete_log(store, manifest, target, restore)
        if target.purpose == "drill":
            transfer.verify(store, _only(manifest, STREAMS))
        changed = {each.path for segment in later for each in segment.changes}
        changed.update(each.path for each in (*plan.set_aside, *plan.truncate))
        aside = restore.folders_set_aside({*changed, target.scope.log})
        remarks = _sentences(plan.problems) + _sentences(plan.remarks)
        if aside:
            names = _some(
                [each.path for each in (*plan.set_aside, *plan.truncate) if each.kind != "folder"]
            )
            remarks.insert(0, f"the later versions of {names or 'its files'} are in {_some(aside)}")
        return remarks

    def watch(self, carried: Iterable[Path | str]) -> None:
        """Begin to track, once the sandbox is built and before any of the job's processes runs."""
        inherited, self._inherited = self._inherited, Index()
        scope = self._scope(carried)
        self._tracker = Tracker(self._folder, self._order, self._site, scope, inherited)

    def start(self, init: int) -> None:
        if self._tracker:
            self._tracker.start(init)

    def prepare_save(self, pids: list[int]) -> None:
        if self._tracker:
            self._tracker.prepare_save(pids)

    def capture(self, pids: Sequence[int], upload: Upload, take: contents.TakeFiles) -> None:
        """The job is frozen. `pids` are those of its processes that the image holds."""
        if self._tracker:
            self._tracker.capture(pids, upload, take)
            path = self._tracker.scope.log
            if not self._tracker.mounts.at(path).shared:
                log.capture(path, self._spec.owner, take)

    def finish(self) -> None:
        """The job has ended, but its init has not, so its last writes can still be told apart."""
        if self._tracker:
            self._tracker.finish()

    def _scope(self, carried: Iterable[Path | str]) -> Scope:
        return Scope(self._spec, (*carried, *self._site.hidden, *self._site.spared))

    def _target(self, manifest: Manifest, carried: Iterable[Path | str]) -> Target:
        order = self._order
        purpose: Purpose = "run" if manifest.job == order.member.job else "replica"
        return Target(
            node=order.node,
            rank=order.member.rank,
            owner=self._spec.owner,
            mounts=self._mounts or Mounts(),
            scope=self._scope(carried),
            purpose="drill" if self._site.drill else purpose,
        )

    def _read_changes(self, store: Store, manifest: Manifest) -> list[Segment]:
        try:
            return changes.read(store, manifest)
        except changes.Unreadable as error:
            if self._order.accept_files:
                return []
            cause = f"the record of what it wrote after its checkpoint, {error}, is damaged"
            raise self._refusal([cause]) from None

    def _announce(self, store: Store, made: list[Entry], target: Target) -> None:
        """If this run goes no further, a later one must still know these files for the job's."""
        if made:
            order, mounts = self._order, {target.mounts.at(each.path) for each in made}
            newest = max(each.mtime_ns for each in made)
            run = Run(
                order.member.epoch, order.node, {it.point: it.volume for it in mounts}, newest
            )
            changes.write(
                store, order.member, order.serial, 0, Segment(run, target.rank, ran=False)
            )

    def _complete_log(
        self, store: Store, manifest: Manifest, target: Target, restore: Restore
    ) -> None:
        path, owner, runs = target.scope.log, target.owner, self._inherited.runs
        size = next((each.size for each in manifest.streams if each.name == log.STREAM), 0)
        with rights.of(owner):
            found = look(path)
        source = next(run for run in runs if run.epoch == manifest.origin.epoch)
        shared = target.mounts.at(path).shared or target.mounts.shows(source.volume(path), path)
        if not size or found.kind not in ("file", "absent"):
            return
        if found.kind == "file" and shared:
            return

        def is_ours() -> bool:
            """A run that was lost here printed more than its checkpoint holds."""
            return any(run.node == target.node and found.mtime_ns <= run.until_ns for run in runs)

        while not log.complete(store, manifest, self._spec, self._folder.path, is_ours):
            with rights.of(owner):
                restore.set_aside(path)

    def _refusal(self, causes: list[str]) -> Failed:
        remedy = "put that right, or go on regardless with `decamp resume --accept-files`"
        said = causes if self._site.drill else [*causes, remedy]  # A drill's job still runs.
        return Failed("files_changed", "; ".join(said), Blame.CHANGED)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            path, user = error.filename2 or error.filename or "its files", self._spec.owner.uid
            message = f"user {user} cannot put {path} in place on this node: {error.strerror}"
            blame = Blame.PASSING if error.errno in _PASSING else Blame.CHANGED
            raise Failed("files_changed", message, blame) from error


def _inherit(index: Index, later: list[Segment], plan: Plan, target: Target) -> Index:
    """What the new run takes over as the job's own."""
    private = {each.path for each in plan.private}
    entries = {each.path: each for each in index.entries if each.path not in private}
    if target.purpose == "replica":
        made = (replace(each, written_in=1) for each in plan.make if each.written_in)
        return Index([], list(made))
    own = [each for each in later if each.rank == target.rank]
    for segment in own:  # What a lost run made must not be found by a later one on its node.
        for before in (each.before for each in segment.changes):
            if before and before.kind == "absent" and before.path not in entries:
                entries[before.path] = replace(before, written_in=segment.run.epoch)
    runs = [*index.runs, *{each.run.epoch: each.run for each in own}.values()]
    return Index(runs, list(entries.values()), index.untracked)


def _only(manifest: Manifest, names: Iterable[str]) -> Manifest:
    kept = (each for each in manifest.streams if each.name.partition("/")[0] in names)
    return manifest.model_copy(update={"streams": tuple(kept)})


def _sentences(paths_by_words: Mapping[str, list[str]]) -> list[str]:
    return [f"{_some(paths)} {words}" for words, paths in paths_by_words.items() if paths]


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return ", ".join(names[:_NAMED]) + (f" and {more} more" if more > 0 else "")
