"""Has a job save itself for a move to nodes that could not restore a CRIU image of it."""

from dataclasses import replace

from decamp.events.model import Method
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.scheduler import placement
from decamp.policy.core.scheduler.placers import placer_of
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Run


def adjust(fleet: Fleet, job: Job, run: Run, intent: Intent) -> Intent:
    """Mark a move as `portable` if every target has another driver, GPU type or processor.

    A target that is only busy is waited for, since a CRIU image alone restores exactly.
    """

    def has_target(method: Method) -> bool:
        request = placement.request_for_running(fleet, job, run, intent, method)
        request.ignore_usage = True
        return bool(placement.search(fleet, request).assignments)

    if (intent.action, intent.method) != ("migrate", "auto") or not job.saves_itself:
        return intent
    if intent.cause == "job.blocking":  # It can wait for the node that it leaves.
        return intent
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure) or choice.method != "criu" or not placer_of(job).knows_nodes:
        return intent
    portable = not has_target("criu") and has_target("application")
    return replace(intent, portable=True) if portable else intent
