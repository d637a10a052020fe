"""How soon a dead node's job runs elsewhere, and that no other outage stops a job.

    python benchmarks/dead_node.py [MINUTES]

Real servers, engines, executors and CRIU, under the default rules and heartbeats. Five fleets run
side by side, each on a network with no way out; it needs root and the test tools. NATS, the engine
and the store are each down for MINUTES, or ten. Exits 1 if a target is missed.
"""

import contextlib
import itertools
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from decamp.executors.linux import processes
from support.chain import Chain
from support.fleet import Fleet, wait_for
from support.lan import lan_fleet, unplugged

MOST_SECONDS_TO_RECOVER = 240.0
LONGEST_GAP = 2.0
"""A periodic checkpoint or a busy machine may hold the job up for this long."""

_NODES = "ab"
_BEFORE = 20.0
_AFTERWARDS = 60.0

Result = tuple[bool, str]
Outage = Callable[[Fleet], contextlib.AbstractContextManager[None]]


def lose_power(fleet: Fleet, chain: Chain) -> Result:
    with unplugged("a"):
        lost = time.time()
        fleet.crash("a")
        _, began = await_new_copy(fleet, chain)
    met = began - lost < MOST_SECONDS_TO_RECOVER and chain.rewinds() == 1
    return met, f"the job computes elsewhere after {began - lost:.1f} s"


def cut_off(fleet: Fleet, chain: Chain) -> Result:
    (old,) = chain.copies()
    with unplugged("a"), store_down(fleet, "a"):
        cut = time.time()
        froze, began = await_new_copy(fleet, chain)
        was_frozen = processes.is_stopped(old)
    back = time.time()
    wait_for(lambda: old not in chain.copies(), "the old copy to end", MOST_SECONDS_TO_RECOVER)
    ended = time.time()
    fleet.wait_for_node("a", state="ready")
    time.sleep(_AFTERWARDS)
    chain.progresses()
    alone = was_frozen and chain.rewinds() == 1  # One more step of the old copy is one more break.
    return alone and began - cut < MOST_SECONDS_TO_RECOVER, (
        f"its copy froze after {froze - cut:.1f} s, and the new one began after "
        f"{began - cut:.1f} s; the old one was ended {ended - back:.1f} s after the node's return, "
        f"and {'never computed again' if alone else 'WAS NOT KEPT FROZEN'}"
    )


def retry_publish(outage: Outage, seconds: float, fleet: Fleet, chain: Chain) -> Result:
    copies, began = chain.copies(), time.time()
    with outage(fleet):
        time.sleep(seconds)
        back = time.time()
    time.sleep(_AFTERWARDS)
    over = time.time()
    times = [*chain.times(), time.time()]
    during, after = longest_gap(times, began, back), longest_gap(times, back, over)
    job = fleet.job(chain.name)
    stayed = (job.get("state"), job.get("epoch")) == ("running", 1)
    stayed = stayed and chain.copies() == copies and chain.rewinds() == 0
    return stayed and max(during, after) <= LONGEST_GAP, (
        f"the longest gap is {during:.2f} s in those {back - began:.0f} s, and {after:.2f} s in "
        f"the minute after; {'the same process runs on' if stayed else f'IT DID NOT STAY: {job}'}"
    )


@contextlib.contextmanager
def nats_down(fleet: Fleet) -> Iterator[None]:
    fleet.nats.kill()
    yield
    fleet.nats.start()


@contextlib.contextmanager
def engine_down(fleet: Fleet) -> Iterator[None]:
    fleet.kill("engine")
    yield
    fleet.restart("engine")


@contextlib.contextmanager
def store_down(fleet: Fleet, nodes: str = _NODES) -> Iterator[None]:
    for node in nodes:
        store_of(fleet, node).unlink()
    yield
    for node in nodes:
        store_of(fleet, node).symlink_to(fleet.store)


def store_of(fleet: Fleet, node: str) -> Path:
    """Each node reaches the store through a link of its own."""
    return fleet.folder / f"store-of-{node}"


def await_new_copy(fleet: Fleet, chain: Chain) -> tuple[float, float]:
    """The times of the old copy's last step, and of the new one's first."""
    wait_for(lambda: time.sleep(1) or chain.breaks(), "a new copy", 2 * MOST_SECONDS_TO_RECOVER)
    fleet.wait_for_job(chain.name, state="running", node="b")
    at, times = chain.breaks()[0], chain.times()
    return times[at - 1], times[at]


def longest_gap(times: list[float], since: float, until: float) -> float:
    pairs = itertools.pairwise(times)
    return max(later - earlier for earlier, later in pairs if later > since and earlier < until)


def in_own_fleet(scenario: Callable[[Fleet, Chain], Result]) -> Result:
    """The job runs on `a`, and has a checkpoint. `b` is idle."""
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.ExitStack() as afterwards,
        lan_fleet(Path(folder), _NODES) as fleet,
    ):
        for node in _NODES:
            store_of(fleet, node).symlink_to(fleet.store)
            fleet.start_executor(node, "--store", store_of(fleet, node))
        time.sleep(_BEFORE)  # The engine takes a restarted executor to be up before it is.
        chain = Chain(fleet).run("--node", "a")
        fleet.decamp("checkpoint", chain.name)
        time.sleep(_BEFORE)
        met, words = scenario(fleet, chain)
        if met:
            afterwards.enter_context(contextlib.redirect_stdout(None))  # The daemons' logs.
    return met, words


def main() -> int:
    seconds = 60 * float(sys.argv[1] if sys.argv[1:] else 10)
    scenarios = {
        "power loss": lose_power,
        "node cut off": cut_off,
        "NATS down": partial(retry_publish, nats_down, seconds),
        "engine down": partial(retry_publish, engine_down, seconds),
        "store down": partial(retry_publish, store_down, seconds),
    }
    all_met = True
    with ProcessPoolExecutor(len(scenarios), multiprocessing.get_context("spawn")) as pool:
        runs = {name: pool.submit(in_own_fleet, each) for name, each in scenarios.items()}
        for name, run in runs.items():
            met, words = (False, repr(run.exception())) if run.exception() else run.result()
            print(f"{name:<13} {words}{'' if met else ' (MISSED)'}", flush=True)
            all_met &= met
    return 0 if all_met else 1


if __name__ == "__main__":
    sys.exit(main())
