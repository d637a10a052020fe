"""Finds the mistakes in a test file that involve several of its parts, such as unknown names."""

from collections.abc import Collection, Iterator

from decamp.events.values import did_you_mean, format_duration
from decamp.rules import RuleSet
from decamp.rules.documents import Where
from decamp.rules.problems import quote
from decamp.simulator.ruletests.schema import JobSpec, Scenario, Step, Suite

Mistake = tuple[Where, str]

_KIND_OF_NAME = {
    **dict.fromkeys(("node", "to", "silence", "reconnect", "vanish"), "node"),
    **dict.fromkeys(("job", "damage", "idle", "connect"), "job"),
    "rule": "rule",
}


def mistakes(suite: Suite, rules: RuleSet) -> Iterator[Mistake]:
    for index, test in enumerate(suite.tests):
        where: Where = ("tests", index)
        if any(each.name == test.name for each in suite.tests[:index]):
            yield (*where, "name"), f"an earlier test is also named {quote(test.name)}"
        if not any(step.expect for step in test.steps):
            yield (*where, "name"), "this test has no 'expect', so it could never fail"
        yield from _order(test, where)
        yield from _names(suite, test, where, [rule.name for rule in rules.rules])
        yield from _clients(suite, test, where)
        yield from _calls(test, where, rules)


def _order(test: Scenario, where: Where) -> Iterator[Mistake]:
    now = 0.0
    for index, step in enumerate(test.steps):
        if step.at is not None and step.at < now:
            message = (
                f"times count from the start, and an earlier step is at {format_duration(now)}"
            )
            yield (*where, "steps", index, "at"), message
        now = max(now, step.at or 0.0)


def _names(suite: Suite, test: Scenario, where: Where, rules: list[str]) -> Iterator[Mistake]:
    known = {"node": [*suite.nodes, *test.nodes], "job": [*suite.jobs, *test.jobs], "rule": rules}
    inherited = {name: job for name, job in suite.jobs.items() if name not in test.jobs}
    yield from _first_nodes(inherited, ("jobs",), known["node"])
    yield from _first_nodes(test.jobs, (*where, "jobs"), known["node"])
    for index, step in enumerate(test.steps):
        here = (*where, "steps", index)
        known["node"] += step.join or ()
        known["job"] += step.run or ()
        yield from _first_nodes(step.run or {}, (*here, "run"), known["node"])
        for path, name in _mentions(step):
            kind = _KIND_OF_NAME[path[-1]]
            yield from _unknown((*here, *path), kind, name, known[kind])
        if (expect := step.expect) and expect.state:
            kind = "job state" if expect.job else "node state"
            states = [str(each) for each in expect.states]
            yield from _unknown((*here, "expect", "state"), kind, expect.state, states)


def _clients(suite: Suite, test: Scenario, where: Where) -> Iterator[Mistake]:
    jobs, connected = suite.jobs | test.jobs, set()
    for index, step in enumerate(test.steps):
        here, expect = (*where, "steps", index), step.expect
        jobs |= step.run or {}
        connected.add(step.connect)
        if step.connect in jobs and not jobs[step.connect].port:
            yield (*here, "connect"), f"{step.connect} has no port to connect to; give it a 'port'"
        if expect and expect.client and expect.job not in connected:
            message = f"no client has connected to {expect.job}; add a 'connect' step before this"
            yield (*here, "expect", "client"), message


def _calls(test: Scenario, where: Where, rules: RuleSet) -> Iterator[Mistake]:
    calling = [rule.name for rule in rules.rules if rule.call]
    for index, step in enumerate(test.steps):
        if step.expect and (call := step.expect.call):
            here = (*where, "steps", index, "expect", "call", "rule")
            if rules.get(call.rule) and call.rule not in calling:
                yield here, f"rule {call.rule} has no 'call'"
            else:
                yield from _unknown(here, "rule", call.rule, calling)


def _mentions(step: Step) -> Iterator[tuple[tuple[str, ...], str]]:
    key, action = step.action
    if isinstance(action, str) and key in _KIND_OF_NAME:
        yield (key,), action
    for field in _KIND_OF_NAME:
        if name := getattr(action, field, None):
            yield (key, field), name


def _first_nodes(jobs: dict[str, JobSpec], where: Where, nodes: list[str]) -> Iterator[Mistake]:
    for name, job in jobs.items():
        if job.node:
            yield from _unknown((*where, name, "node"), "node", job.node, nodes)


def _unknown(where: Where, kind: str, name: str, known: Collection[str]) -> Iterator[Mistake]:
    if name not in known:
        hint = did_you_mean(name, known) or (f"; there are {', '.join(known)}" if known else "")
        yield where, f"there is no {kind} {quote(name)}{hint}"
