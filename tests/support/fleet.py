"""A real fleet in a temporary folder, run through the real command line.

with Fleet(tmp_path) as fleet:
    fleet.start("a", "b")
    fleet.decamp("run", "--name", "job", "--node", "a", "--", "sleep", "600")
    fleet.decamp("notify", "spot.reclaim", "--node", "a", "--wait")
    fleet.wait_for_job("job", state="running", node="b")

Each node has a host of its own, `fleet.hosts["a"]` (see `hosts`).
"""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass

from support import warm
from support.hosts import Hosts
from support.nats import NatsServer

DECAMP = (sys.executable, "-P", "-m", "decamp")
TIMEOUT = 60


@dataclass(frozen=True)
class Ran:
    code: int
    out: str
    err: str

    @property
    def text(self):
        return self.out + self.err

    def json(self):
        return json.loads(self.out)


def wait_for(condition, what=None, timeout=TIMEOUT):
    """The first true result of `condition`. `what` is words, or a function that gives them."""
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"gave up waiting: {what() if callable(what) else what}")
        time.sleep(0.05)
    return result


def _run_afresh(arguments, cwd, env, timeout):
    done = subprocess.run(
        [*DECAMP, *arguments],
        cwd=cwd,
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=timeout,
    )
    return done.returncode, done.stdout, done.stderr


