"""Which fault comes when, and what it does."""

import contextlib
import itertools
import signal
from dataclasses import dataclass

from decamp.policy.core.state import lease_records
from support.cluster import SERVERS
from support.redundant import ENGINES

NODES = ("a", "b", "c", "d")
HOSTS = (*SERVERS, *ENGINES, *NODES)
HEARTBEAT = 1
POWER_OFF, REBOOT = "power off", "reboot"
"""Both are losses of power. The first outlasts the leases of the node's jobs, and the second is
as short as any other fault."""
KINDS = [
    (POWER_OFF, NODES),
    (REBOOT, NODES),
    *itertools.product(("kill", "freeze", "cut off"), (SERVERS, ENGINES, NODES)),
    ("split off", HOSTS),
]
_UNTIL_RECOVERY = 1.75 * lease_records.length(HEARTBEAT)


@dataclass(frozen=True)
class Fault:
    verb: str
    hosts: tuple[str, ...]
    begins: float
    ends: float

    @property
    def cuts_power(self):
        return self.verb in (POWER_OFF, REBOOT)

    @property
    def kills(self):
        return self.cuts_power or self.verb == "kill"

    def __str__(self):
        return f"{self.verb} {', '.join(self.hosts)} for {self.ends - self.begins:.1f} s"


def schedule(chance, pace):
    """Faults for ever, `pace` seconds apart on average, and each kind once before any again.

    They overlap, though never on one host. Some outlast an election, a connection or a heartbeat.
    The longest comes first and at once, so it meets a job, and a short soak need not wait for it.
    """
    now, busy_until = 0.0, dict.fromkeys(HOSTS, 0.0)
    kinds, gap = [KINDS[0], *chance.sample(KINDS[1:], len(KINDS) - 1)], 0.0
    while True:
        for verb, among in kinds:
            count = chance.randint(2, 4) if verb == "split off" else 1
            now = max(now + gap, sorted(map(busy_until.get, among))[count - 1])
            hosts = chance.sample([host for host in among if busy_until[host] <= now], count)
            ends = now + chance.uniform(0.1, pace * chance.choice((1, 2, 4)))
            if verb == POWER_OFF:
                ends = now + _UNTIL_RECOVERY + 2 * (ends - now)
            busy_until |= dict.fromkeys(hosts, ends)
            yield Fault(verb, tuple(hosts), now, ends)
            gap = chance.uniform(0, 2 * pace)
        kinds = chance.sample(KINDS, len(KINDS))


@contextlib.contextmanager
def inflicted(fault, fleet, network):
    host = fault.hosts[0]
    process = (fleet.nats if host in SERVERS else fleet).processes[host]
    if fault.cuts_power:
        with network.split(fault.hosts):  # A machine without power closes no connection.
            fleet.crash(host)
            yield
        fleet.reboot(host)
    elif fault.verb == "kill":
        process.kill()
        process.wait()
        yield
        fleet.nats.start(host) if host in SERVERS else fleet.restart(host, wait=False)
    elif fault.verb == "freeze":
        process.send_signal(signal.SIGSTOP)
        yield
        process.send_signal(signal.SIGCONT)
    else:
        with network.split(fault.hosts):
            yield
