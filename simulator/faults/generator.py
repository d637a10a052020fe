"""The nodes and jobs of one seed, which resemble each other enough for jobs to move."""

from decamp.events.model import JobSpec, NodeInfo
from decamp.simulator.faults.rng import Chance
from decamp.simulator.world import Workload, job_spec, node_info

HEARTBEAT = 15.0
DRIVERS = ("580.95", "580.95", "580.95", "570.86", "590.44")


class Cast:
    def __init__(self, chance: Chance) -> None:
        self.watching = chance.choice((0, 0.8, 1))
        """The share of nodes that hold standing orders."""
        self._chance = chance
        self._gpus, self._driver = chance.choice((1, 1, 2, 4)), chance.choice(DRIVERS)
        self._bandwidth = chance.choice((None, None, 6e8))
        # With the short one, leases run out while the faults still go on.
        self._heartbeat = chance.choice((HEARTBEAT, HEARTBEAT, 5.0))
        self._leasing = chance.choice((0, 1, 1) if chance.impatient else (0, 0, 0.5, 1))
        self.gangs = chance.choice((0, 0, 0, 0.5, 1))
        """The share of jobs that have several members."""

    def node(self, name: str, twin: NodeInfo | None) -> NodeInfo:
        """`twin` is another executor on the same machine."""
        chance = self._chance
        gpus = self._gpus if chance.happens(0.8) else chance.choice((0, 1, 2))
        driver = self._driver if chance.happens(0.8) else chance.choice(DRIVERS)
        cards = [f"GPU-{name}-{chance.getrandbits(16):04x}-{index}" for index in range(gpus)]
        if twin:
            cards, driver = [gpu.uuid for gpu in twin.host.gpus], twin.host.driver or ""
        return node_info(
            name,
            cards=cards,
            driver=driver,
            criu="4.2" if chance.happens(0.95) else None,
            capacity=chance.choice(("spot", "spot", "on-demand")),
            labels={"zone": chance.choice("xxy")},
            heartbeat=self._heartbeat,
            parallel_saves=chance.choice((1, 2)),
            store_bandwidth=self._bandwidth,
            watches=chance.happens(self.watching),
        )

    def job(self, name: str) -> tuple[JobSpec, Workload]:
        chance = self._chance
        spec = job_spec(
            name,
            members=chance.choice((2, 2, 3)) if chance.happens(self.gangs) else 1,
            reconnects=chance.happens(0.8),
            gpus=chance.choice((0, 0, 1, 1, min(2, self._gpus))),
            priority=chance.choice((5, 50, 50, 90)),
            labels=chance.choice(({}, {"team": "a"})),
            signal=chance.choice((None, None, "USR1")),
            method=chance.choice(("auto", "auto", "auto", "criu", "application")),
            lease=chance.choice((20, 120, 200)) if chance.happens(self._leasing) else None,
        )
        workload = Workload(
            size=chance.choice((10**8, 2 * 10**9, 8 * 10**9)),
            work=chance.uniform(20, 500) if chance.happens(0.25) else None,
            start=chance.choice((0.0, 5.0)),
            patience=chance.choice((None, 0.0, 3.0)),
        )
        return spec, workload
