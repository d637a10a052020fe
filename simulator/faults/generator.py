"""Generates one seed's nodes and jobs, which are similar enough for jobs to move."""

from dataclasses import replace
from typing import Any

from decamp.events.model import JobSpec, NodeInfo, Server
from decamp.simulator.faults.rng import Rng
from decamp.simulator.world import Workload, job_spec, node_info

HEARTBEAT = 15.0
DRIVERS = ("580.95", "580.95", "580.95", "570.86", "590.44")
_GB = 10**9


class Generator:
    def __init__(self, rng: Rng) -> None:
        self.watching = rng.choice((0, 0.8, 1))
        """The share of nodes that watch for reclaims, and so can make offline saves."""
        self._rng = rng
        self._gpus, self._driver = rng.choice((1, 1, 2, 4)), rng.choice(DRIVERS)
        self._bandwidth = rng.choice((None, None, 6e8))
        # With the short heartbeat, leases expire while faults are still being injected.
        self._heartbeat = rng.choice((HEARTBEAT, HEARTBEAT, 5.0))
        self._leasing = rng.choice((0, 1, 1) if rng.impatient else (0, 0, 0.5, 1))
        self.gangs = rng.choice((0, 0, 0, 0.5, 1))
        """The share of jobs that have several members."""
        self._scarce = (
            rng.sample(("cpus", "memory", "ports"), rng.randint(0, 3)) if rng.busy else []
        )
        """What jobs compete for, beside GPUs."""
        self._finite = rng.choice((0.2, 0.8)) if rng.busy else 0
        """The share of competing jobs that come to an end."""
        if rng.busy:
            self.gangs, self._gpus = min(self.gangs, 0.3), rng.choice((1, 2, 2, 4))

    def node(self, name: str, twin: NodeInfo | None) -> NodeInfo:
        """Generate a node. If `twin` is given, the node shares that executor's machine."""
        rng = self._rng
        gpus = self._gpus if rng.happens(0.8) else rng.choice((0, 1, 2))
        driver = self._driver if rng.happens(0.8) else rng.choice(DRIVERS)
        uuids = [f"GPU-{name}-{rng.getrandbits(16):04x}-{index}" for index in range(gpus)]
        if twin:
            uuids, driver = [gpu.uuid for gpu in twin.host.gpus], twin.host.driver or ""
        return node_info(
            name,
            uuids=uuids,
            driver=driver,
            criu="4.2" if rng.happens(0.95) else None,
            capacity=rng.choice(("spot", "spot", "on-demand")),
            labels={"zone": rng.choice("xxy")},
            heartbeat=self._heartbeat,
            parallel_saves=rng.choice((1, 2)),
            store_bandwidth=self._bandwidth,
            watches=rng.happens(self.watching),
            **(self._offer() if rng.busy else {}),
        )

    def job(self, name: str) -> tuple[JobSpec, Workload]:
        rng = self._rng
        members = rng.choice((2, 2, 3)) if rng.happens(self.gangs) else 1
        # Only gangs that save themselves have offline saves.
        third = "application" if members > 1 else "auto"
        spec = job_spec(
            name,
            members=members,
            reconnects=rng.happens(0.8),
            gpus=rng.choice((0, 0, 1, 1, min(2, self._gpus))),
            priority=rng.choice((5, 50, 50, 90)),
            labels=rng.choice(({}, {"team": "a"})),
            signal=rng.choice((None, None, "USR1")),
            method=rng.choice(("auto", "auto", third, "criu", "application")),
            lease=rng.choice((20, 120, 200)) if rng.happens(self._leasing) else None,
        )
        workload = Workload(
            size=rng.choice((10**8, 2 * 10**9, 8 * 10**9)),
            work=rng.uniform(20, 500) if rng.happens(0.25) else None,
            start=rng.choice((0.0, 5.0)),
            patience=rng.choice((None, 0.0, 3.0)),
        )
        return self._competing(spec, workload) if rng.busy else (spec, workload)

    def _offer(self) -> dict[str, Any]:
        rng = self._rng
        return {
            "cpus": rng.choice((4, 4, 8)) if "cpus" in self._scarce else None,
            "memory": rng.choice((8, 8, 16)) * _GB if "memory" in self._scarce else None,
            "price": rng.choice((1.0, 2.5, 4.0)),
        }

    def _competing(self, spec: JobSpec, workload: Workload) -> tuple[JobSpec, Workload]:
        rng, scarce = self._rng, self._scarce
        serves = spec.members == 1 and rng.happens(0.5 if "ports" in scarce else 0.1)
        asked = {
            "gpus": rng.choice((0, 1, 1, min(2, self._gpus), self._gpus)),
            "cpus": rng.choice((0.0, 0.5, 2.0, 4.0)) if "cpus" in scarce else 0.0,
            "memory": rng.choice((0, 2, 4, 8)) * _GB if "memory" in scarce else 0,
            "priority": rng.choice((5, 5, 20, 50, 50, 90)),
            "server": Server(port=rng.choice((80, 80, 8888))) if serves else None,
            "saves_and_exits": spec.members == 1 and spec.signal is not None and rng.happens(0.3),
        }
        return spec.model_copy(update=asked), replace(
            workload,
            work=rng.uniform(20, 300) if rng.happens(self._finite) else None,
            memory=rng.choice((0, 1, 3)) * _GB if "memory" in scarce else 0,
            loopback=rng.happens(0.2),
        )
