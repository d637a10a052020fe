"""`decamp status`: the fleet at a glance."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from decamp.api.fleet import Status
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import json_option
from decamp.cli.output import Piece, Tone, Toned
from decamp.cli.selectors import selected, selector_options
from decamp.events.api import Answer, CallsStatus, JobStatus, Need, NodeStatus, NoticeStatus
from decamp.events.values import format_duration, format_size

_TONES: dict[str, Tone] = {
    "ready": "good",
    "running": "good",
    "succeeded": "faint",
    "cancelled": "faint",
    "silent": "bad",
    "lost": "bad",
    "failed": "bad",
    "proven": "good",
    "unsavable": "bad",
}
_NODE_HEADINGS = (
    "NODE",
    "STATE",
    "CAPACITY",
    "PRICE",
    "GPUS FREE",
    "CPUS FREE",
    "MEMORY FREE",
    "DRIVER",
    "CRIU",
    "JOBS",
    "NOTE",
)
_JOB_HEADINGS = (
    "JOB",
    "STATE",
    "FOR",
    "NODE",
    "POD",
    "GPUS",
    "CPUS",
    "MEMORY",
    "PRIORITY",
    "SAVED",
    "AT RISK",
    "PROOF",
    "IDLE",
    "ENDPOINT",
    "NOTE",
)
_MOST_NODES = 4
_SHORTEST_IDLE = 60.0
"""A shorter pause in a job's activity is not worth showing."""


@command()
@selector_options
@json_option
@session.asynchronous
async def status(as_json: bool, **selectors: Any) -> None:
    """Show the nodes and jobs, and whatever needs attention.

    AT RISK is the running time that no checkpoint holds. PROOF says whether a checkpoint of the
    job has been shown to restore; `decamp status JOB` says why. With names, labels or states, it
    shows only the jobs that match.

    \b
    Examples:
      decamp status --label team=vision --state pending --state waiting
      decamp status --json | jq '.jobs[] | select(.save_fits == false)'
    """
    selection = selected(**selectors, required=False)
    async with session.connect() as client:
        answer = await selection.status(client)
    if as_json:
        output.say_json(answer.model_dump(mode="json", include=set(Status.model_fields)))
    else:
        show(answer, time.time(), nodes=selection.is_everything)


def show(answer: Answer, now: float, *, nodes: bool = True) -> None:
    if nodes:
        _show_nodes(answer, now)
        output.say()
    if answer.jobs:
        output.table(_JOB_HEADINGS, (_job_row(job, now) for job in answer.jobs))
    else:
        output.say("No jobs. Start one with `decamp run`." if nodes else "No job matches.")
    if not nodes and len(answer.jobs) == 1:
        _show_details(answer.jobs[0])
    if alerts := list(_alerts(answer)):
        output.say()
    for kind, words in alerts:
        output.say(Toned(f"{kind}: ", "warn"), words)


def _show_nodes(answer: Answer, now: float) -> None:
    if not answer.nodes:
        output.say("No nodes. Start one with `decamp executor`.")
        return
    # Every node offers CPUs and memory, but they matter only once a job needs some.
    wants: list[JobStatus | Need] = [job for job in answer.jobs if not job.state.ended]
    wants += answer.needs
    cpus, memory = any(it.cpus for it in wants), any(it.memory for it in wants)
    rows = (_node_row(node, now, cpus=cpus, memory=memory) for node in answer.nodes)
    output.table(_NODE_HEADINGS, rows)


def _show_details(job: JobStatus) -> None:
    if details := list(_details(job)):
        output.say()
        for line in details:
            output.say(*line)
    if len(job.nodes) > _MOST_NODES:
        output.say()
        output.table(("RANK", "NODE"), ((str(at), on) for at, on in enumerate(job.nodes)))


def _node_row(node: NodeStatus, now: float, *, cpus: bool, memory: bool) -> list[Piece]:
    notes = [_notice(notice, now) for notice in node.notices]
    if node.reason and not any(notice.kind in node.reason for notice in node.notices):
        notes.insert(0, node.reason)
    return [
        node.name,
        Toned(node.state, _TONES.get(node.state, "warn")),
        node.capacity,
        "" if node.price is None else f"{node.price:g}/h",
        f"{node.gpus_free}/{node.gpus} {node.chip}" if node.gpus else "",
        _share(node.cpus_free, node.cpus, _cpus) if cpus else "",
        _share(node.memory_free, node.memory, format_size) if memory else "",
        node.driver or "",
        node.criu or "no",
        str(len(node.jobs)),
        "; ".join(notes),
    ]


def _share(free: float | None, total: float | None, spell: Callable[[float], str]) -> str:
    return "" if free is None or total is None else f"{spell(free)}/{spell(total)}"


