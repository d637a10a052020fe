"""Ends a member and its shim. The processes are gone before the end is recorded."""

import contextlib
import os
import shutil
import time
from typing import Any, NoReturn

from decamp.events.reports import Failure, FailureKind, Phase
from decamp.executors.files import kept_layers
from decamp.executors.linux import inventory
from decamp.executors.methods.adoption import original
from decamp.executors.protocol import member
from decamp.executors.protocol.failures import REBOOTED, Failed
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim import commit_intent


def end(job: ProcessTree, phase: Phase, serial: int | None = None, **result: Any) -> NoReturn:
    """Kill the job, record its end and exit, from any thread. A serial is the command answered."""
    job.lock.acquire()
    running = (job.record.phase is Phase.RUNNING or job.let_go) and not job.stopping
    code = None
    with contextlib.suppress(ChildProcessError):  # Another shim started the job.
        code = job.exit_code()
    finished = running and code is not None and not job.signals.interruption(code)
    if phase is Phase.STOPPED and finished:
        phase, result = Phase.EXITED, {"exit_code": code}
    job.finish(phase)
    original.settle(job)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    if phase in (Phase.STOPPED, Phase.BROKEN):
        result["own_save"] = job.own_save(code)
    kept_layers.keep(job.folder, job.record, phase)
    if shutil.disk_usage(job.folder.path).free < 1024**2:
        job.folder.discard_data()
    result |= {"catches_sigterm": job.catches_sigterm, "ended": time.time()}
    job.write(member.ended(job.record, phase, serial, **result))
    job.folder.discard_data()
    os._exit(0)


def exited(job: ProcessTree, code: int) -> NoReturn:
    if job.record.phase is Phase.RUNNING:
        end(job, Phase.EXITED, exit_code=code)
    message = "its processes were killed before they were activated"
    end(job, Phase.BROKEN, failure=Failed("killed", message, FailureKind.TRANSIENT).failure)


def clear_up(job: ProcessTree) -> NoReturn:
    """End a member whose shim died, losing its exit status. Finish any final commit first."""
    job.finish(Phase.SAVED if job.folder.commit_intent.exists() else Phase.BROKEN)
    if job.record.boot_id != inventory.boot_id():
        lost = REBOOTED
    else:
        message = "its shim was killed, so it was ended"
        lost = Failure(code="shim_killed", message=message, kind=FailureKind.TRANSIENT)
    with contextlib.suppress(FileNotFoundError, ValueError):
        if image := commit_intent.carry_out(job):
            end(job, Phase.SAVED, image.checkpoint, image=image, **job.watch.read())
    end(job, Phase.BROKEN, failure=lost)
