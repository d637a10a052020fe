"""The pods' agent on a bench. Files stand in for the Kubernetes API and for the container runtime.

Run as a script, this is that agent. Its launchers, shims and containers are real.
"""

import json
import logging
import sys
from pathlib import Path

import anyio

from decamp.events.bus import Address
from decamp.events.connection import connect
from decamp.events.kubernetes import names
from decamp.executors.agent.agent import serve
from decamp.executors.agent.node import Settings
from decamp.executors.agent.pods.api import NoAnswer
from decamp.executors.agent.pods.cri import Container, ImageConfig
from decamp.executors.agent.pods.discovery import Discovery
from decamp.executors.agent.pods.kubernetes import Kubernetes
from decamp.sources import notice_channel


class Surroundings:
    """What the agent is told by both. A test changes `pods` or `answers`, and calls `write`."""

    def __init__(self, folder):
        self._file = folder / "kubernetes.json"
        self.pods, self.answers = {}, True

    def add(self, pod, entrypoint=(), attempt=0):
        about = {"uid": pod.uid, "name": pod.folder.name, "namespace": "default"}
        spec = {
            "containers": [{"name": "main"}],
            "terminationGracePeriodSeconds": pod.container.grace,
        }
        self.pods[pod.uid] = {
            "metadata": about | {"annotations": {names.CONTAINER: "main"}},
            "spec": spec,
            "runtime": {"pid": pod.launcher.pid, "attempt": attempt, "entrypoint": entrypoint},
        }
        self.write()

    def delete(self, pod, *conditions):
        self.pods[pod.uid]["metadata"]["deletionTimestamp"] = "2001-01-01T00:00:00Z"
        self.pods[pod.uid]["status"] = {"conditions": conditions}
        self.write()
        pod.stop()

    def write(self):
        draft = self._file.with_suffix(".draft")
        draft.write_text(json.dumps({"pods": self.pods, "answers": self.answers}))
        draft.replace(self._file)

    def _read(self):
        return json.loads(self._file.read_text())

    async def pod(self, namespace, name):
        if not (said := self._read())["answers"]:
            raise NoAnswer("connection refused")
        return next((it for it in said["pods"].values() if it["metadata"]["name"] == name), None)

    async def watch_pods(self, changed):
        seen = None
        while True:
            if (said := self._read())["answers"] and said != seen:
                changed((seen := said)["pods"])
            await anyio.sleep(0.05)

    def running(self):
        return [
            Container(uid, "", uid, "main", pod["runtime"]["attempt"], "", 0.0)
            for uid, pod in self._read()["pods"].items()
        ]

    def pid(self, container):
        return self._read()["pods"][container.pod]["runtime"]["pid"]

    def addresses(self, container):
        return ()

    def image(self, container):
        entrypoint = self._read()["pods"][container.pod]["runtime"]["entrypoint"]
        return ImageConfig("sha256:" + "1" * 64, tuple(entrypoint), (), 15)


def start_agent(bench):
    from support.bench import Node
    from support.hosts import ThisMachine

    bench.hosts["a"] = ThisMachine(bench.folder)  # It shares the containers' clock and mounts.
    node = bench.nodes["a"] = Node(bench, "a", {}, (), {"allow_root": False})
    node._command[-3] = __file__
    node.spawn()
    node.await_hello()
    return node


async def _serve(url, fields):
    settings = Settings(**fields | {"state_dir": Path(fields["state_dir"])})
    outside = Surroundings(settings.state_dir.parent)
    async with connect(Address(url), "agent", patient=True) as bus:
        discovery = Discovery(outside, outside, Path("/"), Path("/nonexistent"))
        scheduler = Kubernetes(bus, outside, discovery, anyio.sleep_forever)
        _, seen = notice_channel()
        await serve(bus, settings, seen, scheduler=scheduler)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    anyio.run(_serve, sys.argv[1], json.loads(sys.argv[2]))