def _cpus(count: float) -> str:
    return f"{round(count, 3):g}"


def _notice(notice: NoticeStatus, now: float) -> str:
    if notice.deadline is None:
        return notice.kind
    left = round(notice.deadline.timestamp() - now)
    if left < 0:
        return f"{notice.kind} was due {format_duration(-left)} ago"
    return f"{notice.kind} in {format_duration(left)}"


def _job_row(job: JobStatus, now: float) -> list[Piece]:
    saved = "never"
    if job.last_checkpoint:
        saved = f"{format_duration(round(now - job.last_checkpoint.timestamp()))} ago"
    return [
        job.name,
        Toned(job.state, _TONES.get(job.state, "warn")),
        format_duration(round(now - job.since.timestamp())),
        _where(job),
        job.pod or "",
        str(job.gpus or ""),
        _cpus(job.cpus) if job.cpus else "",
        format_size(job.memory) if job.memory else "",
        str(job.priority),
        saved,
        "-" if job.state.ended else format_duration(round(job.work_at_risk)),
        "" if job.state.ended else Toned(job.proof, _TONES.get(job.proof, "warn")),
        format_duration(round(job.idle_time)) if job.idle_time >= _SHORTEST_IDLE else "",
        f"wakes on {job.wakes_on}" if job.wakes_on else job.endpoint or "",
        job.reason,
    ]


def _details(job: JobStatus) -> Iterator[list[Piece]]:
    told = any(job.proof_reason in warning for warning in job.warnings)
    if job.proof_reason and not (job.state.ended or told):
        yield [Toned(f"{job.proof}: ", _TONES.get(job.proof, "warn")), job.proof_reason]
    if job.method:
        yield [f"method: {job.method} ({job.method_reason})"]
    if job.adapter and job.method == "criu":
        yield [f"adapter: {job.adapter} saves it for another driver or GPU type, or if criu fails"]
    elif job.adapter:
        yield [f"adapter: {job.adapter} saves it"]
    if job.file_bytes:
        yield [f"files: its next save stores {format_size(job.file_bytes)} that it has written"]
    if job.gpu_utilization:
        yield [f"GPU use: {job.gpu_utilization}%"]
    if job.labels:
        yield ["labels: ", ", ".join(map("=".join, job.labels.items()))]


def _where(job: JobStatus) -> str:
    if len(job.nodes) > _MOST_NODES:
        return (
            f"{','.join(job.nodes[: _MOST_NODES - 1])} and {len(job.nodes) - _MOST_NODES + 1} more"
        )
    return ",".join(job.nodes) or job.node or "-"


def _alerts(answer: Answer) -> Iterator[tuple[str, str]]:
    for job in answer.jobs:
        for warning in job.warnings:
            yield "warning", f"{job.name}: {warning}"
    for source in answer.sources:
        if source.state != "listening":
            yield "source", f"{source.source} on {source.sender} is {source.state}: {source.reason}"
    for need in answer.needs:
        yield "needed", _need(need)
    if answer.brake:
        yield "brake", answer.brake
    for rule, count in answer.rules.errors.items():
        times = "once" if count == 1 else f"{count} times"
        yield "rules", f"the condition of {rule} has failed {times}; see `decamp explain JOB`"
    for calls in answer.rules.calls:
        if calls.error or calls.dropped:
            yield "calls", _calls(calls)
    if answer.rules.reload_error:
        yield "rules", "those on disk have mistakes, so the previous ones stay in force"
        for line in answer.rules.reload_error.splitlines():
            yield "rules", line


def _calls(calls: CallsStatus) -> str:
    dropped = f", and has dropped {calls.dropped} from its full outbox" if calls.dropped else ""
    failed = f"; the last attempt failed: {calls.error}" if calls.error else ""
    return f"rule {calls.rule} has {calls.waiting} to deliver{dropped}{failed}"


def _need(need: Need) -> str:
    terms = (
        need.gpus and f"{need.gpus} free GPU{'s' * (need.gpus > 1)}",
        need.node_gpus and f"{need.node_gpus} in all",
        need.chip,
        need.cpus and f"{_cpus(need.cpus)} free CPU{'s' * (need.cpus != 1)}",
        need.memory and f"{format_size(need.memory)} of free memory",
        need.driver and f"driver {need.driver}",
        need.arch,
        need.store and f"store {need.store}",
        need.require and f"where {need.require}",
    )
    wanted = ", ".join(term for term in terms if term)
    more = f" and {need.count - len(need.jobs)} more" if need.count > len(need.jobs) else ""
    return f"a node{f' ({wanted})' if wanted else ''} for {', '.join(need.jobs)}{more}"
