"""Tells the user what the engine decides and knows about the job, in place of `status`."""

import logging
import re

import anyio

from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import ExecOptions
from decamp.events.api import Decision
from decamp.executors.agent.allocation import Allocation
from decamp.executors.linux import privileges

log = logging.getLogger(__name__)

_WORTH_A_LINE = ("cold_start", "start_failed", "remark", "running", "saved", "save_failed")
_ASK_EVERY = 1.0
_ASK_A_FLEET_EVERY = 30.0


def log_decision(decision: Decision) -> None:
    first_start = decision.event == "running" and "lost" not in decision.figures
    if decision.event in _WORTH_A_LINE and not first_start:  # `take_over` has already logged that.
        log.info("%s: %s", decision.job, decision.message)


async def log_warnings(options: ExecOptions, engine: Engine, allocation: Allocation) -> None:
    """Say at the start if the job may not be saved, and from then on log each new warning."""
    while allocation.node is None:  # noqa: ASYNC110
        await anyio.sleep(0.05)
    if (why := _why_not_frozen(options, allocation.node.no_criu)) and not options.declares_save:
        log.info(
            "%s is saved only if an adapter or the handshake answers, and otherwise gets SIGTERM, "
            "since CRIU cannot freeze it: %s",
            options.name,
            why,
        )
    told: set[str] = set()
    while True:
        await anyio.sleep(_ASK_A_FLEET_EVERY if options.managed else _ASK_EVERY)
        job = await engine.job()
        for warning in job.warnings if job and job.uid == allocation.uid else ():
            if (gist := re.sub(r"\d[\w.]*", "", warning)) not in told:  # Its figures may drift.
                told.add(gist)
                log.info("%s: %s", options.name, warning)


def _why_not_frozen(options: ExecOptions, no_criu: str) -> str:
    if options.spec.members > 1:
        return "it has several tasks"
    return no_criu if privileges.may_change_user() else "that needs root, with its capabilities"
