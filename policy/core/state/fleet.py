"""The core's working memory: the state, what is derived from it, and this turn's output."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from decamp.events.api import Decision, Outcome, Reason
from decamp.events.commands import Command
from decamp.events.model import JobState
from decamp.events.reports import Usage
from decamp.events.values import Instant, as_datetime, did_you_mean
from decamp.policy.core.state.checkpoint import Checkpoint, WarmSource
from decamp.policy.core.state.durable import State
from decamp.policy.core.state.index import Index, machine, node_port
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.job_queue import JobQueue
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.observations import (
    LeaseWatch,
    NodeLiveness,
    RejectCounts,
    RescanProgress,
    Silences,
)
from decamp.policy.core.state.queues import SaveQueue, ScanProgress, Timers, WorkQueues
from decamp.policy.core.state.records import Key, Table
from decamp.policy.core.state.run import Member, Run, Running
from decamp.rules import RuleSet

_MEMORY_STEPS = 256


class Refused(Exception):
    """A request or notice cannot be acted on. The message is its outcome."""


class Unknown(Refused):
    """No job or node has this name. The hint is made only when it is shown, because guessing what
    was meant is slow and bad messages come in floods.
    """

    def __init__(self, what: str, name: str, known: Collection[str]) -> None:
        super().__init__(f"there is no {what} named {name!r}")
        self._name, self._known = name, known

    def __str__(self) -> str:
        hint = did_you_mean(self._name, self._known) if len(self._known) <= 200 else ""
        return f"{self.args[0]}{hint or '; `decamp status` lists them'}"


@dataclass(slots=True)
class Output:
    """What a turn has decided. Journal the records first, then send the rest, and only then
    acknowledge the inputs.
    """

    records: dict[Key, None] = field(default_factory=dict)
    """Which have changed. Encode them before the next call."""
    commands: list[Command] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    wake_at: Instant | None = None


class Fleet:
    def __init__(self, rules: RuleSet, state: State, quarantined: set[tuple[str, str]]) -> None:
        self.rules = rules
        self.state = state
        self.jobs = state.jobs
        self.nodes = state.nodes
        self.now: Instant = 0.0
        self.out = Output()

        # What is derived from the state.
        self.index = Index()
        self.faulty_gpus: dict[str, list[str]] = {}
        self.inherited = {uid: job.epoch for uid, job in self.jobs.items()}
        """Each job's last run under an earlier leader, which may have done more than it stored."""

        # The work that lies ahead.
        self.due = WorkQueues()
        self.timers = Timers()
        self.queue = JobQueue()
        self.saves = SaveQueue(self.due)
        self.awaiting_budget: dict[str, None] = {}
        self.awaiting_store: dict[str, dict[str, None]] = {}
        """For each store that no node reaches, the jobs that have a task there."""
        self.resend_at: dict[str, dict[Hashable, Instant]] = {}
        self.next_proof_turn: dict[str, Instant] = {}
        """By store, when the next first save or drill may begin."""
        self.trigger_scan = ScanProgress()
        self.target_turns: dict[str, Instant] = {}
        """When each job that a `while` rule would move may search for a target."""
        self.next_target_turn: Instant = 0.0
        self.calls_waiting = Counter(call.data.rule for call in state.calls.values())
        self.lowest_loss_rate: dict[str, float] = {}
        """By pool, the lowest that any timer of a periodic save was set by."""

        # What this leader has observed.
        self.listening_since: Instant = 0.0
        self.liveness: dict[str, NodeLiveness] = {}
        self.silences = Silences()
        self.lease_watches: dict[str, dict[str, LeaseWatch]] = {}
        """By job and lease."""
        self.rescans: dict[str, RescanProgress] = {}
        self.rejects = RejectCounts()
        self.rule_errors: Counter[str] = Counter()
        self.call_errors: dict[str, str] = {}
        """By rule, why the last attempt failed, until all its calls are delivered."""
        self.reload_error: str | None = None
        self.working_on: tuple[str, str] | None = None
        """The kind and name of the present piece of work, for the engine to blame if it raises."""
        self.quarantined = quarantined

        for node in self.nodes.values():
            self.index.add_node(node.info)
        for job in sorted(self.jobs.values(), key=lambda job: (job.submitted, not job.ended)):
            self.index.named[job.name] = job.uid
            if job.removed:
                del self.index.named[job.name]
            self.index.update(job)
            self.index.follow_warm_source(job)

    def each(self, kind: str, names: Iterable[str]) -> Iterator[str]:
        """Go through one kind of work by name, skipping what the engine has quarantined."""
        outer = self.working_on
        for name in names:
            if not self.is_quarantined(kind, name):
                self.working_on = kind, name
                yield name
        self.working_on = outer

    def is_quarantined(self, kind: str, name: str) -> bool:
        """Whether this work is to be skipped. The empty name stands for all work of its kind."""
        return bool(self.quarantined) and (
            (kind, name) in self.quarantined or (kind, "") in self.quarantined
        )

    def journal(self, table: Table, name: str = "") -> None:
        """Have a record journalled, after a change that nothing else needs to react to."""
        self.out.records[table, name] = None

    def revisit(self, job: Job) -> None:
        """Have a job journalled and reconciled, after a change that no index depends on."""
        self.out.records["jobs", job.uid] = self.due.jobs[job.uid] = None

    def update(self, job: Job) -> None:
        """Have a job that has changed journalled, indexed and reconciled."""
        self.revisit(job)
        if source_job := self.index.follow_warm_source(job):
            self.due.jobs[source_job] = None
        gpus, left = self.index.update(job)
        for node in filter(None, map(self.nodes.get, left)):
            sharing_port = self.index.machines[machine(node.info)] if node_port(job.spec) else ()
            for name in sharing_port or [node.name]:
                self.offer(name)
        for gpu in gpus:
            for name in self.index.sharing.get(gpu, ()):
                self.liveness[name].gpu_free.pop(gpu, None)  # Measured while the job was on it.
                self.offer(name)

    def measure(self, member: Member, usage: Usage) -> None:
        """Take in what a member uses, and offer its node if it has freed some memory."""
        before = member.memory
        member.measure(usage)
        if before > member.memory and self.queue.keys:
            step = (self.nodes[member.node].info.memory or 0) // _MEMORY_STEPS + 1
            if before // step > member.memory // step:
                self.offer(member.node)

    def update_node(self, node: Node, *, and_its_jobs: bool = True) -> None:
        """Have a node that has changed journalled and reconciled."""
        self.out.records["nodes", node.name] = None
        self.due.nodes[node.name] = None
        if and_its_jobs:
            self.due.jobs.update(self.index.jobs_at.get(node.name, {}))

    def reconcile_soon(self, jobs: Iterable[Job]) -> None:
        """Have many jobs reconciled: at once if they are busy, or else in the background."""
        background = dict.fromkeys(reversed(self.due.background))
        for job in jobs:
            steady = job.run is not None and self.is_steady(job.run)
            calm = (steady or job.ended) and not (job.manual_intent or job.terminating)
            (background if calm else self.due.jobs)[job.uid] = None
        self.due.background = list(reversed(background))

    def is_steady(self, run: Run) -> bool:
        """Whether a run simply computes, with no notice on any of its nodes."""
        noticed = any(self.nodes[name].conditions for name in run.nodes)
        return isinstance(run.phase, Running) and not noticed

    def offer(self, name: str) -> None:
        """Note that a node may now suit a job that it did not suit before."""
        if name in self.index.open:
            self.index.with_room[name] = None
            self.due.vacancies[name] = None

    def wake(self, job: Job, at: Instant) -> None:
        """Have a job reconciled at this time, if it lies ahead."""
        if at > self.now:
            self.timers.set(("job", job.uid), at)

    def record(
        self,
        about: Job | Node | None,
        event: str,
        message: str,
        *,
        intent: Intent | None = None,
        code: str | None = None,
        cause: str | None = None,
        rule: str | None = None,
        node: str | None = None,
        reasons: Sequence[Reason] = (),
        figures: dict[str, float] | None = None,
    ) -> None:
        """Add a decision about a job, a node or the whole fleet to the decision log."""
        job = about if isinstance(about, Job) else None
        if job and job.run:
            node = node or (job.run.node_for(intent) if intent else job.run.node)
        self.out.decisions.append(
            Decision(
                at=as_datetime(self.now),
                event=event,
                code=code,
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
        """Log why an intent must wait, unless the job's status says so already."""
        if self.explain(job, why):
            self.record(job, "held", why, intent=intent)

    def explain(self, job: Job, reason: str) -> bool:
        """Set the sentence that `status` shows for a job, and return whether it is a new one."""
        if changed := job.reason != reason:
            job.reason = reason
            self.journal("jobs", job.uid)
        return changed

    def jobs_at(self, node: Node) -> list[Job]:
        return [self.jobs[uid] for uid in self.index.jobs_at.get(node.name, ())]

    def checkpoint_of(self, source: WarmSource) -> Checkpoint:
        kept = self.jobs[source.job].checkpoints
        return next(each for each in kept if each.serial == source.serial)

    def lent_checkpoints(self, job: Job) -> set[int]:
        """The job's checkpoints that replicas may still start from, pinned or not."""
        sources = (self.jobs[uid].warm_source for uid in self.index.replicas.get(job.uid, ()))
        return {source.serial for source in sources if source}

    def is_resumable(self, job: Job) -> bool:
        """Whether it has failed, and has since been neither cancelled nor replaced."""
        named = self.index.named.get(job.name) == job.uid
        over = job.dismissed or job.spec.pod  # Its pod's owner has gone on without it.
        return job.state is JobState.FAILED and named and not over

    def find_job(self, name: str) -> Job:
        """Look up a job by its name or UID."""
        if job := self.jobs.get(self.index.named.get(name, name)):
            return job
        raise Unknown("job", name, self.index.named)

    def find_node(self, name: str) -> Node:
        """Look up a node by its name or cloud instance id."""
        if node := self.nodes.get(name) or self.nodes.get(self.index.instances.get(name, "")):
            return node
        raise Unknown("node", name, self.nodes)
