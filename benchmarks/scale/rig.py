"""A nats-server, an engine and a bare relay, each a process, around simulated executors."""

import asyncio
import contextlib
import json
import math
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
from nats.aio.msg import Msg
from scale import population
from scale.executors import Executors

from decamp import programs
from decamp.events.api import Answer, Outcome, Query
from decamp.events.bus import TICKET, Address, Bus, BusError, new_ticket
from decamp.events.connection import connect

_TIMEOUT = 180.0
_QUIET = 0.02
"""Before each sample, so that whatever answers it starts from rest."""


class Process:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._proc = Path(f"/proc/{pid}")

    def cpu_seconds(self) -> float:
        user, system = (self._proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    async def at_rest(self) -> None:
        """Wait until it has gone three seconds with a tenth of a core or less."""
        before = -math.inf
        while (spent := self.cpu_seconds()) - before > 0.3:
            before = spent
            await asyncio.sleep(3)

    def mib(self, field: str = "VmRSS", file: str = "status") -> float:
        return int((self._proc / file).read_text().partition(f"\n{field}:")[2].split()[0]) / 1024

    def mib_with_children(self) -> float:
        total = self.mib()
        for child in (self._proc / f"task/{self.pid}/children").read_text().split():
            with contextlib.suppress(OSError, IndexError):  # It has just ended.
                total += Process(int(child)).mib("Private_Dirty", "smaps_rollup")
        return total


class Rig:
    engine: Process
    server: Process
    start_seconds: float
    start_engine: Callable[[str], Process]

    def __init__(self, bus: Bus, executors: Executors) -> None:
        self.bus = bus
        self.executors = executors
        self.silent: dict[str, float] = {}
        """When the engine said so of each node."""
        self._outcomes: asyncio.Queue[bytes] = asyncio.Queue()
        self._relayed: asyncio.Queue[float] = asyncio.Queue()

    async def listen(self) -> None:
        async def on_outcome(message: Msg) -> None:
            self._outcomes.put_nowait(message.data)

        async def on_relayed(message: Msg) -> None:
            self._relayed.put_nowait(time.perf_counter())

        async def on_decision(message: Msg) -> None:
            if b'"event":"silent"' in message.data:
                self.silent[json.loads(message.data)["node"]] = time.monotonic()

        client, subjects = self.bus.client, self.bus.subjects
        await client.subscribe(subjects.under("outcome"), cb=on_outcome)
        await client.subscribe(subjects.of("decision", "node") + ".*", cb=on_decision)
        await client.subscribe("bare.out", cb=on_relayed)
        await self.executors.listen()

    async def time_engine(self, notices: Sequence[dict]) -> float:
        """Seconds until each notice has led to a dump command. Then the moves are seen through."""
        subjects, commands = self.bus.subjects, []
        waiting = {subjects.of("command", notice["node"]) for notice in notices}
        with anyio.fail_after(_TIMEOUT):
            began = await self._send(subjects.of("notice"), notices, rest=_QUIET)
            while waiting:
                ended, command = await self.executors.inbox.get()
                commands.append(command)
                if ended > began and b'"type":"save"' in command.data:
                    waiting.discard(command.subject)
        for command in commands:
            await self.executors.obey(command)
        await self.settle(len(notices))
        return ended - began

    async def time_relay(self, notices: Sequence[dict], *, journalled: bool = False) -> float:
        with anyio.fail_after(_TIMEOUT):
            prefix = "bare.in.journalled" if journalled else "bare.in.plain"
            began = await self._send(prefix, notices, rest=_QUIET)
            return [await self._relayed.get() for _ in notices][-1] - began

    async def notify(self, notices: Sequence[dict]) -> None:
        """Send notices, and wait until all that they ordered is done."""
        await self._send(self.bus.subjects.of("notice"), notices)
        await self.settle(len(notices))

    async def settle(self, outcomes: int) -> None:
        with anyio.fail_after(_TIMEOUT):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.executors.keep_obeying)
                for _ in range(outcomes):
                    outcome = Outcome.model_validate_json(await self._outcomes.get())
                    if not outcome.ok:
                        raise RuntimeError(f"a notice failed: {outcome}")
                await self.ask(Query(about="status", job="train-0"))  # The turn is then over.
                tasks.cancel_scope.cancel()

    async def ask(self, query: Query) -> bytes:
        return await self.bus.ask(self.bus.subjects.of("query"), query, _TIMEOUT)

    async def wait_until_ready(self) -> None:
        began = time.monotonic()
        with anyio.fail_after(_TIMEOUT):
            while True:
                with contextlib.suppress(BusError):
                    answer = await self.ask(Query(about="status", job="train-0"))
                    if Answer.model_validate_json(answer).jobs:
                        break
                await asyncio.sleep(0.05)
            self.start_seconds = time.monotonic() - began
            await self._relayed.get()

    async def _send(self, prefix: str, notices: Sequence[dict], rest: float = 0.0) -> float:
        """Each comes from its node's own watcher. Returns when the first was published."""
        deadline = (datetime.now(UTC) + timedelta(minutes=2)).isoformat()
        messages = [
            (
                f"{prefix}.{notice['node']}",
                json.dumps({"id": secrets.token_hex(8), "deadline": deadline} | notice).encode(),
                {TICKET: new_ticket()},
            )
            for notice in notices
        ]
        await asyncio.sleep(rest)
        began = time.perf_counter()
        for subject, payload, headers in messages:
            await self.bus.client.publish(subject, payload, headers=headers)
        return began


@contextlib.asynccontextmanager
async def rig(nodes: int, heartbeat: float, *engine_flags: str) -> AsyncIterator[Rig]:
    async with contextlib.AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))

        def run(name: str, *command: str) -> Process:
            return stack.enter_context(_running(command, folder / f"{name}.log"))

        port, token = free_port(), secrets.token_hex(16)
        options = ("-a", "127.0.0.1", "-p", str(port), "--auth", token, "-js", "-sd", str(folder))
        server = run("server", "nats-server", *options)
        url = f"nats://{token}@127.0.0.1:{port}"
        with anyio.fail_after(_TIMEOUT):
            await anyio.to_thread.run_sync(_wait_for_port, port)
        bus = await stack.enter_async_context(connect(Address(url), "benchmark"))

        state = population.populate(nodes, heartbeat)
        await population.write(bus, state)
        made = Rig(bus, Executors(bus, state))
        del state
        await made.listen()
        run("relay", sys.executable, str(Path(__file__).with_name("relay.py")), url)
        made.server = server
        engine = (sys.executable, "-m", "decamp", "engine", "--nats", url, *engine_flags)
        made.start_engine = lambda name: run(name, *engine)
        made.engine = made.start_engine("engine")
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(made.executors.beat, heartbeat)
            await made.wait_until_ready()
            yield made
            tasks.cancel_scope.cancel()


@contextlib.contextmanager
def _running(command: Sequence[str], log: Path) -> Iterator[Process]:
    env = {key: value for key, value in os.environ.items() if not key.startswith("DECAMP_")}
    with log.open("wb") as output:
        child = subprocess.Popen(command, stderr=output, env=env | {"PATH": programs.search_path()})
    try:
        yield Process(child.pid)
    except BaseException:
        print(f"{log.name} ends:\n{log.read_text()[-600:]}", file=sys.stderr)
        raise
    finally:
        child.kill()
        child.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_for_port(port: int) -> None:
    for _ in range(400):
        with contextlib.suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return
        time.sleep(0.05)
    raise RuntimeError("nats-server did not start")
