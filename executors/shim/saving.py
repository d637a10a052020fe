"""Runs one save, up to a manifest whose chunks are all durable but which is not committed."""

import contextlib
import time
from functools import partial

from decamp.events.commands import Save
from decamp.events.manifest import Manifest
from decamp.events.model import Origin
from decamp.events.reports import FailureKind
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.isolation import sandbox
from decamp.executors.linux import footprint
from decamp.executors.methods.method import Capture, Method
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.hooks import Hooks
from decamp.executors.shim.taking import Taker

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
        self._released = False
        self._lost: Exception | None = None
        self._looked = 0.0
        self._memory = 0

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
        sizes = {"gpu_bytes": capture.gpu_bytes, "memory": self._memory + capture.staged_bytes}
        return Manifest(
            job=member.job,
            checkpoint=command.serial,
            number=command.number,
            rank=member.rank,
            method=command.method,
            final=final,
            created=time.time(),
            origin=self._origin.model_copy(update=sizes),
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
        take = Taker(upload, job.watch, self._keeps_still, self._check_still_wanted)
        job.check_not_called_off()
        self._released = job.let_go = False
        if not job.signals.saved_and_exited:
            job.check_lease()
            self._hooks.pre_stop(final=self._wants_final())
            # After the hook, which may free much, and while the job runs, since it takes a while.
            self._memory = footprint.measure(job.pids(), sandbox.SHM)
        with contextlib.closing(take):
            capture = self._method.capture(take)
            with capture.taking:
                if self._wants_final():
                    job.freeze()
                upload.add_folder(capture.folder, self._check_still_wanted)
                for add in capture.trees:
                    add(upload)
                if job.files:
                    take_files = partial(take.files, may_copy=bool(capture.spool))
                    job.files.capture(capture.pids, upload, take_files)
            if capture.spool:
                if not self._keeps_still():
                    self._let_go()
                    job.let_go = not self._lost
                take.upload_copies()
                upload.add_folder(capture.spool, self._check_still_wanted)
            job.watch.lap("behind" if self._released else "files")
        return capture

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
