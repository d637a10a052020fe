"""A member's folder, through which the agent and the shim talk.

Either may be killed at any instant, so every message is a file that is replaced atomically. The
agent writes commands and the shim writes the status. Two FIFOs only wake the other side.
"""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import ValidationError

from decamp.events.commands import COMMANDS, MemberCommand, Save
from decamp.events.model import Host, MemberId
from decamp.events.reports import Phase
from decamp.events.values import Model
from decamp.executors.images.store import Access
from decamp.executors.protocol.failures import ExecutorError
from decamp.executors.protocol.member import MemberStatus

VERSION = 1

M = TypeVar("M", bound=Model)


class NodeConfig(Model):
    """What shims need to know of their node. They read it anew for each command."""

    v: Literal[1] = 1
    store: str
    access: Access = Access()
    host: Host
    criu: str | None
    """The path of the `criu` program."""
    sandboxed: bool
    hidden: tuple[Path, ...]
    spared: tuple[Path, ...] = ()
    """Files that a job may see, but that are never saved with its directories or replaced."""
    bridge: str | None = None
    address: str = ""
    allocated: bool = False
    """Whether an outside scheduler gave the node to its job, and tracks the job's processes."""
    descriptors: tuple[int, ...] = ()
    """Open descriptors that a job inherits when it starts anew, such as an MPI launcher's."""
    gpu_library: bool = False
    """Whether new jobs are given the library for GPU memory, which has passed a self-test here."""
    drill: bool = False
    """Whether a restore here is a drill, which is never activated and touches no GPU or bridge."""


class FileUsage(Model):
    """What a shim knows of its job's files, for heartbeats."""

    v: Literal[1] = 1
    unsaved_bytes: int = 0
    warnings: tuple[str, ...] = ()


class MemberFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.record = path / "record.json"
        self.commit_intent = path / "pledge.json"
        self.commands = path / "orders"
        self.spec = path / "spec.json"
        """The job's spec, kept while the member lives for an engine that has lost its journal."""
        self.offline_save = path / "last-resort.json"
        """The `Save` of an offline save, kept apart from the engine's sequence of commands."""
        self.gang_save = path / "gang-save.json"
        """The same for a gang, in a file that shims which cannot hold such a save do not read."""
        self.renewed = path / "renewed"
        """The uptime from which the engine's last renewal of the lease counts."""
        self.lease_ends = path / "lease-ends"
        """The uptime at which the lease runs out, as of the store's last answer."""
        self.file_usage = path / "file-usage.json"
        self.listening = path / "listening.json"
        """The addresses on which the agent last saw the job listen at its port."""
        self.lock = path / "lock"
        self.log = path / "shim.log"
        self.shim_fifo = path / "bell"
        """Wakes the shim after each command."""
        self.agent_fifo = path / "news"
        """Wakes the agent after each status. A shim holds it open for as long as it lives."""
        self.init = path / "init.stat"
        """A copy of /proc/PID/stat, made before the job can run."""
        self.adoption = path / "adoption.json"
        """The processes that are being adopted, for as long as they may be stopped."""
        self.dumping = path / "dumping"
        """CRIU holds a lock on it while it dumps those processes, or a pod's."""
        self.data = path / "data"
        """An image's files: the handshake folder, and for a restore CRIU's too."""
        self.spool = path / "spool"
        """CRIU's files on their way to the store."""
        self.container = path / "container"
        """A container's writable layer."""
        self.pod = path / "pod.json"
        """The `PodContainer` of a member that runs in a pod."""
        self.restoring = path / "restoring"
        """It exists from the start of a restore in a pod, whose files may then be the image's."""
        self.run = path / "run.json"
        """What a later shim needs in order to take over a pod's job."""
        self.memory_limit = path / "memory-limit.json"
        """A pod's own memory limits, while they are raised."""
        self.handshake = self.data / "handshake"
        self.save_dir = self.handshake / "save"
        self.saved = self.handshake / "saved"
        self.asked = self.handshake / "asked"
        self.adapters = self.handshake / "adapters"
        self.peers = self.handshake / "peers"

    @property
    def member(self) -> MemberId:
        job, epoch, rank = self.path.name.split("-")
        return MemberId(job=job, epoch=int(epoch), rank=int(rank))

    def create(self) -> None:
        for folder in (self.path, self.commands):
            folder.mkdir(mode=0o700, exist_ok=True)
        for fifo in (self.shim_fifo, self.agent_fifo):
            with contextlib.suppress(FileExistsError):
                os.mkfifo(fifo, 0o600)

    def read_node_config(self) -> NodeConfig:
        path = node_config_file(self.path.parent.parent)
        return parse(NodeConfig, path.read_bytes(), path)

    def read_record(self) -> MemberStatus:
        return self.parse_record(self.record.read_bytes())

    def parse_record(self, data: bytes) -> MemberStatus:
        try:
            return parse(MemberStatus, data, self.record)
        except ValueError:  # A power cut truncated it, and also killed the processes.
            return MemberStatus(phase=Phase.RUNNING, boot_id="unknown")

    def read_file_usage(self) -> FileUsage:
        with contextlib.suppress(OSError, ValueError):
            return FileUsage.model_validate_json(self.file_usage.read_bytes())
        return FileUsage()

    def write_file_usage(self, usage: FileUsage) -> None:
        with contextlib.suppress(OSError):  # The state folder may be full.
            replace(self.file_usage, usage.model_dump_json().encode())

    def command_file(self, serial: int) -> Path:
        return self.commands / f"{serial}.json"

    def read_commands(self) -> list[MemberCommand]:
        """Read the member's pending commands, in order of serial."""
        commands = []
        for path in self.commands.glob("*.json"):
            with contextlib.suppress(FileNotFoundError, ValidationError):
                if isinstance(command := COMMANDS.validate_json(path.read_bytes()), MemberCommand):
                    commands.append(command)
        return sorted(commands, key=lambda command: command.serial)

    def wants_final(self, save: Save) -> bool:
        """Whether a save is final, or was made so by a replacement command or an offline save."""
        return (
            save.final
            or self.offline_save.exists()
            or any(
                isinstance(command, Save) and command.serial == save.serial and command.final
                for command in self.read_commands()
            )
        )

    def discard_spool(self) -> None:
        discard(self.spool)

    def discard_data(self) -> None:
        for path in (self.spool, self.data, self.container):
            discard(path)


