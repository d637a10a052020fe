"""A job, its phases, and what it keeps from one run to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, TypeVar

from pydantic import Field

from decamp.events.api import WaitCode
from decamp.events.model import JobSpec, JobState, Lease, MemberId, Method
from decamp.events.values import Instant
from decamp.policy.core.state.checkpoint import Checkpoint, Proof, WarmSource
from decamp.policy.core.state.intent import Intent, StartPlan, Trigger, Verb
from decamp.policy.core.state.pod import BoundPod
from decamp.policy.core.state.run import (
    Assignment,
    DiscoveredMember,
    Preparing,
    Run,
    Running,
    Stopping,
    TerminatingMember,
)
from decamp.policy.core.state.store_task import ListTask, StoreTask

_Task = TypeVar("_Task")


@dataclass(slots=True)
class Queued:
    """The job needs nodes."""

    plan: StartPlan
    waits_for: WaitCode | None = None
    """What kept it in the queue when the scheduler last looked."""
    name: Literal["queued"] = "queued"
    run = None

    @property
    def state(self) -> JobState:
        if self.plan.first:
            return JobState.PENDING
        return JobState.WAITING if self.waits_for else JobState.RESTORING


@dataclass(slots=True)
class Placed:
    """The job has a run."""

    run: Run
    plan: StartPlan | None = None
    """Kept until the run computes, since a start that fails goes back to the queue."""
    name: Literal["placed"] = "placed"

    @property
    def state(self) -> JobState:
        phase, intent = self.run.phase, self.run.intent
        if intent and not isinstance(phase, Stopping):
            return JobState.CHECKPOINTING
        if self.plan and (intent is None or intent.fence):
            return JobState.PENDING if self.plan.first else JobState.RESTORING
        return JobState.RUNNING


@dataclass(slots=True)
class Stopped:
    """The run has just ended. What follows is decided in the same turn, so this is never stored."""

    state: JobState
    plan: StartPlan | None
    name: Literal["stopped"] = "stopped"
    run = None


@dataclass(slots=True)
class Suspended:
    """The job rests in the store until someone resumes it."""

    resume_plan: StartPlan | None = None
    name: Literal["suspended"] = "suspended"
    run = plan = None
    state = JobState.SUSPENDED


@dataclass(slots=True)
class Discovered:
    """The job was found with no record of its run, and may be running on nodes not yet heard."""

    members: dict[int, DiscoveredMember] = field(default_factory=dict)
    """Those that have turned up, by rank."""
    name: Literal["discovered"] = "discovered"
    run = plan = None
    state = JobState.SUSPENDED


@dataclass(slots=True)
class Ended:
    """The job has succeeded, failed or been cancelled."""

    state: JobState
    dismissed: bool = False
    """It has failed, and was then cancelled."""
    removed: bool = False
    """It is no longer listed, and its checkpoints are deleted."""
    name: Literal["ended"] = "ended"
    run = plan = None


JobPhase = Queued | Placed | Stopped | Suspended | Discovered | Ended


@dataclass(slots=True)
class LeaseRecord:
    """A lease that the job's store holds, or may hold."""

    lease: Lease
    store: str
    state: Literal["granted", "found", "presumed", "ended"] = "granted"
    """One that was `found` belongs to a copy that our records lack. One that is `presumed` to have
    ended holds up no start, but its holder has not said that it is gone, so it is still revoked."""
    declared_lost: bool = False

    @property
    def is_open(self) -> bool:
        """Whether its holder may run."""
        return self.state in ("granted", "found")


@dataclass(slots=True)
class Waiter:
    """Someone who waits to hear what becomes of a job."""

    ticket: str
    epoch: int
    """A run answers this waiter by starting only if its epoch is higher."""
    want: Verb | Literal["start", "verify"] | None
    """None until the rules have been asked."""
    condition: str | None = None
    """The key of the condition, if it waits because of a notice."""
    kind: str | None = None
    """The kind of that notice."""
    drill: int | None = None
    """The serial of the drill whose result it waits for."""
    too_early: int | None = None
    """The save that was under way when it asked for a checkpoint, and so cannot serve it."""


