"""Bounds on what others can make the engine hold. None of them can keep a rescue out."""

from decamp.events.limits import oversized_spec
from decamp.events.model import JobSpec
from decamp.events.notices import Notice
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.node import Condition, Node

MAX_UNFINISHED_JOBS = 100_000
MAX_CONDITIONS = 64
"""The most distinct custom notices, and the most distinct Xids of a kind, on one node."""


def check_submission(fleet: Fleet, spec: JobSpec) -> None:
    if cause := oversized_spec(spec):
        raise Refused(cause)
    jobs, most = fleet.jobs.values(), MAX_UNFINISHED_JOBS
    if len(jobs) >= most and sum(not job.ended for job in jobs) >= most:
        raise Refused(
            f"the fleet has {most} unfinished jobs, which is the limit; wait, or cancel some"
        )


def check_notice(node: Node, notice: Notice) -> None:
    if (sort := _sort(notice)) is None:
        return
    present = {(it.kind, it.xid) for it in node.conditions.values() if _sort(it) == sort}
    if len(present) >= MAX_CONDITIONS and (notice.kind, notice.xid or 0) not in present:
        raise Refused(
            f"{MAX_CONDITIONS} different {sort} already stand on {node.name}, which is the limit; "
            "withdraw some with notice.cancel"
        )


def _sort(each: Notice | Condition) -> str | None:
    if each.kind.startswith("custom."):
        return "custom notices"
    return f"Xids of {each.kind}" if each.xid else None
