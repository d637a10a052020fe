"""A node's self-test: it saves and restores a small job after the driver, kernel or CRIU changes.

It goes through real shims, in a state folder and a store of its own.
"""

import contextlib
import logging
import os
import platform
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import anyio
from anyio import to_thread

from decamp.events.commands import Activate, MemberCommand, Prepare, Save
from decamp.events.compatibility import refuse_dump
from decamp.events.manifest import hash_of
from decamp.events.model import Image, JobSpec, MemberId, Owner
from decamp.events.reports import Phase
from decamp.events.values import Model, format_duration
from decamp.executors.agent.shim_pool import ShimPool, stop_members
from decamp.executors.images.store import Access, open_store
from decamp.executors.isolation import gpu_library
from decamp.executors.isolation.launch import INIT_ENV
from decamp.executors.linux import inventory
from decamp.executors.protocol.failures import Failed, raise_if
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.shim.errors import explain
from decamp.executors.state.member_dir import (
    MemberFolder,
    NodeConfig,
    member_folders,
    node_config_file,
    notify,
    parse,
    replace,
)

log = logging.getLogger(__name__)

_JOB = (
    os.path.realpath(sys.executable),
    "-I",
    "-S",
    str(Path(__file__).with_name("selftest_job.py")),
)
_TIMEOUT = 120.0
_ROOM_ON_A_GPU = 2 * 1024**3


class _Proven(Model):
    v: Literal[1] = 1
    driver: str | None
    kernel: str
    criu: str | None

    def since(self, was: "_Proven") -> str:
        changed = (name for name, value in self if value != getattr(was, name))
        return " and ".join(f"{name} {getattr(self, name) or 'none'}" for name in changed)


class _LibraryProven(_Proven):
    library: str
    """The hash of its file."""


async def prove(state_dir: Path, node_config: NodeConfig) -> str | None:
    """Run the self-test if the node has changed. Return why it must not offer `criu`, or None."""
    with anyio.move_on_after(2 * _TIMEOUT):
        return await to_thread.run_sync(_prove, state_dir, node_config, abandon_on_cancel=True)
    return "a trial move hangs, and its job cannot be ended; the driver may need a reboot"


def _prove(state_dir: Path, node_config: NodeConfig) -> str | None:
    file, scratch = state_dir / "proven.json", state_dir / "trial"
    _clear(scratch)  # The last test may have failed or been interrupted.
    if not node_config.host.criu:
        return None
    now = _Proven(
        driver=node_config.host.driver, kernel=platform.release(), criu=node_config.host.criu
    )
    was = None
    with contextlib.suppress(FileNotFoundError, ValueError):
        was = parse(_Proven, file.read_bytes(), file)
    if was == now:
        return None
    if was:
        uuids = _savable_gpus(node_config)
        free = _free_gpu(state_dir, uuids)
        try:
            _SelfTest(scratch, node_config, free, with_library=False).run()
        except Exception as error:
            stop_members(scratch)  # Its logs stay, for whoever looks into it.
            why = f"with {now.since(was)}, a test move failed: {explain(error).message}"
            log.error("jobs can only save themselves: %s", why)
            return f"{why}; mend that, and restart the executor"
        _clear(scratch)
        log.info("with %s, a test move on the %s worked", now.since(was), "GPU" if free else "CPU")
        if uuids and not free:
            return None  # The next start tries again, and may find a GPU.
    replace(file, now.model_dump_json().encode())
    return None


async def prove_library(state_dir: Path, node_config: NodeConfig) -> bool:
    """Say whether a job can be moved here with the library. A success is remembered."""
    with anyio.move_on_after(2 * _TIMEOUT):
        return await to_thread.run_sync(
            _prove_library, state_dir, node_config, abandon_on_cancel=True
        )
    return False


def _prove_library(state_dir: Path, node_config: NodeConfig) -> bool:
    file, scratch = state_dir / "library-proven.json", state_dir / "library-trial"
    _clear(scratch)
    if not (uuids := _savable_gpus(node_config)):
        return False
    why = gpu_library.MISSING
    if gpu_library.FILE.exists():
        host, digest = node_config.host, hash_of(gpu_library.FILE.read_bytes())
        now = _LibraryProven(
            driver=host.driver, kernel=platform.release(), criu=host.criu, library=digest
        )
        with contextlib.suppress(FileNotFoundError, ValueError):
            if parse(_LibraryProven, file.read_bytes(), file) == now:
                return True
        why = "no GPU is free to test the library on; restart the executor when one is"
        if free := _free_gpu(state_dir, uuids):
            try:
                _SelfTest(scratch, node_config, free, with_library=True).run()
            except Exception as error:
                stop_members(scratch)
                why = f"a test move with the library failed: {explain(error).message}"
            else:
                _clear(scratch)
                replace(file, now.model_dump_json().encode())
                log.info("a test move with the library for GPU memory worked")
                return True
    log.warning("GPU memory will move by the driver's slower copy: %s", why)
    return False


