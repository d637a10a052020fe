"""What the methods ask of the place that a job runs in, and the usual one: the host itself."""

import os
from abc import ABC, abstractmethod
from pathlib import Path

from decamp.events.model import JobSpec
from decamp.executors.isolation import launch, sandbox
from decamp.executors.linux import as_user
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes import access_check
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import NodeConfig


class Runtime(ABC):
    """Where a job runs. Each start and each save makes a new one, on the shim's main thread."""

    def __init__(self, job: ProcessTree, spec: JobSpec, node_config: NodeConfig) -> None:
        self._job = job
        self._spec = spec
        self._node_config = node_config

    def unpack(self, folder: Path) -> None:  # noqa: B027
        """Read what `pack` wrote. This comes before `build`, and the folder is then removed."""

    @abstractmethod
    def build(self) -> None:
        """Make the job's root at `sandbox.ROOT`, with an empty /dev/shm of its own."""

    def show(self, path: str, folder: int) -> None:
        """Make this open folder appear at `path` for the job. This comes after `build`."""
        raise Failed("bad_directory", f"a job that runs here cannot declare {path} as a directory")

    @abstractmethod
    def launch(self, env: dict[str, str]) -> int:
        """Start the job in the calling thread's network. Return its main process's own pid."""

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that a job has here unless it sets them itself."""
        return {}

    def changed_files(self) -> list[str]:
        """List the runtime's own files that differ from the image's. This comes after `build`."""
        return []

    def restored(self) -> None:  # noqa: B027
        """Check and set up the processes that CRIU has made, before their memory is filled."""

    def pack(self, into: Path) -> None:  # noqa: B027
        """Write the runtime's own state into this empty folder. The job is frozen."""


class OnHost(Runtime):
    """Runs a job on the host's files, in the sandbox if possible, or else as plain processes."""

    def build(self) -> None:
        folder = self._job.folder
        if self._node_config.sandboxed:
            log = Path(os.path.realpath(self._spec.log))
            sandbox.build(folder.handshake, self._node_config.hidden, log, self._job.shm_inodes)
        else:
            for path in (folder.path, folder.data):
                path.chmod(0o711)

    def show(self, path: str, folder: int) -> None:
        with as_user.of(self._spec.owner):  # A file server may let root see less.
            if os.path.samestat(os.fstat(folder), Path(path).stat()):
                return
        if not self._node_config.sandboxed:
            message = f"a replica needs a {path} of its own; run the executor as root"
            raise Failed("bad_directory", message)
        spec, log = self._spec, Path(self._spec.log).resolve()
        sandbox.bind(folder, path, spec.owner)
        if log.is_relative_to(Path(path).resolve()):  # It stays where its owner looks for it.
            sandbox.open_log(spec, confined=True).close()
            with sandbox.open_log(spec) as file:
                sandbox.bind(file.fileno(), spec.log, spec.owner)

    def restored(self) -> None:
        # The init has mapped our own interpreter, which may be out of the owner's reach.
        if forbidden := access_check.forbidden_on_host(
            self._job.pids()[1:], owner := self._spec.owner
        ):
            message = f"on this node, user {owner.uid} may not open what the job had open"
            raise Failed("paths_redirected", f"{message}: {', '.join(forbidden[:5])}")

    def launch(self, env: dict[str, str]) -> int:
        root = sandbox.ROOT if self._node_config.sandboxed else None
        descriptors = self._node_config.descriptors
        return launch.launch(self._spec, env, root, self._job.folder.init, descriptors)
