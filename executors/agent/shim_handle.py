"""One member as the agent sees it: orders go into its folder, and records come out."""

import contextlib
import logging
import os
from collections.abc import Callable
from functools import cached_property

import aiofiles.os
import anyio
from anyio import to_thread

from decamp.events.commands import MemberCommand, Release, Save, Stop
from decamp.events.model import JobSpec, NodeInfo
from decamp.events.reports import Blame, Claim, Failure, Phase
from decamp.executors.agent.shim_pool import Shims
from decamp.executors.linux import cgroup
from decamp.executors.protocol.failures import HOLD_EXPIRED, Failed
from decamp.executors.state import state_dir
from decamp.executors.state.member_dir import MemberFolder, Record, ring

log = logging.getLogger(__name__)

_RETRY = 1.0


class Member:
    def __init__(
        self, folder: MemberFolder, record: Record, on_change: Callable[["Member"], None]
    ) -> None:
        self.id = folder.member
        self.folder = folder
        self.record = record
        self._on_change = on_change
        self.settled = False
        """It is gone and so is its shim, which leaves the record to us."""
        self._lock = anyio.Lock()
        self._refused: tuple[int, Failure] | None = None

    @property
    def reported(self) -> Record:
        """Its record, with the answer to any later command that could not be written down."""
        if self._refused and self._refused[0] > self.record.answered and not self.record.phase.gone:
            return self.record.answering(self._refused[0], failure=self._refused[1])
        return self.record

    def refuse(self, serial: int, failure: Failure) -> None:
        self._refused = serial, failure

    @cached_property
    def spec(self) -> JobSpec | None:
        """None if the member was gone when this was first asked. It blocks."""
        with contextlib.suppress(FileNotFoundError):
            return JobSpec.model_validate_json(self.folder.spec.read_bytes())
        return None

    async def order(self, command: MemberCommand) -> None:
        async with self._lock:
            if self.settled:
                await self._write(_answer(self.record, command))
            else:
                await state_dir.write(
                    self.folder.order_file(command.serial), command.model_dump_json()
                )
                ring(self.folder.bell)

    async def claim(self, node: NodeInfo, last_resort: int | None) -> Claim | None:
        """None once it is gone."""
        if not (spec := await state_dir.read(self.folder.spec)):
            return None
        orders, record = await to_thread.run_sync(self.folder.read_orders), self.record
        last = orders[-1] if orders and orders[-1].serial > record.answered else None
        return Claim(
            node=node.name,
            incarnation=node.incarnation,
            member=self.id,
            phase=record.phase,
            serial=last.serial if last else record.answered,
            spec=JobSpec.model_validate_json(spec),
            gpus=record.gpus,
            saving=last.method if isinstance(last, Save) else None,
            last_resort=last_resort,
            lease=record.store_lease,
        )

    async def follow(self, shims: Shims) -> None:
        """See that a shim attends the member, and pass on its records, until it is gone."""
        while not self.settled:
            try:
                await self._follow(shims)
            except (OSError, Failed) as error:
                log.error("member %s: %s", self.id, error, extra={"uid": self.id.job})
                await anyio.sleep(_RETRY)

    async def _follow(self, shims: Shims) -> None:
        news = os.open(self.folder.news, os.O_RDONLY | os.O_NONBLOCK)
        try:
            started = 0
            while True:
                attended = _drain(news)  # First, so that no record of a dead shim is missed.
                if data := await state_dir.read(self.folder.record):
                    self._see(self.folder.parse_record(data))
                if attended:
                    await anyio.wait_readable(news)
                elif self.record.phase.gone:
                    return await self._settle()
                else:
                    await anyio.sleep(_RETRY if started > 1 else 0)
                    started += 1
                    await self._start_shim(shims)
        finally:
            os.close(news)

    async def _start_shim(self, shims: Shims) -> None:
        try:
            await to_thread.run_sync(shims.attend, self.folder)
        except Failed as error:
            if self.folder.read_record().boot_id is not None:
                raise  # Its processes may live, and only a shim can end them safely.
            await self._write(self.record.but(phase=Phase.BROKEN, failure=error.failure))

    async def _settle(self) -> None:
        async with self._lock:
            record = self.record
            for order in await to_thread.run_sync(self.folder.read_orders):
                record = _answer(record, order)
            await self._write(record)
            self.settled = True
        with contextlib.suppress(OSError):
            await aiofiles.os.remove(self.folder.spec)
        with contextlib.suppress(OSError):
            for name in await aiofiles.os.listdir(self.folder.orders):  # One may hold secrets.
                await aiofiles.os.remove(self.folder.orders / name)
        await to_thread.run_sync(self.folder.discard_data)
        with anyio.move_on_after(1):
            while not cgroup.remove(self.record.cgroups):  # noqa: ASYNC110
                await anyio.sleep(0.02)

    async def _write(self, record: Record) -> None:
        if record != self.record:
            await state_dir.write(self.folder.record, record.model_dump_json())
            self._see(record)

    def _see(self, record: Record) -> None:
        was, self.record = self.record, record
        if (record.phase, record.answered) != (was.phase, was.answered):
            self._on_change(self)


def _answer(record: Record, order: MemberCommand) -> Record:
    """A gone member's answer. What explains its end is kept, in case that report was lost."""
    if order.serial <= record.answered:
        return record
    if record.phase in (Phase.SAVED, Phase.BROKEN):
        image = record.image if record.phase is Phase.SAVED else None
        return record.but(answered=order.serial, image=image)
    if isinstance(order, Stop):
        return record.answering(order.serial)
    if isinstance(order, Release):
        return record.answering(order.serial, failure=HOLD_EXPIRED)
    verb = "be saved" if isinstance(order, Save) else "start"
    message = f"the job has {record.phase} here, so it cannot {verb}"
    return record.answering(
        order.serial, failure=Failure(code="gone", message=message, blame=Blame.PASSING)
    )


def _drain(fifo: int) -> bool:
    """Empty it, and say whether anyone still holds its other end."""
    try:
        while os.read(fifo, 4096):
            pass
    except BlockingIOError:
        return True
    return False
