"""Deals with a stop signal that the launcher holds, if the agent does not do so in time."""

import contextlib
import logging
import time

from decamp.events.commands import OfflineSaves, Save
from decamp.events.reports import Phase
from decamp.executors.pods.launcher import LauncherError, State
from decamp.executors.protocol.offline_schedule import OfflineSchedule
from decamp.executors.runtimes.pod_tree import PodTree
from decamp.executors.shim.lease import uptime
from decamp.executors.state.member_dir import notify, offline_saves_file, replace

log = logging.getLogger(__name__)

_UNJUDGED, _DISRUPTED = 1 / 4, 1 / 2
"""How much of the grace period is the agent's, before and after it has found a disruption."""
_LOOK_EVERY = 0.25


def watch(job: PodTree) -> None:
    """Wake the shim at each change of the launcher's state, until the container ends."""
    tried = False
    while state := job.state():
        if _is_overdue(job, state) and not _is_saving(job):
            with contextlib.suppress(LauncherError, OSError):
                job.launcher.mark_disrupted()  # For all that we can tell.
                save, tried = None if tried else _armed_save(job), True
                if save:
                    log.warning("no agent attends to the pod's stop signal, so the job is saved")
                    replace(job.folder.offline_save, save.model_dump_json().encode())
                else:
                    log.warning("no agent attends to the pod's stop signal, so it is passed on")
                    job.launcher.pass_stop_on()
        try:
            job.launcher.wait(state, _LOOK_EVERY if state.stop == "held" else None)
        except LauncherError:
            time.sleep(_LOOK_EVERY)
        notify(job.folder.shim_fifo)


def _is_overdue(job: PodTree, state: State) -> bool:
    share = _DISRUPTED if state.disrupted else _UNJUDGED
    due = state.stop_came + share * job.container.grace
    return state.stop == "held" and state.phase == "running" and uptime() >= due


def _is_saving(job: PodTree) -> bool:
    """Whether a final save has been asked for, and has not failed."""
    folder = job.folder
    ordered = any(isinstance(each, Save) and each.final for each in folder.read_commands())
    return ordered or folder.offline_save.exists() or folder.commit_intent.exists()


def _armed_save(job: PodTree) -> Save | None:
    if job.record.phase not in (Phase.RUNNING, Phase.SAVING):
        return None
    with contextlib.suppress(OSError, ValueError):
        armed = offline_saves_file(job.folder.path.parent.parent).read_bytes()
        schedule = OfflineSchedule(0.0, OfflineSaves.model_validate_json(armed))
        save = schedule.save_for(job.folder.member)
        if save and not save.gang and (not save.kinds or "job.preempt" in save.kinds):
            return schedule.command_for(save)
    return None
