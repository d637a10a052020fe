"""Records how one run shared its fleet: who waited, and what the rules on state cost and saved.

The times are the world's own. The core's decisions say only what each pause was for.
"""

from dataclasses import dataclass, field

from decamp.events.api import Decision
from decamp.policy.core import Output
from decamp.policy.core.intents import blocking, triggers
from decamp.simulator.script import Script
from decamp.simulator.world import START, Account, Span


@dataclass(slots=True)
class Saving:
    """What one kind of action has saved, less the pauses of its saves and restores."""

    times: int = 0
    gpu_seconds: float = 0.0
    money: float = 0.0

    def add(self, gpu_seconds: float, price: float) -> None:
        self.gpu_seconds += gpu_seconds
        self.money += gpu_seconds * price


@dataclass(slots=True)
class Sharing:
    urgent_waits: list[float] = field(default_factory=list)
    """For each urgent job, the seconds that it spent with no node."""
    other_waits: list[float] = field(default_factory=list)
    """The same for the other jobs, leaving out the time for which a rule had them suspended."""
    user_waits: list[float] = field(default_factory=list)
    """For each return of a user to a job, the seconds until it answered."""
    resumed_by_hand: int = 0
    finished: int = 0
    preemptions: int = 0
    lost_to_preemption: float = 0.0
    """The GPU-seconds of the victims' saves and restores, and of the work that they lost."""
    parking: Saving = field(default_factory=Saving)
    returns: Saving = field(default_factory=Saving)
    """Moves by a `while` rule to a cheaper node. They count until the job next leaves a node."""


@dataclass(slots=True)
class _Job:
    account: Account
    urgent: bool
    cause: str | None = None
    """Why it was last saved, stopped or placed."""
    running: bool = False
    price: float = 0.0
    """Of a GPU-second on the node where it last ran."""
    pauses: list[Span] = field(default_factory=list)
    """Those of a `while` rule, until it is known whether it parks the job or moves it."""
    parked_since: float | None = None
    parked: float = 0.0
    waking: bool = False
    dearer_price: float | None = None
    """The price that it has left, if its present run is a return to a cheaper node."""

    @property
    def gpus(self) -> int:
        return self.account.spec.gpus * self.account.spec.members


class Recorder:
    def __init__(self, script: Script) -> None:
        self.sharing = Sharing()
        self._script = script
        self._price = script.prices()
        self._jobs: dict[str, _Job] = {}

    def open(self, account: Account, *, urgent: bool) -> None:
        self._jobs[account.spec.name] = _Job(account, urgent)

    def hear(self, output: Output) -> None:
        for decision in output.decisions:
            if job := self._jobs.get(decision.job or ""):
                self._follow(job, decision)

    def note(self, span: Span) -> None:
        job = self._jobs[span.job]
        gpu_seconds, price = (span.end - span.start) * job.gpus, self._price.get(span.node or "", 0)
        if span.activity == "running" and job.dearer_price is not None:
            self.sharing.returns.add(gpu_seconds, job.dearer_price - price)
        elif span.activity in ("dumping", "restoring"):
            if job.cause == blocking.KIND:
                self.sharing.lost_to_preemption += gpu_seconds
            elif job.waking:
                self.sharing.parking.add(-gpu_seconds, price)
            elif job.cause == triggers.CAUSE:
                job.pauses.append(span)

    def note_lost_work(self, name: str, gpu_seconds: float) -> None:
        if self._jobs[name].cause == blocking.KIND:
            self.sharing.lost_to_preemption += gpu_seconds

    def close(self) -> Sharing:
        """Return the totals. Call `World.accounts` first, to update the accounts."""
        sharing = self.sharing
        for job in self._jobs.values():
            self._end_parking(job, START + self._script.seconds)
            waited = max(job.account.seconds["waiting"] - job.parked, 0.0)
            (sharing.urgent_waits if job.urgent else sharing.other_waits).append(waited)
            sharing.finished += job.account.finished
        return sharing

    def _follow(self, job: _Job, decision: Decision) -> None:
        if decision.event == "save":
            job.cause, job.pauses = decision.cause, []
        elif decision.event == "running":
            self._starts(job, self._price[decision.node or ""])
        elif decision.event in ("waiting", "placed", "suspended", "resumed"):
            self._end_parking(job, at := decision.at.timestamp())
            self.sharing.preemptions += job.running and decision.cause == blocking.KIND
            job.cause, job.running, job.dearer_price = decision.cause, False, None
            if decision.event == "suspended" and decision.cause == triggers.CAUSE:
                job.parked_since, job.waking = at, True
                self._charge_pauses(job, self.sharing.parking)

    def _starts(self, job: _Job, price: float) -> None:
        if job.cause == triggers.CAUSE and not job.waking and price < job.price:
            job.dearer_price = job.price
            self._charge_pauses(job, self.sharing.returns)
        job.running, job.waking, job.price = True, False, price

    def _charge_pauses(self, job: _Job, saving: Saving) -> None:
        saving.times += 1
        for span in job.pauses:
            saving.add((span.start - span.end) * job.gpus, self._price[span.node or ""])
        job.pauses = []

    def _end_parking(self, job: _Job, at: float) -> None:
        if job.parked_since is not None:
            self.sharing.parking.add((at - job.parked_since) * job.gpus, job.price)
            job.parked, job.parked_since = job.parked + at - job.parked_since, None
