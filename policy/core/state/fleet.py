"""The fleet as the core holds it: the state, what is derived from it, and this turn's output."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from decamp.events.api import Decision, JobOutcome, Outcome, Reason
from decamp.events.commands import Command
from decamp.events.model import JobState
from decamp.events.reports import Failure
from decamp.events.values import Instant, as_datetime, did_you_mean
from decamp.policy.core.runs import deadline_selection
from decamp.policy.core.state import Intent, Job, Node, State, Step
from decamp.policy.core.state.index import Index, machine
from decamp.policy.core.state.records import Key
from decamp.policy.core.state.timers import Timers
from decamp.rules import RuleSet

QueuePlace = tuple[int, Instant, str]


class Refused(Exception):
    """A request or notice cannot be acted on. The message is its outcome."""


class Unknown(Refused):
    """Guessing what was meant is slow, and junk comes in floods, so it waits to be asked for."""

    def __init__(self, what: str, name: str, known: Collection[str]) -> None:
        super().__init__(f"there is no {what} named {name!r}")
        self._name, self._known = name, known

    def __str__(self) -> str:
        hint = did_you_mean(self._name, self._known) if len(self._known) <= 200 else ""
        return f"{self.args[0]}{hint or '; `decamp status` lists them'}"


@dataclass(slots=True)
class Output:
    """Journal the records first, then send the rest, and only then acknowledge the inputs."""

    records: dict[Key, None] = field(default_factory=dict)
    """Which have changed. Encode them before the next call."""
    commands: list[Command] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    wake_at: Instant | None = None


@dataclass(slots=True)
class NodeLiveness:
    """What heartbeats have told of a node. It is not journalled."""

    heard: Instant
    skew: float = 0.0
    gpu_free: dict[str, int] = field(default_factory=dict)
    refusals: dict[tuple[str, int], tuple[Failure, ...]] = field(default_factory=dict)
    """What stands in the way of a dump there, by job and epoch."""
    warnings: dict[tuple[str, int], tuple[str, ...]] = field(default_factory=dict)
    orders_sent: Instant = 0.0
    last_silence: tuple[Instant, Instant] = (0.0, 0.0)
    """When it began, and until when it counts towards the brake although it is over."""
    rival: str = ""
    """The incarnation of another executor that claims the node's name."""
    other: str = ""
    """The incarnation of the latest heartbeat under this name, if that was not the node's own."""


@dataclass(slots=True)
class LeaseWatch:
    """What has been read of a lease. It is not journalled, since its times are this leader's."""

    heard: Instant
    """The engine's last renewal counts from no later than this."""
    renewal: str | None = None
    since: Instant = 0.0
    """When that renewal was first reported."""
    renewing: bool = False
    expired: bool = False
    revoking: bool = False
    revoked: bool = False
    next_check: Instant = 0.0


@dataclass(slots=True)
class Scan:
    """A `checkpoints rescan` under way. It is not journalled, since it can simply be run again."""

    awaited: set[str]
    """The stores and jobs that have yet to be reported on."""
    results: list[JobOutcome] = field(default_factory=list)


@dataclass(slots=True)
class Junk:
    """What each sender has sent in vain. It is not journalled."""

    counts: Counter[str] = field(default_factory=Counter)
    until: Instant = 0.0
    unpublished: Counter[str] = field(default_factory=Counter)


