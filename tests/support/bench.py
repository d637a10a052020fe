"""Real executors on a real bus, with the test playing the engine by hand.

Each node has a host of its own (see `hosts`). Run as a script, this is one such executor.
"""

import contextlib
import importlib
import itertools
import json
import logging
import os
import re
import subprocess
import sys
import time
from operator import attrgetter
from pathlib import Path

import anyio
from anyio.from_thread import start_blocking_portal

from decamp.events.bus import Address, BusError
from decamp.events.commands import Activate, Prepare, Release, Save, Stop
from decamp.events.connection import connect
from decamp.events.model import JobSpec, MemberId, Owner
from decamp.events.reports import REPORTS, Heartbeat, MemberReport, Phase, Register
from decamp.executors.agent.agent import serve
from decamp.executors.agent.node import Settings
from decamp.executors.agent.shim_pool import ShimPool, stop_members
from decamp.executors.linux import processes
from decamp.executors.state.member_dir import MemberFolder

TIMEOUT = 60
ME = Owner(uid=os.geteuid(), gid=os.getegid())


def until(condition, what="a condition", patience=TIMEOUT):
    give_up = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < give_up, f"gave up on {what() if callable(what) else what}"
        time.sleep(0.005)
    return result


class Bench:
    def __init__(self, folder, url):
        from support.hosts import Hosts  # The script does not have `support` on its path.

        self.folder = folder
        self.url = url
        self.store = folder / "store"
        self.log = folder / "job.log"
        self.nodes = {}
        self.hosts = Hosts(folder)
        self.reports = []
        self.heartbeats = []
        self.serials = itertools.count(1)
        self._epochs = itertools.count(1)

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._portal = self._stack.enter_context(start_blocking_portal())
        connection = self._portal.wrap_async_context_manager(connect(Address(self.url), "bench"))
        self._bus = self._stack.enter_context(connection)
        self._portal.call(self._listen)
        return self

    def __exit__(self, *_):
        with self._stack:
            for node in self.nodes.values():
                node.kill()
                node.stop_members()
            self.hosts.close()

    async def _listen(self):
        async def report(message):
            self.reports.append(REPORTS.validate_json(message.data))

        async def heartbeat(message):
            self.heartbeats.append(Heartbeat.model_validate_json(message.data))

        bus, subjects = self._bus, self._bus.subjects
        await bus.jetstream.add_stream(
            name=subjects.stream("inbox"), subjects=[subjects.under("report")]
        )
        await bus.client.subscribe(subjects.under("report"), cb=report)
        await bus.client.subscribe(subjects.under("heartbeat"), cb=heartbeat)
        await bus.client.flush()

    def stored(self):
        """The reports in the stream, including those sent while the bench was not listening."""

        async def read():
            stream = self._bus.read("inbox", self._bus.subjects.under("report"))
            with contextlib.suppress(BusError):
                return [REPORTS.validate_json(message.data) async for message in stream]
            return []

        return self._portal.call(read)

    def publish(self, node, message):
        self._portal.call(self._bus.send, self._bus.subjects.of("command", node), message)

    def start(self, *names, env=None, wrapper=(), **settings):
        nodes = [Node(self, name, env or {}, wrapper, settings) for name in names]
        for node in nodes:
            self.nodes[node.name] = node
            node.spawn()
        for node in nodes:
            node.await_hello()
        return nodes[0] if len(nodes) == 1 else nodes

    def spec(self, *command, **fields):
        usual = {"owner": ME, "cwd": str(self.folder), "log": str(self.log)}
        usual["env"] = {"PATH": "/usr/bin:/bin"}
        return JobSpec(name="job", command=tuple(map(str, command)), **(usual | fields))

    def member(self, node, spec, gpus=(), job="j1", rank=0, peers=()):
        who = MemberId(job=job, epoch=next(self._epochs), rank=rank)
        return Member(node, who, spec, tuple(gpus), peers)

    def patched(self, module, statement):
        """An `env` for executors in which a statement has been run on one of their modules."""
        # Python goes on after an error in sitecustomize, and a test would then pass unpatched.
        target = importlib.import_module(f"decamp.executors.{module}")
        for name in re.findall(r"\bit\.([\w.]*\w)", statement):
            attrgetter(name)(target)
        (folder := self.folder / f"patch-{module}").mkdir()
        (folder / "sitecustomize.py").write_text(
            f"import decamp.executors.{module} as it; {statement}"
        )
        paths = filter(None, [str(folder), os.environ.get("PYTHONPATH")])
        return {"PYTHONPATH": os.pathsep.join(paths)}

    def lines(self):
        return self.log.read_text().split("\n")[:-1] if self.log.exists() else []

    def await_progress(self, lines=3):
        goal = len(self.lines()) + lines
        until(lambda: len(self.lines()) >= goal, lambda: f"the log after {self.lines()[-9:]}")

    def assert_counted(self):
        """Each line of the log begins with its own number: no step was lost or repeated."""
        self.await_progress()
        firsts = [line.split()[0] for line in self.lines()]
        assert firsts == list(map(str, range(len(firsts))))


