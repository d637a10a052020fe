"""Builds a random fleet, and injects faults, notices and requests into it."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from decamp.events.api import JobRequest, NodeRequest, Pause, Pin, Rescan
from decamp.events.commands import Drill, MemberCommand, Save
from decamp.events.notices import Notice
from decamp.events.reports import Failure, FailureKind
from decamp.events.values import as_datetime
from decamp.policy.core import Output
from decamp.simulator.faults import random_rules
from decamp.simulator.faults.engine import FaultyEngine
from decamp.simulator.faults.generator import DRIVERS, HEARTBEAT, Generator
from decamp.simulator.faults.network import FaultyNetwork
from decamp.simulator.faults.partition import Partition
from decamp.simulator.faults.rng import EventLog, Odds, Rng
from decamp.simulator.faults.safety import NO_RESTORE, SafetyChecker
from decamp.simulator.faults.users import Users
from decamp.simulator.world import InjectedFailure, Machine, World, node_info

_KINDS = (
    *("spot.rebalance", "job.preempt", "node.maintenance", "node.drain", "driver.upgrade"),
    *("gpu.fault", "job.failed", "node.silent", "node.ready", "notice.cancel", "custom.power"),
)
_JOB_VERBS = (
    "checkpoint",
    "move",
    "move",
    "suspend",
    "resume",
    "resume",
    "cancel",
    "verify",
    "drill",
)
_SEARCH = 600.0
_LOSSES = ("journal rewritten", "journal lost", "journal lost", "journal's end lost")
_NODE_VERBS = ("drain", "cordon", "uncordon", "uncordon", "fence")


class Nemesis:
    def __init__(
        self,
        world: World,
        engine: FaultyEngine,
        network: FaultyNetwork,
        rng: Rng,
        log: EventLog,
        safety: SafetyChecker,
    ) -> None:
        self.tickets: dict[str, str] = {}
        """A description of every notice and request that was sent, by ticket."""
        self.requests: Counter[str] = Counter()
        """How many job requests were sent for each job name."""
        self.notices: Counter[str] = Counter()
        """How many notices of each kind were sent."""
        self._world, self._engine, self._network = world, engine, network
        self._rng, self._log, self._safety = rng, log, safety
        self._nodes: list[str] = []
        self._jobs: list[str] = []
        self._generator = Generator(rng)
        self._users = Users(world, rng, log)
        loses = not rng.calm and rng.happens(0.2 if rng.busy else 0.5)
        self._loss = rng.choice(_LOSSES) if loses else None
        self._healed = False
        self._drills_fail_until = 0.0
        self._handled: set[str] = set()
        world.context.injected = self._injected
        world.context.injected_in_drill = self._injected_in_drill

    def plan(self, seconds: float) -> None:
        rng = self._rng
        for _ in range(rng.randint(3 if self._generator.gangs else 2, 4)):
            self._join()
        self._submit()
        for _ in range(rng.randint(0, 3)):
            self._world.at(rng.uniform(1, 20), self._submit)
        if rng.busy:
            self._plan_demand(seconds)
        if not rng.calm:
            self._plan_faults(seconds)

    def _plan_demand(self, seconds: float) -> None:
        rng, users = self._rng, self._users
        for _ in range(rng.randint(4, 14)):
            self._world.at(rng.uniform(1, seconds), self._submit)
        events: list[Callable[[], None]] = [
            *(users.come_and_go, users.connect) * 3,
            *(self._receiver_outage, self._mend, self._remove),
            *(partial(self._ask_job, verb) for verb in ("cancel", "resume")),
            *([self._pause, self._cordon] if rng.happens(0.3) else []),
        ]
        for _ in range(rng.randint(5, 20)):
            self._world.at(rng.uniform(1, seconds), rng.choice(events))

    def _plan_faults(self, seconds: float) -> None:
        rng = self._rng
        usual = [self._notify, self._reclaim, self._ask_job, self._ask_job, self._mend]
        rare = [
            *(self._notify, self._submit, self._exit, self._ask_node, self._pin, self._pause),
            *(self._reload, self._vanish, self._reboot, self._partition, self._restart_agent),
            *(self._freeze, self._skew, self._stall, self._store_outage, self._damage),
            *(self._replicate, self._doubtful_move, self._doubtful_move),
            *(self._lose_store, self._isolate, self._isolate, self._reuse_name, self._lose_state),
        ]
        events = usual + rng.sample(rare, rng.randint(4, len(rare)))
        events += [self._reclaim_unheard] * (self._generator.watching > 0)
        events += [self._split] * rng.choice((0, 0, 1, 2))
        if rng.impatient:
            cut = rng.choice((self._split, self._partition))
            self._world.at(rng.uniform(20, 60), lambda: cut(rng.choice((70, 120, 200))))
        if self._loss:
            self._world.at(rng.uniform(30, seconds / 2), lambda: events.append(self._lose_data))
            self._world.at(rng.uniform(30, rng.choice((120, seconds))), self._lose_data)
        for _ in range(rng.randint(8, 25)):
            self._world.at(rng.uniform(10, seconds), lambda: rng.choice(events)())

        # Overlapping events expose most bugs, so inject more while a command is under way.
        def ambush(output: Output) -> None:
            if output.records and output.commands and rng.happens(0.15 if rng.busy else 0.5):
                self._later(rng.uniform(0, rng.choice((0.1, 5, 20))), rng.choice(events))

        self._world.watchers.append(ambush)

    def heal(self) -> None:
        """End every fault, without telling the engine which nodes are dead."""
        world = self._world
        self._healed, self._rng.odds = True, Odds()
        world.store.available, world.receiver.down = True, False
        world.store.cut_off.clear()
        for machine in world.machines.values():
            machine.connect()
        for machine in world.displaced:
            self._abandon(machine)
        self._log.write("healed", "no more faults")
        world.join(node_info("spare", heartbeat=HEARTBEAT, labels={"zone": "x"}))
        world.run(max(self._network.calm_at - world.start, world.elapsed))
        self._request(Pause, paused=False)
        if self._safety.data_loss.forgotten:
            self._rescan()

    def act_as_operator(self) -> None:
        """Act as the operator: resume discovered jobs, and fence nodes that were replaced."""
        fleet = self._world.core.fleet
        for job in fleet.jobs.values():
            if job.discovered and fleet.now > job.since + _SEARCH and job.uid not in self._handled:
                self._handled.add(job.uid)
                self.requests[job.name] += 1
                self._request(JobRequest, verb="resume", job=job.uid)
        for machine in self._world.displaced:  # Its jobs run on, and will never have an executor.
            info, node = machine.info, fleet.nodes.get(machine.info.name)
            holds_name = node and node.silent and node.info.incarnation == info.incarnation
            if holds_name and info.incarnation not in self._handled:
                self._handled.add(info.incarnation)
                self._request(NodeRequest, verb="fence", node=info.name)

    def _join(self) -> None:
        rng, world = self._rng, self._world
        if len(world.machines) >= 5:
            return
        gone = [name for name in self._nodes if name not in world.machines]
        name = rng.choice(gone) if gone and rng.happens(0.4) else f"n{len(self._nodes)}"
        twin = self._machine() if rng.happens(0.15) and not self._loss else None
        info = self._generator.node(name, twin.info if twin and twin.powered else None)
        uuids, driver = [gpu.uuid for gpu in info.host.gpus], info.host.driver
        self._nodes += [] if name in self._nodes else [name]
        self._log.note("node starts", f"{name}: {info.capacity}, driver {driver}, {uuids}")
        world.join(info)

    def _submit(self) -> None:
        rng = self._rng
        name = self._job() if self._jobs and rng.happens(0.2) else f"j{len(self._jobs)}"
        spec, workload = self._generator.job(name)
        self._jobs.append(name)
        uid = self._world.submit(spec, workload)
        asked = f"{spec.members} x {spec.gpus} GPUs, {spec.cpus:g} CPUs, {spec.memory:g} bytes"
        port = f", port {spec.server.port}" if spec.server else ""
        self._sent(uid, "request", f"run {name} with {asked}{port}, priority {spec.priority}")

    def _replicate(self) -> None:
        source = self._rng.choice(list(self._world.context.accounts.values()))
        self._request(Pin, job=source.spec.name)
        self._jobs.append(name := f"j{len(self._jobs)}")
        spec = source.spec.model_copy(update={"name": name})
        uid = self._world.submit(spec, source.workload, warm_from=source.spec.name)
        self._sent(uid, "request", f"run {name}, warm from {source.spec.name}")
        self._later(1, lambda: self._request(Pin, job=source.spec.name, pinned=False))

    def _notify(self) -> None:
        rng = self._rng
        kind = rng.choice(_KINDS)
        fields: dict[str, Any] = {"node": self._node(), "id": rng.choice((None, "a", "b"))}
        if kind.startswith(("job.", "custom.")) and rng.happens(0.7):
            fields |= {"node": None, "job": self._job()}
        if kind == "gpu.fault":
            fields |= {"xid": rng.choice((13, 63, 48, 79)), "gpu": rng.choice((None, "0"))}
        self._notice(kind, deadline=rng.choice((None, None, 10, 120, 400, 9000)), **fields)

    def _reclaim(self) -> None:
        rng, name = self._rng, self._node()
        notice = rng.choice((5, 30, 120))
        for route in rng.sample((None, "a", "a", "b"), rng.randint(1, 3)):
            self._notice("spot.reclaim", node=name, id=route, deadline=notice)
        self._take_away(name, notice)

    def _reclaim_unheard(self) -> None:
        """Reclaim a disconnected node, which forwards the notice if it reconnects in time."""
        if (machine := self._machine()) is None or not machine.powered:
            return
        name, notice = machine.info.name, self._rng.choice((30, 120))
        away = self._outage("reclaim unheard", name)
        if self._rng.happens(0.3):
            self._engine.stall(self._world.clock.now + away)
        machine.disconnect()

        def pass_on() -> None:
            machine.connect()
            if machine.connected:
                self._notice("spot.reclaim", node=name, id="a", deadline=notice - away)

        self._later(away, pass_on)
        self._take_away(name, notice)

    def _take_away(self, name: str, notice: float) -> None:
        if (machine := self._world.machines.get(name)) and machine.powered:
            deadline = as_datetime(self._world.clock.now + machine.skew + notice)
            machine.see(Notice(kind="spot.reclaim", node=name, id="a", deadline=deadline))
        if self._rng.happens(0.7):
            self._later(notice * self._rng.choice((0.3, 1, 1)), lambda: self._shut_down(name))

    def _shut_down(self, name: str) -> None:
        machine, node = self._world.machines.get(name), self._world.core.fleet.nodes.get(name)
        told = node and any(each.kind == "spot.reclaim" for each in node.conditions.values())
        for copy in machine.live if machine and told and self._rng.happens(0.5) else ():
            self._log.note("shutdown's signal", f"{copy.id} exits with 0, if it is running")
            copy.terminate()
        self._vanish(name)

    def _ask_job(self, verb: str | None = None) -> None:
        rng, name = self._rng, self._job()
        verb = verb or rng.choice(_JOB_VERBS)
        to = self._node() if verb in ("move", "resume") and rng.happens(0.3) else None
        self.requests[name] += 1
        if (cold := rng.happens(0.2)) and verb == "resume":
            self._safety.critical.resume_cold(name)
        self._request(JobRequest, verb=verb, job=name, to=to, cold=cold)

    def _doubtful_move(self) -> None:
        """Start a voluntary move, and make most drills fail for a while."""
        self._drills_fail_until = self._world.clock.now + 120
        self._mend()
        if self._rng.happens(0.5):
            self._ask_job("move")
        else:
            self._notice("node.drain", node=self._node())

    def _mend(self) -> None:
        """Uncordon two nodes and add one. Otherwise all soon close, and idle jobs find no bugs."""
        for name in self._rng.sample(self._nodes, 2):
            self._request(NodeRequest, verb="uncordon", node=name)
        self._join()

    def _ask_node(self) -> None:
        self._request(NodeRequest, verb=self._rng.choice(_NODE_VERBS), node=self._node())

    def _cordon(self) -> None:
        self._request(NodeRequest, verb="cordon", node=self._node())

    def _remove(self) -> None:
        ended = [job.name for job in self._world.core.fleet.jobs.values() if job.ended]
        self.requests[name := self._rng.choice(ended or self._jobs)] += 1
        self._request(JobRequest, verb="remove", job=name)

    def _pin(self) -> None:
        self._request(Pin, job=self._job(), pinned=self._rng.happens(0.7))

    def _pause(self) -> None:
        self._request(Pause, paused=self._rng.happens(0.6))

    def _reload(self) -> None:
        text, rules = random_rules.draw(self._rng)
        self._log.note("reload", f"\n{text}")
        self._engine.reload(rules)

    def _exit(self) -> None:
        if (machine := self._machine()) and machine.live:
            copy, code = self._rng.choice(machine.live), self._rng.choice((0, 1, 137))
            self._log.note("job exits", f"{copy.id} with {code}, if it is running")
            copy.exit(code)

    def _vanish(self, name: str | None = None) -> None:
        for each in self._on_the_machine_of(name or self._node()):
            self._log.note("node vanishes", each)
            self._world.vanish(each)
            if self._rng.happens(0.6):
                self._notice("node.lost", node=each)
            self._later(self._rng.uniform(0, 90), self._join)

    def _reboot(self) -> None:
        down, driver = self._rng.choice((1, 20, 100)), self._rng.choice((None, *DRIVERS))
        for name in self._on_the_machine_of(self._node()):
            self._log.note("node reboots", f"{name}, in {down}s, with driver {driver}")
            self._world.reboot(name, down=down, driver=driver)

    def _partition(self, seconds: float | None = None) -> None:
        if machine := self._machine():
            machine.disconnect()
            self._later(self._outage("partition", machine.info.name, seconds), machine.connect)

    def _lose_store(self, machine: Machine | None = None, seconds: float | None = None) -> None:
        if machine := machine or self._machine():
            cut_off, who = self._world.store.cut_off, machine.info.incarnation
            cut_off.add(who)
            seconds = self._outage("cut off the store", machine.info.name, seconds)
            self._later(seconds, lambda: cut_off.discard(who))

    def _isolate(self) -> None:
        """Cut a node off from both NATS and the store, and restore each link separately."""
        if machine := self._machine():
            machine.disconnect()
            self._lose_store(machine, self._rng.choice((70, 150, 400)))
            seconds = self._outage("isolated", machine.info.name, self._rng.choice((150, 400)))
            self._later(seconds, machine.connect)

    def _reuse_name(self) -> None:
        """Cut a node off, start a new machine under its name, and then reconnect the old one."""
        if (old := self._machine()) is None or not old.powered:
            return
        name = old.info.name
        old.disconnect()
        if self._rng.happens(0.5):
            self._lose_store(old)
        seconds = self._outage("name reused", name, self._rng.choice((100, 200)))

        def replace() -> None:
            if self._world.machines.get(name) is old and old.powered:
                self._world.displace(self._generator.node(name, None), same_boot=False)

        self._later(self._rng.uniform(0, seconds), replace)
        self._later(seconds, old.connect)

    def _lose_state(self) -> None:
        """Restart an executor with an empty state folder, and later fence its node."""
        if (old := self._machine()) and old.powered:
            name = old.info.name
            self._log.note("state folder lost", name)
            self._abandon(old)
            self._world.displace(old.info, same_boot=True)
            fence = partial(self._request, NodeRequest, verb="fence", node=name)
            self._later(self._rng.uniform(0, 100), fence)

    def _abandon(self, machine: Machine) -> None:
        machine.kill_agent()
        machine.abandoned = True

    def _split(self, seconds: float | None = None) -> None:
        cut = [each for each in self._world.machines.values() if self._rng.happens(0.7)]
        seconds = self._outage("fleet split", ", ".join(each.info.name for each in cut), seconds)
        self._world.watchers.append(Partition(self._world, cut, seconds).check_turn)
        for machine in cut:
            self._later(seconds + self._rng.uniform(0, 5), machine.connect)

    def _lose_data(self) -> None:
        """Make NATS lose data, at most once per seed, and have every executor reconnect."""
        world, engine, loss = self._world, self._engine, self._loss
        if loss is None or self._network.wipes or self._safety.data_loss.forgotten:
            return
        self._log.note(loss, "NATS has lost data")
        before, now = world.core.fleet.jobs, world.clock.now
        self._network.wipes += loss != "journal's end lost"
        self.tickets.clear()
        if loss == "journal rewritten":
            engine.rewrite_from_memory(now)
        elif loss == "journal lost":
            engine.lose_journal(now)
            self._safety.lose_records(before, set(world.context.accounts), rolled_back=False)
        else:
            self._safety.lose_records(before, engine.lose_end(now), rolled_back=True)
        for machine in [each for each in world.machines.values() if each.connected]:
            machine.disconnect()
            slowest = self._rng.choice((3, 400 if machine.live else 3))
            self._later(self._rng.uniform(0, slowest), machine.connect)
        for _ in range(self._rng.randint(1, 2)):
            self._later(engine.back_at - now + self._rng.uniform(0, 60), self._rescan)

    def _rescan(self) -> None:
        """Request a rescan. It is neither journalled nor retried, so no outcome is required."""
        self._log.note("rescan", self._world.request(Rescan))
        if self._rng.happens(0.5):
            self._later(self._rng.uniform(0, 60), lambda: self._ask_job("resume"))

    def _restart_agent(self) -> None:
        if machine := self._machine():
            machine.kill_agent()
            self._later(self._outage("executor killed", machine.info.name), machine.connect)

    def _freeze(self) -> None:
        name = self._node()
        thaw = self._world.clock.now + self._outage("executor frozen", name)
        self._network.frozen_until[name] = thaw
        self._network.calm_at = max(self._network.calm_at, thaw)

    def _skew(self) -> None:
        if machine := self._machine():
            machine.skew = self._rng.choice((-600, -30, 30, 600))
            self._log.note("clock skew", f"{machine.info.name} by {machine.skew:+}s")

    def _stall(self) -> None:
        self._engine.stall(self._world.clock.now + self._outage("bus down", "all"))

    def _store_outage(self) -> None:
        store = self._world.store
        store.available = False
        self._later(self._outage("store down", "all"), lambda: setattr(store, "available", True))

    def _receiver_outage(self) -> None:
        receiver = self._world.receiver
        receiver.down = True
        self._later(self._outage("receiver down", "all"), lambda: setattr(receiver, "down", False))

    def _damage(self) -> None:
        for uid, held in self._world.store.images.items():
            for number in sorted(held)[-self._rng.choice((1, 1, 2)) :]:
                if (ranks := self._world.store.durable(uid, number)) and self._rng.happens(0.6):
                    self._log.note("image damaged", f"checkpoint {number} of {uid}")
                    self._rng.choice(ranks).damaged = True

    def _injected(self, command: MemberCommand) -> InjectedFailure | None:
        rng = self._rng
        if not rng.happens(rng.odds.injected):
            return None
        saving = isinstance(command, Save)
        blames = (
            FailureKind.TRANSIENT,
            FailureKind.TRANSIENT,
            FailureKind.NODE,
            FailureKind.NODE if saving else FailureKind.CHANGED,
        )
        failure = Failure(code="injected", message="bad luck", blame=rng.choice(blames))
        fatal = saving and rng.happens(0.2)
        text = f"#{command.serial} of {command.member}: {'fatal' if fatal else failure.kind}"
        self._log.note("save fails" if saving else "start fails", text)
        return InjectedFailure(failure, fatal)

    def _injected_in_drill(self, drill: Drill) -> InjectedFailure | None:
        rng = self._rng
        doubtful = self._world.clock.now < self._drills_fail_until and not self._healed
        if not rng.happens(0.7 if doubtful else rng.odds.injected):
            return None
        blame = rng.choice(
            (FailureKind.TRANSIENT, FailureKind.NODE, FailureKind.NODE, FailureKind.CHANGED)
        )
        unanswered = rng.happens(0.25)
        text = f"#{drill.serial} of {drill.job} on {drill.node}"
        self._log.note("drill hangs" if unanswered else "drill fails", f"{text}: {blame}")
        code = NO_RESTORE if blame is FailureKind.NODE else "injected"
        return InjectedFailure(Failure(code=code, message="bad luck", kind=blame), unanswered)

    def _node(self) -> str:
        """Pick a random node, favouring those that run a job."""
        busy = [name for name, machine in self._world.machines.items() if machine.live]
        return self._rng.choice(self._nodes + 2 * busy)

    def _machine(self) -> Machine | None:
        return self._world.machines.get(self._node()) if self._nodes else None

    def _on_the_machine_of(self, name: str) -> list[str]:
        machines = self._world.machines
        uuids = machines[name].info.host.gpus if name in machines else ()
        return [
            other
            for other, machine in machines.items()
            if other == name or (uuids and machine.info.host.gpus == uuids)
        ]

    def _job(self) -> str:
        return self._rng.choice(self._jobs)

    def _outage(self, what: str, whose: str, seconds: float | None = None) -> float:
        seconds = seconds or self._rng.choice((3, 10, 30, 70, 70, 120, 400))
        self._log.note(what, f"{whose}, for {seconds}s")
        return seconds

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        self._world.clock.after(seconds, lambda: None if self._healed else action())

    def _notice(self, kind: str, **fields: Any) -> None:
        self.notices[kind] += 1
        self._sent(self._world.notify(kind, **fields), "notice", f"{kind} {_words(fields)}")

    def _request(self, kind: type[JobRequest | NodeRequest | Pin | Pause], **fields: Any) -> None:
        ticket = self._world.request(kind, **fields)
        self._sent(ticket, "request", f"{kind.__name__} {_words(fields)}")

    def _sent(self, ticket: str, what: str, text: str) -> None:
        self.tickets[ticket] = text
        self._log.note(what, f"{ticket}: {text}")


def _words(fields: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in fields.items() if value is not None)
