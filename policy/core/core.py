"""The core's one entry point, and the order of the work in a turn.

An input only changes state and marks work as due. `Core._settle` then does that work in stages:
nodes, jobs, placement, saves, and last the commands.

Each piece of work runs under a name, through `Fleet.each`, so that the engine can quarantine the
one that raises. Where a rescue depends on quarantined work, a simpler version runs instead.
"""

import math
from collections.abc import Callable, Iterator

from decamp.events.api import Request
from decamp.events.model import Owner
from decamp.events.reports import (
    Heartbeat,
    JobList,
    LeaseReport,
    MemberDetails,
    MemberReport,
    Register,
    StoreReport,
)
from decamp.events.values import Instant
from decamp.policy.core.inputs import (
    authorization,
    heartbeats,
    member_reports,
    membership,
    notices,
    rejects,
    requests,
    store_reports,
)
from decamp.policy.core.inputs.messages import (
    Bound,
    CallAttempted,
    Input,
    Listening,
    Noticed,
    Reloaded,
    ReloadFailed,
    Unreadable,
)
from decamp.policy.core.intents import budgets, offline_saves, triggers
from decamp.policy.core.nodes import leases
from decamp.policy.core.outputs import commands, listeners, outbox, outcomes, stats
from decamp.policy.core.recovery import adoption, rescan
from decamp.policy.core.runs import deadline_selection, queued, reconciler, save_scheduler
from decamp.policy.core.runs.deadline_selection import Selector
from decamp.policy.core.state.durable import State
from decamp.policy.core.state.fleet import Fleet, Output, Refused
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.observations import NodeLiveness
from decamp.rules import RuleSet

_BACKGROUND_JOBS_A_TURN = 128
_POLL_WITHOUT_TIMERS = 1.0


class Core:
    """Decides without I/O, a clock or randomness, so the simulator runs this same code."""

    def __init__(
        self,
        rules: RuleSet,
        state: State | None = None,
        quarantined: set[tuple[str, str]] | None = None,
    ) -> None:
        """Start from `state`. The caller keeps `quarantined`, the work to skip, up to date."""
        self.fleet = Fleet(rules, state or State(), set() if quarantined is None else quarantined)
        self.select_saves: Selector = deadline_selection.choose
        """Chooses the saves that race a deadline. The simulator compares it with arrival order."""
        self._started = False
        self._next_poll: Instant = 0.0

    def handle(self, now: Instant, *inputs: Input) -> Output:
        """Take any number of inputs, and let the timers that are due fire.

        Call it again by the output's `wake_at`. Inputs that are known together should be given
        together, so that no job is sent to a node whose own notice is next in line.
        """
        fleet = self.fleet
        fleet.now = max(fleet.now, now)
        fleet.due.offers_made = 0
        if not self._started:
            self._started = True
            _listen(fleet)
            _reconcile_all(fleet)
            _reconcile_nodes(fleet)
            _do(fleet, "calls", outbox.drop_orphans)
        for each in inputs:
            _take(fleet, each)
        if not _do(fleet, "timers", _fire_timers) and fleet.now >= self._next_poll:
            self._next_poll = fleet.now + _POLL_WITHOUT_TIMERS
            _reconcile_all(fleet)
        if not any(isinstance(each, Noticed) for each in inputs):  # A rescue does not wait for it.
            _do(fleet, "triggers", triggers.scan)
        self._settle()
        if background := fleet.due.background:
            for _ in range(min(_BACKGROUND_JOBS_A_TURN, len(background))):
                fleet.due.jobs[background.pop()] = None
            self._settle()
        wake_at: Instant | None = self._next_poll
        for _ in fleet.each("timers", [""]):
            wake_at = fleet.timers.earliest()
        for _ in fleet.each("triggers", [""]):
            if (scan_at := triggers.next_scan(fleet)) is not None:
                wake_at = min(max(scan_at, fleet.now), wake_at or math.inf)
        out, fleet.out = fleet.out, Output()
        out.wake_at = fleet.now if fleet.due.background or fleet.due.vacancies else wake_at
        return out

    def _settle(self) -> None:
        """Work until nothing is due. Each stage runs only when those before it are up to date."""
        fleet, due = self.fleet, self.fleet.due
        while True:
            if due.nodes:
                _reconcile_nodes(fleet)
            elif due.jobs:
                for job in _due_jobs(fleet, _take_all(due.jobs)):
                    reconciler.reconcile(fleet, job)
            elif queued.has_work(fleet):
                _place(fleet)
            elif due.save_groups:
                self._admit(_take_all(due.save_groups))
            elif due.offline_saves:
                for name in fleet.each("offline_saves", _take_all(due.offline_saves)):
                    offline_saves.send(fleet, name)
            else:
                _do(fleet, "budgets", budgets.release)
                if not due.jobs:
                    break
        # A listener must give up its port before the job is restored there.
        for name in fleet.each("listeners", _take_all(due.listeners)):
            listeners.send(fleet, name)
        for job in _due_jobs(fleet, _take_all(due.commands)):
            commands.send(fleet, job)

    def _admit(self, groups: list[str]) -> None:
        for group in self.fleet.each("saves", groups):
            save_scheduler.admit(self.fleet, group, self.select_saves)
        for group in groups:
            if self.fleet.is_quarantined("saves", group):
                save_scheduler.admit_by_deadline(self.fleet, group)


