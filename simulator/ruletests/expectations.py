"""Compares an `expect` step with the state of the simulated fleet."""

import math
from collections.abc import Callable, Iterator, Sequence

from decamp.events.api import Decision, JobStatus, Query
from decamp.events.values import format_duration
from decamp.policy.core.queries import answers, status
from decamp.rules.documents import Where
from decamp.rules.problems import quote
from decamp.simulator.ruletests.schema import Count, Expect, Time
from decamp.simulator.world import World

_Difference = tuple[str, str] | None
"""The expected and the actual value as two halves of a sentence, or None if they agree."""


def unmet(expect: Expect, world: World, told: Sequence[Decision]) -> Iterator[tuple[Where, str]]:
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
        case "saves":
            return _within(expect.saves, sum(each.event == "saved" for each in history), "save")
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
    """Check that this rule handled the job's latest notice or its latest periodic save."""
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
