"""What the shim asks of each way of saving a job."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import JsonValue

from decamp.events.commands import Prepare
from decamp.events.manifest import Manifest
from decamp.events.model import Owner
from decamp.executors.images.store import Store
from decamp.executors.images.transfer import Source, Upload
from decamp.executors.linux import privileges
from decamp.executors.runtimes.environment import Environment
from decamp.executors.runtimes.pod_environment import PodEnvironment
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import MemberFolder, NodeConfig


class Take(Protocol):
    """Takes memory that is readable only during the call. Both methods may run at once."""

    def memory(self, ranges: Sequence[Source], check: Callable[[], None]) -> None:
        """`check` raises if the dump fails."""

    def blocks(self, blocks: Sequence[Source], buffers: Sequence[memoryview]) -> None:
        """The blocks are read fastest into `buffers`."""


@dataclass(frozen=True)
class Capture:
    """A job's captured state, apart from the memory that was passed to `Take`."""

    folder: Path
    """The folder to upload, which stays unchanged until `release`."""
    spool: Path | None = None
    """A folder of more files that the job cannot reach, so it may resume before their upload."""
    gpu_bytes: int = 0
    layout: dict[str, JsonValue] = field(default_factory=dict)
    trees: Sequence[Callable[[Upload], None]] = ()
    """Functions that each upload a folder of the job's, which stays unchanged until `release`."""
    pids: Sequence[int] = ()
    """The captured processes, whose open files the image must hold too."""
    taking: AbstractContextManager[object] = field(default_factory=nullcontext)
    """Leaving it waits for memory that is still being taken, as must be done before `release`."""
    staged_bytes: int = 0
    """The GPU memory that the driver has moved into the processes, where a restore puts it too."""


class Method(ABC):
    """One save, or one start. Every step raises `Failed` or `ImageError`."""

    def __init__(self, job: ProcessTree, command: Prepare, node_config: NodeConfig) -> None:
        self._job = job
        self._prepare = command
        """The command that began this run."""
        self._spec = command.spec
        self._node_config = node_config
        kind = PodEnvironment if command.pod else Environment
        self._environment = kind(job, command, node_config)

    @abstractmethod
    def capture(self, take: Take) -> Capture: ...

    @abstractmethod
    def release(self) -> None:
        """Resume the job, however far `capture` got. If this fails, the job is lost."""

    @abstractmethod
    def load(self, store: Store, manifest: Manifest) -> None:
        """Restore as much of the image as is possible without letting the job run."""

    @abstractmethod
    def activate(self) -> None: ...


def make_handshake_folders(folder: MemberFolder, owner: Owner) -> None:
    folder.data.mkdir(mode=0o700, exist_ok=True)
    for path in (folder.handshake, folder.save_dir):
        if not path.is_symlink():
            path.mkdir(mode=0o700, exist_ok=True)
        if privileges.may_change_user():
            os.lchown(path, owner.uid, owner.gid)
