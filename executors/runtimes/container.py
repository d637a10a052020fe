"""An OCI bundle under runc: a sandbox whose root is the bundle's rootfs, and not the host's.

runc starts the container, and on each later node makes its cgroups. CRIU is run as for any other
job, and not by `runc checkpoint`, which cannot leave a container stopped until its image is safe.
"""

import contextlib
import os
import signal
import stat
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from decamp.events.reports import FailureKind
from decamp.executors.files.held import uses
from decamp.executors.isolation import nvidia, sandbox
from decamp.executors.linux import processes, safe_open
from decamp.executors.linux.safe_open import Handle
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import access_check, layer, rootfs, runc
from decamp.executors.runtimes.bundle import Bundle
from decamp.executors.runtimes.runtime import Runtime
from decamp.executors.state.member_dir import replace


class Container(Runtime):
    _rootfs_was: layer.Listing | None = None

    @cached_property
    def _bundle(self) -> Bundle:
        return Bundle(self._spec, self._node_config.hidden)

    @cached_property
    def _root(self) -> rootfs.Rootfs:
        return rootfs.Rootfs(self._bundle, self._layer)

    @property
    def _layer(self) -> Path:
        return self._job.folder.container / "layer"

    @property
    def _name(self) -> str:
        return f"decamp-{self._job.folder.member}-{os.getpid()}-runc"

    @property
    def _devices(self) -> list[Path]:
        return nvidia.devices() if self._spec.gpus else []

    @property
    def variables(self) -> dict[str, str]:
        return self._bundle.env

    def pack(self, into: Path) -> None:
        held = {sandbox.outside(path) for pid in self._job.pids() for path, _ in uses(pid)}
        layer.pack(self._layer, rootfs.LOWER, self._spec.owner, held, into)

    def unpack(self, folder: Path) -> None:
        self._rootfs_was = layer.unpack(folder, self._layer)

    def build(self) -> None:
        with self._mounting():
            sandbox.enter()
            self._root.build(
                self._job.folder.container / "work", self._devices, self._job.shm_inodes
            )
            self._root.provide(self._job.folder.handshake, str(sandbox.HOME))
            for path, file in (nvidia.files() if self._spec.gpus else {}).items():
                self._root.provide(file, path, writable=False)

    def changed_files(self) -> list[str]:
        was = self._rootfs_was
        return layer.changes(was, rootfs.LOWER, self._spec.owner) if was else []

    def show(self, path: str, folder: int) -> None:
        with self._mounting():
            self._root.share(Handle(folder), path)

    def launch(self, env: dict[str, str]) -> int:
        config = runc.configure(
            self._bundle, nvidia.searching(env) if self._spec.gpus else env, self._devices
        )
        self._check_working_folder()
        with sandbox.open_log(self._spec) as log:
            self._check_log(os.fstat(log.fileno()))
            first = runc.create(self._name, config, log.fileno())
        replace(self._job.folder.init, processes.read(first, "stat"))
        self._note_cgroups(first)
        self._check_groups(first)
        self._seal()
        runc.start(self._name)
        return 1

    def restored(self) -> None:
        if forbidden := access_check.forbidden(self._job.pids(), owner := self._spec.owner):
            message = f"on this node, user {owner.uid} may not open what the container had open"
            raise Failed("paths_redirected", f"{message}: {', '.join(forbidden[:5])}")
        self._seal()
        if self._node_config.drill:
            return
        with self._job.lock:
            config = runc.configure_stand_in(self._bundle, self._devices)
            cgroups = self._note_cgroups(stand_in := runc.create(self._name, config))
            os.kill(stand_in, signal.SIGKILL)
            os.waitpid(stand_in, 0)
        for pid in self._job.pids():
            for cgroup in cgroups:
                (cgroup / "cgroup.procs").write_text(str(pid))

    def _note_cgroups(self, pid: int) -> tuple[Path, ...]:
        """Record runc's cgroups for removal, ahead of the member's own, which may contain them."""
        job, made = self._job, runc.cgroups(pid, self._name)
        job.write(job.record.but(cgroups=(*made, *job.record.cgroups)))
        return made

    def _seal(self) -> None:
        """Apply masked and read-only paths, which runc does only in its own mount namespace."""
        config = self._bundle.config
        with self._mounting():
            for path in config.linux.masked_paths:
                self._root.cover(path)
            for path in config.linux.readonly_paths + ("/",) * config.root.readonly:
                self._root.protect(path)

    def _check_groups(self, pid: int) -> None:
        """Refuse extra groups, which runc may take from an /etc/group that the owner wrote."""
        held = set(map(int, processes.status(pid).get("Groups", "").split()))
        if strange := held.difference(self._spec.owner.groups, [self._spec.owner.gid]):
            cause = f"its /etc/group would add the job to group {min(strange)}; remove that line"
            raise self._bundle.refusal(cause)

    def _check_working_folder(self) -> None:
        """Refuse a cwd that a user could swap for a link, as runc makes and enters it as root."""
        cwd, owner = self._bundle.config.process.cwd, self._spec.owner
        for step in (*reversed(Path(cwd).parents), cwd):
            try:
                with safe_open.opened(f"{step}/.", root=sandbox.ROOT, by=owner) as found:
                    exposed = self._root.lies_below_a_bind(found.real)
            except OSError as error:
                message = f"user {owner.uid} cannot enter {cwd!r} in the container"
                raise Failed("bad_cwd", f"{message}: {error.strerror}", FailureKind.JOB) from None
            if exposed and owner.uid:
                cause = f"its cwd {cwd} lies inside a mount; name the mount, and `cd` from there"
                raise self._bundle.refusal(cause)

    def _check_log(self, status: os.stat_result) -> None:
        """Refuse a log that is not already the owner's, since runc chowns it to that user."""
        own = stat.S_ISREG(status.st_mode) and status.st_uid == self._spec.owner.uid
        if not (own or os.path.samestat(status, Path(os.devnull).stat())):
            message = f"a container's log must be a file of its owner's, unlike {self._spec.log}"
            raise Failed("bad_log", message, FailureKind.JOB)

    @contextlib.contextmanager
    def _mounting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "each mount must suit its place, and --state-dir be on a local disk"
            message = f"cannot build the root of {self._bundle.path}: {error}; {fix}"
            raise Failed("sandbox_failed", message) from error
