"""The `criu` method: the job's processes, with their GPU memory, exactly as they were."""

import contextlib
import dataclasses
import ipaddress
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.events.values import Model, format_size
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.isolation import sandbox
from decamp.executors.linux import processes, safe_open
from decamp.executors.methods.criu import (
    capabilities,
    gpu_blocks,
    hugepages,
    memory,
    page_server,
    path_checks,
    preflight,
    program,
    rseq,
    shm_inodes,
    sockets,
    xsave,
)
from decamp.executors.methods.criu.connections import Connections
from decamp.executors.methods.criu.gpus import Gpus, Suspended
from decamp.executors.methods.criu.open_files import OpenFiles
from decamp.executors.methods.criu.process_state import ProcessState
from decamp.executors.methods.method import Capture, Method, Take, make_handshake_folders
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import trees
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

_WORTH_A_REMARK = 256 * 1024**2
_SHM = ".decamp-shm"


class Layout(Model):
    """This method's part of a manifest's layout. Pids are those of the job's PID namespace."""

    main: int
    cuda: list[int]
    paths: list[str]
    own_shm: bool
    log: str
    """The log's path as CRIU sees it, or "" if no process had it open."""
    shm_inodes: dict[int, int] = {}  # noqa: RUF012
    """By device, the highest inode that the job had mapped in /dev/shm at any of its saves."""


