"""All of a pod's files, for one run of its job."""

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.reports import FailureKind
from decamp.executors.files import job_files
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Upload
from decamp.executors.linux import processes
from decamp.executors.pods.container import PodContainer
from decamp.executors.protocol.failures import Failed, printable
from decamp.executors.runtimes import trees
from decamp.executors.runtimes.pod_files import items, packing
from decamp.executors.runtimes.pod_files.mounts import ContainerMounts, failed
from decamp.executors.runtimes.pod_files.persistent import PersistentFiles, as_in_the_pod
from decamp.executors.runtimes.pod_files.unpacking import Rights, Unpacking
from decamp.executors.runtimes.pod_files.view import PodView
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import FileUsage, NodeConfig

log = logging.getLogger(__name__)

_STOP_TIMEOUT = 10.0
_SHORTEST_POLL = 2.0
_REST_PER_POLL = 100
"""The ratio of idle time to measuring time, which bounds the CPU that measuring takes."""


class PodFiles:
    """Call `unpack` for any image, `watch` before the job runs, and `keep` once it has a keeper.

    For a job that is running already, call `take_over` instead. If the pod has persistent volumes,
    these set `job.files`, which a save uses as it does for any job. Only `pack` and `unpack` fail,
    so that a job whose files cannot be saved still runs.
    """

    def __init__(
        self, job: ProcessTree, command: Prepare, node_config: NodeConfig, pod: PodContainer
    ) -> None:
        self._job, self._prepare, self._node_config, self._pod = job, command, node_config, pod
        self._persistent: PersistentFiles | None = None
        self._untracked: Failed | None = None
        """Why the writes to persistent volumes are not tracked."""
        self._saved: set[str] = set()
        self._reporting = threading.Lock()
        self._of_parts = self._of_volumes = self._reported = FileUsage()

    @property
    def as_found(self) -> set[str]:
        """The container's paths of open files that CRIU must reopen although they have changed."""
        return self._persistent.as_found if self._persistent else set()

    def before_dump(self) -> None:
        """Do the slow part of saving the files while the job still runs."""
        if self._persistent:
            self._persistent.prepare_save(self._job.pids())

    def pack(self) -> tuple[list[Callable[[Upload], None]], dict[str, JsonValue]]:
        """Return a `Capture`'s extra trees and layout. This freezes the job."""
        if self._untracked:
            raise self._untracked
        job = self._job
        job.freeze()
        give_up = time.monotonic() + _STOP_TIMEOUT
        while not all(map(processes.is_still, job.pids())) and time.monotonic() < give_up:
            time.sleep(0.001)
        return [self._add], {}

    def unpack(self, store: Store, manifest: Manifest) -> Manifest:
        """Put back what a save took, and return the rest of the image."""
        listed = items.JSON.decode(transfer.read(store, manifest, items.LIST))
        with self._container("restored") as container:
            parts = {each.name: each for each in container.parts(writable=True)}
            if missing := sorted(listed.keys() - parts.keys()):
                raise failed(
                    f"the job has files in {', '.join(missing)}, where this pod has no writable "
                    "root or ephemeral volume; give it the volumes of the pod that was saved",
                    FailureKind.CHANGED,
                )
            if persistent := self._open_volumes():  # First, as it may refuse.
                self._job.cleanup.callback(persistent.withdraw)
                for remark in persistent.put_back(store, manifest):
                    self.remark(remark)
            rights = Rights.of(self._pod.pid)
            work = [Unpacking(parts[name], its, rights) for name, its in listed.items()]
            sinks = {name: sink for each in work for name, sink in each.lay_out().items()}
            transfer.fill(store, manifest, sinks)
            for each in work:
                each.finish()
            if replaced := [path for each in work for path in each.replaced]:
                self.remark(
                    "what a sidecar had written is back as it was saved, since the job may have "
                    f"written or opened it: {', '.join(replaced[:5])}"
                )
        return trees.without(manifest, {items.FOLDER, *job_files.STREAMS})

    def watch(self) -> None:
        """Begin to track what the job writes. CRIU must have ended, and the job not yet run."""
        self._track(earlier=False)

    def keep(self) -> None:
        """Start tracking and measuring, since the job is about to run."""
        if self._persistent:
            self._persistent.start(self._job.init)
        self._job.cleanup.callback((ended := threading.Event()).set)
        threading.Thread(target=self._measure_until, args=[ended], daemon=True).start()

    def take_over(self) -> None:
        """Begin to track a job that has been running with no shim, or with one that has died."""
        # What an earlier shim has recorded under this command's serial must not be overwritten.
        self._prepare = self._prepare.model_copy(update={"image": None})
        self._track(earlier=True)
        self.keep()

    def remark(self, text: str) -> None:
        """Tell the job's owner, through its history, of something that is not as it was."""
        watch = self._job.watch
        watch.remark = "; ".join(filter(None, (watch.remark, printable(text))))

    def measure(self) -> None:
        """Report how much the next save must read, or why it would fail."""
        try:
            with self._container("saved") as container:
                usage = FileUsage(
                    unsaved_bytes=packing.unsaved_bytes(container.parts(), self._saved)
                )
        except Failed as error:
            usage = FileUsage(warnings=(error.failure.message,))
        self._report(of_parts=usage)

    def _track(self, *, earlier: bool) -> None:
        try:
            with _explaining("tracked"):
                if persistent := self._open_volumes():
                    if earlier and (pids := self._job.pids()):
                        persistent.find_earlier(pids)
                    persistent.follow()
        except Failed as error:
            log.error("%s", error)
            self._untracked = error
            self._report(of_volumes=FileUsage(warnings=(error.failure.message,)))

    def _open_volumes(self) -> PersistentFiles | None:
        writable = (it.kind == "persistent" and not it.read_only for it in self._pod.volumes)
        if not self._persistent and any(writable):
            with contextlib.ExitStack() as stack:
                container = ContainerMounts(self._pod, stack)
                if container.persistent():
                    view = PodView(container, lambda usage: self._report(of_volumes=usage))
                    self._job.files = self._persistent = PersistentFiles(
                        self._job.folder, self._prepare, self._node_config, view
                    )
                    view.opened = stack.pop_all()
        return self._persistent

    def _add(self, upload: Upload) -> None:
        pids = self._job.pids()
        mappings = {each for pid in pids for each in processes.mappings(pid)}
        shared = {PurePosixPath(path).name for rights, path in mappings if rights.endswith("s")}
        paths = {path for _, path in mappings}.union(*map(processes.open_files, pids))
        held = {PurePosixPath(path).name for path in paths}
        with self._container("saved") as container:
            self._saved = packing.pack(container.parts(), shared, held, upload)

    def _measure_until(self, ended: threading.Event) -> None:
        pause = 0.0
        while not ended.wait(pause):
            began = time.thread_time()
            self.measure()
            pause = max(_SHORTEST_POLL, _REST_PER_POLL * (time.thread_time() - began))

    def _report(
        self, of_parts: FileUsage | None = None, of_volumes: FileUsage | None = None
    ) -> None:
        with self._reporting, contextlib.suppress(OSError):  # The state folder may be full.
            self._of_parts = of_parts or self._of_parts
            self._of_volumes = of_volumes or self._of_volumes
            both = (self._of_parts, self._of_volumes)
            usage = FileUsage(
                unsaved_bytes=sum(each.unsaved_bytes for each in both),
                warnings=tuple(as_in_the_pod(text) for each in both for text in each.warnings),
            )
            if usage != self._reported:
                self._job.folder.write_file_usage(usage)
                self._reported = usage

    @contextlib.contextmanager
    def _container(self, done: str) -> Iterator[ContainerMounts]:
        with _explaining(done), contextlib.ExitStack() as stack:
            yield ContainerMounts(self._pod, stack)


@contextlib.contextmanager
def _explaining(done: str) -> Iterator[None]:
    try:
        yield
    except RecursionError as error:
        raise failed(f"the pod's files cannot be {done}: folders are nested too deeply") from error
    except OSError as error:
        cause = ": ".join(filter(None, (str(error.filename or ""), error.strerror)))
        if error.errno == errno.ENOSYS:
            cause += "; the node needs Linux 5.12 or later"
        raced = error.errno in (errno.EBUSY, errno.EEXIST, errno.ELOOP, errno.ENOENT, errno.ENOTDIR)
        kind = FailureKind.TRANSIENT if raced else FailureKind.NODE
        raise failed(f"the pod's files cannot be {done}: {cause}", kind) from error
