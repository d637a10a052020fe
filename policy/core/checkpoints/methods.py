"""Chooses the method that saves a job, and says why."""

from collections.abc import Iterator
from typing import NamedTuple

from decamp.events.compatibility import refuse_dump
from decamp.events.model import JobSpec, Method
from decamp.events.reports import Failure, FailureKind
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Run

_BROKEN_CONNECTIONS = Failure(
    code="gang_connections",
    message="criu would break the connections between its members; give them `addresses` of their "
    "own, declare `reconnects`, or use the application method",
)
_COULD_NOT_RETURN = Failure(
    code="node_closed",
    message="it would exit to save itself, and its node takes no new jobs",
    kind=FailureKind.TRANSIENT,
)
_RESCUE = Intent("migrate", "spot.reclaim")
_REFUSALS_SHOWN = 3


class Choice(NamedTuple):
    method: Method
    why: str


def choose(fleet: Fleet, job: Job, run: Run, intent: Intent) -> Choice | Failure:
    """Return the first method that may be used and has not just failed, or else why none can."""
    for rank, member in enumerate(run.members):
        if member.gone:
            message = f"rank {rank} has ended, so no checkpoint could hold the whole gang"
            return Failure(code="member_gone", message=message, kind=FailureKind.TRANSIENT)
    return _first_usable(fleet, job, run, intent, run.failed_methods)


def for_rescue(fleet: Fleet, job: Job, run: Run) -> Choice | Failure:
    """Return the method that a rescue would succeed with, as far as is known."""
    choice = choose(fleet, job, run, _RESCUE)
    if isinstance(choice, Failure) or not run.lasting_failures:
        return choice
    return _first_usable(fleet, job, run, _RESCUE, run.lasting_failures)


def why_unsavable(fleet: Fleet, job: Job, run: Run) -> Failure | None:
    choice = for_rescue(fleet, job, run)
    return choice if isinstance(choice, Failure) and choice.code != "member_gone" else None


def reported_refusal(fleet: Fleet, job: Job, run: Run) -> Failure | None:
    """Return what the last heartbeats say would refuse a dump, for the first such member."""
    for rank, member in enumerate(run.members):
        observed = fleet.liveness.get(member.node)
        if refusals := observed and observed.refusals.get((job.uid, run.epoch)):
            where = f"rank {rank} on {member.node}: " if job.is_gang else ""
            messages = list(dict.fromkeys(each.message for each in refusals))
            message = where + "; ".join(messages[:_REFUSALS_SHOWN])
            return refusals[0].model_copy(update={"message": message})
    return None


def _first_usable(
    fleet: Fleet, job: Job, run: Run, intent: Intent, failed: dict[Method, Failure]
) -> Choice | Failure:
    failures: list[Failure] = []
    for method, why in _candidates(fleet, job, run, intent):
        failure = _refusal(fleet, job, run, intent, method) or failed.get(method)
        if failure is None:
            return Choice(method, failures[0].message if failures else why)
        failures.append(failure)
    last = failures[-1]
    return last.model_copy(update={"message": "; ".join(each.message for each in failures)})


def refuse_spec(spec: JobSpec) -> Failure | None:
    """Say why no method could ever save such a job, if that is so."""
    hopeless = _breaks_connections(spec) and (spec.method == "criu" or not spec.saves_itself)
    return _BROKEN_CONNECTIONS if hopeless else None


def usual(spec: JobSpec) -> Method:
    itself = spec.method == "application" or (spec.method == "auto" and spec.saves_and_exits)
    return "application" if itself or _breaks_connections(spec) else "criu"


def _breaks_connections(spec: JobSpec) -> bool:
    return spec.members > 1 and not (spec.addresses or spec.reconnects)


def _candidates(fleet: Fleet, job: Job, run: Run, intent: Intent) -> Iterator[tuple[Method, str]]:
    """Yield the methods in the order to try them, each with the reason for it."""
    spec = job.spec
    if spec.method == "application" or (spec.method == "criu" and not spec.saves_itself):
        yield spec.method, "the job asks for it"
    elif intent.method != "auto":
        yield intent.method, "the rule asks for it" if intent.rule else "the command asks for it"
        if intent.method == "application" and intent.rule:
            yield "criu", ""
    elif _breaks_connections(spec):
        yield "application", "criu would break the connections between its members"
    elif usual(spec) == "application":
        yield "application", "it saves and exits"
        yield "criu", ""
    elif intent.portable:
        yield "application", "no node that it could move to would restore a CRIU image"
        yield "criu", ""
    else:
        yield "criu", "it needs nothing of the job"
        # A job that never said it listens is signalled only when nothing else could rescue it.
        no_criu = any(fleet.nodes[name].info.host.criu is None for name in run.nodes)
        if job.saves_itself or (no_criu and intent.cause != "periodic"):
            yield "application", ""


def _refusal(fleet: Fleet, job: Job, run: Run, intent: Intent, method: Method) -> Failure | None:
    restarts = job.spec.exits_to_save(method) and not intent.leaves
    if restarts and not all(name in fleet.index.open for name in run.nodes):
        return _COULD_NOT_RETURN
    if method == "criu" and _breaks_connections(job.spec):
        return _BROKEN_CONNECTIONS
    for member in run.members if method == "criu" else ():
        info = fleet.nodes[member.node].info
        if failure := refuse_dump(info.host, member.gpus):
            if failure.code == "no_criu" and info.no_criu:
                return Failure(code="no_criu", message=info.no_criu)
            return failure
    # A job's `pre_stop` may well release what it holds now, so its node decides at the save.
    return reported_refusal(fleet, job, run) if method == "criu" and not job.spec.pre_stop else None
