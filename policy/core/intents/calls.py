"""Makes the calls that rules ask for. Every rule that matches calls, whichever action wins."""

from decamp.events.calls import Call, CallData
from decamp.events.kinds import traits
from decamp.policy.core.outputs import outbox, stats
from decamp.policy.core.scheduler import needs
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent, StartPlan
from decamp.policy.core.state.job import Job
from decamp.rules import EventFacts, NodeFacts, Rule

_POLL = 15.0
_REMEMBERED = 64
_LONGEST_MESSAGE = 1000


def on_event(
    fleet: Fleet,
    job: Job,
    event: EventFacts,
    key: str,
    message: str,
    *,
    node: NodeFacts | None = None,
    lasting: bool = False,
) -> None:
    """Have each rule that matches call once for this key.

    Only a `lasting` event can be waited on, by `for`, `before` or a condition on time.
    """
    for rule in fleet.rules.calling:
        made = f"{rule.name} {event.kind} {key}"
        if not rule.covers(event.kind) or made in job.calls_made:
            continue
        at = event.since + (rule.for_ or 0.0)
        if rule.before is not None and event.deadline is not None:
            at = max(at, event.deadline - rule.before)
        if lasting and at > fleet.now:
            fleet.wake(job, at)
            continue
        facts = rule_context.of_job(fleet, job, node or rule_context.of_place(fleet, job), event)
        if (result := rule.when is None or rule.when.test(facts)) is True:
            job.calls_made = [*job.calls_made[1 - _REMEMBERED :], made]
            make(fleet, job, rule, event, message, facts.node.name)
        elif result:
            fleet.rule_errors[rule.name] += 1
        elif lasting and rule.when and rule.when.drifts:
            fleet.wake(job, fleet.now + _POLL)


def job_waits(fleet: Fleet, job: Job, plan: StartPlan, code: str) -> None:
    """Call for a job that waits for hardware, once each time that it joins the queue."""
    event = EventFacts(kind="job.waiting", since=plan.since, reason=code)
    on_event(fleet, job, event, str(plan.since), job.reason, lasting=True)


def job_ended(fleet: Fleet, job: Job) -> None:
    event = EventFacts("job.ended", since=fleet.now, reason=job.state, exit_code=job.exit_code or 0)
    on_event(fleet, job, event, str(fleet.now), f"{job.state}: {job.reason}")


def rescue_failed(fleet: Fleet, job: Job, intent: Intent | None, reason: str, message: str) -> None:
    """Call, once for each run and reason, if the intent that has gone wrong was a rescue."""
    if intent and (traits(intent.cause).rescue or intent.deadline is not None):
        event = EventFacts(kind="rescue.failed", since=fleet.now, reason=reason)
        on_event(fleet, job, event, f"{reason} {job.epoch}", message)


def make(fleet: Fleet, job: Job, rule: Rule, event: EventFacts, message: str, node: str) -> None:
    need = needs.need_of(fleet, job)
    data = CallData(
        rule=rule.name,
        job=job.name,
        uid=job.uid,
        state=job.state,
        node=node or None,
        reason=event.reason[:_LONGEST_MESSAGE],
        message=message[:_LONGEST_MESSAGE],
        priority=job.spec.priority,
        labels=job.spec.labels,
        owner=job.spec.owner.uid,
        exit_code=job.exit_code,
        need=need and need.model_copy(update={"jobs": (job.name,), "count": 1}),
    )
    # The time keeps it unique even if a lost journal has set the job's serials back.
    id_ = f"{job.uid}-{job.next_serial()}-{int(fleet.now)}"
    fleet.journal("jobs", job.uid)
    if rule.do is None:
        stats.fired(fleet, rule.name)
    outbox.add(fleet, job, Call(id=id_, kind=event.kind, at=fleet.now, data=data))
