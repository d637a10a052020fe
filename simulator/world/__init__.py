"""A fleet in virtual time around the production core, with a record of what truly happened.

    world = World(load_rules())
    world.join(node_info("a", gpus=1, capacity="spot"))
    world.join(node_info("b", gpus=1))
    uid = world.submit(job_spec("train", gpus=1, node="a"), Workload(dump=60, restore=120))
    world.at(3600, lambda: world.notify("spot.reclaim", node="a", deadline=120))
    world.at(3720, lambda: world.vanish("a"))
    world.at(3720, lambda: world.notify("node.lost", node="a"))
    world.watchers.append(lambda output: print(*output.decisions, sep="\\n"))
    world.run(until=7200)
    account = world.accounts()[uid]
    print(account.kept, account.lost, account.seconds)

Times given to `at` and `run` count from the world's start. The core learns only what a real one
would: a node that vanishes tells nobody. Nothing here decides anything.

A job is busy until `make_idle`, and `connect` is a client of its port. Rules' calls go to
`world.receiver`, which keeps them in `taken` unless it is `down`.
"""

from decamp.simulator.world.accounting import Account, Activity, Span, Workload
from decamp.simulator.world.clock import START
from decamp.simulator.world.demand import Client
from decamp.simulator.world.doubles import Engine, InjectedFailure, Network
from decamp.simulator.world.hardware import NO_HEARTBEAT, job_spec, node_info
from decamp.simulator.world.machine import Machine
from decamp.simulator.world.world import Livelock, World

__all__ = [
    "NO_HEARTBEAT",
    "START",
    "Account",
    "Activity",
    "Client",
    "Engine",
    "InjectedFailure",
    "Livelock",
    "Machine",
    "Network",
    "Span",
    "Workload",
    "World",
    "job_spec",
    "node_info",
]
