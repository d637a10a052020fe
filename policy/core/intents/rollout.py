"""Keeps a driver rollout from stranding jobs, whose `criu` images open only on their own driver."""

from collections.abc import Collection

from decamp.events.api import Stranded
from decamp.events.reports import Failure
from decamp.policy.core.checkpoints import methods
from decamp.policy.core.nodes import conditions
from decamp.policy.core.scheduler import placement
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.intent import Intent
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.run import Run

_ONE_ROLLOUT = 24 * 3600.0
_POLL = 60.0


def why_held(fleet: Fleet, job: Job, run: Run, intent: Intent) -> str | None:
    """Say why a job that is bound to its driver is better left running where it is."""
    if not (intent.cause == "driver.upgrade" and intent.voluntary and intent.action == "migrate"):
        return None
    choice = methods.choose(fleet, job, run, intent)
    if not job.spec.gpus or isinstance(choice, Failure) or choice.method != "criu":
        return None
    driver = fleet.nodes[run.node_for(intent)].info.host.driver
    if job.moved_for_upgrade is not None and fleet.now < job.moved_for_upgrade + _ONE_ROLLOUT:
        fleet.wake(job, job.moved_for_upgrade + _ONE_ROLLOUT)
        return (
            f"it needs driver {driver} and has moved once for this rollout; "
            "upgrade this node last, or use `decamp move`"
        )
    if not placement.search(
        fleet, placement.request_for_running(fleet, job, run, intent, "criu")
    ).assignments:
        fleet.wake(job, fleet.now + _POLL)
        return f"it needs driver {driver}, and no other node that has it can take the job"
    return None


def stranded(fleet: Fleet, upgraded: Collection[str], version: str | None) -> list[Stranded]:
    """List what could not be restored if these nodes, and those already told, were upgraded."""
    survivors = {
        node.info.host.driver
        for node in fleet.nodes.values()
        if node.name not in upgraded and not _leaving_its_driver(fleet, node)
    } | {version}
    found = []
    for job in fleet.jobs.values():
        drivers = {
            fleet.nodes[name].info.host.driver: name
            for name in (job.live.present if job.live and job.spec.gpus else ())
        }
        for driver, name in drivers.items():
            if driver and driver not in survivors and not job.saves_itself:
                message = f"runs on {name}, cannot save itself, and needs driver {driver}"
                found.append(
                    Stranded(job=job.name, checkpoint=None, driver=driver, message=message)
                )
        for checkpoint in job.good_checkpoints:
            if checkpoint.method == "criu" and (checkpoint.pinned or not job.ended):
                origins = [image.origin for image in checkpoint.images if image.origin.gpus]
                found += [
                    Stranded(
                        job=job.name,
                        checkpoint=checkpoint.number,
                        driver=driver,
                        message=f"{checkpoint} opens only on driver {driver}",
                    )
                    for driver in dict.fromkeys(origin.host.driver for origin in origins)
                    if driver and driver not in survivors
                ]
    return found


def _leaving_its_driver(fleet: Fleet, node: Node) -> bool:
    return node.lost_at is not None or any(
        each.kind == "driver.upgrade"
        or (each.kind == "spot.reclaim" and conditions.in_force(fleet, each))
        for each in node.conditions.values()
    )
