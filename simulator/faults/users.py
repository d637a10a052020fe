"""What the users of a busy fleet do to jobs that have been submitted."""

from decamp.simulator.faults.rng import EventLog, Rng
from decamp.simulator.world import World


class Users:
    def __init__(self, world: World, rng: Rng, log: EventLog) -> None:
        self._world, self._rng, self._log = world, rng, log

    def come_and_go(self) -> None:
        """Leave a job idle, or give it something to do. It is most often a server."""
        accounts = self._world.context.accounts
        servers = [uid for uid, each in accounts.items() if each.spec.server and each.copies]
        uid, idle = self._rng.choice([*accounts, *servers * 4]), self._rng.happens(0.8)
        self._log.note("job is idle" if idle else "job is busy", accounts[uid].spec.name)
        (self._world.make_idle if idle else self._world.make_busy)(uid)

    def connect(self) -> None:
        """Connect a client to a server, favouring those that are parked."""
        world = self._world
        servers = [uid for uid, each in world.context.accounts.items() if each.spec.server]
        parked = [uid for each in world.machines.values() for uid in each.listeners.by_job]
        if servers:
            uid = self._rng.choice(servers + 8 * parked)
            self._log.note("client connects", world.context.accounts[uid].spec.name)
            world.connect(uid)
