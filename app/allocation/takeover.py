"""Decides whether a new allocation resumes the job that the previous one left, or starts over."""

import logging

from decamp.allocation.ending import Ending
from decamp.allocation.engine import Engine
from decamp.allocation.exec_options import STORE, SUBMISSION, ExecOptions
from decamp.errors import DecampError
from decamp.events.api import JobRequest, JobStatus, Request, Submit
from decamp.events.bus import new_ticket
from decamp.events.model import JobState
from decamp.events.notices import Notice
from decamp.executors.agent.allocation import TERMINATED

log = logging.getLogger(__name__)


async def take_over(
    options: ExecOptions, engine: Engine, store: str, finished: str | None, submitted: float | None
) -> tuple[str, Request | None] | Ending:
    """Return the UID of the job to run and the request that starts it. The caller holds the lock.

    `finished` is the UID on the completion marker. The engine may not know that this job ended.
    """
    job = await engine.job()
    older = job is not None and submitted is not None and job.since.timestamp() < submitted
    if job and job.state not in (JobState.SUCCEEDED, JobState.CANCELLED) and not job.dismissed:
        if job.labels.get(STORE) != store:
            raise DecampError(
                f"a job named {options.name!r} is {job.state}, and `decamp exec` does not keep it "
                "in this store; choose another --name, or use `decamp cancel`"
            )
        if older and (not options.named or job.labels.get(SUBMISSION) == options.submission):
            raise DecampError(
                f"an earlier job with the same Slurm id has left {options.name} unfinished; submit "
                f"this one again, with --name {options.name} if it is to go on with that"
            )
        for node in job.nodes or ([job.node] if job.node and not job.state.ended else []):
            await engine.tell(node_lost_notice(node))
        done = job.uid == finished
        objection = "its last run has finished" if done else options.objection(job)
        if objection is None:
            return job.uid, _resumption(job, options.accept_files)
        log.info("%s starts from the beginning: %s", options.name, objection)
        await engine.ask(JobRequest(ticket=new_ticket(), verb="cancel", job=job.uid))
    elif (
        job and not older and job.uid != finished and options.marks().items() <= job.labels.items()
    ):
        # It ended while its scheduler had it queued, or before its marker could be written.
        code = 0 if job.state is JobState.SUCCEEDED else TERMINATED
        return Ending(
            code, f"{options.name} has ended ({job.state}); a new submission runs it again"
        )
    else:
        why = f"its last run has {'finished' if finished else 'ended'}"
        known = finished or job
        log.info("%s starts from the beginning: %s", options.name, why if known else "it is new")
    labels = options.spec.labels | options.marks() | {STORE: store}
    spec = options.submitted_spec.model_copy(update={"node": options.node, "labels": labels})
    submission = Submit(ticket=new_ticket(), spec=spec)
    return submission.ticket, submission


def node_lost_notice(node: str) -> Notice:
    return Notice(kind="node.lost", node=node, reason="its allocation is over")


def _resumption(job: JobStatus, accept_files: bool) -> Request | None:
    """Build a resume request if needed. A waiting job would lose its rule's restore settings."""
    if job.state not in (JobState.SUSPENDED, JobState.FAILED) and not accept_files:
        return None
    cold = job.last_checkpoint is None and job.state is JobState.FAILED
    return JobRequest(
        ticket=new_ticket(), verb="resume", job=job.uid, cold=cold, accept_files=accept_files
    )
