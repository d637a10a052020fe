"""The processes that are being adopted. Until their copy is whole, any end gives them back."""

import contextlib
import fcntl
import logging
import os
import signal
import time
from collections.abc import Iterator
from typing import Literal

from decamp.events.values import Model
from decamp.executors.linux import inventory, processes
from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.adoption.checks import refusal
from decamp.executors.protocol.failures import Failed
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.state.member_dir import replace

log = logging.getLogger(__name__)

_STOP_TIMEOUT = 10.0
_SIGNS_OF_LIFE = ("voluntary_ctxt_switches", "nonvoluntary_ctxt_switches", "SigPnd", "ShdPnd")


class _Record(Model):
    """What a later shim needs if this one dies."""

    v: Literal[1] = 1
    started: dict[int, int]
    """Each process's start time, by pid, parents first."""
    stopped: set[int]
    """Those that were stopped already."""
    replaced: bool = False
    """Whether the copy has taken their place, so that none may run again."""


class Original(ProcessTree):
    """They are dumped as a job is, with their topmost process in the place of an init."""

    def __init__(self, job: ProcessTree, pid: int, started: int) -> None:
        super().__init__(job.folder)
        self.lock, self.watch = job.lock, job.watch
        self._root = pid, started
        self._were_stopped: set[int] = set()
        self._as_dumped: list[object] = []

    @property
    def init(self) -> int | None:
        return self._root[0] if _is_alive(*self._root) else None

    @contextlib.contextmanager
    def dumping(self) -> Iterator[int]:
        """Allow the block to stop them. It yields a descriptor for CRIU to inherit.

        The lock keeps a `Stop` waiting, which would kill CRIU and with it the processes.
        """
        with self.lock, opened(self.folder.dumping, os.O_RDWR | os.O_CREAT) as held:
            fcntl.flock(held, fcntl.LOCK_EX)
            self.stopped = set(filter(processes.is_stopped, self.pids()))
            self._were_stopped = set(self.stopped)
            self._note()
            try:
                yield held
            finally:
                self.stopped = set(self._were_stopped)
                self._note()
                self.cuda.close()

    def note_state(self) -> None:
        """Remember them as they were dumped, for `check_unchanged`."""
        give_up = time.monotonic() + _STOP_TIMEOUT
        for pid in self.pids():
            processes.await_still(pid, give_up)
        self._as_dumped = self._state()

    def check_unchanged(self) -> None:
        """Raise if their copy would miss something that has happened to them."""
        pids = self.pids()
        if self._state() != self._as_dumped or not (pids and all(map(processes.is_stopped, pids))):
            raise refusal("it was continued, signalled or killed while it was copied; try again")

    def replace(self) -> None:
        """End them, if they are still as they were dumped."""
        self.check_unchanged()
        self._note(replaced=True)
        settle(self)

    def _state(self) -> list[object]:
        state: list[object] = []
        threads = [(pid, thread) for pid in self.pids() for thread in processes.threads(pid)]
        for pid, thread in threads:  # To read this waits until the thread has left its core.
            state.append(processes.read(pid, f"task/{thread}/syscall"))
        for pid, thread in threads:
            state.append([processes.status(pid, thread).get(each) for each in _SIGNS_OF_LIFE])
        return state

    def _note(self, *, replaced: bool = False) -> None:
        started = {each.pid: each.started for each in map(processes.look, self.pids()) if each}
        record = _Record(started=started, stopped=self._were_stopped, replaced=replaced)
        if started:
            replace(self.folder.adoption, record.model_dump_json().encode())


def settle(job: ProcessTree) -> None:
    """Finish any adoption: end the original if it is replaced, or else let it run on.

    For the latter, the copy must be gone.
    """
    folder = job.folder
    with contextlib.suppress(FileNotFoundError, ValueError):
        record = _Record.model_validate_json(folder.adoption.read_bytes())
        if job.record.boot_id == inventory.boot_id():
            with opened(folder.dumping, os.O_RDWR | os.O_CREAT) as held:
                fcntl.flock(held, fcntl.LOCK_EX)  # A dead shim's CRIU may still be at work.
            (_kill if record.replaced else _give_back)(job, record)
        folder.adoption.unlink()


def _kill(_: ProcessTree, record: _Record) -> None:
    # Children first, since the kernel continues a stopped group that loses its parent.
    while pids := _survivors(record):
        processes.send(reversed(pids), signal.SIGKILL)
        time.sleep(0.005)


def _give_back(job: ProcessTree, record: _Record) -> None:
    original = Original(job, *next(iter(record.started.items())))
    original.stopped = set(record.stopped)
    original.expect_frozen()
    orphans = set(_survivors(record)).difference(original.pids(), record.stopped)
    try:
        original.cuda.held = original.cuda.find(original.pids()) if job.record.gpus else []
        original.thaw()
    except Failed as error:
        log.error("the processes that were to be adopted did not get their GPU back: %s", error)
        orphans.update(set(original.pids()) - record.stopped)
    processes.send(orphans, signal.SIGCONT)
    original.cuda.close()


def _survivors(record: _Record) -> list[int]:
    return [pid for pid, started in record.started.items() if _is_alive(pid, started)]


def _is_alive(pid: int, started: int) -> bool:
    process = processes.look(pid)
    return process is not None and process.started == started and not process.dead
