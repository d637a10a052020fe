"""Runs scripts with the adapters, in a Python without decamp, under a stand-in for the executor."""

import contextlib
import importlib.util
import json
import os
import runpy
import shutil
import signal
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest

from decamp.executors.isolation import adapters
from support.fleet import wait_for
from support.ports import free_port
from support.programs import missing

ROOT = Path(__file__).parents[2]
ENVIRONMENTS = SimpleNamespace(**runpy.run_path(ROOT / "benchmarks/programs/environments.py"))
QUIET = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Python:
    """An interpreter that has the frameworks, with the environment that an executor gives it."""

    def __init__(self, folder, releases):
        for module in ("torch", "transformers", "accelerate", "lightning"):
            if not importlib.util.find_spec(module):
                missing(f"{module} is not installed")
        oldest = releases == "oldest"
        if oldest and not ENVIRONMENTS.OLDEST.exists():
            missing(f"{ENVIRONMENTS.OLDEST} is missing; `sudo .ci/run` installs it")
        self.path = ENVIRONMENTS.python_without_decamp(folder / "venv", oldest)
        self.env = adapters.install(SimpleNamespace(handshake=folder), QUIET, folder)
        self.env["DECAMP_ASKED"] = str(folder / "asked")
        self.env["LIGHTNING"] = "pytorch_lightning" if oldest else "lightning.pytorch"
        self.servers, self.port = {}, free_port()

    def fork(self, toy, **order):
        if toy not in self.servers:
            command = [self.path, "-u", Path(__file__).with_name("toys") / "server.py", toy]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self.servers[toy] = subprocess.Popen(command, env=os.environ | self.env, **pipes)
        print(json.dumps(order, default=str), file=self.servers[toy].stdin, flush=True)
        return int(self.servers[toy].stdout.readline())


class Output(str):
    def told(self, name):
        lines = (json.loads(line[5:]) for line in self.splitlines() if line.startswith("TOLD "))
        return [value for each, value in lines if each == name]


class Job:
    """Each node has a handshake folder of its own, and gets only its own save back."""

    def __init__(self, python, toy, folder, nodes=1, ranks=1):
        self.python, self.toy, self.folder, self.ranks = python, toy, folder, ranks
        self.homes = [folder / f"node-{node}" for node in range(nodes)]
        self.cwd = folder / "cwd"
        self.cwd.mkdir(parents=True)

    def start(self, code, **options):
        """Begin a new run, from the last save."""
        for home in self.homes:
            shutil.rmtree(home, ignore_errors=True)
            home.with_suffix(".kept").mkdir(exist_ok=True)
            shutil.copytree(home.with_suffix(".kept"), home / "state")
        return self.also(code, **options)

    def also(self, code, move=True, fails=False):
        """Run a program within the run. After a save it is killed if `move`, or else goes on."""
        log = self.folder / "output.log"
        log.write_text("")
        order = {"code": textwrap.dedent(code), "cwd": self.cwd, "output": log}
        pids = [self.python.fork(self.toy, env=env, **order) for env in self._environments()]
        try:
            ending = wait_for(lambda: self._attend(pids, move), log.read_text, timeout=120)
        finally:
            for pid in filter(_is_alive, pids):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            wait_for(lambda: not any(map(_is_alive, pids)))
        output = Output(log.read_text())
        print(output)
        assert ending == "moved" or output.count("THE END") == (0 if fails else len(pids))
        return output

    def lose_files(self):
        """Go on as on new nodes, which share no disk with the old ones."""
        for folder in (self.cwd, self.folder / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
        self.cwd.mkdir()

    def _environments(self):
        size, port = len(self.homes) * self.ranks, self.python.port
        for rank in range(size):
            node, local_rank = divmod(rank, self.ranks)
            files = {"SAVE_DIR": "state", "ASKED": "asked", "SAVED": "saved"}
            env = {f"DECAMP_{name}": self.homes[node] / file for name, file in files.items()}
            env |= {"DECAMP_SIGNAL": "USR1", "DECAMP_MEMBERS": len(self.homes)}
            env["XDG_CACHE_HOME"] = self.folder / "cache"
            if size > 1:
                env |= {"RANK": rank, "LOCAL_RANK": local_rank, "GROUP_RANK": node}
                env |= {"WORLD_SIZE": size, "LOCAL_WORLD_SIZE": self.ranks}
                env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": 1}
            yield {name: str(value) for name, value in env.items()}

    def _attend(self, pids, move):
        if not any(map(_is_alive, pids)):
            return "ended"
        saved = all((home / "saved").exists() for home in self.homes)
        for home in self.homes if saved else ():
            shutil.rmtree(home.with_suffix(".kept"))
            shutil.copytree(home / "state", home.with_suffix(".kept"))
        if saved and move:
            return "moved"
        if saved or any(_is_refused(home) for home in self.homes):
            for file in (home / name for home in self.homes for name in ("asked", "saved")):
                file.unlink(missing_ok=True)
        for home in self.homes:
            if (home / "saved").exists() and not (home / "asked").exists():
                (home / "saved").unlink()  # It answers a request that has just been given up.
        return None


def _is_refused(home):
    folder = SimpleNamespace(adapters=home / "adapters")
    live = filter(_is_alive, (each.name for each in folder.adapters.glob("[0-9]*")))
    return (home / "asked").exists() and not adapters.ready(adapters.reports(folder, live))


def _is_alive(pid):
    return Path("/proc", str(pid)).exists()


@pytest.fixture(scope="module")
def pythons(tmp_path_factory):
    made = {}

    def get(releases="newest"):
        if releases not in made:
            made[releases] = Python(tmp_path_factory.mktemp(releases), releases)
        return made[releases]

    yield get
    for server in (each for python in made.values() for each in python.servers.values()):
        server.communicate(timeout=60)


@pytest.fixture
def new_job(pythons, tmp_path):
    def make(toy, releases="newest", **shape):
        return Job(pythons(releases), toy, tmp_path / str(len(list(tmp_path.iterdir()))), **shape)

    return make
