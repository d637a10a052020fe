"""A real fleet under the configuration that `decamp access` writes, with TLS."""

import contextlib
import signal
import socket
import subprocess

from click.testing import CliRunner

from decamp.cli import cli
from decamp.events.bus import Address
from decamp.events.connection import connect
from decamp.events.credentials import Credentials
from support.fleet import Fleet, wait_for
from support.programs import program


def access(*words, code=0):
    done = CliRunner().invoke(cli, ["access", *map(str, words)], catch_exceptions=False)
    assert done.exit_code == code, done.output
    return done.output


def free_ports(count):
    """Each is free, and so is the port for routes above it."""
    ports = []
    with contextlib.ExitStack() as held:
        while len(ports) < count:
            with contextlib.suppress(OSError):
                port = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
                held.enter_context(socket.create_server(("127.0.0.1", port + 2000)))
                ports.append(port)
    return ports


class Servers:
    def __init__(self, folder, count=1):
        self.folder = folder
        self.ports = free_ports(count)
        self.url = ",".join(f"tls://127.0.0.1:{port}" for port in self.ports)
        self.processes = []
        access("init", folder, "--tls", *(f"--server=127.0.0.1:{port}" for port in self.ports))
        self.configs = sorted(folder.glob("servers/*/nats.conf"))

    def start(self):
        for config in self.configs:
            command = [program("nats-server"), "--config", config, "--log", f"{config}.log"]
            self.processes.append(subprocess.Popen(command))
        wait_for(lambda: self.logs().count("Server is ready") == len(self.configs), self.logs)
        return self

    def reload(self):
        """One server after another, and twice, as `decamp access` says."""
        for process in self.processes:
            self._reload(process)
            self._reload(process)

    def _reload(self, process):
        before = self.logs().count("Reloaded server configuration")
        process.send_signal(signal.SIGHUP)
        wait_for(lambda: self.logs().count("Reloaded server configuration") > before, self.logs)

    def logs(self):
        return "".join(log.read_text() for log in self.folder.glob("servers/*/*.log"))

    def kill(self):
        for process in self.processes:
            process.kill()
            process.wait()

    def home(self, party):
        return self.folder / "parties" / party

    def address(self, party):
        home = self.home(party)
        files = {"password_file": home / "password", "ca": home / "ca.pem"}
        return Address(self.url, credentials=Credentials(party, **files))

    def connect(self, party):
        return connect(self.address(party), "test")


class SecuredFleet(Fleet):
    """Every process has only its own account's --config. Commands are `admin`'s by default."""

    def __init__(self, folder, servers):
        super().__init__(folder, servers)
        del self.env["DECAMP_NATS"]
        self.env |= self.role("admin")

    def role(self, party):
        return {"DECAMP_CONFIG": str(self.nats.home(party) / "decamp.yaml")}

    def start(self, *nodes):
        self.start_engine(env=self.role("engine"), wait=not nodes)
        for node in nodes:
            self.start_executor(node, env=self.role(node), wait=False)

        def up():
            return {node["name"] for node in self.status()["nodes"]} == set(nodes)

        wait_for(up, lambda: "".join(map(self.output, self.processes)))
        return self
