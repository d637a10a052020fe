"""An executor's state folder: who it is, which commands it has seen, and its members' folders."""

import contextlib
import fcntl
import os
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Literal

import aiofiles
import aiofiles.os
from anyio import to_thread

from decamp.events.model import MemberId
from decamp.events.values import Model
from decamp.executors.protocol.command_log import CommandLog
from decamp.executors.protocol.failures import ExecutorError
from decamp.executors.state.member_dir import MemberFolder, parse, private
from decamp.executors.state.reserve import FOR_A_RECORD, Reserve


class _Identity(Model):
    v: Literal[1] = 1
    state_id: str
    node: str


class StateDir:
    def __init__(self, path: Path, state_id: str, command_log: CommandLog) -> None:
        self.path = path
        self.id = state_id
        self.command_log = command_log
        self.reserve = Reserve(path)

    def folder(self, member: MemberId) -> MemberFolder:
        return MemberFolder(self.path / "members" / str(member))

    async def save_command_log(self) -> None:
        await write(self.path / "ledger.json", self.command_log.dump(), durable=True)


async def read(path: Path) -> bytes | None:
    try:
        async with aiofiles.open(path, "rb") as file:
            return await file.read()
    except FileNotFoundError:
        return None


async def write(path: Path, text: str, *, durable: bool = False) -> None:
    """Write a file atomically. Only a `durable` write is sure to survive a power failure."""
    draft = path.with_suffix(".draft")
    async with aiofiles.open(draft, "wb", opener=private) as file:
        await file.write(text.encode())
        if durable:
            await file.flush()
            await to_thread.run_sync(os.fsync, file.fileno())
    await aiofiles.os.replace(draft, path)


@contextlib.asynccontextmanager
async def open_state(path: Path, node: str) -> AsyncIterator[StateDir]:
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(os.close, await to_thread.run_sync(_claim, path))
            identity = await _identify(path / "identity.json", node)
            dumped = await read(path / "ledger.json")
            command_log = CommandLog.load(dumped) if dumped else CommandLog()
        except OSError as error:
            raise ExecutorError(
                f"cannot use {path} for the executor's state: {error.strerror}; "
                "give --state-dir a local folder that this user can write"
            ) from None
        except ValueError as error:
            raise ExecutorError(f"cannot read the executor's state in {path}: {error}") from None
        state = StateDir(path, identity.state_id, command_log)
        await state.reserve.give_up(FOR_A_RECORD)  # Or a full disk would keep it from starting.
        yield state


def _claim(path: Path) -> int:
    # Others may pass through, since a job outside a sandbox reaches its save folder this way.
    path.mkdir(mode=0o711, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o002:
        raise ExecutorError(
            f"another user can write to {path}, and so could run anything as this one; "
            "give --state-dir a folder of the executor's own"
        )
    (path / "members").mkdir(mode=0o711, exist_ok=True)
    lock = private(str(path / "lock"), os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(lock)
        raise ExecutorError(
            f"another executor is using {path}; stop it, or give this one its own --state-dir"
        ) from None
    return lock


async def _identify(path: Path, node: str) -> _Identity:
    if (data := await read(path)) is None:
        identity = _Identity(state_id=secrets.token_hex(8), node=node)
        await write(path, identity.model_dump_json(), durable=True)
        return identity
    identity = parse(_Identity, data, path)
    if identity.node != node:
        raise ExecutorError(
            f"{path.parent} holds the state of node {identity.node!r}, not {node!r}; "
            "use that --node, or another --state-dir"
        )
    return identity
