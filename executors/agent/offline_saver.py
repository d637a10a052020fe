"""Saves jobs offline, when this node sees a reclaim and no engine handles it."""

import contextlib
import logging
import time
from collections.abc import AsyncIterable, Mapping

import anyio
from pydantic import ValidationError

from decamp.events.commands import OfflineSaves, Save
from decamp.events.model import MemberId
from decamp.events.notices import Notice
from decamp.events.reports import Phase
from decamp.executors.agent.shim_handle import ShimHandle
from decamp.executors.protocol.offline_schedule import OfflineSchedule
from decamp.executors.state import state_dir
from decamp.executors.state.member_dir import notify
from decamp.executors.state.reserve import FOR_A_SAVE
from decamp.executors.state.state_dir import StateDir

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.1


class OfflineSaver:
    def __init__(
        self, folder: StateDir, members: Mapping[MemberId, ShimHandle], heartbeat: float
    ) -> None:
        self._file = folder.path / "standing.json"
        self._reserve = folder.reserve
        self._members = members
        self.schedule = OfflineSchedule(heartbeat)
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
        if begun := await state_dir.read(member.folder.offline_save):
            return Save.model_validate_json(begun).serial
        return self.schedule.number_for(member.id)

    async def load(self) -> None:
        """Load the offline saves that the engine authorised before the agent restarted."""
        with contextlib.suppress(ValidationError):
            self.schedule.offline_saves = OfflineSaves.model_validate_json(
                await state_dir.read(self._file) or b""
            )

    def see(self, notice: Notice) -> None:
        self.schedule.see(notice, time.time(), self._members)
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

    async def _save_what_is_due(self) -> None:
        while self.schedule.threatened(now := time.time()):
            running = {
                who: member
                for who, member in self._members.items()
                if member.record.phase in (Phase.RUNNING, Phase.SAVING)
            }
            busy = any(
                member.record.phase is Phase.SAVING and member.folder.offline_save.exists()
                for member in running.values()
            )
            if not busy and (save := self.schedule.next_save(now, running)):
                await self._begin(running[save.member], save)
            await anyio.sleep(_LOOK_EVERY)

    async def _begin(self, member: ShimHandle, save: Save) -> None:
        about = {"uid": member.id.job}
        log.warning(
            "no engine is attending to the reclaim: saving %s unasked", member.id, extra=about
        )
        await self._reserve.give_up(FOR_A_SAVE)
        try:
            await state_dir.write(member.folder.offline_save, save.model_dump_json())
        except OSError as error:
            log.error("cannot order %s saved: %s", member.id, error, extra=about)
        notify(member.folder.shim_fifo)
