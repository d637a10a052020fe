"""Sends a job SIGTERM before it is killed, and gives its handlers time to run."""

import signal
import time
from collections.abc import Callable

from decamp.events.commands import Stop
from decamp.events.reports import Phase
from decamp.executors.linux import processes
from decamp.executors.runtimes import handlers
from decamp.executors.runtimes.process_tree import ProcessTree

_POLL = 0.05


def terminate(job: ProcessTree, grace: float) -> None:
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
    found = handlers.find(job.main_pid, signal.SIGTERM)
    # A second signal could interrupt the save that the first has begun.
    asked = job.signals.is_awaiting_exit
    job.signals.sent("SIGTERM")
    job.hold_wrappers(found.wrappers)
    processes.send([] if asked else found.handlers, signal.SIGTERM)
    if not wait(lambda: not any(map(processes.alive, (*found.handlers, *found.commands)))):
        return
    # What is left is a wrapper's trap or a helper. A wrapper with no trap must not go on.
    rest = [pid for pid in job.pids() if pid != job.init or job.main == 1]
    rest = [pid for pid in rest if processes.catches(pid, signal.SIGTERM)]
    processes.send(rest, signal.SIGTERM)
    processes.send(rest, signal.SIGCONT)
    wait(lambda: not any(map(processes.alive, rest)))


def _is_hurried(job: ProcessTree) -> bool:
    return any(isinstance(each, Stop) and not each.grace for each in job.folder.read_commands())
