"""Finds the node that a job would go to, before a rule stops it for nothing urgent."""

from dataclasses import replace

from decamp.events.model import Method
from decamp.events.reports import Failure
from decamp.events.values import format_duration
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.scheduler import placement, room
from decamp.policy.core.scheduler.request import PlacementRequest
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run

_SEARCH_INTERVAL = 0.1
"""Between two searches in the whole fleet, so that many waiting moves cost little."""
_RETRY = 30.0


def request_for(fleet: Fleet, job: Job, run: Run, intent: Intent) -> PlacementRequest:
    """Describe the target of a move that a `while` rule asks for."""
    method = _method(fleet, job, run, intent)
    request = placement.request_for_running(fleet, job, run, intent, method)
    request.bounded = True
    request.veto = lambda node: _veto(fleet, job, run, method, node)
    return request


def why_held(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Say why a `while` rule may not stop the job yet, or a pod's move that can wait must."""
    under_way = run.checking or (run.intent and run.intent.leaves)
    optional = intent.voluntary and intent.action == "migrate" and not intent.needs_target
    if job.spec.pod and optional and not under_way:
        method = _method(fleet, job, run, intent)
        request = placement.request_for_running(fleet, job, run, intent, method)
        if not placement.search(fleet, request).assignments:
            fleet.wake(job, fleet.now + _RETRY)
            return "no node could take its next pod"
    if intent.cause != "while" or not intent.leaves or under_way:
        return None
    if intent.needs_target and fleet.now < (turn := _turn(fleet, job)):
        fleet.wake(job, turn)
        return "no node that it should move to has room"
    return why_stranded(fleet, job, run, intent) if intent.action == "suspend" else None


def note_search(fleet: Fleet, job: Job, *, found: bool) -> None:
    """Note that the job has had its turn, and give it another if there was no target."""
    fleet.target_turns.pop(job.uid, None)
    if not found:
        fleet.target_turns[job.uid] = max(_turn(fleet, job), fleet.now + _RETRY)
        fleet.due.jobs[job.uid] = None


def why_stranded(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Say why a job that is stopped now might never run again."""
    if job.proof.state == "failed":
        return job.proof.reason
    request = placement.request_for_running(
        fleet, job, run, intent, _method(fleet, job, run, intent)
    )
    request = replace(request, excluded=(), preferred=run.nodes, ignore_usage=True, bounded=True)
    found = placement.search(fleet, request)
    return None if found.assignments else f"no node could take it back: {found.summary}"


def _turn(fleet: Fleet, job: Job) -> float:
    if job.uid not in fleet.target_turns:
        fleet.target_turns[job.uid] = max(fleet.now, fleet.next_target_turn)
        fleet.next_target_turn = fleet.target_turns[job.uid] + _SEARCH_INTERVAL
    return fleet.target_turns[job.uid]


def _method(fleet: Fleet, job: Job, run: Run, intent: Intent) -> Method:
    choice = run.pending_checkpoint or methods.choose(fleet, job, run, intent)
    return "criu" if isinstance(choice, Failure) else choice.method


def _veto(fleet: Fleet, job: Job, run: Run, method: Method, node: Node) -> Failure | None:
    """Refuse a node that the job would leave again, may not have yet, or may not leave in time."""
    facts = rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), None)
    for rule in fleet.rules.on_state:
        about_node = rule.do == "migrate" and rule.while_ and rule.while_.reads("node.")
        if about_node and rule.while_ and rule.while_.test(facts) is True:
            return Failure(code="no_better", message=f"rule {rule.name} would move it on again")
    if node.name in fleet.due.vacancies and all(it.node != node.name for it in job.reservation):
        return Failure(code=room.NOMINATED, message="its room is first offered to the queue")
    if node.conditions:
        return Failure(code="under_notice", message="it is under notice")
    window = node.notice_window
    if window is not None and estimates.save_seconds(fleet, job, run, method) > window:
        message = f"the job's save needs more than the {format_duration(window)} of notice there"
        return Failure(code="short_notice", message=message)
    return None
