"""Tells what has come of a save that a job's own signal handler may have made, with no image."""

import logging
import signal
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

from decamp.events.model import JobSpec
from decamp.events.reports import OwnSave
from decamp.executors.files import writes
from decamp.executors.isolation import adapters
from decamp.executors.methods import save_and_exit
from decamp.executors.runtimes import handlers
from decamp.executors.runtimes.process_tree import ProcessTree

log = logging.getLogger(__name__)

T = TypeVar("T")

_TO_LOOK = 5.0
_CRASHES = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGILL)
_FAILURES = {1, *(128 + each for each in _CRASHES)}
"""The exit codes after an exception or a crash, such as one in the midst of a save."""
_LEAST_MODEL = 1024**2
"""A framework's loggers write small files anew as it ends, and those are no save."""


@dataclass(frozen=True)
class _Handling:
    number: signal.Signals
    programs: list[str]
    written: writes.Meter | None
    least: int
    """The fewest bytes that could hold the job's state."""
    open_files: set[str]


class OwnSaveWatch:
    def __init__(self, job: ProcessTree, spec: JobSpec) -> None:
        self._job, self._spec = job, spec
        self._handling: _Handling | None = None
        self._codes: set[int] | None = None
        self._opened_a_file = False

    def begin(self, number: signal.Signals) -> None:
        """Note how things stand as the job gets a signal, unless it is handling that already."""
        if not (self._handling and self._handling.number == number):
            self._handling = _briefly(lambda: self._look(number)) or self._handling

    def _look(self, number: signal.Signals) -> _Handling | None:
        job = self._job
        found = handlers.find(job.main_pid, number).handlers
        if not (found and job.files):
            return None
        written = job.files.meter() if job.folder.read_node_config().allocated else None
        state = sum(each.size for each in writes.files_in(job.folder.save_dir))
        trains = bool(adapters.reports(job.folder, job.by_inner_pid()))
        least = max(state // 2, _LEAST_MODEL * trains, 1)
        programs = [*map(handlers.program, found)]
        return _Handling(number, programs, written, least, writes.open_for_writing(job.pids()))

    def handlers_exited(self, codes: Iterable[int | None]) -> None:
        """Note the program's own exit codes, which those of its wrappers would hide."""
        if self._codes is None:
            self._codes = {code for code in codes if code is not None}

    def grace_is_over(self) -> None:
        """Look for a file that the job has opened since the signal, and is still writing."""
        if self._handling and self._codes is None:
            now = _briefly(lambda: writes.open_for_writing(self._job.pids())) or set()
            self._opened_a_file = bool(now - self._handling.open_files)

    def outcome(self, code: int | None) -> OwnSave | None:
        """Call this once the job is gone. `code` is its exit code, unless it had to be killed."""
        job, spec, handling = self._job, self._spec, self._handling
        codes = self._codes if self._codes is not None or code is None else {code}
        if job.signals.saved_and_exited:
            return None
        if spec.saves_and_exits and job.signals.has_had(name := f"SIG{spec.signal}"):
            programs = handling.programs if handling else []
            good = save_and_exit.saved_codes(spec, signal.Signals[name], programs)
            return "cut_short" if codes is None or codes - good else None
        if handling is None:
            return None
        if codes is None:
            return "cut_short" if job.stopping and self._opened_a_file else None
        # A job with resume arguments would not read its save if it were started without an image.
        if codes & _FAILURES or spec.resume_args or not handling.written:
            return None
        return "whole" if (_briefly(handling.written) or 0) >= handling.least else None


def _briefly(look: Callable[[], T]) -> T | None:
    """Return None if a look at the job's files fails or hangs, since a stop must go ahead."""
    results: list[T] = []

    def run() -> None:
        try:
            results.append(look())
        except Exception as error:
            log.warning("cannot tell what the job's handler writes: %s", error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    thread.join(_TO_LOOK)
    return next(iter(results), None)
