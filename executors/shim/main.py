"""The shim: one process for each member, which outlives the agent and does all work on the job.

It reads the path of its member's folder on stdin, so that it can be started before it is needed. A
shim that finds another's work in that folder ends the member, and reports what is certain. Only a
pod's job, whose exit its launcher knows, is taken over.
"""

import contextlib
import fcntl
import logging
import math
import os
import queue
import sys
import threading
import time
from pathlib import Path
from typing import Any

from decamp.events.commands import Activate, MemberCommand, Prepare, Release, Save, Stop
from decamp.events.model import Image
from decamp.events.reports import Phase
from decamp.executors.linux import init
from decamp.executors.protocol import member
from decamp.executors.protocol.offline_schedule import GangSave
from decamp.executors.shim.child_driver import ChildDriver
from decamp.executors.shim.driver import Driver
from decamp.executors.shim.errors import explain
from decamp.executors.shim.pod_driver import PodDriver
from decamp.executors.state.member_dir import MemberFolder, private

log = logging.getLogger(__name__)

_POLL = 1.0


class Shim:
    """Runs commands in order on the main thread. Another thread listens, so that no stop waits."""

    def __init__(self, folder: MemberFolder, driver: Driver) -> None:
        self._folder = folder
        self._driver = driver
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._held_until = math.inf
        self._held_with: Image | None = None

    def run(self) -> None:
        status = self._driver.status
        if status.phase.gone:
            return
        if not (inherited := status.boot_id is not None):
            self._driver.open()
        threading.Thread(target=self._listen, daemon=True).start()
        if inherited:
            self._driver.attach()
        while True:
            with contextlib.suppress(queue.Empty):
                self._wake.get(timeout=_POLL)
            self._take_turn()

    def _listen(self) -> None:
        shim_fifo = os.open(self._folder.shim_fifo, os.O_RDWR)
        while True:
            for command in self._folder.read_commands():
                if isinstance(command, Stop):
                    self._driver.stop(command)
                    self._driver.end(member.phase_after(command), command.serial)
            self._wake.put(None)
            os.read(shim_fifo, 4096)

    def _take_turn(self) -> None:
        driver = self._driver
        driver.poll(held=driver.status.phase is Phase.HELD)
        for command in self._folder.read_commands():
            if not isinstance(command, Stop):
                self._answer(command)
                self._folder.command_file(command.serial).unlink(missing_ok=True)
                self._wake.put(None)
        if self._folder.gang_save.exists():
            self._save_with_gang()
        if driver.status.phase is Phase.HELD and time.monotonic() > self._held_until:
            driver.resume(None)
            driver.update(phase=Phase.RUNNING)
        if driver.status.phase is Phase.RUNNING:
            driver.idle()
            if self._folder.offline_save.exists():
                self._save_offline()

    def _answer(self, command: MemberCommand) -> None:
        driver = self._driver
        if member.is_answered(driver.status, command):
            return
        result = member.called_off_by(command)
        if failure := member.refusal(driver.status, command):
            result |= {"failure": failure, "seconds": 0.0, "laps": {}, "remark": ""}
            driver.update(command.serial, **result)
            return
        result["phase"] = member.phase_after(command)
        try:
            match command:
                case Prepare():
                    driver.prepare(command)
                case Activate():
                    driver.activate(command.serial, lambda: self._wake.put(None))
                case Save():
                    result = self._save(command)
                case Release():
                    driver.resume(command.serial)
        except Exception as error:
            driver.end(Phase.BROKEN, command.serial, failure=explain(error))
        driver.update(command.serial, **result)

    def _save(self, command: Save) -> dict[str, Any]:
        result = self._driver.save(command)
        phase = member.phase_after(command, result["image"])
        if phase is Phase.SAVED:
            self._driver.end(phase, command.serial, **result)
        if phase is Phase.HELD:
            self._held_until = time.monotonic() + member.hold_seconds(command, result["image"])
            self._held_with = result["image"]
        else:
            result |= self._driver.resume(command.serial, **result)
        return result | {"phase": phase}

    def _save_offline(self) -> None:
        """Make a final save without a command. This returns only if the save fails."""
        command = Save.model_validate_json(self._folder.offline_save.read_bytes())
        log.warning("the offline save failed: %s", self._save(command)["failure"])
        self._folder.offline_save.unlink()
        self._driver.update(phase=Phase.RUNNING)

    def _save_with_gang(self) -> None:
        """Make the member's part of an offline save, which answers no command."""
        driver, file = self._driver, self._folder.gang_save
        save = GangSave.model_validate_json(file.read_bytes())
        if not member.may_join(driver.status, save.part.checkpoint):
            file.unlink()
        elif driver.status.phase is Phase.RUNNING:
            driver.idle()
            driver.update(offline=save.part)
            try:
                result = self._save(save.command)
            except Exception as error:
                driver.end(Phase.BROKEN, failure=explain(error))
            part = save.part.model_copy(update={key: result[key] for key in ("image", "failure")})
            driver.update(phase=result["phase"], offline=part)
        elif self._held_with and self._held_with.method == save.command.method:
            # It could not save anew: the members that were asked since wait at the same step.
            if image := driver.recommit(self._held_with, save.part):
                driver.update(offline=save.part.model_copy(update={"image": image}))
            if driver.status.offline:
                self._held_until = math.inf


def _exit_on_crash(crash: threading.ExceptHookArgs) -> None:
    """Exit if a thread crashes, since the shim could miss a stop. The agent starts another."""
    log.error("unexpected error", exc_info=crash.exc_value)
    os._exit(1)


def main() -> None:
    if not (path := sys.stdin.buffer.read()):
        return
    folder = MemberFolder(Path(os.fsdecode(path)))
    os.chdir("/")
    init.call("prctl", init.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.open(folder.agent_fifo, os.O_RDWR)
    with open(folder.log, "ab", opener=private) as output:
        # Closing the agent's pipe without output tells it that we have taken over.
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    logging.basicConfig(format="%(asctime)s %(message)s")
    fcntl.flock(private(str(folder.lock), os.O_RDWR | os.O_CREAT), fcntl.LOCK_EX)
    threading.excepthook = _exit_on_crash
    Shim(folder, (PodDriver if folder.pod.exists() else ChildDriver)(folder)).run()
