"""Compares an `expect` step with the state of the simulated fleet."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from decamp.events.api import Decision, JobStatus, Query
from decamp.events.calls import Call as Made
from decamp.events.values import format_duration, format_size
from decamp.policy.core.queries import answers, status
from decamp.rules.documents import Where
from decamp.rules.problems import quote
from decamp.simulator.ruletests.history import count
from decamp.simulator.ruletests.schema import Call, Count, Expect, Time
from decamp.simulator.world import Client, World

_Difference = tuple[str, str] | None
"""The expected and the actual value as two halves of a sentence, or None if they agree."""


def unmet(
    expect: Expect, world: World, told: Sequence[Decision], clients: Mapping[str, Client]
) -> Iterator[tuple[Where, str]]:
    """Yield a message for each key of `expect` that does not hold."""
    lead, name = f"at {format_duration(world.elapsed)}", expect.job or expect.node
    answer = answers.answer(world.core, world.clock.now, Query(about="status", job=expect.job))
    if answer.error or not (expect.job or name in world.core.fleet.nodes):
        yield (), f"{lead}, the engine does not know of {name}"
        return
    if expect.job:
        history = [each for each in told if each.uid == answer.jobs[0].uid]
    else:
        history = [each for each in told if each.node == name and not each.job]
    for key in expect.claims:
        if key == "says":
            difference = _says(expect.says or "", history)
        elif key == "client":
            difference = _client(expect.client or "", clients[expect.job or ""], world)
        elif expect.job:
            difference = _of_job(key, expect, world, answer.jobs[0], history)
        else:
            state, why = status.node_state(world.core.fleet, world.core.fleet.nodes[str(name)])
            difference = _state(expect, state, why)
        if difference:
            yield (key,), f"{lead}, expected {name} {difference[0]}, but {difference[1]}"


def _of_job(
    key: str, expect: Expect, world: World, job: JobStatus, history: list[Decision]
) -> _Difference:
    account, kept = world.accounts()[job.uid], world.core.fleet.jobs[job.uid].good_checkpoints
    calls = [each for each in world.receiver.taken if each.data.uid == job.uid]
    match key:
        case "state":
            return _state(expect, job.state, job.reason)
        case "node" if job.node != expect.node:
            where = f"on {job.node}" if job.node else f"{job.state}, on no node"
            return f"to be on {expect.node}", f"it is {where}"
        case "nodes" if list(job.nodes) != expect.nodes:
            where = f"on {', '.join(job.nodes)}" if job.nodes else f"{job.state}, on no node"
            return f"to be on {', '.join(expect.nodes or ()) or 'no node'}", f"it is {where}"
        case "rule":
            return _rule(expect.rule or "", history)
        case "method" if not kept or kept[0].method != expect.method:
            found = f"that was by {kept[0].method}" if kept else "it has no checkpoint"
            return f"to have last been saved by {expect.method}", found
        case "checkpoints":
            return _within(expect.checkpoints, len(kept), "checkpoint")
        case "saves" | "yields" | "suspensions" | "resumes" | "moves":
            return _within(getattr(expect, key), count(history)[key], key.removesuffix("s"))
        case "calls":
            return _within(expect.calls, len(calls), "call")
        case "call" if expect.call:
            return _call(expect.call, calls, world)
        case "cold_starts":
            return _within(expect.cold_starts, account.cold_starts, "cold start")
        case "lost":
            return _within(expect.lost, round(sum(account.lost.values())), "work")
    return None


def _state(expect: Expect, state: str, why: str) -> _Difference:
    if state == expect.state:
        return None
    return f"to be {expect.state}", f"it is {state}" + (f": {why}" if why else "")


def _rule(name: str, history: list[Decision]) -> _Difference:
    """Check that this rule handled the job's latest event or `while`, or periodic save."""
    latest = {
        each.cause == "periodic": each
        for each in history
        if each.event == ("save" if each.cause == "periodic" else "ruled")
    }
    if any(each.rule == name for each in latest.values()):
        return None
    found = "no rule has applied to it"
    if ruled := latest.get(False):
        found = f"{ruled.cause} was answered by {ruled.rule or 'no rule'}"
    elif periodic := latest.get(True):
        found = f"no notice has concerned it, and {periodic.rule} saves it"
    return f"to follow rule {name}", found


def _client(expected: str, client: Client, world: World) -> _Difference:
    if client.served is not None:
        state, found = "served", f"it was served at {format_duration(client.served - world.start)}"
    elif client.refused:
        state, found = "refused", "it was refused, as nothing listened at the port"
    else:
        state, found = "waiting", "it still waits"
    return None if state == expected else (f"to have its client {expected}", found)


def _call(expected: Call, calls: list[Made], world: World) -> _Difference:
    """Check that some call of the rule is as expected, or else describe its latest."""
    wanted = f"to have a call by rule {expected.rule}"
    differences = [_unlike(expected, each) for each in calls if each.data.rule == expected.rule]
    if differences:
        unlike = differences[-1]
        return (f"{wanted} with {unlike[0]}", unlike[1]) if unlike and all(differences) else None
    if world.receiver.down:
        return wanted, "none has arrived, and the receiver is down"
    others = ", ".join(dict.fromkeys(each.data.rule for each in calls))
    return wanted, f"it has calls only by {others}" if others else "it has none"


def _unlike(expected: Call, call: Made) -> _Difference:
    for key, found in (("kind", call.kind), ("reason", call.data.reason)):
        if (value := getattr(expected, key)) not in (None, found):
            return f"{key} {quote(value)}", f"the latest has {quote(found)}"
    if expected.need is None:
        return None
    if call.data.need is None:
        return "a need", "the latest has none, as the job was not waiting for hardware"
    for key, value in expected.need.model_dump(exclude_unset=True).items():
        if (needed := getattr(call.data.need, key)) != value:
            has = "leaves that open" if needed is None else f"has {_amount(key, needed)}"
            return f"a need of {key}: {_amount(key, value)}", f"the latest {has}"
    return None


def _amount(key: str, value: float | str) -> str:
    if isinstance(value, str):
        return quote(value)
    return f"{format_size(value)} ({value} bytes)" if key == "memory" else f"{value:g}"


def _says(text: str, history: list[Decision]) -> _Difference:
    for decision in history:
        reasons = (f"{each.about}: {each.message} [{each.code}]" for each in decision.reasons)
        if any(text in line for line in (decision.message, *reasons)):
            return None
    return f"to have {quote(text)} in its history", "no line has that"


def _within(bounds: Count | Time | None, value: float, of: str) -> _Difference:
    low, high = (bounds.at_least, bounds.at_most) if bounds else (0, None)
    if low <= value <= (math.inf if high is None else high):
        return None
    show: Callable[[float], str] = format_duration if isinstance(bounds, Time) else str
    if high is None:
        amount = f"at least {show(low)}"
    elif low == high:
        amount = show(low)
    else:
        amount = f"{show(low)} to {show(high)}" if low else f"at most {show(high)}"
    if isinstance(bounds, Time):
        return f"to have lost {amount} of {of}", f"it has lost {show(value)}"
    plural = "s" * ((low if high is None else high) != 1)
    return f"to have {amount} {of}{plural}", f"it has {value}"
