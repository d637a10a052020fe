"""An adopted job's first start: dump its processes, restore them in a sandbox, and end the first.

All of it is done at activation, so that they never stand still while an engine is awaited. From
then on the job is like any other, with an init that learns its exit code.
"""

import contextlib
import fcntl
import mmap
import os
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.compatibility import refuse_dump
from decamp.events.values import format_size
from decamp.executors.files import earlier_files
from decamp.executors.files.scope import Scope
from decamp.executors.images import chunks, threads
from decamp.executors.isolation import launch, sandbox
from decamp.executors.linux import footprint, inventory, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.adoption import checks, dump, shared_memory
from decamp.executors.methods.adoption.checks import refusal
from decamp.executors.methods.adoption.original import Original
from decamp.executors.methods.criu import link_remap, memory, page_server, program, rseq
from decamp.executors.methods.criu.gpus import Gpus
from decamp.executors.methods.criu.process_state import ProcessState
from decamp.executors.methods.criu.unsupported import namespaces
from decamp.executors.methods.method import make_handshake_folders
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.environment import Environment
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

_PASSES_WITHIN = 1.0
"""How long to wait for an obstacle to pass, such as a database's lock."""


class Takeover:
    def __init__(
        self,
        job: ProcessTree,
        command: Prepare,
        node_config: NodeConfig,
        has_lease: Callable[[], bool],
    ) -> None:
        assert command.adopt
        self._has_lease = has_lease
        self._job, self._prepare, self._node_config = job, command, node_config
        self._spec, self._process = command.spec, command.adopt
        self._environment = Environment(job, command, node_config)
        self._original = Original(job, command.adopt.pid, command.adopt.started)
        self._home = namespaces(os.getpid())
        self._images = job.folder.spool / program.IMAGES
        self._ranges: list[memory.Range] = []
        """The original's memory that is copied straight across, and is not in the dump."""

    def check(self) -> None:
        """Raise if the processes cannot be adopted. They are not touched."""
        node_config, spec = self._node_config, self._spec
        if spec.bundle or spec.addresses or spec.members > 1:
            raise refusal("an adopted job can have no bundle, address or further members")
        give_up = time.monotonic() + _PASSES_WITHIN
        while obstacle := next(self._obstacles(), None):
            if time.monotonic() > give_up:
                raise refusal(obstacle)
            time.sleep(0.05)
        if processes.is_stopped(pid := self._process.pid):  # As a job, it would stay so.
            raise refusal(f"{checks.named(pid)} is stopped; continue it with `bg` or SIGCONT")
        if not (node_config.criu and node_config.sandboxed):
            raise refusal("CRIU cannot run on this node; `decamp doctor` there says why")
        if failure := refuse_dump(node_config.host, self._prepare.gpus):
            raise refusal(failure.message.partition("; ")[0])
        self._check_gpus_and_memory(self._pids())

    def activate(self) -> None:
        job, original, owner = self._job, self._original, self._spec.owner
        original.watch = job.watch
        self.check()
        with self._alone(), opened("/proc/self/ns/mnt", os.O_RDONLY) as node_mounts:
            self._build()
            with contextlib.ExitStack() as afterwards:
                described, on_gpu = self._dump(node_mounts, afterwards)
                pids = original.pids()
                moved = shared_memory.copy(pids, owner) if sandbox.has_own_shm() else []
                self._restore(pids, described)
            self._track_files(pids)
            with job.lock:
                with self._on_gpu(on_gpu):
                    # All that can fail comes first. Afterwards, a failure would lose both.
                    if not self._has_lease():
                        raise refusal("its node lost touch with the engine meanwhile; try again")
                    original.replace()
                job.thaw()
        shared_memory.remove(moved, owner)
        job.folder.discard_spool()
        job.watch.lap("resume")

    def _pids(self) -> list[int]:
        if self._process.boot_id != inventory.boot_id() or not (pids := self._original.pids()):
            raise refusal(
                f"process {self._process.pid} has ended, or the executor sees another under that "
                "pid, as it does if only one of the two is in a container"
            )
        return pids

    def _obstacles(self) -> Iterator[str]:
        """Rights come first, so that nothing is said of another user's processes."""
        pids, owner = self._pids(), self._spec.owner
        yield from checks.of_rights(pids, owner)
        yield from checks.of_confinement(pids, self._home)
        yield from checks.of_descriptors(pids, owner)

    def _check_gpus_and_memory(self, pids: Sequence[int]) -> None:
        by_pid = inventory.gpus_by_pid() if self._node_config.host.gpus else {}
        if others := {it for pid in pids for it in by_pid.get(pid, ())} - {*self._prepare.gpus}:
            raise refusal(f"it also uses {min(others)}, which was not reserved for it; try again")
        on_gpus = inventory.gpu_bytes_by_pid() if by_pid else {}
        needed = footprint.measure(pids) + 2 * sum(on_gpus.get(pid, 0) for pid in pids)
        if needed > (free := inventory.host_free(os.getpid())):
            raise refusal(
                f"it is in memory twice for a moment, which takes {format_size(needed)} more, "
                f"and only {format_size(free)} is spare; free some memory"
            )

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Keep any other shim on this machine from making a second copy."""
        with opened(f"/proc/{self._pids()[0]}", os.O_RDONLY) as process:
            try:
                fcntl.flock(process, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise refusal("another job is adopting it; see `decamp status`") from None
            yield

    def _build(self) -> None:
        job, spec = self._job, self._spec
        staying = shared_memory.why_it_stays(self._pids(), spec.owner)
        make_handshake_folders(job.folder, spec.owner)
        sandbox.open_log(spec).close()
        self._environment.build(own_shm=False if staying else None)
        if staying:
            self._environment.remark(
                f"it keeps the node's /dev/shm, since it may need {staying}; nothing there travels"
            )
        with job.lock:
            launch.launch_init(spec, self._process.pid, sandbox.ROOT, job.folder.init)
            job.main = self._process.pid
            if job.record.gpus:
                job.cuda.warm()
        job.watch.lap("sandbox")

    def _dump(
        self, node_mounts: int, afterwards: contextlib.ExitStack
    ) -> tuple[dict[str, JsonValue], list[int]]:
        """Leave the original stopped. Return its state beside the dump, and its CUDA processes.

        CRIU runs in the mount namespace `node_mounts`. It must not be looked up by the original,
        which may by now have made one in which root would run its user's programs.
        """
        original, criu = self._original, self._node_config.criu
        assert criu
        gpus = Gpus(original, self._prepare, self._node_config)
        state = ProcessState(original, self._environment)
        gpus.check()

        def divert(server: page_server.PageServer) -> None:
            self._ranges = [each for pid in original.pids() for each in memory.find(pid)]
            server.serve(self._ranges)

        meanwhile = divert if page_server.speaks(self._node_config.host.criu or "") else None
        with original.dumping() as held, gpus.suspending(None) as suspended:
            enter = ["nsenter", f"--mount=/proc/self/fd/{node_mounts}"]
            beside = program.Elsewhere(enter, [held, node_mounts])
            original.before_dump()
            try:
                program.dump(original, criu, dump.options(original.pids()), meanwhile, beside)
            finally:
                for link in link_remap.collect(original.pids()):
                    afterwards.callback(Path(link).unlink, missing_ok=True)
            described = state.describe()
            original.note_state()
        _refuse(self._obstacles())  # They ran on after the last look.
        original.watch.lap("dump")
        return described, suspended.pids

    def _restore(self, pids: Sequence[int], described: dict[str, JsonValue]) -> None:
        job, criu = self._job, self._node_config.criu
        assert criu
        dump.amend(self._images, os.path.realpath(self._spec.log))
        with dump.handing_over(self._images, pids) as sockets:
            program.restore_under_init(job, criu, self._fill, sockets)
        job.expect_frozen(restored=True)
        if job.by_inner_pid().keys() != {1, *pids}:
            raise Failed("restore_failed", "CRIU reported success, but the processes are not there")
        # Their user could have changed the original since it was checked, but not the copy.
        _refuse(checks.of_rights(job.own_pids, self._spec.owner))
        self._environment.runtime.restored()
        ProcessState(job, self._environment).restored(described, self._images)
        job.watch.lap("restore")

    def _fill(self) -> None:
        assert self._job.criu_process
        below_criu = processes.family(self._job.criu_process.pid)[2:]  # The first only starts it.
        copies = {processes.inner_pid(pid): pid for pid in below_criu}
        spared = {pid: rseq.areas(self._images, copies[pid]) for pid in self._original.pids()}

        def copy(buffer: memoryview, piece: tuple[memory.Range, int]) -> None:
            old, offset = piece
            new = memory.Range(copies[old.pid], old.pid, old.start, old.size, spared[old.pid])
            old.read(offset, part := buffer[: old.size - offset])
            new.write(offset, part)

        pieces = ((it, at) for it in self._ranges for at in range(0, it.size, chunks.SIZE))
        buffers = (memoryview(mmap.mmap(-1, chunks.SIZE)) for _ in range(threads.CORES))
        threads.share_out(pieces, [partial(copy, each) for each in buffers])
        # Once the copy is its user's, it must hold nothing of a set-id program started meanwhile.
        self._original.check_unchanged()

    def _track_files(self, pids: Sequence[int]) -> None:
        scope = Scope(self._spec, chain(self._node_config.hidden, self._node_config.spared))
        written, warning = earlier_files.find(pids, self._spec, scope)
        self._environment.files.take_over(written, warning)
        self._environment.remark(warning)  # `status` shows it only until the job moves.
        self._environment.watch()
        self._environment.keep()
        self._job.watch.lap("files")

    @contextlib.contextmanager
    def _on_gpu(self, inner_pids: Sequence[int]) -> Iterator[None]:
        """Put the copy on its GPU for the block, and for good unless that raises. It stays still.

        The driver may refuse, so this comes while the original can still go back there instead.
        """
        job, copies = self._job, self._job.by_inner_pid()
        job.cuda.held = pids = [copies[each] for each in inner_pids]
        with job.cuda.only_driver_running():
            processes.send(pids, signal.SIGCONT)
            try:
                job.cuda.resume()
                yield
            except Exception:
                with contextlib.suppress(Failed):  # To kill it on its GPU could hang the host.
                    job.cuda.lock(pids)
                    job.cuda.suspend()
                processes.send(pids, signal.SIGKILL)
                raise
            processes.send(job.stopped.intersection(pids), signal.SIGSTOP)
        job.restored_cuda = bool(pids)


def _refuse(obstacles: Iterable[str]) -> None:
    for obstacle in obstacles:
        raise refusal(obstacle)