class Fleet:
    def __init__(self, rules: RuleSet, state: State) -> None:
        self.rules = rules
        self.state = state
        self.jobs = state.jobs
        self.nodes = state.nodes
        self.now: Instant = 0.0
        self.out = Output()
        self.triage = deadline_selection.choose
        """The simulator swaps it for arrival order, to measure what it saves."""

        # The rest is rebuilt after a restart, by looking at every node and job once.
        self.index = Index()
        self.timers = Timers()
        self.pulses: dict[str, NodeLiveness] = {}
        self.listening_since: Instant = 0.0
        self.faulty_gpus: dict[str, list[str]] = {}
        self.lanes: dict[str, dict[str, Intent]] = {}
        """The saves that are wanted or running, by what they compete for."""
        self.lanes_of: dict[str, list[str]] = {}
        self.queues: dict[bool, list[QueuePlace]] = {True: [], False: []}
        """Jobs that need a node, most deserving first, by whether they need a card."""
        self.queued: dict[str, QueuePlace] = {}
        self.held: dict[str, None] = {}
        """Jobs whose voluntary move waits on a brake."""
        self.resend_at: dict[str, dict[Hashable, Instant]] = {}
        self.cut_off: dict[str, dict[str, None]] = {}
        """Jobs with an errand to each store that no node reaches."""
        self.lowest_loss_rate: dict[str, float] = {}
        self.next_proof_turn: dict[str, Instant] = {}
        """By store, when the next first save or drill may begin."""
        self.silences: dict[str, Instant] = {}
        """When each node that is silent for no known reason fell silent."""
        self.onsets: list[Instant] = []
        """The same times, in order."""
        self.near_onsets: tuple[Instant, list[Instant]] | None = None
        """A cache of the brake's, and when it was made."""
        self.lease_watches: dict[str, dict[str, LeaseWatch]] = {}
        """By job and lease."""
        self.inherited = {uid: job.epoch for uid, job in self.jobs.items()}
        """The last run of an earlier leader, which may have done more than is journalled."""
        self.scans: dict[str, Scan] = {}
        self.rule_errors: Counter[str] = Counter()
        self.reload_error: str | None = None
        self.junk = Junk()
        self.at_hand: tuple[str, str] | None = None
        """The job, node or heartbeat being worked on, to be named if that raises."""
        self.aside: set[tuple[str, str]] = set()

        # What this turn has still to look at.
        self.nodes_due: dict[str, None] = {}
        self.jobs_due: dict[str, None] = {}
        self.lanes_due: dict[str, None] = {}
        self.vacancies: dict[str, None] = {}
        self.seekers: dict[str, None] = {}
        self.owing: dict[str, None] = {}
        self.orders_due: dict[str, None] = {}
        self.unhurried: list[str] = []
        """Jobs that are looked at a few a turn, so that no rescue waits for them all."""

        for node in self.nodes.values():
            self.index.add_node(node.info)
        for job in sorted(self.jobs.values(), key=lambda job: (job.submitted, not job.state.ended)):
            self.index.named[job.name] = job.uid
            self.index.update(job)
            self.index.follow_seed(job)

    def each(self, kind: str, names: Iterable[str]) -> Iterator[str]:
        """Passes over what the engine has set aside because it trips a fault."""
        outer = self.at_hand
        for name in names:
            if not self.is_aside(kind, name):
                self.at_hand = kind, name
                yield name
        self.at_hand = outer

    def is_aside(self, kind: str, name: str) -> bool:
        """The empty name stands for all work of a kind."""
        return bool(self.aside) and ((kind, name) in self.aside or (kind, "") in self.aside)

    def touch(self, job: Job) -> None:
        """Call after changing a job: it is journalled, indexed and looked at again."""
        self.out.records["jobs", job.uid] = None
        self.jobs_due[job.uid] = None
        if donor := self.index.follow_seed(job):
            self.jobs_due[donor] = None
        cards, ports = self.index.update(job)
        for node in filter(None, map(self.nodes.get, ports)):
            for name in self.index.machines[machine(node.info)]:
                self.offer(name)
        for card in cards:
            for name in self.index.sharing.get(card, ()):
                self.pulses[name].gpu_free.pop(card, None)  # Measured while the job was on it.
                self.offer(name)

    def touch_node(self, node: Node, *, and_its_jobs: bool = True) -> None:
        self.out.records["nodes", node.name] = None
        self.nodes_due[node.name] = None
        if and_its_jobs:
            self.jobs_due.update(self.index.jobs_at.get(node.name, {}))

    def look_at(self, jobs: Iterable[Job]) -> None:
        """Have many jobs looked at: at once if anything is going on with them, or else soon."""
        unhurried = dict.fromkeys(reversed(self.unhurried))
        for job in jobs:
            run = job.run
            noticed = run and any(self.nodes[name].conditions for name in run.nodes)
            steady = run and run.step is Step.RUNNING and not noticed
            calm = (steady or job.state.ended) and not (job.order or job.strays)
            (unhurried if calm else self.jobs_due)[job.uid] = None
        self.unhurried = list(reversed(unhurried))

    def offer(self, name: str) -> None:
        """Note that a node may now suit a job that it did not suit before."""
        if name in self.index.open:
            self.index.roomy[name] = None
            self.vacancies[name] = None

    def wake(self, job: Job, at: Instant) -> None:
        if at > self.now:
            self.timers.set(("job", job.uid), at)

    def set_state(self, job: Job, state: JobState, reason: str) -> None:
        if state is not job.state:
            job.since = self.now
        job.state, job.reason = state, reason
        self.touch(job)

    def say(
        self,
        about: Job | Node | None,
        event: str,
        message: str,
        *,
        intent: Intent | None = None,
        cause: str | None = None,
        rule: str | None = None,
        node: str | None = None,
        reasons: Sequence[Reason] = (),
        figures: dict[str, float] | None = None,
    ) -> None:
        """Add a line to the story of a job, a node or the whole fleet."""
        job = about if isinstance(about, Job) else None
        if job and job.run:
            node = node or (job.run.node_for(intent) if intent else job.run.node)
        self.out.decisions.append(
            Decision(
                at=as_datetime(self.now),
                event=event,
                message=message,
                job=job.name if job else None,
                uid=job.uid if job else None,
                node=about.name if isinstance(about, Node) else node,
                cause=intent.cause if intent else cause,
                rule=intent.rule if intent else rule,
                reasons=tuple(reasons),
                figures=figures or {},
            )
        )

    def hold(self, job: Job, why: str, intent: Intent) -> None:
        """Say why nothing is being done, once for as long as the reason stays the same."""
        if job.reason != why:
            job.reason = why
            self.out.records["jobs", job.uid] = None
            self.say(job, "held", why, intent=intent)

    def wanted(self, job: Job) -> Intent | None:
        """What the save that the job is in, or waits to begin, is for."""
        lanes = self.lanes_of.get(job.uid)
        return self.lanes[lanes[0]][job.uid] if lanes else None

    def jobs_at(self, node: Node) -> list[Job]:
        return [self.jobs[uid] for uid in self.index.jobs_at.get(node.name, ())]

    def is_resumable(self, job: Job) -> bool:
        """Whether it has failed, and has since been neither cancelled nor replaced."""
        named = self.index.named.get(job.name) == job.uid
        return job.state is JobState.FAILED and named and not job.dismissed

    def find_job(self, name: str) -> Job:
        """By name or UID."""
        if job := self.jobs.get(self.index.named.get(name, name)):
            return job
        raise Unknown("job", name, self.index.named)

    def find_node(self, name: str) -> Node:
        """By name or cloud instance id."""
        if node := self.nodes.get(name) or self.nodes.get(self.index.instances.get(name, "")):
            return node
        raise Unknown("node", name, self.nodes)
