"""Saves jobs offline, when one of their nodes sees a reclaim and no engine handles it."""

import contextlib
import logging
import time
from collections.abc import AsyncIterable, Mapping
from pathlib import Path

import anyio
from pydantic import ValidationError

from decamp.events.commands import OfflineSave, OfflineSaves, Save
from decamp.events.model import MemberId
from decamp.events.notices import Notice
from decamp.events.reports import Phase
from decamp.events.values import Model
from decamp.executors.agent.gang_requests import GangRequests
from decamp.executors.agent.node import Node
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.protocol.offline_schedule import POLL_EVERY, OfflineSchedule
from decamp.executors.state import state_dir
from decamp.executors.state.member_dir import notify, offline_saves_file
from decamp.executors.state.reserve import FOR_A_SAVE
from decamp.executors.state.state_dir import StateDir

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1


class OfflineSaver:
    def __init__(
        self, folder: StateDir, members: Mapping[MemberId, ShimHandle], node: Node
    ) -> None:
        self._file = offline_saves_file(folder.path)
        self._reserve = folder.reserve
        self._members = members
        self.schedule = OfflineSchedule(node.info.heartbeat)
        self._requests = GangRequests(node)
        self._seen = anyio.Event()

    async def take(self, offline_saves: OfflineSaves) -> None:
        was = self.schedule.offline_saves
        self.schedule.take(offline_saves, time.time())
        if self.schedule.offline_saves is offline_saves and (
            was is None or was.saves != offline_saves.saves
        ):
            await state_dir.write(self._file, offline_saves.model_dump_json())

    async def number_for(self, member: ShimHandle) -> int | None:
        """Return the checkpoint number of the member's running or authorised offline save."""
        if part := member.record.offline:
            return part.checkpoint
        if begun := await state_dir.read(member.folder.offline_save):
            return Save.model_validate_json(begun).serial
        return self.schedule.number_for(member.id)

    async def load(self) -> None:
        """Load the offline saves that the engine authorised before the agent restarted."""
        with contextlib.suppress(ValidationError):
            self.schedule.offline_saves = OfflineSaves.model_validate_json(
                await state_dir.read(self._file) or b""
            )

    def see(self, notice: Notice, only: MemberId | None = None) -> None:
        self.schedule.see(notice, time.time(), [only] if only else self._members)
        self._seen.set()

    def trust_engine(self) -> None:
        self.schedule.trust_engine(self._members)
        self._seen.set()

    async def follow(self, seen: AsyncIterable[Notice]) -> None:
        async for notice in seen:
            self.see(notice)

    async def stand_by(self) -> None:
        while True:
            await self._seen.wait()
            self._seen = anyio.Event()
            await self._save_what_is_due()

    async def join_gangs(self) -> None:
        """Poll for the saves that other nodes ask for. The engine may never hear from those."""
        while True:
            await anyio.sleep(POLL_EVERY)
            for save in self.schedule.to_join(self._statuses()):
                if (rank := await self._requests.asked_by(save)) is not None:
                    await self._join(save, rank)

    async def _save_what_is_due(self) -> None:
        async with anyio.create_task_group() as tasks:
            while self.schedule.threatened(now := time.time()):
                # A gang's save holds up no other, since it may wait for a member that never joins.
                busy = any(
                    member.record.phase is Phase.SAVING and member.folder.offline_save.exists()
                    for member in self._members.values()
                )
                if not busy and (save := self.schedule.next_save(now, self._statuses())):
                    message = "no engine is attending to the reclaim: saving %s unasked"
                    log.warning(message, save.member, extra={"uid": save.member.job})
                    if save.gang:
                        tasks.start_soon(self._ask_gang, save)
                    else:
                        member, command = (
                            self._members[save.member],
                            self.schedule.command_for(save),
                        )
                        await self._order(member, member.folder.offline_save, command)
                await anyio.sleep(_LOOK_EVERY)

    async def _ask_gang(self, save: OfflineSave) -> None:
        # The request comes first, or the member would be held for a save that no other knows of.
        if await self._requests.write(save):
            await self._join(save, save.member.rank)

    async def _join(self, save: OfflineSave, asked_by: int) -> None:
        member = self._members.get(save.member)
        if member and not member.folder.gang_save.exists():
            message = "rank %d has asked its gang to save: saving %s"
            log.warning(message, asked_by, member.id, extra={"uid": member.id.job})
            await self._order(
                member, member.folder.gang_save, self.schedule.gang_save(save, asked_by)
            )

    async def _order(self, member: ShimHandle, file: Path, save: Model) -> None:
        await self._reserve.give_up(FOR_A_SAVE)
        try:
            await state_dir.write(file, save.model_dump_json())
        except OSError as error:
            log.error("cannot order %s saved: %s", member.id, error, extra={"uid": member.id.job})
        notify(member.folder.shim_fifo)

    def _statuses(self) -> dict[MemberId, MemberStatus]:
        return {who: member.record for who, member in self._members.items()}
