"""`decamp status`: the fleet at a glance."""

import time
from collections.abc import Iterator

import click

from decamp.api.fleet import Status
from decamp.cli import output, session
from decamp.cli.command import command
from decamp.cli.options import json_option
from decamp.cli.output import Piece, Tone, Toned
from decamp.cli.values import JOB
from decamp.events.api import Answer, JobStatus, Need, NodeStatus, NoticeStatus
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
_NODE_HEADINGS = ("NODE", "STATE", "CAPACITY", "GPUS FREE", "DRIVER", "CRIU", "JOBS", "NOTE")
_JOB_HEADINGS = (
    "JOB",
    "STATE",
    "FOR",
    "NODE",
    "GPUS",
    "PRIORITY",
    "SAVED",
    "AT RISK",
    "PROOF",
    "ENDPOINT",
    "NOTE",
)
_MOST_NODES = 4


@command()
@click.argument("job", type=JOB, required=False)
@json_option
@session.asynchronous
async def status(job: str | None, as_json: bool) -> None:
    """Show the nodes and jobs, and whatever needs attention.

    AT RISK is the running time that no checkpoint holds. PROOF says whether a checkpoint of the
    job has been shown to restore; `decamp status JOB` says why.

    \b
    Example:
      decamp status --json | jq '.jobs[] | select(.state == "waiting")'
    """
    async with session.connect() as client:
        if job:
            await client.job(job)
        answer = await client.status(job)
    if as_json:
        output.say_json(answer.model_dump(mode="json", include=set(Status.model_fields)))
    else:
        show(answer, time.time(), nodes=job is None)


def show(answer: Answer, now: float, *, nodes: bool = True) -> None:
    if nodes:
        if answer.nodes:
            output.table(_NODE_HEADINGS, (_node_row(node, now) for node in answer.nodes))
        else:
            output.say("No nodes. Start one with `decamp executor`.")
        output.say()
    if answer.jobs:
        output.table(_JOB_HEADINGS, (_job_row(job, now) for job in answer.jobs))
    else:
        output.say("No jobs. Start one with `decamp run`.")
    if not nodes:
        for job in answer.jobs:
            if details := list(_details(job)):
                output.say()
                for line in details:
                    output.say(*line)
            if len(job.nodes) > _MOST_NODES:
                output.say()
                output.table(("RANK", "NODE"), ((str(at), on) for at, on in enumerate(job.nodes)))
    if alerts := list(_alerts(answer)):
        output.say()
    for kind, words in alerts:
        output.say(Toned(f"{kind}: ", "warn"), words)


def _node_row(node: NodeStatus, now: float) -> list[Piece]:
    notes = [_notice(notice, now) for notice in node.notices]
    if node.reason and not any(notice.kind in node.reason for notice in node.notices):
        notes.insert(0, node.reason)
    return [
        node.name,
        Toned(node.state, _TONES.get(node.state, "warn")),
        node.capacity,
        f"{node.gpus_free}/{node.gpus} {node.chip}" if node.gpus else "",
        node.driver or "",
        node.criu or "no",
        str(len(node.jobs)),
        "; ".join(notes),
    ]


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
        str(job.gpus or ""),
        str(job.priority),
        saved,
        "-" if job.state.ended else format_duration(round(job.work_at_risk)),
        "" if job.state.ended else Toned(job.proof, _TONES.get(job.proof, "warn")),
        job.endpoint or "",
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
    if answer.rules.reload_error:
        yield "rules", "those on disk have mistakes, so the previous ones stay in force"
        for line in answer.rules.reload_error.splitlines():
            yield "rules", line


def _need(need: Need) -> str:
    terms = (
        need.gpus and f"{need.gpus} free GPU{'s' * (need.gpus > 1)}",
        need.node_gpus and f"{need.node_gpus} in all",
        need.chip,
        need.driver and f"driver {need.driver}",
        need.arch,
        need.store and f"store {need.store}",
        need.require and f"where {need.require}",
    )
    wanted = ", ".join(term for term in terms if term)
    more = f" and {need.count - len(need.jobs)} more" if need.count > len(need.jobs) else ""
    return f"a node{f' ({wanted})' if wanted else ''} for {', '.join(need.jobs)}{more}"
