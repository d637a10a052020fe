"""The core's one entry point.

All work but the taking of a stored message is done under a name, by `Fleet.each`, so that the
engine can set aside whatever trips a fault. Work that a rescue needs then has a plainer substitute.
"""

from collections.abc import Callable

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
    membership,
    notices,
    rejects,
    requests,
    store_reports,
)
from decamp.policy.core.inputs.messages import (
    Bound,
    Input,
    Listening,
    Noticed,
    Reloaded,
    ReloadFailed,
    Unreadable,
)
from decamp.policy.core.intents import budgets, offline_saves
from decamp.policy.core.nodes import leases
from decamp.policy.core.outputs import commands, outcomes, stats
from decamp.policy.core.recovery import adoption, rescan
from decamp.policy.core.runs import lifecycle, save_scheduler, starts
from decamp.policy.core.runs.reconciler import review
from decamp.policy.core.state import State, Step
from decamp.policy.core.state.fleet import Fleet, NodeLiveness, Output, Refused
from decamp.rules import RuleSet

_LOOKS_A_TURN = 128
_WITHOUT_TIMERS = 1.0


class Core:
    """Decides without I/O, a clock or randomness, so the simulator runs this same code."""

    def __init__(self, rules: RuleSet, state: State | None = None) -> None:
        self.fleet = Fleet(rules, state or State())
        self._started = False
        self._next_round: Instant = 0.0

    def handle(self, now: Instant, *inputs: Input) -> Output:
        """Take any number of inputs, and let the timers that are due fire.

        Call it again by the output's `wake_at`. Inputs that are known together should be given
        together, so that no job is sent to a node whose own notice is next in line.
        """
        fleet = self.fleet
        fleet.now = max(fleet.now, now)
        if not self._started:
            self._started = True
            _listen(fleet)
            _look_at_everything(fleet)
            _review_nodes(fleet)
        for each in inputs:
            _take(fleet, each)
        if not _do(fleet, "timers", _fire_timers) and fleet.now >= self._next_round:
            self._next_round = fleet.now + _WITHOUT_TIMERS
            _look_at_everything(fleet)
        _settle(fleet)
        if fleet.unhurried:
            for _ in range(min(_LOOKS_A_TURN, len(fleet.unhurried))):
                fleet.jobs_due[fleet.unhurried.pop()] = None
            _settle(fleet)
        wake_at: Instant | None = self._next_round
        for _ in fleet.each("timers", [""]):
            wake_at = fleet.timers.earliest()
        out, fleet.out = fleet.out, Output()
        out.wake_at = fleet.now if fleet.unhurried else wake_at
        return out


def _do(fleet: Fleet, kind: str, work: Callable[[Fleet], None], name: str = "") -> bool:
    """False if it is set aside."""
    for _ in fleet.each(kind, [name]):
        work(fleet)
    return not fleet.is_aside(kind, name)


def _fire_timers(fleet: Fleet) -> None:
    for kind, name in fleet.timers.pop_due(fleet.now):
        if kind == "junk":
            _do(fleet, "summaries", rejects.summarise)
        elif kind != "brakes":
            (fleet.jobs_due if kind == "job" else fleet.nodes_due)[name] = None


def _take(fleet: Fleet, message: Input) -> None:
    match message:
        case Heartbeat():
            if fleet.is_aside("heartbeat", message.node) and message.node in fleet.pulses:
                fleet.pulses[message.node].heard = fleet.now
            for _ in fleet.each("heartbeat", [message.node]):
                membership.heartbeat(fleet, message)
        case MemberReport():
            for _ in fleet.each("reports", [message.member.job]):
                lifecycle.observe(fleet, message)
        case StoreReport():
            for _ in fleet.each("reports", [message.job]):
                store_reports.observe(fleet, message)
        case LeaseReport():
            for _ in fleet.each("reports", [message.job]):
                if exited := leases.observe(fleet, message):
                    lifecycle.observe(fleet, exited)
        case MemberDetails():
            for _ in fleet.each("reports", [message.member.job]):
                adoption.adopt(fleet, message)
        case JobList():
            rescan.surveyed(fleet, message)
        case Register():
            membership.hello(fleet, message)
        case Listening():
            _listen(fleet)
        case Reloaded(rules):
            fleet.rules, fleet.reload_error = rules, None
            _do(fleet, "counts", stats.keep_to_rules)
            fleet.say(None, "reloaded", f"{len(rules.rules)} rules are now in force")
            _look_at_everything(fleet)
            fleet.orders_due.update(dict.fromkeys(fleet.nodes))
        case ReloadFailed(cause):
            fleet.reload_error = cause
            fleet.say(None, "reload_failed", f"the old rules stay in force: {cause}")
        case Unreadable(what, cause, ticket, sender):
            rejects.malformed(fleet, what, cause, ticket, sender)
        case Noticed(notice, ticket, sender):
            try:
                if ticket not in fleet.state.tickets:
                    authorization.check_notice(fleet, message)
                    notices.receive(fleet, notice, ticket)
            except Refused as refusal:
                rejects.refused(fleet, notice.kind, refusal, ticket, sender)
        case Bound(request, owner):
            _request(fleet, request, owner)
        case _:
            _request(fleet, message, None)


