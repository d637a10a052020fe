"""Plays one scenario in the simulated world."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from decamp.events.api import Decision, JobRequest, NodeRequest, Pause, Reason
from decamp.events.commands import MemberCommand, Prepare, Save
from decamp.events.model import Lease
from decamp.events.reports import Failure, Phase
from decamp.events.values import format_duration
from decamp.policy.core import Output
from decamp.rules import Problem, RuleSet
from decamp.rules.documents import Document, Where
from decamp.simulator import world as sim
from decamp.simulator.ruletests import expectations, schema

_FAILURE = Failure(code="test", message="the test made it fail")
_BEHAVIOUR = {
    "saves_itself", "size", "work", "save", "restore", "uses_memory", "gpu_utilization", "loopback",
}  # fmt: skip
"""A job's keys that say how it behaves, and that the engine is not told."""


class Impossible(Exception):
    """A step cannot be carried out in the fleet's current state."""


@dataclass(frozen=True, slots=True)
class HistoryLine:
    at: float
    """Seconds from the start."""
    event: str
    message: str
    job: str | None = None
    reasons: tuple[Reason, ...] = ()


@dataclass(slots=True)
class Result:
    file: str
    name: str
    failures: list[Problem] = field(default_factory=list)
    """The problems of the first step that failed. Later steps would mostly repeat them."""
    history: list[HistoryLine] = field(default_factory=list)
    """The history up to the failed step, limited to that step's job if it has one."""