@dataclass(slots=True)
class Job:
    uid: str
    spec: Annotated[JobSpec, Field(exclude=True)]
    """It is journalled once, as a record of its own."""
    submitted: Instant
    since: Instant
    """When its `state` last changed."""
    phase: Annotated[JobPhase, Field(discriminator="name")]
    """Only `runs.transitions` assigns it."""
    reason: str = ""
    """A sentence for people to read about its state."""
    allocated: bool = False
    """An outside scheduler places it, so it runs only on the nodes allocated to its name."""
    manual_intent: Intent | None = None
    """A request that has not been carried out yet."""
    waiters: list[Waiter] = field(default_factory=list)

    # Its pods, if it has `spec.pod`.
    pods: list[BoundPod] = field(default_factory=list)
    """Oldest first."""
    pod_awaited: bool = True
    """If it needs a pod, its group's owner may make one."""
    pods_replaced: int = 0
    """How many pods have been of no use to it since it last ran."""

    # What the rules have seen of it, and done.
    triggers: dict[str, Trigger] = field(default_factory=dict)
    """By rule, in the rules' order."""
    rule_actions: list[Instant] = field(default_factory=list)
    """When `while` rules have lately stopped or resumed it."""
    calls_made: list[str] = field(default_factory=list)
    """The latest events for which a rule has called, so that it calls once for each."""
    listeners: list[str] = field(default_factory=list)
    """The nodes that keep its port for its clients, since it was suspended there."""

    # Its runs.
    epoch: int = 0
    highest_epoch: int = 0
    """Of a copy that was found, or of a start that was tried before an older run was adopted."""
    serial: int = 0
    """It numbers the job's commands, and so names its checkpoints in the store."""
    reservation: list[Assignment] = field(default_factory=list)
    """Held for the next run while this one is saved."""
    terminating: list[TerminatingMember] = field(default_factory=list)
    leases: list[LeaseRecord] = field(default_factory=list)
    start_blocked_until: Instant = 0.0
    """Records of it were lost, so it is started nowhere until every node has had time to report."""
    warm_source: WarmSource | None = None
    restarts: int = 0
    moved_for_upgrade: Instant | None = None
    last_node: str | None = None
    exit_code: int | None = None

    # Its progress, in seconds of running.
    progress: float = 0.0
    """Up to the start of the run's phase."""
    saved_progress: float = 0.0
    start_progress: float = 0.0
    """What its latest run started from."""

    # Its saves and checkpoints.
    checkpoints: list[Checkpoint] = field(default_factory=list)
    """Oldest first."""
    unconfirmed_checkpoint: Checkpoint | None = None
    """A save that was never answered, and may have finished."""
    last_save: int | None = None
    """The serial of the latest save that was begun, whether or not it became a checkpoint."""
    last_number: int = 0
    """The highest number that users have known a checkpoint by, also one that is pruned."""
    restored: int | None = None
    """The checkpoint that was last restored."""
    proof: Proof = field(default_factory=Proof)
    save_deadline: Instant | None = None
    save_seconds: dict[Method, float] = field(default_factory=dict)
    failed_saves: int = 0
    retry_at: Instant = 0.0
    broken_save: bool = False
    """A save of its own was cut short, and may have left its files half written."""
    has_own_save: bool = False
    """Its own handler has saved it since its last checkpoint, so its command goes on from there."""

    # Its part of the store.
    store_tasks: dict[int, StoreTask] = field(default_factory=dict)
    """By serial."""
    gc_pending: str | None = None
    """A store to prune once an abandoned save can no longer be writing to it."""
    spec_backup: str | None = None
    """The store that holds its spec."""
    foreign: bool = False
    """It was found in a store and may be another fleet's, so nothing of it is changed there."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def state(self) -> JobState:
        """Its phase, as users see it."""
        return self.phase.state

    @property
    def run(self) -> Run | None:
        return self.phase.run

    @property
    def plan(self) -> StartPlan | None:
        """The plan for its next run, until that run computes."""
        return self.phase.plan

    @property
    def live(self) -> Run | None:
        """Its run, if that may be computing."""
        run = self.phase.run
        return run if run and not isinstance(run.phase, Preparing) else None

    @property
    def pod(self) -> BoundPod | None:
        """The pod of its run."""
        if not (self.pods and (run := self.phase.run)):
            return None
        return next((each for each in reversed(self.pods) if each.epoch == run.epoch), None)

    @property
    def last_pod(self) -> BoundPod | None:
        """The pod in which it last computed."""
        computed = (each for each in self.pods if each.computed)
        return max(computed, key=lambda each: each.epoch, default=None)

    @property
    def next_pod(self) -> BoundPod | None:
        return next((each for each in self.pods if each.usable), None)

    @property
    def shown_pod(self) -> BoundPod | None:
        """The pod to name to its users."""
        return self.pod or self.next_pod or self.last_pod or next(reversed(self.pods), None)

    @property
    def why_unwanted(self) -> str | None:
        """Why Kubernetes is done with it. A pod that only waited for it has no say in that."""
        pod = self.last_pod
        left = pod and (pod.restarted or pod.exited or (pod.replace and self.final_save_in(pod)))
        if pod and pod.deleted and not left:
            return "its pod was deleted"
        return "its pod runs on unprotected" if pod and pod.state == "unmanaged" else None

    def final_save_in(self, pod: BoundPod) -> Checkpoint | None:
        """Return the checkpoint with which it left that pod, if any."""
        final = (each for each in self.good_checkpoints if each.images[0].final)
        return next((each for each in final if each.images[0].origin.epoch == pod.epoch), None)

    def pod_name(self, pod: BoundPod) -> str:
        return f"{self.spec.pod.namespace}/{pod.name}" if self.spec.pod else pod.name

    @property
    def discovered(self) -> Mapping[int, DiscoveredMember]:
        return self.phase.members if isinstance(self.phase, Discovered) else {}

    @property
    def ended(self) -> bool:
        return isinstance(self.phase, Ended)

    @property
    def dismissed(self) -> bool:
        return isinstance(self.phase, Ended) and self.phase.dismissed

    @property
    def removed(self) -> bool:
        return isinstance(self.phase, Ended) and self.phase.removed

    @property
    def assignments(self) -> list[Assignment]:
        """Every node and GPU that it holds."""
        members = run.members if (run := self.phase.run) else self.discovered.values()
        return [*members, *self.reservation, *self.terminating]

    @property
    def last_epoch(self) -> int:
        return max(self.epoch, self.highest_epoch)

    @property
    def saves_itself(self) -> bool:
        """Whether it has declared that it can, or its run has an adapter."""
        return self.spec.saves_itself or bool((run := self.phase.run) and run.adapter)

    @property
    def is_gang(self) -> bool:
        return self.spec.members > 1

    @property
    def total_gpus(self) -> int:
        return self.spec.gpus * self.spec.members

    @property
    def size(self) -> int:
        """The bytes that a save of its run would hold."""
        if (run := self.phase.run) is None:
            return 0
        measured = sum(member.size for member in run.members)
        # Heartbeats count only what the job wrote. An image holds all of a directory or a layer.
        if self.checkpoints and (self.spec.directories or self.spec.bundle or not measured):
            return max(measured, self.checkpoints[-1].size)
        return measured

    @property
    def good_checkpoints(self) -> list[Checkpoint]:
        """Newest first, except that those which were passed over come last."""
        good = (each for each in reversed(self.checkpoints) if each.fault is None)
        return sorted(good, key=lambda each: each.passed_over)

    @property
    def is_listing(self) -> bool:
        """Whether the store may hold checkpoints of it that the journal lacks."""
        return bool(self.tasks(ListTask))

    def checkpoint(self, serial: int | None) -> Checkpoint | None:
        return next((each for each in self.checkpoints if each.serial == serial), None)

    def tasks(self, kind: type[_Task]) -> list[_Task]:
        tasks = self.store_tasks
        return [task for task in tasks.values() if isinstance(task, kind)] if tasks else []

    def add_task(self, task: StoreTask) -> int:
        self.store_tasks[serial := self.next_serial()] = task
        return serial

    def drop_tasks(self, *kinds: type, store: str | None = None) -> None:
        self.store_tasks = {
            serial: task
            for serial, task in self.store_tasks.items()
            if not (isinstance(task, kinds) and store in (None, task.store))
        }

    def terminate(self, member: Assignment, epoch: int, rank: int) -> None:
        """Have a member stopped. It keeps its GPUs until it is known to be gone."""
        who = MemberId(job=self.uid, epoch=epoch, rank=rank)
        old = TerminatingMember(member.node, member.gpus, who, self.next_serial())
        old.memory = member.memory
        self.terminating.append(old)

    def awaits(self, member: MemberId) -> bool:
        """Whether this is a rank of a gang whose other ranks are still being discovered."""
        return self.is_gang and isinstance(self.phase, Discovered) and member.epoch == self.epoch

    def retry_now(self) -> None:
        """Stop backing off after earlier failures, because someone has asked again."""
        self.retry_at = 0.0
        if self.run and self.run.check:
            self.run.check.retry_at = 0.0

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def progress_at(self, now: Instant) -> float:
        run = self.phase.run
        if run is None or not isinstance(run.phase, Running):
            return self.progress
        # The phase may have begun under a leader whose clock was ahead of ours.
        return self.progress + max(now - run.since, 0.0)

    def work_at_risk(self, now: Instant) -> float:
        return self.progress_at(now) - self.saved_progress if self.live else 0.0