def _request(fleet: Fleet, request: Request, bound_to: Owner | None) -> None:
    try:
        _review_nodes(fleet)
        requests.receive(fleet, request, bound_to)
    except Refused as refusal:
        outcomes.close(fleet, request.ticket, False, str(refusal))


def _listen(fleet: Fleet) -> None:
    fleet.listening_since = fleet.now
    for name in fleet.nodes:
        fleet.pulses.setdefault(name, NodeLiveness(fleet.now)).heard = fleet.now
    fleet.owing.update(dict.fromkeys(fleet.resend_at))
    fleet.resend_at.clear()


def _look_at_everything(fleet: Fleet) -> None:
    fleet.nodes_due.update(dict.fromkeys(fleet.nodes))
    if not _do(fleet, "pacing", lambda _: fleet.look_at(fleet.jobs.values())):
        fleet.jobs_due.update(dict.fromkeys(fleet.jobs))


def _review_nodes(fleet: Fleet) -> None:
    while fleet.nodes_due:
        due, fleet.nodes_due = fleet.nodes_due, {}
        for name in fleet.each("node", due):
            if node := fleet.nodes.get(name):
                for _ in fleet.each("orders", [name]):
                    offline_saves.review(fleet, node)
                membership.review(fleet, node)


def _is_passed_over(fleet: Fleet, uid: str) -> bool:
    """While routine work is set aside, a job is looked at only if something is going on with it."""
    if not (fleet.is_aside("routine", "") and (job := fleet.jobs.get(uid))):
        return False
    if (run := job.run) and (
        run.step is not Step.RUNNING or any(fleet.nodes[name].conditions for name in run.nodes)
    ):
        return False
    return not (job.order or job.comeback or job.strays or job.doubt or uid in fleet.lanes_of)


def _place(fleet: Fleet) -> None:
    """Without the offers of new room, a job that waits still seeks a node whenever it is due."""
    name, due = ("offers", fleet.vacancies) if fleet.vacancies else ("searches", fleet.seekers)
    if not _do(fleet, "placement", starts.serve, name):
        due.clear()


def _settle(fleet: Fleet) -> None:
    """Work until nothing is due. Each stage runs only when those before it are up to date."""
    while True:
        if fleet.nodes_due:
            _review_nodes(fleet)
        elif fleet.jobs_due:
            due, fleet.jobs_due = fleet.jobs_due, {}
            for uid in fleet.each("job", due):
                if (job := fleet.jobs.get(uid)) and not _is_passed_over(fleet, uid):
                    review(fleet, job)
        elif fleet.vacancies or fleet.seekers:
            _place(fleet)
        elif fleet.lanes_due:
            lanes, fleet.lanes_due = fleet.lanes_due, {}
            for lane in fleet.each("admission", lanes):
                save_scheduler.admit(fleet, lane)
            for lane in lanes:
                if fleet.is_aside("admission", lane):
                    save_scheduler.admit_plainly(fleet, lane)
        elif fleet.orders_due:
            due, fleet.orders_due = fleet.orders_due, {}
            for name in fleet.each("orders", due):
                offline_saves.send(fleet, name)
        else:
            _do(fleet, "brakes", budgets.release)
            if not fleet.jobs_due:
                break
    owing, fleet.owing = fleet.owing, {}
    for uid in fleet.each("job", owing):
        if (job := fleet.jobs.get(uid)) and not _is_passed_over(fleet, uid):
            commands.send(fleet, job)
