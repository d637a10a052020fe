"""One soak, inside the namespaces that were made for it."""

import contextlib
import random
import sys
import time
from collections import Counter
from pathlib import Path

from soak import faults
from soak.demands import Demands
from soak.faults import HEARTBEAT, HOSTS, KINDS, NODES
from soak.network import Network
from soak.promises import Inspector
from support.chain import Chain
from support.cluster import Cluster
from support.console import open_console
from support.fake_driver import FakeDriver
from support.fleet import Fleet
from support.redundant import ENGINES

CARDS_OF_JOBS = {"one": 1, "two": 1, "three": 0, "four": 0}
CARDS = 3
_STALLED_AFTER = 180


def soak(folder, seed, moves, pace):
    network = Network(HOSTS)
    fleet = Fleet(folder, nats=Cluster(folder / "nats", network.addresses, network.launchers))
    fleet.launchers = network.launchers
    with contextlib.ExitStack() as stack:
        stack.callback(_close, fleet)
        chains = _start(fleet)
        console = stack.enter_context(open_console(fleet.nats.url))
        inspector, demands = Inspector(fleet, console, chains), Demands(console.client)
        with contextlib.ExitStack() as storm:
            for job in CARDS_OF_JOBS:
                task = console.portal.start_task_soon(demands.keep_making, job, seed)
                storm.callback(lambda task=task: task.cancel() or task.result())
            schedule = faults.schedule(random.Random(seed), pace)
            dealt = _harass(fleet, network, inspector, demands, schedule, moves)
        healed = time.monotonic()
        _say("all is healed")
        for node in NODES:
            console.call(demands.give_back, node)
        inspector.check_settled(demands.tickets)
        rewinds = sum(chain.rewinds() for chain in chains)
        _say(f"power losses met {len(inspector.losses)} jobs, which went back {rewinds} times")
        _say(
            f"seed {seed} kept every promise: {inspector.moves} moves, {len(demands.tickets)} "
            f"notices and requests, {dealt.total()} faults {dict(dealt)}, and all was settled "
            f"and verified {time.monotonic() - healed:.0f} s after the last"
        )


def _start(fleet):
    driver = FakeDriver(fleet.folder / "driver", CARDS)
    for name in ENGINES:
        fleet.start_engine(name=name, wait=False)
    for node in NODES:
        fleet.start_executor(node, "--heartbeat", f"{HEARTBEAT}s", env=driver.env, wait=False)
    for node in NODES:
        fleet.wait_for_node(node, state="ready")
    chains = []
    for node, (job, cards) in zip(NODES, CARDS_OF_JOBS.items(), strict=True):
        chains.append(Chain(fleet, job).run("--gpus", cards, "--node", node))
        fleet.decamp("checkpoint", job)  # From now on, no job has a reason to start from nothing.
    return chains


def _harass(fleet, network, inspector, demands, schedule, moves):
    """Until there have been enough moves and every kind of fault. It leaves none in force."""
    dealt, in_force, coming = Counter(), {}, next(schedule)
    began, moved, moved_at = time.monotonic(), 0, 0.0
    while in_force or coming:
        now = time.monotonic() - began
        for fault in [each for each in in_force if each.ends <= now]:
            in_force.pop(fault).close()
            if fault.cuts_power:
                inspector.check_logs()
        if coming and coming.begins <= now:
            _say(f"{inspector.moves} moves; {coming}")
            in_force[coming] = contextlib.ExitStack()
            in_force[coming].enter_context(faults.inflicted(coming, fleet, network))
            if coming.cuts_power:
                inspector.note_power_loss(coming.hosts[0], demands.saved_at)
            dealt[coming.verb] += 1
            enough = inspector.moves >= moves and dealt.total() >= len(KINDS)
            coming = None if enough else next(schedule)
        inspector.check([each.hosts[0] for each in in_force if each.kills])
        if inspector.moves > moved:
            moved, moved_at = inspector.moves, now
        assert now - moved_at < _STALLED_AFTER, f"nothing has moved for {_STALLED_AFTER} s"
        time.sleep(0.2)
    return dealt


def _close(fleet):
    with contextlib.redirect_stdout(None):  # The logs are long, and stay in the folder.
        fleet.close()


def _say(words):
    print(time.strftime("%H:%M:%S", time.gmtime()), words, flush=True)


if __name__ == "__main__":
    soak(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4]))
