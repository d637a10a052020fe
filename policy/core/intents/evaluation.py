"""Asks the rules what each condition means for a job, and records why."""

from decamp.events.reports import Failure
from decamp.events.values import Instant, format_instant
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import proof
from decamp.policy.core.nodes import conditions, liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.state import Condition, Intent, Job, Node, RuleMatch, Run, Step, facts
from decamp.policy.core.state.fleet import Fleet
from decamp.rules import EventFacts, Facts, Match, Rule

RACE = 3600.0
"""A deadline nearer than this is raced. A further one leaves time to be held back."""

_LOOK_AGAIN = 15.0
_WORTH_WAITING_FOR = 300.0
_NEVER_LEISURELY = ("spot.reclaim", "job.preempt")
RESCUES = (*_NEVER_LEISURELY, "gpu.fault", "node.silent", "job.failed")
_SLACK = 1e-3
_NEAR_ENOUGH = 0.02


def intents(fleet: Fleet, job: Job, run: Run) -> list[Intent]:
    """All that is wanted of a job now. For what will be wanted later, it sets a timer."""
    wanted = [job.order]
    current = {"periodic"}
    for name in run.present:
        node = fleet.nodes[name]
        for key, condition in list(node.conditions.items()):
            if conditions.concerns(condition, job, run):
                current.add(conditions.key_for(job, node, key))
                wanted.append(_on_condition(fleet, job, run, node, key, condition))
    for key in [key for key in run.rulings if key not in current]:
        del run.rulings[key]
        fleet.out.records["jobs", job.uid] = None
    if run.step is Step.RUNNING:
        # A periodic save would lose to any intent that nothing can hold back.
        if run.check or all(intent is None or intent.voluntary for intent in wanted):
            wanted.append(_periodic(fleet, job, run))
        outcomes.answer(
            fleet,
            job,
            True,
            "runs on: the notice no longer holds",
            lambda waiter: waiter.condition and waiter.condition not in current,
        )
    return [intent for intent in wanted if intent]


def after_the_fact(fleet: Fleet, job: Job, known: Facts, event: EventFacts) -> Intent | None:
    """What to do about a run that is already over. It is too late to save it, or to wait."""
    match = fleet.rules.match(known)
    _record(fleet, job, event.kind, match, "")
    rule = match.rule
    stats.fired(fleet, rule.name if rule else None)
    if rule is None or rule.do == "ignore" or rule.do == "checkpoint":
        return None
    action = "recover" if rule.do == "migrate" else rule.do
    return Intent(action, event.kind, rule.name, event, at=(known.node.name,))


def _on_condition(
    fleet: Fleet, job: Job, run: Run, node: Node, name: str, condition: Condition
) -> Intent | None:
    key = conditions.key_for(job, node, name)

    def tell(message: str) -> None:
        outcomes.answer(fleet, job, True, message, lambda waiter: waiter.condition == key)

    event = facts.of_condition(condition)
    match = fleet.rules.match_for_all(condition.kind) or fleet.rules.match(
        facts.about(fleet, job, facts.of_node(fleet, node), event)
    )
    rule = match.rule
    at = _starts_at(fleet, job, node, condition, rule) if rule else fleet.now
    later = f" at {format_instant(at)}" if at > fleet.now else ""
    ruling = run.rulings.get(key)
    if not ruling or (ruling.rule, ruling.round) != (rule and rule.name, condition.round):
        ruling = run.rulings[key] = RuleMatch(rule.name if rule else None, condition.round)
        stats.fired(fleet, ruling.rule)
    if ruling.told != (verdict := _verdict(rule, condition.kind) + later):
        ruling.told = verdict
        fleet.out.records["jobs", job.uid] = None
        _record(fleet, job, condition.kind, match, later)
    if fleet.rules.changes_with_time(condition.kind):
        fleet.wake(job, fleet.now + max(_LOOK_AGAIN, _until_raced(fleet, condition) / 100))

    if rule is None or rule.do == "ignore":
        tell(f"rule {rule.name} ignores the notice" if rule else "no rule matches the notice")
        return None
    if ruling.checkpoint == "done" and rule.do == "checkpoint":
        tell("already checkpointed for this notice")
        conditions.release(fleet, node, job, name)
        return None
    for waiter in job.waiters:
        if waiter.condition == key:
            waiter.want = rule.do
    if at > fleet.now:
        fleet.wake(job, at)
        if job.retry_at > at:  # Failures before its time must not make the rule late.
            job.retry_at = at
            fleet.out.records["jobs", job.uid] = None
        if at - fleet.now > _WORTH_WAITING_FOR:
            tell(f"rule {rule.name} will {rule.do}{later}")
        return None
    if rule.do == "checkpoint" and ruling.checkpoint is None:
        ruling.checkpoint = "wanted"
        fleet.out.records["jobs", job.uid] = None

    deadline = _race(fleet, job, node, condition)
    fence = condition.kind == "node.silent" and rule.do in ("recover", "restart")
    return Intent(
        action=rule.do,
        cause=condition.kind,
        rule=rule.name,
        event=event,
        method=rule.method,
        deadline=deadline,
        voluntary=rule.do != "checkpoint"
        and deadline is None
        and not condition.manual
        and condition.kind not in RESCUES,
        shun=rule.do == "migrate" and condition.runs is not None,
        fence=fence,
        at=tuple(run.present) if condition.everywhere and not fence else (node.name,),
    )


