"""Answers questions about the fleet, and changes nothing in it."""

import copy
import math
import pickle
from collections.abc import Iterator

from decamp.events.api import Answer, Decision, Query, Submit
from decamp.events.model import JobSpec
from decamp.events.notices import Notice
from decamp.events.reports import Failure
from decamp.events.values import Instant, as_datetime
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.core import Core
from decamp.policy.core.inputs import notices
from decamp.policy.core.inputs.messages import Input, Noticed
from decamp.policy.core.intents import rollout
from decamp.policy.core.queries import pods, status
from decamp.policy.core.scheduler import placement
from decamp.policy.core.state.fleet import Fleet, Output, Refused
from decamp.policy.core.state.run import name_nodes

LISTS = ("nodes", "jobs", "checkpoints", "pods")
"""The fields of an answer that go on from piece to piece."""
_VIEWS = {"status": status.status, "checkpoints": status.checkpoints, "pods": pods.statuses}


def answer(core: Core, now: Instant, query: Query) -> Answer:
    if query.about in ("plan", "rollout"):
        return dry_run(_clone(core), now, query)
    pieces = list(in_pieces(core, now, query))
    lists = {name: tuple(row for each in pieces for row in getattr(each, name)) for name in LISTS}
    return pieces[0].model_copy(update=lists)


def in_pieces(core: Core, now: Instant, query: Query) -> Iterator[Answer]:
    """Answer a query that lists things. The core may take turns between the pieces."""
    fleet = core.fleet
    fleet.now = max(fleet.now, now)
    view = _VIEWS[query.about]
    try:
        yield from view(fleet, query)
    except Refused as refusal:
        yield Answer(error=str(refusal))


def dry_run(clone: Core, now: Instant, query: Query) -> Answer:
    """Answer a `plan` or `rollout` from a copy of the core, which is of no use afterwards."""
    clone.handle(now)
    fleet = clone.fleet
    try:
        if query.about == "rollout":
            return Answer(stranded=tuple(rollout.stranded(fleet, fleet.nodes, query.driver)))
        if query.spec:
            return _plan_submission(clone, query.spec)
        if query.notice is None:
            raise Refused("a plan needs a notice or a job")
        return _plan(clone, query.notice)
    except Refused as refusal:
        return Answer(error=str(refusal))


def _clone(core: Core) -> Core:
    fleet = core.fleet
    clone = Core(fleet.rules, pickle.loads(pickle.dumps(fleet.state)))  # Much faster than deepcopy.
    clone.fleet.liveness = copy.deepcopy(fleet.liveness)
    clone.handle(fleet.now)
    clone.fleet.listening_since = fleet.listening_since
    return clone


def _plan(clone: Core, notice: Notice) -> Answer:
    """Give the notice to the core, so that the plan is the real decision."""
    fleet = clone.fleet
    _, node = notices.target(fleet, notice)
    stranded = []
    if notice.kind == "driver.upgrade" and notice.node and node:
        stranded = rollout.stranded(fleet, [node.name], notice.driver)
    out = _suppose(clone, Noticed(notice, "plan"))
    return Answer(decisions=tuple(out.decisions), stranded=tuple(stranded))


def _plan_submission(clone: Core, spec: JobSpec) -> Answer:
    out = _suppose(clone, Submit(ticket="plan", spec=spec))
    refusals = [each.message for each in out.outcomes if each.ticket == "plan" and not each.ok]
    return Answer(error=refusals[0]) if refusals else Answer(decisions=tuple(out.decisions))


def _suppose(clone: Core, message: Input) -> Output:
    fleet = clone.fleet
    # What else is due has nothing to do with the question.
    fleet.due.background.clear()
    fleet.trigger_scan.next_at = math.inf
    out = clone.handle(fleet.now, message)
    for uid in dict.fromkeys([each.uid for each in out.decisions if each.uid]):
        out.decisions += _destination(fleet, uid)
    return out


def _destination(fleet: Fleet, uid: str) -> list[Decision]:
    """Say where a leaving job would go, and reserve that place against the next one's plan."""
    job = fleet.jobs[uid]
    run = job.live
    intent = run and (run.checking or run.intent or fleet.saves.intent_of(job))
    intent = run.blocking.intent if run and run.blocking else intent
    if not (run and intent and intent.action in ("migrate", "recover", "restart")):
        return []
    choice = run.pending_checkpoint or methods.choose(fleet, job, run, intent)
    method = "criu" if isinstance(choice, Failure) else choice.method
    request = placement.request_for_running(fleet, job, run, intent, method)
    if not intent.saves:
        kept = job.good_checkpoints if intent.action == "recover" else []
        request.images, request.excluded = kept[0].images if kept else (), ()
    found = placement.search(fleet, request)
    job.reservation = job.reservation or found.assignments
    fleet.update(job)
    message = (
        f"would go to {name_nodes(job.reservation)}"
        if job.reservation
        else "would wait: no node can take it"
    )
    return [
        Decision(
            at=as_datetime(fleet.now),
            event="placed" if job.reservation else "waiting",
            message=message,
            job=job.name,
            uid=uid,
            cause=intent.cause,
            rule=intent.rule,
            reasons=tuple(found.reasons),
        )
    ]
