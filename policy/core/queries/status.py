"""Describes the state as people and autoscalers read it."""

from collections import defaultdict
from collections.abc import Iterator

from decamp.events.api import (
    Answer,
    CheckpointStatus,
    JobStatus,
    Need,
    NodeStatus,
    NoticeStatus,
    Query,
    RulesStatus,
)
from decamp.events.model import NodeState
from decamp.events.reports import Failure
from decamp.events.values import as_datetime, format_duration
from decamp.policy.core.checkpoints import estimates, methods
from decamp.policy.core.inputs import membership
from decamp.policy.core.intents import budgets, proof
from decamp.policy.core.nodes import allocations, conditions
from decamp.policy.core.outputs import commands, listeners, outbox
from decamp.policy.core.scheduler import needs, room
from decamp.policy.core.state import rule_context
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.index import offered
from decamp.policy.core.state.job import Job, Queued
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run

_ROWS_A_PIECE = 64
_STATES = {"node_lost": NodeState.LOST, "node_silent": NodeState.SILENT}


def status(fleet: Fleet, query: Query) -> Iterator[Answer]:
    """Describe the fleet or some jobs, in pieces between which the fleet may change."""
    shown = _selected(fleet, query)
    totals: dict[str, float] = {}
    if query.job or query.labels or query.states:
        for rows in _pieces(len(shown)):
            yield Answer(jobs=tuple(job_status(fleet, job, totals) for job in shown[rows]))
        return
    names = sorted(
        name for name, node in fleet.nodes.items() if not allocations.is_over(fleet, node)
    )
    whole = Answer(
        needs=tuple(_needs(fleet)),
        brake=budgets.why_paused(fleet),
        rules=RulesStatus(
            names=tuple(rule.name for rule in fleet.rules.rules),
            errors=dict(fleet.rule_errors),
            reload_error=fleet.reload_error,
            calls=outbox.status(fleet),
        ),
    )
    for rows in _pieces(max(len(names), len(shown))):
        some_nodes = tuple(
            node_status(fleet, each) for each in map(fleet.nodes.get, names[rows]) if each
        )
        some_jobs = tuple(job_status(fleet, job, totals) for job in shown[rows])
        yield whole.model_copy(update={"nodes": some_nodes, "jobs": some_jobs})


def checkpoints(fleet: Fleet, query: Query) -> Iterator[Answer]:
    jobs = [fleet.find_job(query.job)] if query.job else list(fleet.jobs.values())
    for rows in _pieces(len(jobs)):
        yield Answer(
            checkpoints=tuple(
                _checkpoint(job, each) for job in jobs[rows] for each in job.checkpoints
            )
        )


def node_state(fleet: Fleet, node: Node) -> tuple[NodeState, str]:
    if closed := conditions.closed(fleet, node):
        return _STATES.get(closed[0], NodeState.DRAINING), closed[1]
    faulty = fleet.faulty_gpus.get(node.name)
    return NodeState.READY, f"a fault keeps jobs off {', '.join(faulty)}" if faulty else ""


def _selected(fleet: Fleet, query: Query) -> list[Job]:
    labels, states, named = query.labels.items(), query.states, fleet.index.named
    jobs = [
        job
        for job in ([fleet.find_job(query.job)] if query.job else fleet.jobs.values())
        if labels <= job.spec.labels.items() and (not states or job.state in states)
        if query.job or not job.ended or named.get(job.name) == job.uid
    ]
    return sorted(jobs, key=lambda job: job.spec.name)


def _pieces(rows: int) -> Iterator[slice]:
    return (slice(at, at + _ROWS_A_PIECE) for at in range(0, rows or 1, _ROWS_A_PIECE))


def _checkpoint(job: Job, checkpoint: Checkpoint) -> CheckpointStatus:
    return CheckpointStatus(
        job=job.name,
        uid=job.uid,
        number=checkpoint.number,
        serial=checkpoint.serial,
        at=as_datetime(checkpoint.at),
        method=checkpoint.method,
        size=checkpoint.size,
        node=checkpoint.node,
        pinned=checkpoint.pinned,
        passed_over=checkpoint.passed_over,
        fault=checkpoint.fault,
        restore_failure=checkpoint.restore_failure,
    )


def node_status(fleet: Fleet, node: Node) -> NodeStatus:
    info, gpus = node.info, offered(node.info)
    state, reason = node_state(fleet, node)
    duplicate = membership.DUPLICATE if fleet.liveness[node.name].duplicate else ""
    free = room.free(fleet, node)
    return NodeStatus(
        cpus=info.cpus,
        cpus_free=None if info.cpus is None else max(free.millicpus, 0) / 1000,
        memory=info.memory,
        memory_free=None if info.memory is None else max(int(free.memory), 0),
        price=info.price,
        name=node.name,
        state=state,
        reason="; ".join(filter(None, (reason, duplicate))),
        capacity=info.capacity,
        pool=node.pool,
        labels=info.labels,
        gpus=len(gpus),
        gpus_free=fleet.index.free_gpus[node.name],
        chip=gpus[0].chip if gpus else None,
        driver=info.host.driver,
        criu=info.host.criu,
        jobs=tuple(
            job.name for job in fleet.jobs_at(node) if job.run and node.name in job.run.present
        ),
        notices=tuple(
            NoticeStatus(
                kind=each.kind,
                since=as_datetime(each.since),
                deadline=None if each.deadline is None else as_datetime(each.deadline),
            )
            for each in node.conditions.values()
        ),
    )


