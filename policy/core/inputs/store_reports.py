"""What comes back from errands to the store."""

from decamp.events.reports import StoreReport
from decamp.policy.core.checkpoints import drills
from decamp.policy.core.nodes import liveness
from decamp.policy.core.outputs import outcomes, stats
from decamp.policy.core.recovery import rescan
from decamp.policy.core.runs import saves, transitions
from decamp.policy.core.state import Job, Step, StoreTask, Waiter
from decamp.policy.core.state.fleet import Fleet, Refused

_SETTLING = (Step.RELEASING, Step.STOPPING)


def look_behind_silence(fleet: Fleet, job: Job) -> None:
    """While a node is silent, watch for a final manifest: it proves that the run is over."""
    if job.doubt:
        return
    run, wanted = job.live, None
    if run and run.step not in _SETTLING and (silent := liveness.among(fleet, run)):
        may_end = run.offline_checkpoint is not None or (run.intent and run.intent.leaves)
        store = fleet.nodes[silent[0]].info.host.store
        wanted = StoreTask("find", store, transitions.unanswered(run)) if may_end else None
    finds = {serial: chore for serial, chore in job.chores.items() if chore.kind == "find"}
    if list(finds.values()) != ([wanted] if wanted else []):
        job.chores = {serial: each for serial, each in job.chores.items() if serial not in finds}
        if wanted:
            job.chores[job.next_serial()] = wanted
        fleet.touch(job)


def verify(fleet: Fleet, job: Job, ticket: str) -> None:
    if not job.checkpoints:
        raise Refused(f"{job.name} has no checkpoint to verify")
    store = job.checkpoints[-1].store
    if not fleet.index.reaching[store]:
        raise Refused(f"no node that reaches the store of {job.name} is in touch")
    numbers = tuple(each.number for each in job.checkpoints if each.store == store)
    job.chores[job.next_serial()] = StoreTask("verify", store, numbers)
    outcomes.open_on(fleet, [(job, Waiter(ticket, job.epoch, "verify"))])


def observe(fleet: Fleet, report: StoreReport) -> None:
    rescan.scanned(fleet, report)
    job = fleet.jobs.get(report.job)
    if job is None or (chore := job.chores.get(report.serial)) is None:
        return
    if chore.kind == "verify":
        _verified(fleet, job, chore, report)
    elif chore.kind == "drill":
        drills.observe(fleet, job, chore, report)
    elif report.failure or (chore.kind == "find" and not _found(fleet, job, chore, report)):
        return  # It stays owed.
    elif chore.kind == "recall":
        rescan.recalled(fleet, job, report, chore)
    job.leases = [each for each in job.leases if each.lease.name not in chore.leases]
    job.chores.pop(report.serial, None)
    if chore.kind == "prune" and job.live:  # Nothing waits on it, so it needs no second look.
        fleet.out.records["jobs", job.uid] = fleet.owing[job.uid] = None
    else:
        fleet.touch(job)


def _found(fleet: Fleet, job: Job, chore: StoreTask, report: StoreReport) -> bool:
    """Whether the search is over."""
    found = [each for each in report.found if each.checkpoint in chore.numbers]
    last = max(found, key=lambda each: each.final, default=None)
    images = tuple(each for each in found if last and each.checkpoint == last.checkpoint)
    run, final = job.live, transitions.is_final(job, images)
    if doubt := job.doubt:
        job.doubt, job.litter = None, doubt.store  # Sweeps have spared the numbers looked for.
        # Once a later run has begun, the job's history no longer passes through this save.
        usable = final or (images and not job.is_gang)
        if usable and run is None and job.safe <= doubt.progress:
            saves.commit(fleet, job, doubt, images, None)
        elif run is None:
            stats.end_race(fleet, job, won=False)
            saves.disappoint(fleet, job, "was not saved: the store holds no image of its last save")
        return True
    if run is None or run.step in _SETTLING or chore.numbers != transitions.unanswered(run):
        return True
    if not final:
        return False
    silent = ", ".join(liveness.among(fleet, run)) or run.node
    fleet.say(job, "found", f"{silent} is silent, but its final image is in the store")
    saves.finish(fleet, job, run, images, None)
    return True


def _verified(fleet: Fleet, job: Job, chore: StoreTask, report: StoreReport) -> None:
    faults = []
    for checkpoint in job.checkpoints:
        if checkpoint.number in chore.numbers and not report.failure:
            damage = report.damaged.get(checkpoint.number)
            checkpoint.fault = damage.message if damage else None
            if damage:
                faults.append(f"checkpoint {checkpoint.number} is damaged: {damage.message}")
    if report.failure:
        faults.append(f"could not be verified: {report.failure.message}")
    count = len(chore.numbers)
    message = "; ".join(faults) or f"{count} checkpoint{'s are' if count > 1 else ' is'} whole"
    fleet.say(job, "verified", message, cause="manual")
    outcomes.answer(fleet, job, not faults, message, lambda w: w.want == "verify" and not w.errand)
