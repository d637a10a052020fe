"""The promises, checked from the outside: by jobs' logs, processes, files and public answers."""

import bisect
import contextlib
import json
from collections import Counter
from dataclasses import dataclass

from decamp.client import stamp
from decamp.events.api import JobRequest
from decamp.events.reports import Phase
from support.fleet import wait_for

SETTLES_WITHIN = 120
_MAY_HAVE_COMPUTED = (Phase.PREPARED, Phase.RUNNING, Phase.SAVING, Phase.SAVED)
"""A record lags behind an activation, and a node may die before it has reported a final save."""


@dataclass(frozen=True)
class Loss:
    """A job was on a node that lost power, so it may go back once, at one place in its log."""

    job: str
    line: int
    saved_at: float


class Inspector:
    def __init__(self, fleet, console, chains):
        self._fleet, self._console, self._chains = fleet, console, chains
        self._gone = {}
        self._powerless = set()
        """Members that died with their nodes, whatever their records say."""
        self._names = {console.job(chain.name).uid: chain.name for chain in chains}
        self.losses = []

    @property
    def moves(self):
        """Final saves. Every job runs in the end, so each was followed by a restore."""
        return Counter(self._gone.values())[Phase.SAVED]

    def note_power_loss(self, node, saved_at):
        """Call it once the node's processes are dead."""
        lines = {chain.name: len(chain.lines()) for chain in self._chains}
        phases = {member: record["phase"] for member, record in self._live_members().items()}
        self._powerless |= {member for member in phases if _node_of(member) == node}
        last = {}
        for member, phase in sorted((phases | self._gone).items(), key=lambda it: _epoch(it[0])):
            if phase in _MAY_HAVE_COMPUTED:
                last[self._names[member.name.partition("-")[0]]] = _node_of(member)
        self.losses += [
            Loss(job, lines[job], saved_at.get(job, 0.0)) for job in last if last[job] == node
        ]

    def check_logs(self):
        """They keep all that has happened, so they need not be read often."""
        for chain in self._chains:
            check_log(chain, self.losses)

    def check(self, killed=()):
        """What must hold at every moment."""
        # A member lives in one stretch, so those alive at two looks were all alive in between.
        before = self._live_members().keys() - self._powerless
        holders = {}
        for member, record in self._live_members().items():
            job = member.name.partition("-")[0]
            for card in record["gpus"] if member in before else ():
                assert holders.setdefault(card, job) == job, f"{card} is given to two jobs"
        for name, process in (self._fleet.processes | self._fleet.nats.processes).items():
            assert name in killed or process.poll() is None, f"{name} has exited by itself"

    def check_settled(self, tickets):
        """What must hold soon after the last fault."""
        console = self._console
        for ticket in tickets:
            with _or_else(f"{ticket} was acknowledged, and has no outcome"):
                console.call(console.client.outcome, ticket, timeout=SETTLES_WITHIN)
        wait_for(lambda: not self._unsettled(), self._unsettled, SETTLES_WITHIN)
        for chain in self._chains:
            chain.progresses()
            assert len(chain.copies()) == 1, f"{chain.name} has the processes {chain.copies()}"
            request = JobRequest(**stamp(SETTLES_WITHIN), verb="verify", job=chain.name)
            console.call(console.client.send, request)
            outcome = console.outcome(request.ticket)
            assert outcome.ok, outcome.message
        self.check()
        self.check_logs()
        for name in self._fleet.processes:
            assert "Traceback" not in self._fleet.output(name), f"{name} has logged a traceback"

    def _unsettled(self):
        """What is still amiss, in words."""
        if not (status := self._console.attempt(self._console.client.status)):
            return ["no engine answers"]
        amiss = [f"{each.name} is {each.state}" for each in status.nodes if each.state != "ready"]
        amiss += [
            f"{each.name} is {each.state}: {each.reason}"
            for each in status.jobs
            if each.state != "running"
        ]
        free = status.nodes[0].gpus - sum(each.gpus for each in status.jobs)
        amiss += [
            f"{it.name} has {it.gpus_free} cards free"
            for it in status.nodes
            if it.gpus_free != free
        ]
        believed = {(each.node, f"{each.uid}-{each.epoch}-0", "running") for each in status.jobs}
        found = {
            (_node_of(member), member.name, record["phase"])
            for member, record in self._live_members().items()
        }
        return amiss + [f"engine and node disagree on {each}" for each in believed ^ found]

    def _live_members(self):
        live = {}
        for member in set(self._fleet.folder.glob("nodes/*/members/*")) - self._gone.keys():
            with contextlib.suppress(FileNotFoundError):
                record = json.loads((member / "record.json").read_text())
                if Phase(record["phase"]).gone:
                    self._gone[member] = record["phase"]
                else:
                    live[member] = record
        return live


def check_log(chain, losses):
    """Only the first line after a power loss may break the order, so no two copies take turns."""
    breaks = chain.breaks()
    steps, times = ([step for step, _ in chain.lines()], chain.times()) if breaks else ((), ())
    for line in breaks:
        saves = [each.saved_at for each in losses if (each.job, each.line) == (chain.name, line)]
        went = f"in line {line + 1}, {chain.name} went from step {steps[line - 1]} to {steps[line]}"
        assert saves, f"{went}, and its node had not lost power"
        assert steps[line] <= steps[line - 1], f"{went}, which only an abandoned copy had reached"
        # The copy that was saved wrote one of the two lines around the order, or both.
        ordered = bisect.bisect(times, max(saves), hi=line)
        saved = min(steps[max(ordered - 1, 0) : ordered + 1])
        assert steps[line] >= saved, f"{went}, though it had a checkpoint of step {saved} or later"


def _node_of(member):
    return member.parents[1].name


def _epoch(member):
    return int(member.name.split("-")[1])


@contextlib.contextmanager
def _or_else(complaint):
    try:
        yield
    except TimeoutError:
        raise AssertionError(complaint) from None
