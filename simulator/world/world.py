"""The loop that joins the core, the machines and the clock."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from decamp.events.api import Request, Submit
from decamp.events.commands import Command
from decamp.events.model import JobSpec, NodeInfo
from decamp.events.notices import Notice
from decamp.events.reports import Phase
from decamp.events.values import Instant, as_datetime
from decamp.policy.core import Core, Input, Noticed, Output
from decamp.rules import RuleSet
from decamp.simulator.world.accounting import Account, Span, Workload
from decamp.simulator.world.clock import START, Action, Clock, Timer
from decamp.simulator.world.demand import Client
from decamp.simulator.world.doubles import Engine, Network
from decamp.simulator.world.machine import Machine
from decamp.simulator.world.member import Context, Copy
from decamp.simulator.world.receiver import Receiver
from decamp.simulator.world.store import Store

_TURNS_AN_INSTANT = 1000
"""The most turns in one instant, plus ten for each job, before `Livelock` is raised."""
_STARTED = (Phase.RUNNING, Phase.SAVING, Phase.HELD)


class Livelock(Exception):
    """The core and the executors keep answering each other while no virtual time passes."""


class World:
    def __init__(
        self, rules: RuleSet, *, store_bandwidth: float | None = None, start: Instant = START
    ) -> None:
        """`store_bandwidth` is the real limit. The core knows only what a `NodeInfo` declares."""
        self.start = start
        self.clock = Clock(start)
        self.store = Store(self.clock, store_bandwidth)
        self.context = Context(self.clock, self.store, {}, {})
        self.engine = Engine(rules)
        self.network = Network()
        # Calls are made by the engine's own process, so their results cross no network.
        self.receiver = Receiver(
            self.clock, lambda: self.core.fleet.state.calls, lambda it: self.engine.take(it)
        )
        self.machines: dict[str, Machine] = {}
        self.displaced: list[Machine] = []
        """Machines that live on, although another executor has taken their name."""
        self.watchers: list[Callable[[Output], None]] = []
        """Called with each turn's output. The world itself keeps no history."""
        self.span_watchers: list[Callable[[Span], None]] = []
        self._serials = itertools.count(1)

    @property
    def core(self) -> Core:
        return self.engine.core

    @property
    def elapsed(self) -> float:
        return self.clock.now - self.start

    def at(self, seconds: float, action: Action) -> Timer:
        return self.clock.at(self.start + seconds, action)

    def run(self, until: float) -> None:
        """Advance to `until` seconds from the start, running everything that is due by then."""
        clock, end, turns = self.clock, self.start + until, 0
        while (at := max(min(clock.next, self.engine.due), clock.now)) <= end:
            turns = turns + 1 if at == clock.now else 0
            if turns > _TURNS_AN_INSTANT + 10 * len(self.context.accounts):
                raise Livelock(f"time stands still at {self.elapsed:.3f}s")
            clock.advance(at)
            if self.engine.due <= at:
                output = self.engine.turn(at)
                for watcher in self.watchers:
                    watcher(output)
                for command in output.commands:
                    self.network.carry(command, partial(self._deliver, command))
                self.receiver.deliver_new_calls()
        clock.advance(end)

    def accounts(self) -> dict[str, Account]:
        """Bring every job's account up to date, and return them by UID. This is slow."""
        for uid, account in self.context.accounts.items():
            account.count_copies(0, self.clock.now)
            for copy in self.copies(uid):
                copy.book()
        return self.context.accounts

    def copies(self, uid: str) -> list[Copy]:
        """List the copies of a job whose processes exist."""
        return list(self.context.copies.get(uid, ()))

    def join(self, info: NodeInfo) -> Machine:
        """Start a new machine, removing any that has the same name."""
        self.vanish(info.name)
        serial = next(self._serials)
        info = info.model_copy(update={"boot_id": f"boot{serial}", "state_id": f"state{serial}"})
        machine = self.machines[info.name] = Machine(self.context, info, self._send)
        machine.connect()
        return machine

    def displace(self, info: NodeInfo, *, same_boot: bool) -> None:
        """Start an executor with an empty state folder under a name whose old jobs keep running."""
        self.displaced.append(old := self.machines[info.name])
        serial = next(self._serials)
        boot_id = old.info.boot_id if same_boot else f"boot{serial}"
        info = info.model_copy(update={"boot_id": boot_id, "state_id": f"state{serial}"})
        self.machines[info.name] = Machine(self.context, info, self._send)
        self.machines[info.name].connect()

    def vanish(self, name: str, cause: str = "node lost") -> None:
        """Remove a machine for good, and attribute the lost work to `cause`."""
        if machine := self.machines.pop(name, None):
            machine.power_off(cause)

    def reboot(self, name: str, *, down: float = 0.0, driver: str | None = None) -> None:
        """Reboot a machine, keeping its state folder and optionally changing its driver."""
        machine = self.machines[name]
        machine.power_off("reboot")
        host = machine.info.host
        host = host.model_copy(update={"driver": driver}) if driver and host.gpus else host

        def boot() -> None:
            if self.machines.get(name) is machine and not machine.powered:
                changes = {"boot_id": f"boot{next(self._serials)}", "host": host}
                machine.boot(machine.info.model_copy(update=changes))

        self.clock.after(down, boot)

    def submit(self, spec: JobSpec, workload: Workload, warm_from: str | None = None) -> str:
        """Submit a job, and return its UID."""
        uid = self.request(Submit, spec=spec, warm_from=warm_from)
        self.context.accounts[uid] = Account(spec, workload, self._tell_span, self.clock.now)
        return uid

    def make_idle(self, uid: str) -> None:
        """Leave a job with nothing to do. Its `work`, if it has any, still runs out."""
        demand = self.context.accounts[uid].demand
        if demand.idle_since is None:
            demand.idle_since = self.clock.now
            self._report_demand(uid)

    def make_busy(self, uid: str, gpu_utilization: int | None = None) -> None:
        """Give a job something to do. Only `connect` wakes one that is suspended."""
        account = self.context.accounts[uid]
        usual = account.workload.gpu_utilization
        account.demand.idle_since = None
        account.demand.gpu_utilization = usual if gpu_utilization is None else gpu_utilization
        self._report_demand(uid)

    def connect(self, uid: str) -> Client:
        """Connect a client to a job's port: to the job if it has started, else to a listener."""
        client, demand = Client(self.clock.now), self.context.accounts[uid].demand
        started = [it for it in self.copies(uid) if it.phase in _STARTED]
        listening = [it for it in self.machines.values() if uid in it.listeners.by_job]
        if any(it.phase is Phase.RUNNING and not it.frozen for it in started):
            demand.waiting.append(client)
            demand.serve(self.clock.now)
            self._report_demand(uid)
        elif started:
            demand.waiting.append(client)
        elif listening:
            listening[0].accept(uid, client)
        else:
            client.refused = True
        return client

    def request(self, kind: Callable[..., Request], **fields: Any) -> str:
        """Send a request, as in `request(JobRequest, verb="move", job="a")`. Return its ticket."""
        request = kind(ticket=f"t{next(self._serials)}", **fields)
        self._send(request)
        return request.ticket

    def notify(self, kind: str, *, deadline: float | None = None, **fields: Any) -> str:
        """Send a `Notice` with these `fields`, due in `deadline` seconds. Return its ticket."""
        due = None if deadline is None else as_datetime(self.clock.now + deadline)
        ticket = f"t{next(self._serials)}"
        self._send(Noticed(Notice(kind=kind, deadline=due, **fields), ticket))
        return ticket

    def _report_demand(self, uid: str) -> None:
        for copy in self.copies(uid):
            if machine := self.machines.get(copy.node.name):
                machine.report_demand()

    def _send(self, message: Input) -> None:
        self.network.carry(message, lambda: self.engine.take(message))

    def _deliver(self, command: Command) -> None:
        if machine := self.machines.get(command.node):
            machine.receive(command)
        for machine in self.displaced:
            if machine.info.name == command.node:
                machine.receive(command)

    def _tell_span(self, span: Span) -> None:
        for watcher in self.span_watchers:
            watcher(span)
