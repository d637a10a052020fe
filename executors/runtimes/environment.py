"""All that surrounds a job's processes, for either method: its root, directories and address."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.events.values import Model
from decamp.executors.files import job_files
from decamp.executors.files.declared import Declared
from decamp.executors.files.job_files import JobFiles
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.isolation import sandbox, side_folders, visible_gpus
from decamp.executors.linux import as_user, processes
from decamp.executors.protocol.failures import Failed, printable
from decamp.executors.runtimes import trees
from decamp.executors.runtimes.container import Container
from decamp.executors.runtimes.directory import Directory, make_if_missing
from decamp.executors.runtimes.exempt import Exempt, Unsaved
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.runtimes.runtime import OnHost, Runtime
from decamp.executors.runtimes.trees import Tree
from decamp.executors.state.member_dir import NodeConfig

_RUNTIME = ".decamp-runtime"
_STOP_TIMEOUT = 10.0
_IN_HOST_SHM = re.compile(rf"{sandbox.HOST_SHM}/[\w-][\w.-]*")


class _Carried(Model):
    path: str
    tree: str
    apart: bool = False
    """Whether it is a replica's private directory, kept apart from the real one at that path."""


class _Layout(Model):
    directories: list[_Carried] = []  # noqa: RUF012


class Environment:
    """Sets up a run: call `unpack` for any image, `build`, then `launch` or `watch` and `keep`."""

    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        self._job, self._prepare, self._spec, self._node_config = (
            job,
            command,
            command.spec,
            node_config,
        )
        self._member, self._anew = command.member, command.image is None
        self._directories: list[Directory] = []
        self.files = job.files = job.files or JobFiles(job.folder, command, node_config)
        self.runtime: Runtime = (Container if command.spec.bundle else OnHost)(
            job, command.spec, node_config
        )
        self.handshake = sandbox.HOME if node_config.sandboxed else job.folder.handshake
        """The path at which the job sees its handshake folder."""
        self.own_mounts: Path | None = None
        """Leads to the job's root, if it has a mount namespace apart from the shim's."""

    @property
    def address(self) -> str | None:
        return self._spec.addresses[self._member.rank] if self._spec.addresses else None

    @property
    def addresses(self) -> tuple[str, ...]:
        """The addresses at which others reach the job here."""
        return ((self.address or self._node_config.address).partition("/")[0],)

    @property
    def _replica(self) -> str:
        return f"replica-{self._member.job}-{self._member.rank}"

    def pack(self) -> tuple[list[Callable[[Upload], None]], dict[str, JsonValue]]:
        """Return a `Capture`'s extra trees and layout. This freezes a job whose files are saved."""
        job, additions, carried = self._job, [], []
        if job.directories or self._node_config.sandboxed:
            job.freeze()
            give_up = time.monotonic() + _STOP_TIMEOUT
            while not all(map(processes.is_still, job.pids())) and time.monotonic() < give_up:
                time.sleep(0.001)
        for number, (path, home) in enumerate(job.directories.items()):
            apart = home.name == self._replica
            carried.append(_Carried(path=path, tree=f".decamp-directory-{number}", apart=apart))
            additions.append(partial(self._add, carried[-1].tree, path, home))
        if self._spec.bundle:
            (job.folder.spool / _RUNTIME).mkdir(mode=0o700, parents=True)
            self.runtime.pack(job.folder.spool / _RUNTIME)
        return list(additions), _Layout(directories=carried).model_dump() if carried else {}

    def unpack(self, store: Store, manifest: Manifest) -> Manifest:
        """Put back what `pack` took, and return the rest of the image."""
        carried = _Layout.model_validate(manifest.layout).directories
        declared = Declared()
        self.files.read(store, manifest)
        self._job.cleanup.callback(self.files.withdraw)
        with contextlib.ExitStack() as filling:
            for each in carried:
                with self._using(each.path, FailureKind.NODE):
                    self._unpack_directory(
                        each, Tree(store, manifest, each.tree), declared, filling
                    )
            if any(stream.name == _RUNTIME for stream in manifest.streams):
                Tree(store, manifest, _RUNTIME).download(self._job.folder.spool)
                self.runtime.unpack(self._job.folder.spool)
                self._job.folder.discard_spool()
            elsewhere = self._elsewhere(declared.side_folder_of)
            for remark in self.files.restore(store, manifest, declared, elsewhere):
                self.remark(remark)
        taken = {_RUNTIME, *job_files.STREAMS, *(each.tree for each in carried)}
        return trees.without(manifest, taken)

    def build(self, own_shm: bool | None = None) -> None:
        """Build the job's root, directories and network. `own_shm` is the image's, if any."""
        job, spec = self._job, self._spec
        declared = (each.replace("{rank}", str(self._member.rank)) for each in spec.directories)
        for path in sorted(declared, key=_real):
            with self._using(path, FailureKind.JOB):
                if not any(_real(path).is_relative_to(_real(each)) for each in job.directories):
                    # Fail, or it would take the directory while the other job moves.
                    directory = self._claim(path, apart=False, kind=FailureKind.JOB)
                    directory.check_no_overlap(self._exempt(path), FailureKind.JOB)
                    directory.check_whole()
                elif self._anew:  # It travels as part of another.
                    make_if_missing(Path(path), spec)
        self.runtime.build()
        visible_gpus.restrict(self._prepare, self._node_config)
        if not spec.bundle and (self._needs_host_shm() if own_shm is None else not own_shm):
            sandbox.share_shm()
        for path, home in job.directories.items():
            with self._using(path, FailureKind.NODE):
                with as_user.of(spec.owner):
                    folder = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
                self.runtime.show(path, folder)
                os.close(folder)
        if self.address:
            with job.lock:
                job.network.build(
                    self.address, None if self._node_config.drill else self._node_config.bridge
                )

    def watch(self) -> None:
        """Begin to track what the job writes. CRIU must have ended, and the job not yet run."""
        if self._node_config.sandboxed and not self._node_config.drill:
            own = [
                str(home) for home in self._job.directories.values() if home.name != self._replica
            ]
            self.files.watch(own, self._elsewhere(own))

    def keep(self) -> None:
        """Make what `unpack` did permanent and start tracking, since the job is about to run."""
        with self._job.lock:
            for directory in self._directories:
                directory.keep()
            self.files.start(self._job.init)

    def launch(self, env: dict[str, str]) -> int:
        """Start the job anew, and return the pid that its main process knows itself by."""
        job = self._job
        self.watch()
        if changed := self.runtime.changed_files():
            self.remark(f"its root file system has changed: {', '.join(changed[:5])}")
        with job.lock:
            job.network.up()
            with job.network.entered():
                main = self.runtime.launch(env)
            self.keep()
        return main

    def remark(self, text: str) -> None:
        """Tell the job's owner, through its history, of something that is not as it was."""
        watch = self._job.watch
        watch.remark = "; ".join(filter(None, (watch.remark, printable(text))))

    def _add(self, name: str, path: str, home: Path, upload: Upload) -> None:
        unsaved = Unsaved(home, self._exempt(path, others_in=home))
        trees.add(name, home, self._spec.owner, unsaved, upload)
        if unsaved.private:
            names = ", ".join(map(str, unsaved.private[:5]))
            self.remark(f"other users' private files do not travel with it: {names}")

    def _unpack_directory(
        self, carried: _Carried, tree: Tree, declared: Declared, filling: contextlib.ExitStack
    ) -> None:
        """Add a directory to those restored file by file, or else swap its contents at once."""
        path, manifest = carried.path, tree.manifest
        known = self.files.knows_who_wrote(str(_real(path)))
        apart = carried.apart or manifest.job != self._member.job
        apart |= self._node_config.drill and not known
        directory = self._claim(path, apart, FailureKind.TRANSIENT)
        if known and not apart:
            exempt = self._exempt(path, others_in=directory.path)
            directory.compare(tree, exempt, declared)
            if declared.is_bare(str(directory.path)):
                filling.enter_context(directory.being_filled(exempt))
            return
        directory.check_no_overlap(self._exempt(path), FailureKind.TRANSIENT)
        exempt = self._exempt(path)
        if not apart and self.files.has_rested(manifest):  # What is newer is somebody else's.
            newer = directory.newer_than(int(manifest.created * 1e9), exempt)
            exempt = exempt.plus(directory.path, newer)
        self._swap(directory, tree, exempt)

    def _swap(self, directory: Directory, tree: Tree, exempt: Exempt) -> None:
        """Roll back all of the owner's files in a directory, as no record says who wrote what."""
        others = directory.find_others_files(tree, exempt)
        if others.in_doubt and not self._prepare.accept_files:
            message = (
                f"other users' files differ from those that the job needs: {_some(others.in_doubt)}"
                "; move them away, or go on regardless with `decamp resume --accept-files`"
            )
            raise Failed("files_changed", message, FailureKind.CHANGED)
        if differing := others.in_doubt + others.edited:
            self.remark(f"other users' files have changed, and stay so: {_some(differing)}")
        if aside := directory.swap(tree, exempt.plus(directory.path, others.paths)):
            self.remark(
                f"what else {directory.path} held has been moved to {aside}; it may hold your own "
                "edits, so it stays until you remove it"
            )

    def _elsewhere(self, tracked: Collection[str]) -> list[Path | str]:
        """List the side folders, and the untracked directories by both declared and real path."""
        paths: list[Path | str] = [each.side_folder for each in self._directories]
        for path, home in self._job.directories.items():
            paths += () if str(home) in tracked else (path, home)
        return paths

    def _needs_host_shm(self) -> bool:
        """Whether the job names a path in the host's /dev/shm, or may use MPS, which needs it."""
        spec = self._spec
        named = list(map(_real, (spec.cwd, spec.log, *self._job.directories)))
        words = " ".join((*spec.command, *spec.env.values()))  # Data sets are often staged there.
        named += filter(os.path.lexists, map(Path, _IN_HOST_SHM.findall(words)))
        pipes = Path(spec.env.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
        mps = bool(spec.gpus) and os.path.lexists(pipes / "control")
        return mps or any(path.is_relative_to(sandbox.HOST_SHM) for path in named)

    def _claim(self, path: str, apart: bool, kind: FailureKind) -> Directory:
        if any(map(_real(path).is_relative_to, self._node_config.hidden)):
            raise PermissionError(0, "it is the executor's own")
        directory = Directory(self._job, self._spec, Path(path))
        if apart:
            directory = Directory(self._job, self._spec, directory.side_folder / self._replica)
        directory.claim(kind)
        self._directories.append(directory)
        self._job.directories[path] = directory.path
        return directory

    def _exempt(self, path: str, others_in: Path | None = None) -> Exempt:
        """Return a directory's exempt paths, plus other members' directories in `others_in`."""
        node_config = self._node_config
        exempt = Exempt.within(
            _real(path), (_real(self._spec.log), *node_config.hidden, *node_config.spared)
        )
        if not others_in:
            return exempt
        inner = side_folders.at_work_within(others_in, exempt, self._spec.owner)
        return exempt.plus(others_in, inner)

    @contextlib.contextmanager
    def _using(self, path: str, kind: FailureKind) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = (
                f"user {self._spec.owner.uid} cannot use the directory {path!r}: {error}; "
                "that user must be able to create it and write to it on this node"
            )
            raise Failed("bad_directory", message, kind) from error


def _some(paths: Collection[str]) -> str:
    return ", ".join(sorted(paths)[:5])


def _real(path: str) -> Path:
    """Resolve a path. Unlike `Path.resolve`, this does not raise on a loop of links."""
    return Path(os.path.realpath(path))
