"""Tells a launcher whose job has exited with 0 whether its pod is being deleted.

A `preStop` hook or a sidecar can end the job before any signal comes, and that is no success.
"""

import logging

import anyio

from decamp.executors.agent.pods import launchers
from decamp.executors.agent.pods.api import Api, NoAnswer
from decamp.executors.pods.container import PodContainer
from decamp.executors.pods.launcher import Launcher

log = logging.getLogger(__name__)

_TO_ANSWER = 8.0
"""The launcher waits for ten seconds."""


async def check(api: Api, namespace: str, container: PodContainer) -> None:
    """Without an answer the job's own word holds. Raises `LauncherGone`."""
    launcher, deleted = Launcher(container.pid, container.started), False
    try:
        with anyio.fail_after(_TO_ANSWER):
            pod = await api.pod(namespace, container.name)
        deleted = pod is None or "deletionTimestamp" in pod["metadata"]
    except (NoAnswer, TimeoutError) as error:
        why = str(error) or "timed out"
        log.warning("cannot tell if pod %s/%s is deleted: %s", namespace, container.name, why)
    await launchers.ask(launcher.mark_deleted if deleted else launcher.mark_wanted)
