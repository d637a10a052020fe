"""All that surrounds a job's processes, for either method: its root, directories and address."""

import contextlib
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import Blame
from decamp.events.values import Model
from decamp.executors import processes
from decamp.executors.failures import Failed, printable
from decamp.executors.files import job_files
from decamp.executors.files.job_files import JobFiles
from decamp.executors.folder import Site
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.job import Job
from decamp.executors.runtimes import rights, sandbox, trees, visible_gpus
from decamp.executors.runtimes.container import Container
from decamp.executors.runtimes.directory import Directory, Exempt, make_if_missing
from decamp.executors.runtimes.runtime import OnHost, Runtime
from decamp.executors.runtimes.trees import Tree

_RUNTIME = ".decamp-runtime"
_STOP_PATIENCE = 10.0
_IN_HOST_SHM = re.compile(rf"{sandbox.HOST_SHM}/[\w-][\w.-]*")


class _Carried(Model):
    path: str
    tree: str
    apart: bool = False
    """It is a replica's, and lies apart from the one at that path."""


class _Layout(Model):
    directories: list[_Carried] = []  # noqa: RUF012


class Place:
    """A start goes: `unpack` if there is an image, `build`, then `launch` or `keep`."""

    def __init__(self, job: Job, order: Prepare, site: Site) -> None:
        self._job, self._order, self._spec, self._site = job, order, order.spec, site
        self._member, self._anew = order.member, order.image is None
        self._directories: list[Directory] = []
        self.files = job.files = job.files or JobFiles(job.folder, order, site)
        self.runtime: Runtime = (Container if order.spec.bundle else OnHost)(job, order.spec, site)

    @property
    def address(self) -> str | None:
        return self._spec.addresses[self._member.rank] if self._spec.addresses else None

    @property
    def _replica(self) -> str:
        return f"replica-{self._member.job}-{self._member.rank}"

    def pack(self) -> tuple[list[Callable[[Upload], None]], dict[str, JsonValue]]:
        """What to add to a `Capture`'s trees and layout. It freezes a job whose files travel."""
        job, additions, carried = self._job, [], []
        if job.homes or self._site.sandboxed:
            job.freeze()
            give_up = time.monotonic() + _STOP_PATIENCE
            while not all(map(processes.is_still, job.pids())) and time.monotonic() < give_up:
                time.sleep(0.001)
        for number, (path, home) in enumerate(job.homes.items()):
            apart = home.name == self._replica
            carried.append(_Carried(path=path, tree=f".decamp-directory-{number}", apart=apart))
            exempt = self._exempt(path)
            additions.append(partial(trees.add, carried[-1].tree, home, self._spec.owner, exempt))
        if self._spec.bundle:
            (job.folder.spool / _RUNTIME).mkdir(mode=0o700, parents=True)
            self.runtime.pack(job.folder.spool / _RUNTIME)
        return list(additions), _Layout(directories=carried).model_dump() if carried else {}

    def unpack(self, store: Store, manifest: Manifest) -> Manifest:
        """Put back what `pack` took, and return the rest of the image."""
        carried = _Layout.model_validate(manifest.layout).directories
        for each in carried:
            apart = each.apart or manifest.job != self._member.job or self._site.drill
            with self._using(each.path, Blame.NODE):
                directory = self._claim(each.path, apart, Blame.PASSING)
                aside = directory.restore(Tree(store, manifest, each.tree), self._exempt(each.path))
            if aside:
                self.remark(f"what else {each.path} held has been moved to {aside}")
        if any(stream.name == _RUNTIME for stream in manifest.streams):
            Tree(store, manifest, _RUNTIME).download(self._job.folder.spool)
            self.runtime.unpack(self._job.folder.spool)
            self._job.folder.discard_spool()
        for remark in self.files.restore(store, manifest, self._directory_paths()):
            self.remark(remark)
        taken = {_RUNTIME, *job_files.STREAMS, *(each.tree for each in carried)}
        return trees.without(manifest, taken)

    def build(self, own_shm: bool | None = None) -> None:
        """An image says whether its job had a /dev/shm of its own."""
        job, spec = self._job, self._spec
        declared = (each.replace("{rank}", str(self._member.rank)) for each in spec.directories)
        for path in sorted(declared, key=_real):
            with self._using(path, Blame.JOB):
                if not any(_real(path).is_relative_to(_real(each)) for each in job.homes):
                    # Were it to wait, it would take the directory while the other job moves.
                    self._claim(path, apart=False, blame=Blame.JOB).insist_on_whole()
                elif self._anew:  # It travels as part of another.
                    make_if_missing(Path(path), spec)
        self.runtime.build()
        visible_gpus.restrict(self._order, self._site)
        if not spec.bundle and (self._needs_host_shm() if own_shm is None else not own_shm):
            sandbox.share_shm()
        for path, home in job.homes.items():
            with self._using(path, Blame.NODE):
                with rights.of(spec.owner):
                    folder = os.open(home, os.O_RDONLY | os.O_DIRECTORY)
                self.runtime.show(path, folder)
                os.close(folder)
        if self._site.sandboxed and not self._site.drill:
            self.files.watch(self._directory_paths())
        if self.address:
            with job.gate:
                job.network.build(self.address, None if self._site.drill else self._site.bridge)

    def keep(self) -> None:
        """The job is about to run, so what `unpack` did is no longer undone when it ends."""
        with self._job.gate:
            for directory in self._directories:
                directory.keep()
            if init := self._job.init:
                self.files.start(init)

    def launch(self, env: dict[str, str]) -> int:
        """Start the job anew, and return the pid that its main process knows itself by."""
        job = self._job
        if changed := self.runtime.changed_files():
            self.remark(f"its root file system has changed: {', '.join(changed[:5])}")
        with job.gate:
            job.network.up()
            with job.network.entered():
                main = self.runtime.launch(env)
            self.keep()
        return main

    def remark(self, news: str) -> None:
        """Tell the job's owner, through its story, of something that is not as it was."""
        watch = self._job.watch
        watch.remark = "; ".join(filter(None, (watch.remark, printable(news))))

    def _directory_paths(self) -> list[Path | str]:
        return [*self._job.homes, *self._job.homes.values()]

    def _needs_host_shm(self) -> bool:
        """If it names a path there, or may be a client of MPS, which talks through it."""
        spec = self._spec
        named = list(map(_real, (spec.cwd, spec.log, *self._job.homes)))
        words = " ".join((*spec.command, *spec.env.values()))  # Data sets are often staged there.
        named += filter(os.path.lexists, map(Path, _IN_HOST_SHM.findall(words)))
        pipes = Path(spec.env.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"))
        mps = bool(spec.gpus) and os.path.lexists(pipes / "control")
        return mps or any(path.is_relative_to(sandbox.HOST_SHM) for path in named)

    def _claim(self, path: str, apart: bool, blame: Blame) -> Directory:
        if any(map(_real(path).is_relative_to, self._site.hidden)):
            raise PermissionError(0, "it is the executor's own")
        directory = Directory(self._job, self._spec, Path(path))
        if apart:
            directory = Directory(self._job, self._spec, directory.annex / self._replica)
        directory.claim(self._exempt(path), blame)
        self._directories.append(directory)
        self._job.homes[path] = directory.path
        return directory

    def _exempt(self, path: str) -> Exempt:
        site = self._site
        return Exempt.within(_real(path), (_real(self._spec.log), *site.hidden, *site.spared))

    @contextlib.contextmanager
    def _using(self, path: str, blame: Blame) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            message = (
                f"user {self._spec.owner.uid} cannot use the directory {path!r}: {error}; "
                "that user must be able to create it and write to it on this node"
            )
            raise Failed("bad_directory", message, blame) from error


def _real(path: str) -> Path:
    """Unlike `Path.resolve`, it leaves a loop of links for whoever opens it to complain of."""
    return Path(os.path.realpath(path))