def _starts_at(fleet: Fleet, job: Job, node: Node, condition: Condition, rule: Rule) -> Instant:
    at = condition.since + (rule.for_ or 0.0)
    if rule.before is not None and (deadline := condition.deadline) is not None:
        at = max(at, deadline - rule.before)
    if condition.kind == "node.silent" and condition.since < fleet.listening_since:
        # It may have come back while we were not listening.
        at = max(at, fleet.listening_since + liveness.MISSED_HEARTBEATS * node.info.heartbeat)
    if condition.kind == "node.silent":
        at = max(at, liveness.lease_ends(fleet, job, node))
    return at


def _until_raced(fleet: Fleet, condition: Condition) -> float:
    return max((condition.deadline or 0.0) - RACE - fleet.now, 0.0)


def _race(fleet: Fleet, job: Job, node: Node, condition: Condition) -> Instant | None:
    if condition.kind in _NEVER_LEISURELY:
        return estimates.taken_at(node, condition)
    if wait := _until_raced(fleet, condition):
        fleet.wake(job, fleet.now + wait)
        return None
    return condition.deadline


def _periodic(fleet: Fleet, job: Job, run: Run) -> Intent | None:
    node = fleet.nodes[run.node]
    match = fleet.rules.periodic_for_all or fleet.rules.match_periodic(
        facts.about(fleet, job, facts.of_node(fleet, node), None)
    )
    rule = match.rule
    if fleet.rules.changes_with_time(None):
        fleet.wake(job, fleet.now + 4 * _LOOK_AGAIN)
    if "periodic" not in run.rulings and any(each.code == "error" for each in match.passed):
        run.rulings["periodic"] = RuleMatch(rule.name if rule else None, fleet.now)
        fleet.out.records["jobs", job.uid] = None
        _record(fleet, job, "periodic", match, "")
    if rule is None or rule.every is None or rule.do == "ignore" or liveness.among(fleet, run):
        return None

    intent = Intent("checkpoint", "periodic", rule.name, method=rule.method)
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure):
        return None  # `status` warns that the job cannot be saved.
    every = (
        estimates.interval(fleet, job, run, choice.method) if rule.every == "auto" else rule.every
    )
    left = every - estimates.work_at_risk(fleet, job)
    # A learnt interval creeps up while nothing fails, and is not worth chasing to the second.
    if left > (every * _NEAR_ENOUGH if rule.every == "auto" else _SLACK):
        fleet.wake(job, fleet.now + left)
        return intent if proof.wants_save(fleet, job, run, choice.method) else None
    return intent


def _verdict(rule: Rule | None, cause: str) -> str:
    return f"rule {rule.name} says {rule.do}" if rule else f"no rule matches {cause}"


def _record(fleet: Fleet, job: Job, cause: str, match: Match, later: str) -> None:
    fleet.rule_errors.update(each.about for each in match.passed if each.code == "error")
    message = _verdict(match.rule, cause) + later
    name = match.rule.name if match.rule else None
    fleet.say(job, "ruled", message, cause=cause, rule=name, reasons=match.passed)
