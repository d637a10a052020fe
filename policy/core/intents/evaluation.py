"""Evaluates the rules: turns the conditions and timers that concern a job into intents."""

from decamp.events.kinds import traits
from decamp.events.reports import Failure
from decamp.events.values import Instant, format_instant
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.intents import blocking, calls, proof, triggers
from decamp.policy.core.nodes import conditions, liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Condition, Node
from decamp.policy.core.state.run import RuleMatch, Run, Running
from decamp.rules import EventFacts, Facts, Match, Rule

RACE = 3600.0
"""A deadline nearer than this is urgent. A later one leaves time to hold the move back."""

_POLL = 15.0
_WORTH_WAITING_FOR = 300.0
_SLACK = 1e-3
_NEAR_ENOUGH = 0.02


def intents(fleet: Fleet, job: Job, run: Run) -> list[Intent]:
    """List all that is wanted of a job now, and set a timer for what will be wanted later."""
    wanted = [job.manual_intent]
    current = {"periodic"}
    for name in run.present:
        node = fleet.nodes[name]
        for key, condition in list(node.conditions.items()):
            if conditions.concerns(condition, job, run):
                current.add(conditions.key_for(job, node, key))
                wanted.append(_on_condition(fleet, job, run, node, key, condition))
    for key in [key for key in run.matches if key not in current]:
        del run.matches[key]
        fleet.journal("jobs", job.uid)
    if not any(intent and intent.leaves and not intent.voluntary for intent in wanted):
        triggers.update(fleet, job)
        wanted += [blocking.intent(fleet, job, run), *triggers.intents(fleet, job, run)]
    if isinstance(run.phase, Running):
        # A periodic save would lose to any intent that nothing can hold back.
        if run.check or all(intent is None or intent.voluntary for intent in wanted):
            wanted.append(_periodic(fleet, job, run))
        outcomes.notices_over(fleet, job, current)
    return [intent for intent in wanted if intent]


def intent_after_loss(fleet: Fleet, job: Job, facts: Facts, event: EventFacts) -> Intent | None:
    """Ask the rules about a run that is already over, when it is too late to save it or to wait."""
    match = fleet.rules.match(facts)
    _record(fleet, job, event.kind, match, "")
    rule = match.rule
    stats.fired(fleet, rule.name if rule else None)
    if rule is None or rule.do not in ("migrate", "suspend", "recover", "restart"):
        return None
    action = "recover" if rule.do == "migrate" else rule.do
    return Intent(action, event.kind, rule.name, event, at=(facts.node.name,))


def _on_condition(
    fleet: Fleet, job: Job, run: Run, node: Node, name: str, condition: Condition
) -> Intent | None:
    key = conditions.key_for(job, node, name)

    event = rule_context.of_condition(condition)
    match = fleet.rules.match_for_all(condition.kind) or fleet.rules.match(
        rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), event)
    )
    if fleet.rules.calling:
        message, facts = conditions.describe(condition), rule_context.of_node(fleet, node)
        calls.on_event(
            fleet, job, event, f"{key} {condition.round}", message, node=facts, lasting=True
        )
    rule = match.rule
    at = _starts_at(fleet, job, node, condition, rule) if rule else fleet.now
    later = f" at {format_instant(at)}" if at > fleet.now else ""
    known = run.matches.get(key)
    if not known or (known.rule, known.round) != (rule and rule.name, condition.round):
        known = run.matches[key] = RuleMatch(rule.name if rule else None, condition.round)
        stats.fired(fleet, known.rule)
        # Such a job's checkpoint begins a new run, which must not answer the same notice again.
        if job.spec.saves_and_exits and run.source and run.source.at >= condition.round:
            known.checkpoint = "done"
    if known.logged != (verdict := (rule.do if rule else None, int(at) if later else None)):
        known.logged = verdict
        fleet.journal("jobs", job.uid)
        _record(fleet, job, condition.kind, match, later)
    if fleet.rules.changes_with_time(condition.kind):
        fleet.wake(job, fleet.now + max(_POLL, _until_raced(fleet, condition) / 100))

    if rule is None or rule.do not in ("checkpoint", "migrate", "suspend", "recover", "restart"):
        outcomes.settled_notice(
            fleet,
            job,
            key,
            f"rule {rule.name} ignores the notice" if rule else "no rule matches the notice",
        )
        return None
    if known.checkpoint == "done" and rule.do == "checkpoint":
        outcomes.settled_notice(fleet, job, key, "already checkpointed for this notice")
        conditions.release(fleet, node, job, name)
        return None
    for waiter in job.waiters:
        if waiter.condition == key:
            waiter.want = rule.do
    if at > fleet.now:
        fleet.wake(job, at)
        if job.retry_at > at:  # Failures before its time must not make the rule late.
            job.retry_at = at
            fleet.journal("jobs", job.uid)
        if at - fleet.now > _WORTH_WAITING_FOR:
            outcomes.settled_notice(fleet, job, key, f"rule {rule.name} will {rule.do}{later}")
        return None
    if rule.do == "checkpoint" and known.checkpoint is None:
        known.checkpoint = "wanted"
        fleet.journal("jobs", job.uid)

    deadline = _deadline(fleet, job, node, condition)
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
        and not traits(condition.kind).rescue,
        exclude_origin=rule.do == "migrate" and condition.runs is not None,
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


def _deadline(fleet: Fleet, job: Job, node: Node, condition: Condition) -> Instant | None:
    if traits(condition.kind).imminent:
        return node.taken_at(condition)
    if wait := _until_raced(fleet, condition):
        fleet.wake(job, fleet.now + wait)
        return None
    return condition.deadline


def _periodic(fleet: Fleet, job: Job, run: Run) -> Intent | None:
    node = fleet.nodes[run.node]
    match = fleet.rules.periodic_for_all or fleet.rules.match_periodic(
        rule_context.of_job(fleet, job, rule_context.of_node(fleet, node), None)
    )
    rule = match.rule
    if fleet.rules.changes_with_time(None):
        fleet.wake(job, fleet.now + 4 * _POLL)
    if "periodic" not in run.matches and any(each.code == "error" for each in match.passed):
        run.matches["periodic"] = RuleMatch(rule.name if rule else None, fleet.now)
        fleet.journal("jobs", job.uid)
        _record(fleet, job, "periodic", match, "")
    if (
        rule is None
        or rule.every is None
        or rule.do == "ignore"
        or liveness.silent_nodes(fleet, run)
    ):
        return None

    intent = Intent("checkpoint", "periodic", rule.name, method=rule.method)
    choice = methods.choose(fleet, job, run, intent)
    if isinstance(choice, Failure):
        return None  # `status` warns that the job cannot be saved.
    every = (
        estimates.interval(fleet, job, run, choice.method) if rule.every == "auto" else rule.every
    )
    left = every - job.work_at_risk(fleet.now)
    # A learnt interval creeps up while nothing fails, and is not worth chasing to the second.
    if left > (every * _NEAR_ENOUGH if rule.every == "auto" else _SLACK):
        fleet.wake(job, fleet.now + left)
        return intent if proof.wants_save(fleet, job, run, choice.method) else None
    return intent


def _record(fleet: Fleet, job: Job, cause: str, match: Match, later: str) -> None:
    fleet.rule_errors.update(each.about for each in match.passed if each.code == "error")
    rule = match.rule
    message = (f"rule {rule.name} says {rule.do}" if rule else f"no rule matches {cause}") + later
    name = rule.name if rule else None
    fleet.record(job, "ruled", message, cause=cause, rule=name, reasons=match.passed)