def job_status(fleet: Fleet, job: Job, totals: dict[str, float] | None = None) -> JobStatus:
    """Describe a job. `totals` caches each node's time to save all its jobs."""
    estimate, fits, warnings = _outlook(fleet, job, {} if totals is None else totals)
    state, why = proof.verdict(fleet, job)
    kept = [each for each in job.good_checkpoints if not each.restore_failure]
    at_risk = job.work_at_risk(fleet.now)
    if job.live and kept[:1] != job.good_checkpoints[:1]:
        at_risk = max(at_risk, job.progress_at(fleet.now) - (kept[0].progress if kept else 0.0))
    if job.proof.state == "failed" and job.live:
        warnings += (job.proof.reason,)
    choice = methods.for_rescue(fleet, job, job.live) if job.live else None
    chosen = choice if isinstance(choice, methods.Choice) else None
    return JobStatus(
        name=job.name,
        uid=job.uid,
        state=job.state,
        node=job.run.node if job.run else job.last_node if job.ended else None,
        reason=job.reason,
        since=as_datetime(job.since),
        epoch=job.epoch,
        priority=job.spec.priority,
        labels=job.spec.labels,
        gpus=job.spec.gpus,
        log=job.spec.log,
        exit_code=job.exit_code,
        dismissed=job.dismissed,
        waits_for=job.phase.waits_for if isinstance(job.phase, Queued) else None,
        last_checkpoint=as_datetime(kept[0].at) if kept else None,
        work_at_risk=round(at_risk, 3),
        save_estimate=estimate,
        warnings=warnings + listeners.warnings(fleet, job),
        save_fits=fits and state != "unsavable",
        nodes=tuple(job.run.nodes) if job.run else (),
        endpoint=commands.endpoint(fleet, job),
        proof=state,
        proof_reason=why,
        file_bytes=sum(member.file_bytes for member in job.run.members) if job.run else 0,
        method=chosen.method if chosen else None,
        method_reason=chosen.why if chosen else "",
        adapter=job.run.adapter if job.run else "",
        cpus=job.spec.cpus,
        memory=job.spec.memory,
        idle_time=round(rule_context.idle_time(fleet, job), 3),
        gpu_utilization=rule_context.gpu_utilization(job),
        wakes_on=listeners.wakes_on(fleet, job),
        pod=job.pod_name(pod) if (pod := job.shown_pod) else None,
    )


def _outlook(
    fleet: Fleet, job: Job, totals: dict[str, float]
) -> tuple[float | None, bool | None, tuple[str, ...]]:
    """Say how long a rescue's save would take, whether that is in time, and what would go wrong."""
    if (run := job.live) is None:
        return None, None, ()
    places = [fleet.nodes[name] for name in run.present]
    warnings = [
        f"{each.name} is silent, so this may be out of date" for each in places if each.silent
    ]
    warnings += _reported_warnings(fleet, job, run)
    windows = [(each, window) for each in places if (window := each.notice_window) is not None]
    choice = methods.for_rescue(fleet, job, run)
    if isinstance(choice, Failure):
        return (
            None,
            False if windows else None,
            (*warnings, f"it cannot be saved: {choice.message}"),
        )
    if choice.method == "application" and not job.saves_itself:
        warnings.append(f"only a handshake that it has not declared could save it: {choice.why}")
    needs_criu = methods.usual(job.spec) == "criu" and not run.adapter
    if needs_criu and (refusal := methods.reported_refusal(fleet, job, run)):
        effect = (
            "a save would be refused unless its `pre_stop` mends this"
            if choice.method == "criu"
            else "only its own handshake can save it"
        )
        warnings.append(f"{effect}: {refusal.message}")
    seconds = estimates.save_seconds(fleet, job, run, choice.method)
    late = next(filter(None, (_too_slow(fleet, seconds, *it, totals) for it in windows)), None)
    if job.spec.pod and seconds > job.spec.grace:
        grace = f"its pod's grace period of {format_duration(job.spec.grace)}"
        late = f"its save needs {format_duration(seconds)}: more than {grace}"
    fits = not late if windows or job.spec.pod else None
    return round(seconds, 3), fits, (*warnings, *filter(None, [late]))


def _reported_warnings(fleet: Fleet, job: Job, run: Run) -> list[str]:
    told = (fleet.liveness[name].warnings.get((job.uid, run.epoch), ()) for name in run.present)
    return list(dict.fromkeys(warning for warnings in told for warning in warnings))


def _too_slow(
    fleet: Fleet, seconds: float, node: Node, window: float, totals: dict[str, float]
) -> str | None:
    notice = f"the {format_duration(window)} of notice that {node.name} gets"
    if seconds > window:
        return f"its save needs {format_duration(seconds)}: more than {notice}"
    if node.name not in totals:
        totals[node.name] = _time_to_save_all(fleet, node)
    if (together := totals[node.name]) > window:
        return f"its node's saves need {format_duration(together)} in all: more than {notice}"
    return None


def _time_to_save_all(fleet: Fleet, node: Node) -> float:
    seconds = 0.0
    for job in fleet.jobs_at(node):
        if (run := job.live) and node.name in run.present:
            method = job.checkpoints[-1].method if job.checkpoints else "criu"
            seconds += estimates.save_seconds(fleet, job, run, method)
    return seconds / node.info.parallel_saves


def _needs(fleet: Fleet) -> list[Need]:
    groups: defaultdict[Need, list[str]] = defaultdict(list)
    for job in map(fleet.jobs.__getitem__, fleet.queue):
        # New hardware would come too late for a job for which room is being made.
        if job.uid not in fleet.index.blocking and (need := needs.need_of(fleet, job)):
            groups[need].append(job.name)
    return [
        need.model_copy(update={"jobs": tuple(names[:20]), "count": len(names)})
        for need, names in groups.items()
    ]
