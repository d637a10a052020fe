"""Gives every request and notice exactly one outcome.

An outcome that depends on jobs is put off, with a waiter on each of them. The functions that are
named after what can happen to a job say which waiters that answers, and how.
"""

from collections.abc import Callable, Container, Sequence

from decamp.events.api import JobOutcome, Outcome
from decamp.events.model import JobState
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.durable import Ticket
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job, Waiter

MAX_WAITERS = 256
"""The most waiters on one job. Beyond it only the wait is refused, so a flood blocks no rescue."""


def close(fleet: Fleet, ticket: str, ok: bool, message: str) -> None:
    """Give an outcome at once."""
    fleet.out.outcomes.append(Outcome(ticket=ticket, ok=ok, message=message))


def open_on(
    fleet: Fleet,
    waits: Sequence[tuple[Job, Waiter]],
    message: str = "",
    *,
    node: str | None = None,
    must_empty: bool = False,
) -> None:
    """Put off an outcome until each of these jobs has answered its waiter."""
    ticket = waits[0][1].ticket
    if crowded := next((job for job, _ in waits if len(job.waiters) >= MAX_WAITERS), None):
        for job, _ in waits:
            fleet.revisit(job)
        refusal = f"{MAX_WAITERS} others already wait on {crowded.name}, which is the limit"
        close(fleet, ticket, False, f"it goes ahead, but {refusal}; follow it with `decamp status`")
        return
    fleet.state.tickets[ticket] = Ticket(message, len(waits), node, must_empty)
    fleet.journal("tickets", ticket)
    for job, waiter in waits:
        job.waiters.append(waiter)
        fleet.revisit(job)


def until_running(job: Job, ticket: str, key: str | None = None, kind: str | None = None) -> Waiter:
    """Make a waiter for the job's next start, which may be the one that is under way."""
    starting = job.run is not None and job.run.started is None
    return Waiter(ticket, job.epoch - 1 if starting else job.epoch, "recover", key, kind)


def started(fleet: Fleet, job: Job, ok: bool, message: str) -> None:
    _answer(fleet, job, ok, message, lambda it: it.epoch < job.epoch and it.want != "verify")


def adopted(fleet: Fleet, job: Job, message: str) -> None:
    _answer(fleet, job, True, message, lambda it: it.want in ("start", "recover"))


def moved_to_wrong_node(fleet: Fleet, job: Job, message: str) -> None:
    """Fail a manual move that ended on the wrong node. A notice accepts any node."""
    _answer(fleet, job, False, message, lambda it: it.want == "migrate" and not it.condition)


def left_allocation(fleet: Fleet, job: Job, message: str) -> None:
    """Answer the waiters once an externally scheduled job is saved and stopped, ending its move."""
    _answer(fleet, job, True, message, lambda it: it.want == "migrate")


def queued(fleet: Fleet, job: Job, safe: bool) -> None:
    """Answer the waiters of a job that must wait for nodes, except those for its first start."""
    _answer(fleet, job, safe, f"off the node, and waiting: {job.reason}", _is_for_notice)
    if job.state is JobState.WAITING:
        fail_all(fleet, job, f"waiting: {job.reason}")


def saved(fleet: Fleet, job: Job, checkpoint: Checkpoint, message: str) -> None:
    def is_served(waiter: Waiter) -> bool:
        fresh = waiter.too_early != checkpoint.serial or checkpoint.images[0].final
        return waiter.want == "checkpoint" and fresh

    _answer(fleet, job, True, message, is_served)


def not_saved(fleet: Fleet, job: Job, message: str) -> None:
    refused(fleet, job, ("checkpoint", "migrate", "suspend"), message)


def refused(fleet: Fleet, job: Job, actions: Container[str | None], message: str) -> None:
    _answer(fleet, job, False, message, lambda it: it.want in actions)


def refused_notice(fleet: Fleet, job: Job, kind: str, message: str) -> None:
    _answer(fleet, job, False, message, lambda it: it.kind == kind)


def settled_notice(fleet: Fleet, job: Job, key: str, message: str) -> None:
    """Answer a condition's waiters when the rules want nothing more of the job for now."""
    _answer(fleet, job, True, message, lambda it: it.condition == key)


def notices_over(fleet: Fleet, job: Job, remaining: Container[str]) -> None:
    message = "runs on: the notice no longer holds"
    _answer(fleet, job, True, message, lambda it: it.condition and it.condition not in remaining)


def suspended(fleet: Fleet, job: Job) -> None:
    _answer(fleet, job, True, job.reason, lambda it: it.want == "suspend" or it.condition)
    fail_all(fleet, job, job.reason)


def ended(fleet: Fleet, job: Job) -> None:
    """Answer an ended job's waiters. It needs no rescue, but can no longer be saved or moved."""
    message = f"{job.state}: {job.reason}"
    if job.state is JobState.CANCELLED:
        _answer(fleet, job, True, "cancelled", lambda it: it.want == "cancel" or it.condition)
    _answer(fleet, job, job.state is JobState.SUCCEEDED, message, _is_for_notice)
    fail_all(fleet, job, message)


def drilled(fleet: Fleet, job: Job, serial: int, ok: bool, message: str) -> None:
    _answer(fleet, job, ok, message, lambda it: it.drill == serial)


def verified(fleet: Fleet, job: Job, ok: bool, message: str) -> None:
    _answer(fleet, job, ok, message, lambda it: it.want == "verify" and not it.drill)


def fail_all(fleet: Fleet, job: Job, message: str) -> None:
    """Fail everyone who waits on the job's run. A drill or a verification needs no run."""
    _answer(fleet, job, False, message, lambda it: it.want != "verify")


def _is_for_notice(waiter: Waiter) -> bool:
    return waiter.condition is not None


def _answer(
    fleet: Fleet, job: Job, ok: bool, message: str, whom: Callable[[Waiter], object]
) -> None:
    for waiter in [each for each in job.waiters if whom(each)]:
        job.waiters.remove(waiter)
        ticket = fleet.state.tickets[waiter.ticket]
        left = job.live is not None and ticket.node in job.live.present
        fine = ok and not (left and ticket.must_empty)
        ticket.results.append(JobOutcome(job=job.name, ok=fine, message=message, left_behind=left))
        fleet.journal("jobs", job.uid)
        fleet.journal("tickets", waiter.ticket)
        if len(ticket.results) == ticket.open:
            del fleet.state.tickets[waiter.ticket]
            outcome = Outcome(
                ticket=waiter.ticket,
                ok=all(result.ok for result in ticket.results),
                message=ticket.message or f"{job.name}: {message}",
                jobs=tuple(ticket.results) if ticket.message else (),
            )
            fleet.out.outcomes.append(outcome)
