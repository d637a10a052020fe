"""The `criu` method in a pod.

CRIU shares all of the container's namespaces, so an image holds no mounts, addresses or names.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

from decamp.events.commands import Prepare
from decamp.events.kubernetes import names
from decamp.events.manifest import Manifest
from decamp.events.values import Model
from decamp.executors.images.store import Store
from decamp.executors.isolation import symlinks
from decamp.executors.linux import cgroup, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import copy_descriptor
from decamp.executors.methods.criu import pod_paths, program, protobuf
from decamp.executors.methods.criu.method import Criu, Layout
from decamp.executors.methods.criu.open_files import PodOpenFiles
from decamp.executors.methods.method import Capture, Take
from decamp.executors.pods import pids, strays
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import access_check, pod_tree
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig

PLUGIN = Path(pids.__file__).with_name("libcriu_plugin.abi3.so")


class _Layout(Model):
    streams: dict[int, str]
    """The container's standard streams that are pipes, by CRIU's names for them."""
    maps_launcher: bool
    """Whether the keeper could not copy itself to memory, and so needs the very same file."""


class PodCriu(Criu):
    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        super().__init__(job, command, node_config)
        self._pod = pod_tree.in_pod(job)
        self._files = PodOpenFiles(job, command, node_config, self._environment)

    def capture(self, take: Take) -> Capture:
        job = self._pod
        _check_plugin()
        unsaved = strays.warnings(job.init, processes.stats())
        streams = pod_tree.standard_streams(job)
        layout = _Layout(
            streams={fd: it for fd, it in streams.items() if it.startswith("pipe:")},
            maps_launcher=any(
                it == str(names.LAUNCHER) for _, it in processes.mappings(job.init or 0)
            ),
        )
        capture = super().capture(take)
        self._environment.remark("".join(unsaved))
        capture.layout.update(layout.model_dump(mode="json"))
        return capture

    @contextlib.contextmanager
    def _dumping(self) -> Iterator[program.Elsewhere | None]:
        """CRIU outlasts a shim that is killed, and the next one waits for its lock."""
        job = self._pod
        with opened(job.folder.dumping, os.O_RDWR | os.O_CREAT) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            launcher = [*pids.ENTER, str(job.launcher.pid), "--"]
            yield program.Elsewhere(launcher, [lock], processes.inner_pid(job.init or 0), PLUGIN)

    def load(self, store: Store, manifest: Manifest) -> None:
        _check_plugin()
        if not symlinks.kernel_can():
            message = "this kernel cannot keep CRIU from following a pod's links; use Linux 5.14"
            raise Failed("kernel_too_old", f"{message} or newer")
        super().load(store, manifest)

    def _make_processes(self, store: Store, manifest: Manifest, layout: Layout) -> Sequence[str]:
        job, images = self._pod, self._pod.folder.data / program.IMAGES
        assert self._node_config.criu
        own = _Layout.model_validate(manifest.layout)
        keeper = protobuf.read_all(images / "pstree.img")[0].pid
        changed = set(job.pod_files.as_found if job.pod_files else ())
        changed |= set() if own.maps_launcher else {str(names.LAUNCHER)}
        renewed = pod_paths.renew(images, job.container, changed)
        pod_paths.resolve_sockets(images, job.root, self._spec.owner)
        pids.reserve(job.launcher.pid, _pids_in(images))
        # From the start it is in the container's cgroups, which are charged for the job's memory.
        launcher = [*pids.ENTER, str(job.launcher.pid), *map(str, cgroup.of(job.launcher.pid))]
        launcher += ["--", "env", f"LD_PRELOAD={PLUGIN}", f"DECAMP_KEEPER={keeper}"]

        def fill() -> None:
            job.note_keeper(keeper, os.getpid())
            self._fill(store, manifest)

        with contextlib.ExitStack() as stack:
            stack.enter_context(self._files.provided(manifest))
            stack.enter_context(self._processes.provided(manifest, self._spec.owner))
            streams = self._open_streams(own.streams, stack)
            inside = program.Elsewhere(launcher, plugin=PLUGIN)
            without_links = partial(symlinks.not_followed_by, job.launcher.pid)
            program.restore_elsewhere(
                job, self._node_config.criu, fill, streams, inside, without_links
            )
        # Not sooner: until CRIU has ended, the processes also hold files of its own.
        owner = self._spec.owner
        if forbidden := access_check.forbidden(job.pids(), owner, container=job.root):
            message = f"in this pod, user {owner.uid} may not open what the job had open"
            raise Failed("paths_redirected", f"{message}: {', '.join(forbidden[:5])}")
        job.launcher.adopt(keeper)
        return renewed

    def _open_streams(self, was: Mapping[int, str], stack: contextlib.ExitStack) -> dict[str, int]:
        streams = {}
        for fd, name in was.items():
            streams[name] = copy_descriptor(self._pod.launcher.pid, fd)
            stack.callback(os.close, streams[name])
        return streams


def _pids_in(images: Path) -> set[int]:
    """List the threads, and the sessions and groups, for whose ended leaders CRIU makes helpers."""
    tree = protobuf.read_all(images / "pstree.img")
    threads = {int(core.stem.removeprefix("core-")) for core in images.glob("core-*.img")}
    return threads.union(*((each.pgid, each.sid) for each in tree))


def _check_plugin() -> None:
    if not PLUGIN.exists():
        message = "decamp was installed without its plugin for CRIU; install a C compiler"
        raise Failed("no_criu", f"{message}, and then decamp again")