def _take(fleet: Fleet, message: Input) -> None:
    """Pass an input to the module that handles its type."""
    match message:
        case Heartbeat():
            if fleet.is_quarantined("heartbeat", message.node) and message.node in fleet.liveness:
                fleet.liveness[message.node].heard = fleet.now
            for _ in fleet.each("heartbeat", [message.node]):
                heartbeats.observe(fleet, message)
        case Noticed(notice, ticket, sender):
            try:
                if ticket not in fleet.state.tickets:
                    authorization.check_notice(fleet, message)
                    notices.receive(fleet, notice, ticket)
            except Refused as refusal:
                rejects.refused(fleet, notice.kind, refusal, ticket, sender)
        case MemberReport():
            for _ in fleet.each("reports", [message.member.job]):
                member_reports.observe(fleet, message)
        case StoreReport():
            for _ in fleet.each("reports", [message.job]):
                store_reports.observe(fleet, message)
        case LeaseReport():
            for _ in fleet.each("reports", [message.job]):
                if exited := leases.observe(fleet, message):
                    member_reports.observe(fleet, exited)
        case MemberDetails():
            for _ in fleet.each("reports", [message.member.job]):
                adoption.adopt(fleet, message)
        case JobList():
            rescan.observe_jobs(fleet, message)
        case Register():
            membership.register(fleet, message)
        case Listening():
            _listen(fleet)
        case Reloaded(rules):
            fleet.rules, fleet.reload_error = rules, None
            _do(fleet, "counts", stats.forget_old_rules)
            _do(fleet, "calls", outbox.drop_orphans)
            fleet.trigger_scan.next_at = fleet.now
            fleet.record(None, "reloaded", f"{len(rules.rules)} rules are now in force")
            _reconcile_all(fleet)
            fleet.due.offline_saves.update(dict.fromkeys(fleet.nodes))
        case ReloadFailed(cause):
            fleet.reload_error = cause
            fleet.record(None, "reload_failed", f"the old rules stay in force: {cause}")
        case CallAttempted(id_, error):
            for _ in fleet.each("calls", [""]):
                outbox.attempted(fleet, id_, error)
        case Unreadable(what, cause, ticket, sender):
            rejects.malformed(fleet, what, cause, ticket, sender)
        case Bound(request, owner):
            _request(fleet, request, owner)
        case _:
            _request(fleet, message, None)


def _request(fleet: Fleet, request: Request, bound_to: Owner | None) -> None:
    try:
        _reconcile_nodes(fleet)
        requests.receive(fleet, request, bound_to)
    except Refused as refusal:
        outcomes.close(fleet, request.ticket, False, str(refusal))


def _listen(fleet: Fleet) -> None:
    """Count every node's silence from now, and send every outstanding command again."""
    fleet.listening_since = fleet.now
    for name in fleet.nodes:
        fleet.liveness.setdefault(name, NodeLiveness(fleet.now)).heard = fleet.now
    fleet.due.commands.update(dict.fromkeys(fleet.resend_at))
    fleet.resend_at.clear()


def _fire_timers(fleet: Fleet) -> None:
    for kind, name in fleet.timers.pop_due(fleet.now):
        if kind == "rejects":
            _do(fleet, "summaries", rejects.summarise)
        elif kind != "budgets":
            (fleet.due.jobs if kind == "job" else fleet.due.nodes)[name] = None


def _reconcile_all(fleet: Fleet) -> None:
    fleet.due.nodes.update(dict.fromkeys(fleet.nodes))
    if not _do(fleet, "pacing", _pace_all_jobs):
        fleet.due.jobs.update(dict.fromkeys(fleet.jobs))


def _pace_all_jobs(fleet: Fleet) -> None:
    far_end = queued.put_off_searches(fleet)
    later = fleet.due.later_searches
    fleet.reconcile_soon(job for job in fleet.jobs.values() if job.uid not in later)
    fleet.due.background[:0] = reversed(far_end)  # The list is taken from its end.


def _reconcile_nodes(fleet: Fleet) -> None:
    while fleet.due.nodes:
        for name in fleet.each("node", _take_all(fleet.due.nodes)):
            if node := fleet.nodes.get(name):
                for _ in fleet.each("offline_saves", [name]):
                    offline_saves.reconcile(fleet, node)
                membership.reconcile(fleet, node)


def _place(fleet: Fleet) -> None:
    """Place queued jobs. If offers are quarantined, each job still searches when it is due."""
    name = "offers" if fleet.due.vacancies else "searches"
    if not _do(fleet, "placement", queued.serve, name):
        (fleet.due.vacancies or fleet.due.searches).clear()


def _due_jobs(fleet: Fleet, uids: list[str]) -> Iterator[Job]:
    """While routine work is quarantined, skip the jobs with which nothing is going on."""
    busy_only = fleet.is_quarantined("routine", "")
    for uid in fleet.each("job", uids):
        if (job := fleet.jobs.get(uid)) and (not busy_only or _is_busy(fleet, job)):
            yield job


def _is_busy(fleet: Fleet, job: Job) -> bool:
    unsettled = job.manual_intent or job.plan or job.terminating or job.unconfirmed_checkpoint
    steady = job.run is None or fleet.is_steady(job.run)
    return bool(unsettled or fleet.saves.intent_of(job)) or not steady


def _do(fleet: Fleet, kind: str, work: Callable[[Fleet], None], name: str = "") -> bool:
    """Do a piece of work unless it is quarantined, and return whether it was done."""
    for _ in fleet.each(kind, [name]):
        work(fleet)
    return not fleet.is_quarantined(kind, name)


def _take_all(due: dict[str, None]) -> list[str]:
    names = list(due)
    due.clear()
    return names
