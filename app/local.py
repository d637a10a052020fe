"""A whole fleet on this machine: a NATS server, an engine and executors, as child processes."""

import contextlib
import ctypes
import json
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import anyio

from decamp import client, programs
from decamp.client import Client
from decamp.errors import DecampError
from decamp.events.bus import Address, BusError
from decamp.events.model import NodeState
from decamp.executors.agent.shim_pool import stop_members
from decamp.executors.state.reserve import Reserve
from decamp.folders import FleetFolder, write_secret

_START_LIMIT = 60.0
_STOP_LIMIT = 10.0
_PR_SET_PDEATHSIG = 1


@dataclass
class Child:
    name: str
    command: Sequence[str | Path]
    env: Mapping[str, str]
    log: Path
    process: subprocess.Popen[bytes] | None = None
    _log_start: int = 0

    def start(self) -> None:
        prctl = ctypes.CDLL(None).prctl
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            # A separate session shields the child from Ctrl-C, so that jobs can be saved first. The
            # parent-death signal ends it even if this process is killed.
            self.process = subprocess.Popen(
                self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def death(self) -> str | None:
        """Return the child's exit status and last log lines, or None while it runs."""
        if self.process is None or self.process.poll() is None:
            return None
        with self.log.open("rb") as log:
            log.seek(self._log_start)
            last_words = log.read().decode(errors="replace").splitlines()[-10:]
        return "\n".join([f"{self.name} ended with status {self.process.returncode}", *last_words])


def _stop(children: Sequence[Child]) -> None:
    processes = [child.process for child in children if child.process]
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_STOP_LIMIT)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


class LocalFleet:
    def __init__(
        self,
        folder: FleetFolder,
        nodes: Mapping[str, Sequence[str]],
        engine_flags: Sequence[str] = (),
        http_token: str | None = None,
    ) -> None:
        """`nodes` holds each executor's name, and any flags of its own."""
        self.folder = folder
        self.logs = folder.path / "logs"
        self.store = folder.path / "store"
        self._nodes = nodes
        self._engine_flags = engine_flags
        self._http_token = http_token
        self._password = secrets.token_hex(24)
        self._children: list[Child] = []
        # The children find the server as any other command does, so the password is in no command
        # line and no environment.
        self._env = {
            name: value for name, value in os.environ.items() if not name.startswith("DECAMP_")
        } | {"XDG_STATE_HOME": str(folder.home), "PATH": programs.search_path()}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[Client]:
        """Start the fleet and wait for its nodes. On exit, stop all its processes and jobs."""
        server = programs.find(programs.NATS_SERVER)
        if server is None:
            raise DecampError("nats-server is missing; `decamp setup` obtains it")
        with self.folder.claim(), self._stopping():
            self.logs.mkdir(exist_ok=True)
            port = await self._start_server(server)
            address = Address(f"nats://decamp:{self._password}@127.0.0.1:{port}", self.folder.fleet)
            self.folder.remember("address", nats=address.url)
            self._start_engine()
            for name, flags in self._nodes.items():
                place = [
                    f"--store={self.store}",
                    f"--state-dir={self.folder.path / 'nodes' / name}",
                ]
                root = ["--allow-root"] if os.geteuid() == 0 else []
                self._start_decamp(name, "executor", f"--node={name}", *place, *root, *flags)
            async with client.connect(address) as connection:
                await self._await_nodes(connection)
                yield connection

    async def supervise(self, tell: Callable[[str], None]) -> None:
        """Restart any child that dies, until cancelled."""
        while True:
            await anyio.sleep(1)
            for child in self._children:
                if death := child.death():
                    tell(f"{death.splitlines()[0]}; starting it again (see {child.log})")
                    child.start()

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        finally:
            _stop(self._children[1:])
            _stop(self._children[:1])
            for state_dir in self.folder.path.glob("nodes/*"):
                Reserve(state_dir).drop()  # First, since a stop command needs disk space too.
                stop_members(state_dir)
            for secret in ("nats.conf", "http-token"):
                (self.folder.private / secret).unlink(missing_ok=True)

    def _start(self, name: str, *command: str | Path) -> Child:
        child = Child(name, command, self._env, self.logs / f"{name}.log")
        self._children.append(child)
        child.start()
        return child

    def _start_decamp(self, name: str, *arguments: str) -> None:
        fleet = f"--fleet={self.folder.fleet}"
        self._start(name, sys.executable, "-P", "-m", "decamp", fleet, *arguments)

    def _start_engine(self) -> None:
        flags = list(self._engine_flags)
        if self._http_token:
            write_secret(file := self.folder.private / "http-token", self._http_token)
            flags.append(f"--http-token-file={file}")
        self._start_decamp("engine", "engine", *flags)

    async def _start_server(self, server: programs.Found) -> int:
        """Start NATS on a free port, and write that port to its configuration for restarts."""
        private = self.folder.private
        for stale in private.glob("*.ports"):
            stale.unlink()
        self._configure_server(server, port=-1)
        self._start("nats-server", server.path, "--config", private / "nats.conf")
        with anyio.move_on_after(_START_LIMIT):
            while True:
                for ports in private.glob("*.ports"):
                    with contextlib.suppress(ValueError):  # It is still being written.
                        port = int(json.loads(ports.read_text())["nats"][0].rpartition(":")[2])
                        self._configure_server(server, port)
                        return port
                await self._pause_unless_dead()
        raise DecampError(f"nats-server did not start listening; see {self.logs}")

    def _configure_server(self, server: programs.Found, port: int) -> None:
        jetstream = {"store_dir": str(self.folder.private / "nats")}
        if server.current:  # Older servers refuse the setting.
            jetstream["sync_interval"] = "always"
        settings = {
            "host": "127.0.0.1",
            "port": port,
            "ports_file_dir": str(self.folder.private),
            "authorization": {"user": "decamp", "password": self._password},
            "jetstream": jetstream,
        }
        text = json.dumps(settings, indent=2, ensure_ascii=False)
        write_secret(self.folder.private / "nats.conf", text)

    async def _await_nodes(self, connection: Client) -> None:
        absent = set(self._nodes)
        with anyio.move_on_after(_START_LIMIT):
            while True:
                with contextlib.suppress(BusError):
                    nodes = (await connection.status()).nodes
                    absent -= {node.name for node in nodes if node.state is not NodeState.SILENT}
                    if not absent:
                        return
                await self._pause_unless_dead()
        raise DecampError(f"{', '.join(sorted(absent))} did not join the fleet; see {self.logs}")

    async def _pause_unless_dead(self) -> None:
        for child in self._children:
            if death := child.death():
                raise DecampError(death)
        await anyio.sleep(0.05)