def _savable_gpus(node_config: NodeConfig) -> list[str]:
    host = node_config.host
    return [gpu.uuid for gpu in host.gpus if not refuse_dump(host, [gpu.uuid])]


def _free_gpu(state_dir: Path, uuids: list[str]) -> tuple[str, ...]:
    records = (each.read_record() for each in member_folders(state_dir) if each.record.exists())
    held = {uuid for record in records if not record.phase.gone for uuid in record.gpus}
    room = inventory.gpu_free() if uuids else {}
    free = (uuid for uuid in uuids if uuid not in held and room.get(uuid, 0) >= _ROOM_ON_A_GPU)
    return tuple(sorted(free, key=room.__getitem__)[-1:])


def _clear(scratch: Path) -> None:
    if scratch.exists():
        stop_members(scratch)
        shutil.rmtree(scratch)


class _SelfTest:
    def __init__(
        self, scratch: Path, node_config: NodeConfig, gpus: tuple[str, ...], *, with_library: bool
    ) -> None:
        self._scratch, self._gpus = scratch, gpus
        self._give_up = time.monotonic() + _TIMEOUT
        self._serial = 0
        (scratch / "members").mkdir(parents=True)
        store = open_store(str(scratch / "store"), create=True)
        host = node_config.host.model_copy(update={"store": store.id})
        own = {"store": store.locate(""), "access": Access(), "host": host, "hidden": ()}
        own["gpu_library"] = with_library
        replace(
            node_config_file(scratch), node_config.model_copy(update=own).model_dump_json().encode()
        )
        self._log = scratch / "job.log"
        owner = Owner(uid=os.geteuid(), gid=os.getegid())
        self._spec = JobSpec(
            name="trial",
            command=_JOB,
            env=INIT_ENV,
            owner=owner,
            log=str(self._log),
            gpus=len(gpus),
            gpu_library=with_library,
        )

    def run(self) -> None:
        source = self._start(1, None)
        self._await(source, lambda _: (source.save_dir / "ready").exists())
        saved = self._command(source, Save, method="criu", final=True)
        if self._spec.gpu_library and "blocks" not in saved.laps:
            raise Failed("library_failed", "the library tracked none of its job's GPU memory")
        target = self._start(2, saved.image)
        (target.save_dir / "moved").touch()
        self._await(target, lambda record: record.exit_code == 0)

    def _start(self, epoch: int, image: Image | None) -> MemberFolder:
        folder = MemberFolder(self._scratch / "members" / str(MemberId(job="trial", epoch=epoch)))
        folder.create()
        record = MemberStatus(phase=Phase.PREPARING, gpus=self._gpus)
        replace(folder.record, record.model_dump_json().encode())
        ShimPool().assign(folder)
        self._command(folder, Prepare, spec=self._spec, gpus=self._gpus, image=image)
        self._command(folder, Activate)
        return folder

    def _command(
        self, folder: MemberFolder, kind: type[MemberCommand], **fields: Any
    ) -> MemberStatus:
        self._serial = serial = self._serial + 1
        command = kind(
            node="-", incarnation="", expires=0, member=folder.member, serial=serial, **fields
        )
        replace(folder.command_file(serial), command.model_dump_json().encode())
        notify(folder.shim_fifo)
        return self._await(folder, lambda record: record.answered == serial)

    def _await(self, folder: MemberFolder, reached: Callable[[MemberStatus], bool]) -> MemberStatus:
        while True:
            raise_if((record := folder.read_record()).failure)
            if reached(record):
                return record
            if record.phase.gone:
                said = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
                raise Failed("job_exited", f"its job exited with {record.exit_code}: {said}")
            if time.monotonic() > self._give_up:
                raise Failed("timeout", f"it did not end within {format_duration(_TIMEOUT)}")
            time.sleep(0.01)
