"""A local fleet for benchmarks, driven by the command line as a user would drive it."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from decamp import programs
from support import hosts
from support.fleet import DECAMP, Fleet
from support.offline import enter_own_network

ONLY_RECLAIMS = """
version: 1
defaults: false
retention: {keep_last: 1}
rules: [{name: reclaim, on: spot.reclaim, do: migrate}]
"""
"""Rules under which no timer's checkpoint gets in the way of what is measured."""


class OnOneGpu(Fleet):
    """Its first node tests the library for all, or they would queue for the GPU."""

    def start(self, *nodes: str, rules: str | None = None) -> Fleet:
        super().start(*nodes[:1], rules=rules)
        for node in nodes[1:]:
            self.state_dir(node).mkdir(mode=0o700, parents=True)
            for proof in self.state_dir(nodes[0]).glob("library-proven.json"):
                shutil.copy(proof, self.state_dir(node))
            self.start_executor(node, wait=False)
        for node in nodes[1:]:
            self._wait_until_up(node)
        return self


@contextlib.contextmanager
def quiet_fleet(folder: Path) -> Iterator[Fleet]:
    """The tests' fleet, whose nodes differ, without the logs that it prints at its end."""
    os.environ["PATH"] = programs.search_path()
    fleet = (OnOneGpu if Path("/dev/nvidiactl").exists() else Fleet)(folder)
    try:
        yield fleet
    finally:
        with contextlib.redirect_stdout(None):
            fleet.close()


@contextlib.contextmanager
def local_fleet(folder: Path, nodes: int, rules: str | None = None) -> Iterator[Fleet]:
    """Its store and its state lie in `folder`. The caller moves to a network of its own with it."""
    enter_own_network()
    hosts.SHARED.append(Path.cwd())
    with quiet_fleet(folder) as fleet:
        os.environ["DECAMP_NATS"] = fleet.nats.url
        try:
            fleet.start(*(f"node-{number}" for number in range(1, nodes + 1)), rules=rules)
            yield fleet
        except BaseException:
            for name in fleet.processes:
                print(f"--- {name}\n{fleet.output(name)[-2000:]}", file=sys.stderr)
            raise


def decamp(*arguments: str) -> str:
    done = subprocess.run([*DECAMP, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def status() -> dict:
    done = subprocess.run([*DECAMP, "status", "--json"], capture_output=True)
    return json.loads(done.stdout) if done.returncode == 0 else {"nodes": [], "jobs": []}


def move(job: str) -> None:
    """Reclaim a job's node, and open that again for the next move."""
    [node] = (each["node"] for each in status()["jobs"] if each["name"] == job)
    decamp("notify", "spot.reclaim", f"--node={node}", "--deadline=1h", "--wait")
    decamp("node", "uncordon", node)


def story(job: str) -> dict[str, list[dict]]:
    """The job's decisions by their event, oldest first, with times in seconds."""
    events: dict[str, list[dict]] = {}
    for decision in json.loads(decamp("explain", job, "--all", "--json"))["decisions"]:
        decision["at"] = datetime.fromisoformat(decision["at"]).timestamp()
        events.setdefault(decision["event"], []).append(decision)
    return events


def fields(log: str, tag: str) -> list[list[str]]:
    whole_lines = log.split("\n")[:-1]
    return [line.split()[1:] for line in whole_lines if line.startswith(f"{tag} ")]


def until(condition: Callable[[], object]) -> None:
    give_up = time.monotonic() + 120
    while not condition():
        if time.monotonic() > give_up:
            sys.exit("gave up waiting")
        time.sleep(0.1)