class Node:
    def __init__(self, bench, name, env, wrapper, settings):
        self.bench = bench
        self.name = name
        self.state_dir = bench.folder / f"state-{name}"
        self.output = bench.folder / f"executor-{name}.log"
        usual = {"store": bench.store, "allow_root": True, "heartbeat": 0.2}
        settings = {"node": name, "state_dir": self.state_dir} | usual | settings
        self.host = bench.hosts[name]
        self.path, self.run = self.host.path, self.host.run
        self._command = [*self.host.launcher, *wrapper, sys.executable, "-P", __file__, bench.url]
        self._command.append(json.dumps(settings, default=str))
        self._env = os.environ | env

    def spawn(self):
        self._heard = len(self.bench.reports)
        with self.output.open("ab") as output:
            self.process = subprocess.Popen(
                self._command, env=self._env, stdout=output, stderr=output
            )

    def await_hello(self):
        def hello():
            assert self.process.poll() is None, self.output.read_text()
            hellos = self.said(Register, self._heard)
            return hellos and hellos[0]

        self.info = until(hello, self.output.read_text).info

    def said(self, kind, since=0):
        reports = self.bench.reports[since:]
        return [each for each in reports if isinstance(each, kind) and each.node == self.name]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def crash(self):
        """Lose the whole node: the executor, its shims and its jobs die at once."""
        self.host.crash()
        self.process.wait()

    def stop_members(self):
        self.host.call(stop_members, self.state_dir)

    def restart(self):
        self.kill()
        self.spawn()
        self.await_hello()

    def send(self, kind, **fields):
        usual = {"incarnation": self.info.incarnation, "expires": time.time() + TIMEOUT}
        command = kind(node=self.name, **(usual | fields))
        self.bench.publish(self.name, command)
        return command


class Member:
    def __init__(self, node, id, spec, gpus, peers):
        self.bench = node.bench
        self.node = node
        self.id = id
        self.spec = spec
        self.gpus = gpus
        self.peers = peers
        self.folder = MemberFolder(node.state_dir / "members" / str(id))

    def reports(self, since=0):
        return [each for each in self.node.said(MemberReport, since) if each.member == self.id]

    def await_report(self, test=lambda _: True, since=0):
        def story():
            shim = self.folder.log.read_text() if self.folder.log.exists() else ""
            return f"a report, after {self.reports()[-1:]}\n{self.node.output.read_text()}{shim}"

        return until(lambda: next(filter(test, self.reports(since)), None), story)

    def await_phase(self, phase, since=0):
        report = self.await_report(lambda each: each.phase is phase or each.phase.gone, since)
        assert report.phase is phase, report
        return report

    def send(self, kind, **fields):
        if "serial" in kind.model_fields:
            fields.setdefault("serial", next(self.bench.serials))
        return self.node.send(kind, member=self.id, **fields)

    def answer(self, command):
        return self.await_report(lambda report: report.answered == command.serial)

    def prepare(self, image=None, **fields):
        fields |= {"spec": self.spec, "gpus": self.gpus, "image": image, "peers": self.peers}
        return self.answer(self.send(Prepare, **fields))

    def activate(self):
        return self.answer(self.send(Activate))

    def save(self, method="criu", *, final=False, hold=None):
        return self.answer(self.send(Save, method=method, final=final, hold=hold))

    def release(self):
        return self.answer(self.send(Release))

    def stop(self):
        return self.answer(self.send(Stop))

    def start(self, image=None):
        prepared = self.prepare(image)
        assert prepared.phase is Phase.PREPARED, prepared.failure
        running = self.activate()
        assert running.phase in (Phase.RUNNING, Phase.EXITED), running.failure
        return self

    def move(self, node, method="criu", gpus=None):
        saved = self.save(method, final=True)
        assert saved.phase is Phase.SAVED, saved.failure
        assert not self.pids()
        return self.bench.member(node, self.spec, gpus or self.gpus).start(saved.image)

    def pids(self):
        """Its init's first."""
        return processes.family(self.node.host.remembered(self.folder.init))

    def is_frozen(self):
        # A shell that is between `vfork` and its child's `exec` waits in state D.
        states = {processes.status(pid).get("State", "gone")[0] for pid in self.pids()}
        return states - {"D"} == {"T"}

    def shim(self):
        return processes.look(self.pids()[0]).parent


def _keep_no_spare_shim():
    """Each executor's last spare is never used, and costs as much as a shim that is.

    The executors of `support.fleet` keep theirs.
    """
    replenish = ShimPool.replenish
    ShimPool.replenish = lambda pool: (replenish(pool), pool.close())  # It also reaps.


async def _serve(url, fields):
    fields["state_dir"] = Path(fields["state_dir"])
    fields["private"] = tuple(map(Path, fields.get("private", ())))
    async with connect(Address(url), "executor", patient=True) as bus:
        await serve(bus, Settings(**fields))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    _keep_no_spare_shim()
    anyio.run(_serve, sys.argv[1], json.loads(sys.argv[2]))