class Criu(Method):
    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        super().__init__(job, command, node_config)
        self._gpus = Gpus(job, command, node_config)
        self._files = OpenFiles(job, command, node_config, self._environment)
        self._processes = ProcessState(job, self._environment)
        self._connections = Connections()

    def capture(self, take: Take) -> Capture:
        gpu_bytes = self._gpus.check()
        preflight.before_dump(self._job.pids())
        if not (self._node_config.criu and sandbox.ROOT.exists()):
            message = "the job was started without a sandbox; use the application method"
            raise Failed("no_criu", message)
        self._files.before_dump()
        resident = {pid: processes.resident_bytes(pid) for pid in self._job.pids()}
        with contextlib.ExitStack() as taking:
            suspended = taking.enter_context(self._gpus.suspending(take))
            grown = (processes.resident_bytes(pid) - resident.get(pid, 0) for pid in suspended.pids)
            staged = max(sum(grown), 0)
            capture = self._capture(self._node_config.criu, take, suspended, gpu_bytes)
            return dataclasses.replace(capture, taking=taking.pop_all(), staged_bytes=staged)

    def _capture(self, binary: str, take: Take, suspended: Suspended, gpu_bytes: int) -> Capture:
        job = self._job
        with job.lock:  # Not sooner: GPU work may need the network in order to finish.
            job.network.down()
        job.before_dump()
        try:
            with self._dumping() as elsewhere:
                self._dump(binary, take, suspended.staging, elsewhere)
        finally:
            self._files.after_dump()
        job.watch.lap("criu")
        if not set(suspended.pids) <= set(job.pids()):  # Such an image could not be restored.
            message = "one of its CUDA processes ended during the save"
            raise Failed("suspend_failed", message, FailureKind.TRANSIENT)
        of_processes = self._processes.describe()
        preflight.after_dump(job.pids())
        path_checks.confine_sockets(job.folder.spool / program.IMAGES, job.pids())
        connections = Connections.read(job.pids(), self._address(self._prepare.member.rank))
        connections.write_to(job.folder.spool)
        layout = self._describe(suspended.pids)
        of_files = self._files.describe()
        additions, surroundings = self._environment.pack()
        if layout.own_shm:
            additions.append(partial(trees.add, _SHM, sandbox.SHM, None, ()))
        job.watch.lap("describe")
        fields = layout.model_dump(mode="json") | of_processes | of_files | surroundings
        return Capture(job.folder.data, job.folder.spool, gpu_bytes, fields, additions, job.pids())

    def _describe(self, on_gpu: Sequence[int]) -> Layout:
        pids, log = self._job.pids(), Path(self._spec.log).resolve()
        names = {path for pid in pids for path in processes.open_files(pid)}
        with self._open_shm() as shm:
            earlier = self._job.shm_inodes
            remembered = shm_inodes.note(shm, pids, earlier) if shm else earlier
        return Layout(
            main=self._job.main,
            cuda=list(map(processes.inner_pid, on_gpu)),
            paths=preflight.held_paths(pids),
            own_shm=sandbox.has_own_shm(),
            log=next((path for path in names if sandbox.outside(path) == str(log)), ""),
            shm_inodes=remembered,
        )

    @contextlib.contextmanager
    def _open_shm(self) -> Iterator[int | None]:
        """Open the job's /dev/shm, if it has any."""
        root = self._environment.own_mounts
        path = sandbox.SHM if sandbox.has_own_shm() and not root else sandbox.HOST_SHM
        with contextlib.ExitStack() as stack:
            try:
                folder = stack.enter_context(safe_open.opened(path, root=root)).descriptor
            except OSError:
                folder = None
            yield folder

    def _address(self, rank: int) -> str | None:
        addresses = self._spec.addresses
        return str(ipaddress.ip_interface(addresses[rank]).ip) if addresses else None

    @contextlib.contextmanager
    def _dumping(self) -> Iterator[program.Elsewhere | None]:
        """Yield the place where CRIU is to dump the job, unless that is the shim's own."""
        yield None

    def _dump(
        self,
        binary: str,
        take: Take,
        staging: Mapping[int, set[int]],
        elsewhere: program.Elsewhere | None,
    ) -> None:
        job, version = self._job, self._node_config.host.criu or ""
        options = self._processes.dump_options()

        def divert(server: page_server.PageServer) -> None:
            ranges = [each for pid in job.pids() for each in memory.find(pid, staging.get(pid, ()))]
            server.serve(ranges)
            job.watch.lap("freeze")
            take.memory(ranges, server.check)

        if not page_server.speaks(version):
            known = " or ".join(page_server.VERSIONS)
            job.watch.remark = f"the parallel path needs CRIU {known}, not {version}"
            program.dump(job, binary, options, elsewhere=elsewhere)
            return
        program.dump(job, binary, options, divert, elsewhere)
        slow = sum(path.stat().st_size for path in job.folder.spool.glob("*/pages-*.img"))
        if slow >= _WORTH_A_REMARK:
            job.watch.remark = (
                f"{format_size(slow)} of memory moved on one thread: "
                "it is shared between processes, read-only, swapped out or scattered"
            )

    def release(self) -> None:
        self._job.thaw()

    def load(self, store: Store, manifest: Manifest) -> None:
        layout = Layout.model_validate(manifest.layout)
        self._gpus.before_restore(manifest, on_gpu=bool(layout.cuda))
        with self._gpus.loading(store, manifest):
            self._restore(store, manifest, layout)

    def _restore(self, store: Store, manifest: Manifest, layout: Layout) -> None:
        job = self._job
        self._files.check(manifest)
        job.watch.lap("check")
        self._lay_out(store, manifest, layout)
        job.watch.lap("files")
        self._files.amend(manifest)
        hugepages.advise(job.folder.data / program.IMAGES, manifest)
        capabilities.limit(job.folder.data / program.IMAGES)
        given = self._make_processes(store, manifest, layout)
        job.expect_frozen(restored=True)
        pids = job.by_inner_pid()
        if not (job.init in pids.values() and pids.keys() >= set(layout.cuda)):
            raise Failed("restore_failed", "CRIU reported success, but the processes are not there")
        preflight.before_activation(pids.values(), self._expected_paths(layout), given)
        job.main = layout.main
        self._processes.restored(manifest.layout, job.folder.data / program.IMAGES)
        xsave.adapt(pids.values())
        xsave.check_signal_stacks(pids.values(), job.folder.data / program.IMAGES)
        shutil.rmtree(job.folder.data / program.IMAGES)
        self._gpus.restored([pids[inner] for inner in layout.cuda])
        self._environment.watch()
        job.watch.lap("criu")

    def _expected_paths(self, layout: Layout) -> list[str]:
        """A drill puts a container's overlay on another one. Some kernels, such as 6.18, then name
        a mapped file by its path in the layer.
        """
        nested = self._node_config.drill and self._spec.bundle
        return [*layout.paths, *map(sandbox.outside, layout.paths if nested else ())]

    def _make_processes(self, store: Store, manifest: Manifest, layout: Layout) -> Sequence[str]:
        """Run CRIU. Return the paths that the processes were given in place of their own."""
        job = self._job
        assert self._node_config.criu
        with contextlib.ExitStack() as stack:
            logs = self._replace_log(layout, stack)
            path_checks.refuse_links(job.folder.data / program.IMAGES, set(layout.paths), logs)
            path_checks.admit_sockets(job.folder.data / program.IMAGES, self._spec.owner)
            stack.enter_context(self._files.provided(manifest))
            terminals = stack.enter_context(self._processes.provided(manifest, self._spec.owner))
            inherited = logs | terminals
            program.restore(
                job, self._node_config.criu, partial(self._fill, store, manifest), inherited
            )
            return [processes.descriptors(os.getpid())[fd] for fd in inherited.values()]

    def _lay_out(self, store: Store, manifest: Manifest, layout: Layout) -> None:
        """Download and set up the files, sandbox and sockets that CRIU's restore needs."""
        job, owner = self._job, self._spec.owner
        rest = trees.without(self._environment.unpack(store, manifest), {_SHM})
        transfer.download(store, rest, job.folder.data, owner)
        self._connections = Connections.take_from(job.folder.data)
        if manifest.job != self._prepare.member.job:
            self._connections.keep_only(())
        elif not manifest.final:  # Peers outside the gang have seen the job's later state.
            self._connections.keep_only(set(map(self._address, range(self._spec.members))))
        sandbox.open_log(self._spec).close()  # Its folder may be one that has only now arrived.
        make_handshake_folders(job.folder, owner)
        job.shm_inodes = layout.shm_inodes
        self._environment.build(layout.own_shm)
        if changed := self._environment.runtime.changed_files():
            message = f"its root file system has changed: {', '.join(changed[:5])}"
            raise Failed("files_changed", message, FailureKind.CHANGED)
        with self._open_shm() as shm:
            if shm and not self._node_config.drill:
                shm_inodes.skip(shm, layout.shm_inodes)
        if layout.own_shm:
            trees.Tree(store, manifest, _SHM).download(sandbox.SHM, owner)
        with job.network.entered():
            moved = sockets.readdress(
                job.folder.data / program.IMAGES, *self._environment.addresses
            )
            sockets.free_ports(job.folder.data / program.IMAGES)
        self._environment.remark(", ".join(moved[:5]))
        sockets.rename_cudas(job.folder.data / program.IMAGES)

    def _replace_log(self, layout: Layout, stack: contextlib.ExitStack) -> dict[str, int]:
        """Open a replica's own log, to replace the original job's log in its processes."""
        if not layout.log or sandbox.outside(layout.log) == os.path.realpath(self._spec.log):
            return {}
        confined = not self._spec.bundle and Path(layout.log).is_relative_to(sandbox.ROOT)
        return {layout.log: stack.enter_context(sandbox.open_log(self._spec, confined)).fileno()}

    def _fill(self, store: Store, manifest: Manifest) -> None:
        job = self._job
        job.watch.lap("criu")
        self._environment.runtime.restored()
        pids, sinks = job.by_inner_pid(), {}
        rseq_areas = cache(partial(rseq.areas, job.folder.data / program.IMAGES))
        for stream in manifest.streams:
            if stream.kind == "range" and not gpu_blocks.holds_block(stream):
                inner_pid, start = memory.parse_name(stream.name)
                pid = pids[inner_pid]
                sinks[stream.name] = memory.Range(
                    pid, inner_pid, start, stream.size, spared=rseq_areas(pid)
                )
        transfer.fill(store, manifest, sinks)
        job.watch.lap("memory")

    def activate(self) -> None:
        job = self._job
        with job.lock:
            self._connections.revive(job.by_inner_pid(), job.network)
            self._environment.keep()
            self._gpus.resume()
        job.watch.lap("resume")
