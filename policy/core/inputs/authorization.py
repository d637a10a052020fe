"""Checks what a node, or an operator who is bound to a Unix user, may ask for.

The NATS server establishes who sent a message, but cannot read what the message is about.
"""

from urllib.parse import unquote

from decamp.events.api import JobRequest, Pin, Request, Submit
from decamp.events.model import JobSpec, JobState, Owner
from decamp.events.subjects import token
from decamp.policy.core.inputs import notices
from decamp.policy.core.inputs.messages import Noticed
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.job import Job


def check_notice(fleet: Fleet, noticed: Noticed) -> None:
    if not (noticed.from_node or unquote(noticed.sender) in fleet.nodes):
        return
    job, node = notices.target(fleet, noticed.notice)
    own = node is not None and token(node.name) == noticed.sender
    if not own or (node and job and job.uid not in fleet.index.jobs_at.get(node.name, ())):
        raise Refused(
            f"{noticed.sender} is a node, which may tell only of itself and the jobs on it; "
            "send this under a sender's name"
        )


def check_request(fleet: Fleet, request: Request, owner: Owner) -> None:
    match request:
        case Submit(spec=spec):
            _check_submission(fleet, spec, owner)
        case JobRequest(job=name) | Pin(job=name):
            check_owner(fleet.find_job(name), owner)
        case _:
            raise Refused(
                f"these credentials act only on user {owner.uid}'s jobs; ask an administrator"
            )


def check_owner(job: Job, owner: Owner) -> None:
    if job.spec.owner.uid != owner.uid:
        raise Refused(
            f"{job.name} belongs to user {job.spec.owner.uid}, and these credentials act "
            f"only for user {owner.uid}; ask its owner or an administrator"
        )


def _check_submission(fleet: Fleet, spec: JobSpec, owner: Owner) -> None:
    if spec.owner.uid != owner.uid:
        raise Refused(
            f"these credentials run jobs only as user {owner.uid}, not as user {spec.owner.uid}; "
            "submit as that user, or use your own credentials"
        )
    if foreign := {spec.owner.gid, *spec.owner.groups} - {owner.gid, *owner.groups}:
        raise Refused(
            f"these credentials do not include group {min(foreign)}; if user {owner.uid} has "
            "joined it, have `decamp access add` run again for them"
        )
    namesake = fleet.jobs.get(fleet.index.named.get(spec.name, ""))
    if namesake and namesake.state is JobState.FAILED and namesake.spec.owner.uid != owner.uid:
        raise Refused(
            f"user {namesake.spec.owner.uid} may still resume the failed job named {spec.name!r}; "
            "choose another name"
        )