class Terminal:
    """Runs `decamp` in a folder, out of reach of the user's own settings and fleets."""

    def __init__(self, folder, **env):
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.env = {name: it for name, it in os.environ.items() if not name.startswith("DECAMP_")}
        self.env |= {"XDG_STATE_HOME": str(folder / "home"), **env}
        self.processes = {}
        self.launchers = {}
        """By name, a command that a background command is run through, such as `nsenter`."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def decamp(self, *arguments, code=0, env=None, timeout=2 * TIMEOUT):
        """Run a command to its end. It must exit with `code`, unless that is None."""
        words, env = list(map(str, arguments)), self.env | (env or {})
        run = warm.run if warm.suits(words, env) else _run_afresh
        ran = Ran(*run(words, self.folder, env, timeout))
        assert "Traceback (most recent call last)" not in ran.err, ran.err
        assert code in (None, ran.code), f"{arguments} exited with {ran.code}:\n{ran.text}"
        return ran

    def spawn(self, name, *arguments, env=None):
        """Start a command in the background. `output(name)` has all that it prints."""
        assert name not in self.processes or self.processes[name].poll() is not None
        with (self.folder / f"{name}.out").open("ab") as out:
            self.processes[name] = subprocess.Popen(
                [*self._launcher(name), *DECAMP, *map(str, arguments)],
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
                start_new_session=True,
            )
        return self.processes[name]

    def output(self, name):
        return (self.folder / f"{name}.out").read_text(errors="replace")

    def wait_for_output(self, name, words):
        wait_for(lambda: words in self.output(name), lambda: f"{words!r} in\n{self.output(name)}")

    def kill(self, name, how=signal.SIGKILL):
        """Signal a background command, and return its exit code."""
        self.processes[name].send_signal(how)
        return self.processes[name].wait(TIMEOUT)

    def status(self):
        """What `status --json` gives, or no nodes and no jobs while no engine answers."""
        ran = self.decamp("status", "--json", code=None)
        return ran.json() if ran.code == 0 else {"nodes": [], "jobs": []}

    def job(self, name):
        """The newest job of that name, or an empty dict."""
        jobs = [job for job in self.status()["jobs"] if job["name"] == name]
        return max(jobs, key=lambda job: job["since"], default={})

    def node(self, name):
        return next((node for node in self.status()["nodes"] if node["name"] == name), {})

    def wait_for_job(self, name, **fields):
        return self._wait_for_fields(self.job, name, fields)

    def wait_for_node(self, name, **fields):
        return self._wait_for_fields(self.node, name, fields)

    def story(self, job):
        return self.decamp("explain", job, "--json").json()["decisions"]

    def close(self):
        for process in self.processes.values():
            process.send_signal(signal.SIGCONT)
            process.terminate()
        for name, process in self.processes.items():
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                self.kill(name)
            print(f"--- {name}\n{self.output(name)[-20_000:]}")  # pytest shows it after a failure.

    def _launcher(self, name):
        return self.launchers.get(name, ())

    def _wait_for_fields(self, look_up, name, fields):
        def reached():
            found = look_up(name)
            return found if fields.items() <= found.items() else None

        return wait_for(reached, lambda: f"{name} to have {fields}; it has {look_up(name)}")


class Fleet(Terminal):
    """Its processes are named "engine" and after their nodes: `kill("a")`, then `restart("a")`."""

    def __init__(self, folder, nats=None, **env):
        super().__init__(folder, **env)
        self.nats = (nats or NatsServer(folder / "nats")).start()
        self.env["DECAMP_NATS"] = self.nats.url
        self.store = folder / "store"
        self.hosts = Hosts(folder)
        self._commands = {}

    def start(self, *nodes, rules=None):
        """Start the engine and these nodes, and wait for them. `rules` is a rule file's text."""
        if rules is not None:
            (self.folder / "rules.yaml").write_text(rules)
        self.start_engine(*([] if rules is None else ["--rules", "rules.yaml"]), wait=not nodes)
        for node in nodes:
            self.start_executor(node, wait=False)
        for node in nodes:
            self._wait_until_up(node)
        return self

    def start_engine(self, *flags, name="engine", env=None, wait=True):
        self._commands[name] = (("engine", *flags), env)
        self.restart(name, wait=wait)

    def start_executor(self, node, *flags, env=None, wait=True):
        """`flags` come last, so they can override the store and the state folder."""
        place = ("--store", self.store, "--state-dir", self.state_dir(node))
        self._commands[node] = (("executor", "--node", node, *place, "--allow-root", *flags), env)
        self.restart(node, wait=wait)

    def restart(self, name, wait=True):
        """Start the engine or an executor as it was last started, killing it first if need be.

        A restarted executor's node may count as up at once, since the engine still knows it.
        """
        if name in self.processes:
            self.kill(name)
        arguments, env = self._commands[name]
        self.spawn(name, *arguments, env=env)
        if wait:
            self._wait_until_up(name)

    def restart_nats(self):
        self.nats.kill()
        self.nats.start()

    def state_dir(self, node):
        return self.folder / "nodes" / node

    def stop_jobs(self, node):
        """End in good order what a killed executor left running."""
        from decamp.executors.agent.agent import stop_members

        if node in self.hosts:
            self.hosts[node].call(stop_members, self.state_dir(node))
        else:
            stop_members(self.state_dir(node))

    def crash(self, node):
        """Lose a whole node: its executor, its shims and its jobs die at once."""
        self.hosts[node].crash()
        self.processes[node].wait()

    def reboot(self, node):
        """Bring back a node that has crashed. Only its state folder is as it was."""
        self.hosts.reboot(node)
        self.restart(node, wait=False)

    def close(self):
        try:
            # With the SIGTERM that follows, an executor under a reclaim does not stay to save.
            for name in filter(self._is_node, self.processes):
                self.processes[name].send_signal(signal.SIGINT)
            super().close()
            for state_dir in self.folder.glob("nodes/*"):
                self.stop_jobs(state_dir.name)
            self.hosts.close()
        finally:
            self.nats.kill()

    def _is_node(self, name):
        return name in self._commands and self._commands[name][0][0] == "executor"

    def _launcher(self, name):
        host = self.hosts[name].launcher if self._is_node(name) else ()
        return (*super()._launcher(name), *host)

    def _wait_until_up(self, name):
        def is_up():
            assert self.processes[name].poll() is None, self.output(name)
            if self._commands[name][0][0] == "engine":
                return self.decamp("status", code=None).code == 0
            return self.node(name).get("state") not in (None, "silent")

        wait_for(is_up, lambda: f"{name} to come up:\n{self.output(name)}")