class Play:
    def __init__(self, suite: schema.Suite, test: schema.Scenario, rules: RuleSet) -> None:
        self._suite, self._test = suite, test
        # Unless a file asks for more, the times and counts that it expects follow from the rules.
        rules = replace(rules, proof=rules.proof and suite.proof)
        self._world = sim.World(rules, start=test.start.timestamp() if test.start else sim.START)
        self._world.watchers.append(self._listen)
        self._world.context.injected = self._injected
        self._decisions: list[Decision] = []
        self._history: list[HistoryLine] = []
        self._commands: set[str] = set()
        self._uids: dict[str, str] = {}
        self._clients: dict[str, sim.Client] = {}
        """The latest client of each job."""
        self._doomed: Counter[tuple[str, str]] = Counter()

    def run(self, document: Document, where: Where) -> Result:
        world, test = self._world, self._test
        result = Result(document.problem(where, "").file, test.name)
        self._join(self._suite.nodes | test.nodes)
        self._run(self._suite.jobs | test.jobs)
        world.run(0)
        now = 0.0
        for index, step in enumerate(test.steps):
            key, action = step.action
            # Notices of one instant reach the core together, as they would in a real batch.
            if (step.at or now) > now or key != "notice":
                world.run(now := step.at or now)
            try:
                faults = self._take(key, action)
            except Impossible as error:
                faults = [((), str(error))]
            if faults:
                here = (*where, "steps", index, key)
                result.failures = [document.problem((*here, *path), text) for path, text in faults]
                job = getattr(action, "job", None)
                result.history = [
                    each for each in self._history if not job or each.job in (job, None)
                ]
                break
        return result

    def _take(self, key: str, action: Any) -> list[tuple[Where, str]]:
        world = self._world
        if isinstance(action, schema.Expect):
            return list(expectations.unmet(action, world, self._decisions, self._clients))
        self._history.append(HistoryLine(world.elapsed, "step", f"{key}: {_words(action)}"))
        match key, action:
            case _, schema.NoticeSpec():
                world.notify(**dict(action))
            case _, schema.Command():
                self._command(action)
            case _, schema.Reboot(node=node):
                self._machine(node)
                world.reboot(node, down=action.down, driver=action.driver)
            case _, schema.Exit():
                self._exit(action)
            case _, schema.Fail():
                self._doomed[self._uids[action.job], action.next] += action.times
            case _, schema.Busy():
                world.make_busy(self._uids[action.job], action.gpu_utilization)
            case "idle", job:
                world.make_idle(self._uids[job])
            case "connect", job:
                self._clients[job] = world.connect(self._uids[job])
            case "receiver", state:
                world.receiver.down = state == "down"
            case "join", _:
                self._join(action)
            case "run", _:
                self._run(action)
            case "silence", node:
                self._machine(node).disconnect()
            case "reconnect", node:
                self._machine(node).connect()
            case "vanish", node:
                world.vanish(node)
            case "damage", job:
                self._damage(job)
        return []

    def _join(self, nodes: dict[str, schema.NodeSpec]) -> None:
        fallible = set(map(_silenced_by, self._test.steps))
        for name, node in nodes.items():
            fields = node.model_dump(exclude={"gpu_type", "criu"})
            fields |= {"chip": node.gpu_type} | ({} if node.criu else {"criu": None})
            # Heartbeats are slow to simulate, so only nodes that will miss one send them.
            fields |= {} if name in fallible else {"heartbeat": sim.NO_HEARTBEAT}
            # Every node supports leases, since the engine reads a silent node's through another.
            self._world.join(sim.node_info(name, features=frozenset({Lease.FEATURE}), **fields))

    def _run(self, jobs: dict[str, schema.JobSpec]) -> None:
        for name, job in jobs.items():
            fields = job.model_dump(exclude=_BEHAVIOUR)
            spec = sim.job_spec(name, signal="USR1" if job.saves_itself else None, **fields)
            workload = sim.Workload(
                job.size,
                job.work,
                job.save,
                job.restore,
                memory=job.memory if job.uses_memory is None else job.uses_memory,
                gpu_utilization=job.gpu_utilization,
                loopback=job.loopback,
            )
            elder = self._world.core.fleet.jobs.get(self._uids.get(name, ""))
            if elder and not elder.state.ended:
                raise Impossible(f"a job named {name} is still {elder.state}; choose another name")
            self._uids[name] = self._world.submit(spec, workload)
            self._commands.add(self._uids[name])

    def _command(self, command: schema.Command) -> None:
        request = self._world.request
        if command.job:
            ticket = request(JobRequest, **command.model_dump(exclude={"node"}))
        elif command.node:
            ticket = request(NodeRequest, verb=command.verb, node=command.node)
        else:
            ticket = request(Pause, paused=command.verb == "pause")
        self._commands.add(ticket)

    def _exit(self, step: schema.Exit) -> None:
        copies = [it for it in self._world.copies(self._uids[step.job]) if it.id.rank == step.rank]
        if not copies or copies[-1].phase is not Phase.RUNNING:
            raise Impossible(f"{step.job} cannot exit, as it is not running at that moment")
        copies[-1].exit(step.code)

    def _damage(self, job: str) -> None:
        store, uid = self._world.store, self._uids[job]
        firsts = (store.durable(uid, number)[:1] for number in sorted(store.images.get(uid, ())))
        whole = [each for first in firsts for each in first if not each.damaged]
        if not whole:
            raise Impossible(f"{job} has no checkpoint to damage")
        whole[-1].damaged = True

    def _machine(self, name: str) -> sim.Machine:
        if machine := self._world.machines.get(name):
            return machine
        raise Impossible(f"{name} has vanished; 'join' starts another under its name")

    def _injected(self, command: MemberCommand) -> sim.InjectedFailure | None:
        restores = isinstance(command, Prepare) and command.image
        what = "restore" if restores else "save" if isinstance(command, Save) else ""
        if not self._doomed[command.member.job, what]:
            return None
        self._doomed[command.member.job, what] -= 1
        return sim.InjectedFailure(_FAILURE)

    def _listen(self, output: Output) -> None:
        at = self._world.elapsed
        self._decisions += output.decisions
        for each in output.decisions:
            if each.job:
                self._history.append(
                    HistoryLine(at, each.event, each.message, each.job, each.reasons)
                )
            elif each.event not in ("joined", "notice"):
                self._history.append(
                    HistoryLine(at, each.event, f"{each.node or 'fleet'}: {each.message}")
                )
        for outcome in output.outcomes:
            if outcome.ticket in self._commands and not outcome.ok:
                self._history.append(HistoryLine(at, "refused", outcome.message))


def _silenced_by(step: schema.Step) -> str | None:
    if step.notice and step.notice.kind == "node.silent":
        return step.notice.node
    return step.reboot.node if step.reboot else step.silence or step.vanish


def _words(action: Any) -> str:
    if isinstance(action, str):
        return action
    if isinstance(action, dict):
        return ", ".join(action)
    given = action.model_dump(exclude_unset=True)
    return " ".join(
        f"{key}={format_duration(value) if isinstance(value, float) else value}"
        for key, value in given.items()
    )
