"""Runs one save, up to a manifest whose chunks are all durable but which is not committed."""

import contextlib
import ctypes
import mmap
import os
import time
from collections.abc import Callable, Sequence

from decamp.events.commands import Save
from decamp.events.manifest import Manifest
from decamp.events.model import Origin
from decamp.events.reports import FailureKind
from decamp.executors.images import chunks, threads
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Source, Upload
from decamp.executors.linux import inventory
from decamp.executors.methods.method import Capture, Method
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.hooks import Hooks

_LOOK_EVERY = 0.05


class _Overtaken(Exception):
    """The save has been made final, and the job has run on since it was captured."""


class Saving:
    """One save. A checkpoint resumes the job as early as it can, and is uploaded while it runs.

    A final save and a gang's keep the job stopped throughout.
    """

    def __init__(
        self, job: ProcessTree, command: Save, method: Method, hooks: Hooks, origin: Origin
    ) -> None:
        self._job = job
        self._command = command
        self._method = method
        self._hooks = hooks
        self._origin = origin
        self._ranges: list[_Copy] = []
        self._files: list[_Copy] = []
        self._released = False
        self._lost: Exception | None = None
        self._looked = 0.0

    def run(self, store: Store) -> Manifest:
        """Save the job and return the manifest. Unless it is final, call `release` afterwards."""
        command, member = self._command, self._command.member
        with Upload(store, member.job, command.serial, member.rank, command.base) as upload:
            try:
                capture = self._attempt(upload)
            except _Overtaken:
                self._job.watch.lap("overtaken")
                self._job.folder.discard_spool()
                upload.start_over()
                capture = self._attempt(upload)
            streams = upload.finish()
        self._job.check_not_called_off()
        with self._job.lock:  # A stop holds this lock, and deletes files that we may have missed.
            if final := not self._released and self._wants_final():
                self._job.freeze()
        return Manifest(
            job=member.job,
            checkpoint=command.serial,
            rank=member.rank,
            method=command.method,
            final=final,
            created=time.time(),
            origin=self._origin.model_copy(update={"gpu_bytes": capture.gpu_bytes}),
            streams=streams,
            layout=capture.layout,
        )

    def release(self) -> None:
        """Resume the job, unless it is running already. If this fails, the job is lost."""
        self._job.folder.discard_spool()
        self._let_go()
        if self._lost:
            raise self._lost

    def _attempt(self, upload: Upload) -> Capture:
        job = self._job

        def take(memory: Sequence[Source], dumping: Callable[[], None]) -> bool:
            def check() -> None:
                dumping()
                self._check_still_wanted()

            if copied := self._may_copy(memory):
                self._ranges.extend(copies := _allot(memory))
                _make(copies)
            else:
                upload.add_ranges(memory, check)
            return copied

        def take_files(files: Sequence[Source]) -> None:
            if capture.spool and self._may_copy(files):
                self._files += (copies := _allot(files))
                _make(copies)
            else:
                upload.add_files(files, self._check_still_wanted)

        job.check_not_called_off()
        self._released = job.let_go = False
        if not job.signals.saved_and_exited:
            job.check_lease()
            self._hooks.pre_stop(final=self._wants_final())
        try:
            capture = self._method.capture(take)
            if self._wants_final():
                job.freeze()
            upload.add_folder(capture.folder, self._check_still_wanted)
            for add in capture.trees:
                add(upload)
            if job.files:
                job.files.capture(capture.pids, upload, take_files)
            if capture.spool:
                if not self._keeps_still():
                    self._let_go()
                    job.let_go = not self._lost
                upload.add_ranges(self._ranges, self._check_still_wanted)
                upload.add_files(self._files, self._check_still_wanted)
                upload.add_folder(capture.spool, self._check_still_wanted)
            job.watch.lap("behind" if self._released else "files")
        finally:
            for copies in (self._ranges, self._files):
                while copies:
                    copies.pop().discard()
        return capture

    def _may_copy(self, sources: Sequence[Source]) -> bool:
        """Whether to copy, given room for the copy, an in-memory store and the job's growth."""
        needed = 3 * sum(source.size for source in sources)
        return not self._keeps_still() and needed <= inventory.host_free(os.getpid())

    def _let_go(self) -> None:
        if not self._released:
            self._released = True
            try:
                self._method.release()
            except Exception as error:
                self._lost = error  # Keep saving: the image is all that is left.
            self._job.watch.lap("resume")
            if not self._lost:
                self._hooks.post_ready()

    def _check_still_wanted(self) -> None:
        """Raise if the rest of the upload would be wasted. Call it between chunks."""
        if time.monotonic() < self._looked + _LOOK_EVERY:
            return
        self._looked = time.monotonic()
        self._job.check_not_called_off()
        if self._released and not self._lost:
            # Were the node to go before this is reported, the job would be run a second time.
            if (code := self._job.exit_code()) == 0:
                raise Failed(
                    "job_exited", "the job finished during the upload", FailureKind.TRANSIENT
                )
            # A job that has crashed, or is frozen for want of a lease, cannot be captured again.
            if code is None and not self._job.lapsed and self._wants_final():
                raise _Overtaken

    def _keeps_still(self) -> bool:
        return self._command.hold is not None or self._wants_final()

    def _wants_final(self) -> bool:
        return self._job.folder.wants_final(self._command)


class _Copy:
    """An in-memory copy of a `Source`, so that the job can resume during the upload."""

    def __init__(self, original: Source, block: mmap.mmap, start: int) -> None:
        self.name, self.size = original.name, original.size
        self._original = original
        self._block, self._start = block, start
        self._memory = memoryview(block)[start : start + self.size]

    def make(self, offset: int) -> None:
        self._original.read(offset, self._memory[offset : offset + chunks.SIZE])

    def read(self, offset: int, into: memoryview) -> None:
        # Unlike an assignment, this lets other threads run.
        to, start = (ctypes.c_char.from_buffer(each) for each in (into, self._memory[offset:]))
        ctypes.memmove(ctypes.byref(to), ctypes.byref(start), len(into))

    def discard(self) -> None:
        """Free the copy's pages now, since after an error the traceback keeps this object alive."""
        self._block.madvise(mmap.MADV_DONTNEED, self._start, self.size)


def _allot(sources: Sequence[Source]) -> list[_Copy]:
    if not sources:
        return []
    pages = [source.size // mmap.PAGESIZE + 1 for source in sources]
    memory = mmap.mmap(-1, sum(pages) * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTFORK)
    with contextlib.suppress(OSError):  # The kernel may have no huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    copies, start = [], 0
    for source, count in zip(sources, pages, strict=True):
        copies.append(_Copy(source, memory, start))
        start += count * mmap.PAGESIZE
    return copies


def _make(copies: Sequence[_Copy]) -> None:
    pieces = ((copy, offset) for copy in copies for offset in range(0, copy.size, chunks.SIZE))
    threads.share_out(pieces, [lambda piece: _Copy.make(*piece)] * threads.CORES)
