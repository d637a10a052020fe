"""Reads a piece of a job's log from its file or from an image. Any read may hang.

The executor is root and the owner chooses the path, so a file is read only if the job could have
read it and written it itself.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from decamp.events.logs import PIECE, LogPiece, ReadLog
from decamp.events.manifest import Chunk, Manifest, Stream, hash_of
from decamp.events.model import Image, NodeInfo
from decamp.executors.images import ImageError, transfer
from decamp.executors.images.directory import NETWORKED
from decamp.executors.images.store import Store, open_store
from decamp.executors.linux import as_user, mount_table
from decamp.executors.linux.descriptors import opened
from decamp.executors.linux.libc import inode_and_birth
from decamp.executors.state.member_dir import NodeConfig

STREAM = ".decamp-log"
_KERNEL = (Path("/proc"), Path("/sys"))
_IMAGES_REMEMBERED = 8


class _Refused(Exception):
    def __init__(self, piece: LogPiece) -> None:
        self.piece = piece


class LogReader:
    def __init__(self, info: NodeInfo, node_config: NodeConfig) -> None:
        self._info = info
        self._node_config = node_config
        self._images: dict[str, _ImageLog] = {}

    def read(self, command: ReadLog) -> LogPiece:
        try:
            if command.image and (piece := self._from_image(command.image, command.offset)):
                return piece
            return self._from_file(command)
        except _Refused as refusal:
            return refusal.piece
        except ImageError as error:
            return LogPiece(error=f"{command.node} cannot read its checkpoint: {error}")
        except OSError as error:
            cause = f"user {command.owner.uid} cannot read {command.path} on {command.node}"
            return LogPiece(error=f"{cause}: {error.strerror}")

    def _from_image(self, image: Image, offset: int) -> LogPiece | None:
        if (log := self._images.get(image.digest)) is None:
            log = _ImageLog(self._node_config, image)
            recent = [*self._images.items(), (image.digest, log)][-_IMAGES_REMEMBERED:]
            self._images = dict(recent)  # Replaced whole, since other threads read it.
        return log.read(offset)

    def _from_file(self, command: ReadLog) -> LogPiece:
        info, owner = self._info, command.owner
        if info.uid not in (0, owner.uid) or not (owner.uid or info.allow_root):
            return LogPiece(error=f"{info.name} does not act for user {owner.uid}")
        with as_user.of(owner):
            path = Path(os.path.realpath(command.path))
            on_network = mount_table.kind_of(path.parent).startswith(NETWORKED)
        if not (command.ran_here or on_network):
            return LogPiece(error="no checkpoint within reach holds it")
        if any(map(path.is_relative_to, (*self._node_config.hidden, *_KERNEL))):
            raise _forbidden(f"{command.path} leads to a file that {info.name} hides from jobs")
        with as_user.of(owner), _open(command, path) as file:
            status = os.fstat(file)
            data = os.pread(
                file, max(min(PIECE, status.st_size - command.offset), 0), command.offset
            )
            created = _creation_time(file) or f"{info.boot_id}:{status.st_dev}"
        if command.other_user:
            self._check_other_user(command, path, status)
        return LogPiece(
            data=data,
            size=status.st_size,
            found_in="network" if on_network else "disk",
            file_id=f"{status.st_ino}:{'network' if on_network else created}",
        )

    def _check_other_user(self, command: ReadLog, path: Path, status: os.stat_result) -> None:
        """Raise unless the requester may read the log. A non-root executor checks its mode."""
        with as_user.of(command.other_user):
            readable = os.access(path, os.R_OK, effective_ids=True)
        if not readable or (self._info.uid and not status.st_mode & stat.S_IROTH):
            raise _forbidden(
                f"{command.path} belongs to user {command.owner.uid}, who does not let you read "
                "it; ask that user or an administrator"
            )


@contextlib.contextmanager
def _open(command: ReadLog, path: Path) -> Iterator[int]:
    """Open a log after checking its type, since opening a device or FIFO has side effects."""
    with opened(path, os.O_PATH | os.O_NOFOLLOW) as handle:
        link, status = Path(f"/proc/self/fd/{handle}"), os.fstat(handle)
        if link.readlink() != path:  # A folder was swapped for a link after the path was checked.
            raise OSError(0, "it was replaced while it was being opened")
        if not stat.S_ISREG(status.st_mode):
            message = f"it writes to {command.path}, which keeps nothing to read"
            raise _Refused(LogPiece(error=message, refusal="no_log"))
        owner = command.owner.uid
        if status.st_uid != owner and not os.access(link, os.W_OK, effective_ids=True):
            raise _forbidden(f"{command.path} is not its log, since user {owner} cannot write it")
        with opened(link, os.O_RDONLY | os.O_NONBLOCK) as file:
            yield file


def _creation_time(file: int) -> str:
    """Return a file's birth time, or "". Inode numbers alone repeat across cloned machines."""
    found = inode_and_birth("", file)
    return "{}.{:09}".format(*divmod(found[1], 10**9)) if found else ""


def _forbidden(message: str) -> _Refused:
    return _Refused(LogPiece(error=message, refusal="forbidden"))


class _ImageLog:
    """Reads the log in one image. It caches the last chunk, which holds several pieces."""

    def __init__(self, node_config: NodeConfig, image: Image) -> None:
        self._node_config = node_config
        self._store_id = image.origin.host.store
        manifest = transfer.read_manifest(self._open_store(), image)
        self._stream = next((each for each in manifest.streams if each.name == STREAM), None)
        self._manifest = manifest.model_copy(update={"streams": (), "files": (), "layout": {}})
        self._fetched: tuple[Chunk, bytearray] | None = None

    def read(self, offset: int) -> LogPiece | None:
        """Return the piece at `offset`, or None if the image holds no log."""
        if (stream := self._stream) is None:
            return None
        data, start = bytearray(), 0
        for chunk in stream.chunks:
            if start < offset + PIECE and offset < start + chunk.size:
                data += self._fetch(chunk)[max(offset - start, 0) : offset + PIECE - start]
            start += chunk.size
        content = hash_of(" ".join(str(chunk.hash) for chunk in stream.chunks).encode())
        return LogPiece(data=bytes(data), size=stream.size, found_in="image", file_id=content)

    def _fetch(self, chunk: Chunk) -> bytearray:
        if self._fetched is None or self._fetched[0] is not chunk:
            sink = _Buffer(chunk.size)
            transfer.fill(self._open_store(), self._manifest_of(chunk), {STREAM: sink})
            self._fetched = chunk, sink.data
        return self._fetched[1]

    def _manifest_of(self, chunk: Chunk) -> Manifest:
        stream = Stream(name=STREAM, chunks=(chunk,))
        return self._manifest.model_copy(update={"streams": (stream,)})

    def _open_store(self) -> Store:
        # Chunks that were fetched ahead are left for the restore that needs them.
        access = self._node_config.access.model_copy(update={"cache": None})
        return open_store(self._node_config.store, access, expect=self._store_id)


class _Buffer:
    def __init__(self, size: int) -> None:
        self.data = bytearray(size)

    def write(self, offset: int, data: memoryview) -> None:
        self.data[offset : offset + len(data)] = data

    def zero(self, offset: int, size: int) -> None:
        pass
