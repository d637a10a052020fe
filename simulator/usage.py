"""Accounts for one run's GPU time. Every second paid for is either kept or lost to one cause."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, get_args

from decamp.simulator.arrivals import Interval
from decamp.simulator.script import Script
from decamp.simulator.sharing import Sharing
from decamp.simulator.world import START, Account, Activity, Span

Cause = Literal["unwarned", "late", "discarded", "saving", "restoring", "idle"]
CAUSES: tuple[Cause, ...] = get_args(Cause)
Doing = Literal["kept", "lost", "saving", "restoring", "waiting", "idle"]

TIMELINE_JOBS = 32
_TIMELINE_BARS = 4000
_DOING: dict[Activity, Doing] = {
    "running": "kept",
    "dumping": "saving",
    "restoring": "restoring",
    "waiting": "waiting",
}
_WORK_LOST_TO: dict[str, Cause] = {"unwarned": "unwarned", "late": "late"}


@dataclass(slots=True)
class Bar:
    doing: Doing
    node: str | None
    start: float
    end: float


@dataclass(slots=True)
class Tally:
    paid: float
    """The GPU-seconds that were paid for. `kept` and `lost` have the same unit."""
    kept: float = 0.0
    lost: dict[Cause, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    money: dict[Cause, float] = field(default_factory=lambda: dict.fromkeys(CAUSES, 0.0))
    saves: int = 0
    deadlines: int = 0
    """The number of jobs that were running on a node whose end was announced."""
    deadlines_met: int = 0
    timeline: dict[str, list[Bar]] = field(default_factory=dict)
    """The timeline bars of the first `TIMELINE_JOBS` jobs, by name."""
    timeline_end: float = 0.0
    sharing: Sharing = field(default_factory=Sharing)

    @property
    def goodput(self) -> float:
        return self.kept / self.paid if self.paid else 0.0


@dataclass(slots=True)
class _Job:
    account: Account
    idle: tuple[Interval, ...]
    work: list[Bar] = field(default_factory=list)
    """The periods of work that are still kept, oldest first. Lost work is taken off the end."""
    written_off: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))

    @property
    def gpu_count(self) -> int:
        return self.account.spec.gpus * self.account.spec.members

    def idle_within(self, bar: Bar) -> list[Bar]:
        """List the parts of a period of work in which the job's user had left it idle."""
        if bar.doing not in ("kept", "lost"):
            return []
        parts = ((max(start, bar.start), min(end, bar.end)) for start, end in self.idle)
        return [Bar("idle", bar.node, start, end) for start, end in parts if start < end]

    def gpu_seconds(self, bar: Bar) -> float:
        """Count a bar's GPU time. Time in which it ran idle is neither work kept nor work lost."""
        idle = sum(each.end - each.start for each in self.idle_within(bar))
        return (bar.end - bar.start - idle) * self.gpu_count


class Bookkeeper:
    """Prices the world's own accounts, by the node on which each second was spent.

    A gang's seconds are priced by the node of its first member.
    """

    def __init__(self, script: Script, lost_work: Callable[[str, float], None]) -> None:
        """`lost_work` is told the job and the GPU-seconds of all work that is discarded."""
        self.tally = Tally(script.gpu_seconds, timeline_end=script.seconds)
        self._script = script
        self._price = script.prices()
        self._lost_work = lost_work
        self._jobs: dict[str, _Job] = {}
        self._bars = 0

    def open(self, account: Account, idle: tuple[Interval, ...]) -> None:
        self._jobs[account.spec.name] = _Job(account, idle)
        if len(self.tally.timeline) < TIMELINE_JOBS:
            self.tally.timeline[account.spec.name] = []

    def note(self, span: Span) -> None:
        job = self._jobs[span.job]
        bar = Bar(_DOING[span.activity], span.node, span.start - START, span.end - START)
        self._write_off(job)
        if bar.doing == "kept":
            job.work.append(bar)
        elif bar.doing == "saving" or bar.doing == "restoring":
            self._charge(job, bar, bar.doing)
        self._draw(job, bar)

    def close(self) -> Tally:
        """Return the final totals. Call `World.accounts` first, to update the accounts."""
        tally, earned = self.tally, 0.0
        for job in self._jobs.values():
            self._write_off(job)
            idle = [part for bar in job.work for part in job.idle_within(bar)]
            tally.kept += job.account.kept * job.gpu_count - sum(map(job.gpu_seconds, idle))
            if job.account.spec.name in tally.timeline:
                tally.timeline[job.account.spec.name] += idle
            tally.saves += job.account.saves
            earned += sum(self._cost(job, bar) for bar in job.work)
        bill = sum(
            (each.end - each.start) * each.pool.gpus * self._price[each.name]
            for each in self._script.stints
        )
        tally.lost["idle"] = round(tally.paid - tally.kept - sum(tally.lost.values()), 2) + 0.0
        tally.money["idle"] = round(bill - earned - sum(tally.money.values()), 6) + 0.0
        return tally

    def _write_off(self, job: _Job) -> None:
        for why, total in job.account.lost.items():
            left, job.written_off[why] = total - job.written_off[why], total
            while left > 1e-6 and job.work:
                bar = job.work.pop()
                if bar.end - left > bar.start + 1e-6:
                    job.work.append(Bar("kept", bar.node, bar.start, bar.end - left))
                    self._draw(job, job.work[-1])
                    bar.start = bar.end - left
                bar.doing = "lost"
                left -= bar.end - bar.start
                self._charge(job, bar, _WORK_LOST_TO.get(why, "discarded"))
                if why not in _WORK_LOST_TO:
                    self._lost_work(job.account.spec.name, job.gpu_seconds(bar))

    def _charge(self, job: _Job, bar: Bar, cause: Cause) -> None:
        self.tally.lost[cause] += job.gpu_seconds(bar)
        self.tally.money[cause] += self._cost(job, bar)

    def _cost(self, job: _Job, bar: Bar) -> float:
        return job.gpu_seconds(bar) * self._price[bar.node or ""]

    def _draw(self, job: _Job, bar: Bar) -> None:
        bars = self.tally.timeline.get(job.account.spec.name)
        if bars is not None and bar.start < self.tally.timeline_end:
            bars.append(bar)
            self._bars += 1
            if self._bars == _TIMELINE_BARS:
                self.tally.timeline_end = bar.end