def node_config_file(state_dir: Path) -> Path:
    return state_dir / "site.json"


def offline_saves_file(state_dir: Path) -> Path:
    return state_dir / "standing.json"


def member_folders(state_dir: Path) -> list[MemberFolder]:
    return [MemberFolder(path) for path in sorted(state_dir.glob("members/*-*-*"))]


def parse(model: type[M], data: bytes, path: Path) -> M:
    """Parse a state file. Raise ValueError if it is damaged, and ExecutorError if it is newer."""
    fields = json.loads(data)
    version = fields.get("v") if isinstance(fields, dict) else None
    if isinstance(version, int) and version > VERSION:
        raise ExecutorError(
            f"{path} has version {version}, and this decamp reads up to version {VERSION}; "
            "upgrade decamp on this node"
        )
    return model.model_validate(fields)


def read_uptime(path: Path) -> float:
    try:
        return float(path.read_text())
    except (OSError, ValueError):
        return 0.0


def private(path: str, flags: int) -> int:
    """An opener for files that only we may read."""
    return os.open(path, flags, 0o600)


def replace(path: Path, data: bytes) -> None:
    draft = path.with_suffix(".draft")
    with open(draft, "wb", opener=private) as file:
        file.write(data)
    draft.replace(path)


def discard(folder: Path) -> None:
    """Remove as much of a folder as possible, even one nested deeper than Python can recurse."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        if folder.is_dir():
            subprocess.run(["/bin/rm", "-rf", "--", folder], stderr=subprocess.DEVNULL)


def notify(fifo: Path) -> None:
    """Wake the reader of a FIFO. If there is none, or it is already full, that is no error."""
    with contextlib.suppress(OSError):
        descriptor = os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        try:
            os.write(descriptor, b"!")
        finally:
            os.close(descriptor)
