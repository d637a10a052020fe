"""Keeps the calls that rules have made until their receivers have taken them."""

from decamp.events.api import CallsStatus
from decamp.events.calls import MAX_WAITING_CALLS, Call
from decamp.policy.core.outputs import stats
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job


def add(fleet: Fleet, job: Job, call: Call) -> None:
    rule = call.data.rule
    if fleet.calls_waiting[rule] < MAX_WAITING_CALLS:
        fleet.state.calls[call.id] = call
        fleet.calls_waiting[rule] += 1
        fleet.journal("calls", call.id)
        fleet.record(job, "call", f"rule {rule} calls its webhook", cause=call.kind, rule=rule)
        return
    full = f"{MAX_WAITING_CALLS:,} calls of rule {rule} wait for their receiver, which is the limit"
    message = f"a call is lost: {full}"
    fleet.record(job, "call_dropped", message, cause=call.kind, rule=rule, figures={"calls": 1})
    if stats.dropped_call(fleet, rule) == 1:
        fleet.record(None, "call_dropped", f"new calls are lost: {full}", rule=rule)


def attempted(fleet: Fleet, id_: str, error: str) -> None:
    """Take in the result of one attempt to deliver a call."""
    if (call := fleet.state.calls.get(id_)) is None:
        return
    rule = call.data.rule
    if error:
        if rule not in fleet.call_errors:
            message = f"a call of rule {rule} has failed, and is tried again: {error}"
            fleet.record(None, "call_failed", message, rule=rule)
        fleet.call_errors[rule] = error
        return
    _remove(fleet, call)
    if not fleet.calls_waiting[rule]:
        failed, lost = fleet.call_errors.pop(rule, None), stats.forget_dropped_calls(fleet, rule)
        if failed or lost:
            message = f"the calls of rule {rule} have been delivered"
            message += f", except for {lost:,} that were lost" if lost else ""
            fleet.record(None, "calls_delivered", message, rule=rule)


def drop_orphans(fleet: Fleet) -> None:
    """Drop the calls whose rule has gone, and with it their receiver's address."""
    for name, count in list(fleet.calls_waiting.items()):
        if not ((rule := fleet.rules.get(name)) and rule.call):
            for call in [each for each in fleet.state.calls.values() if each.data.rule == name]:
                _remove(fleet, call)
            fleet.call_errors.pop(name, None)
            stats.forget_dropped_calls(fleet, name)
            message = f"{count:,} waiting calls are lost, as rule {name} no longer has a webhook"
            fleet.record(None, "call_dropped", message, rule=name, figures={"calls": count})


def status(fleet: Fleet) -> tuple[CallsStatus, ...]:
    return tuple(
        CallsStatus(
            rule=rule,
            waiting=count,
            dropped=fleet.state.stats.dropped_calls.get(rule, 0),
            error=fleet.call_errors.get(rule, ""),
        )
        for rule, count in sorted(fleet.calls_waiting.items())
    )


def _remove(fleet: Fleet, call: Call) -> None:
    del fleet.state.calls[call.id]
    fleet.journal("calls", call.id)
    fleet.calls_waiting[call.data.rule] -= 1
    if not fleet.calls_waiting[call.data.rule]:
        del fleet.calls_waiting[call.data.rule]
