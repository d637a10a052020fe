"""Sends a job SIGTERM before it is killed, and gives its handlers time to run."""

import signal
import time
from collections.abc import Callable

from decamp.events.commands import Stop
from decamp.events.reports import Phase
from decamp.executors.linux import processes
from decamp.executors.runtimes import handlers
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.own_save import OwnSaveWatch

_POLL = 0.05
_TO_EXIT = 6.0
"""How long the init may outlast the job, while its last writes are recorded."""


def terminate(job: ProcessTree, own_save: OwnSaveWatch, grace: float) -> None:
    """Return when the job has exited, when no process is left to handle SIGTERM, or at the timeout.

    The job's lock is not held meanwhile, since an expired lease must still be able to freeze it.
    """
    give_up = time.monotonic() + grace

    def wait(done: Callable[[], bool]) -> bool:
        while not done():
            if time.monotonic() > give_up or job.lapsed or _is_hurried(job):
                return False
            time.sleep(_POLL)
        return True

    job.note_handlers(now=True)
    with job.lock:
        running = job.record.phase in (Phase.RUNNING, Phase.SAVING) and job.exit_code() is None
        saved = job.folder.commit_intent.exists() or job.signals.saved_and_exited
        if saved or not (running and job.catches_sigterm):
            return
        job.stopping = True
    # A save that has frozen the job is called off by now, and thaws it.
    if not wait(lambda: not job.frozen):
        return
    asked = job.signals.has_had("SIGTERM")
    own_save.begin(signal.SIGTERM)
    found = handlers.find_twice(job.main_pid, signal.SIGTERM)
    give_up = time.monotonic() + grace  # All of it is the job's, however long the search took.
    if found.handlers:
        job.signals.told_to_stop("SIGTERM")
    if not all(map(handlers.is_shell, found.handlers)):
        job.hold_wrappers(found)
        processes.send([] if asked else found.handlers, signal.SIGTERM)
        if not wait(lambda: not any(map(processes.alive, (*found.handlers, *found.commands)))):
            return
        own_save.handlers_exited(_exit_codes(job, found))
    # SIGTERM might kill a restored process on its GPU, which has been seen to hang a host.
    if not job.record.restored_on_gpu:
        catching = _terminate_the_rest(job)
        wait(lambda: not any(map(processes.alive, catching)))
    if found.handlers and not any(map(processes.alive, found.handlers)):
        own_save.handlers_exited(_exit_codes(job, found))


def _exit_codes(job: ProcessTree, found: handlers.Recipients) -> list[int | None]:
    """A stopped wrapper does not reap its child, whose exit code can therefore still be read."""
    if job.main_pid:
        return [processes.exit_code(pid) for pid in found.commands if not processes.alive(pid)]
    return [job.exit_code(_TO_EXIT)]


def _terminate_the_rest(job: ProcessTree) -> list[int]:
    """Signal every process, parents first, so that traps run. Return those that have a handler."""
    pids, main = job.own_pids, job.main_pid
    catching = [pid for pid in pids if processes.catches(pid, signal.SIGTERM)]
    if main in pids and main not in catching:  # Its end would be that of all the others.
        processes.send([main], signal.SIGSTOP)
        pids.remove(main)
    for number in (signal.SIGTERM, signal.SIGCONT):
        processes.send(pids, number)
    return catching


def _is_hurried(job: ProcessTree) -> bool:
    return any(isinstance(each, Stop) and not each.grace for each in job.folder.read_commands())
