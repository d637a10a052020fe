"""The commands that the state calls for. Sending, resending and taking over are all this."""

from collections.abc import Hashable, Iterator
from typing import Any

from decamp.events.commands import (
    Activate,
    Command,
    Drill,
    Find,
    ListImages,
    Prepare,
    Probe,
    Prune,
    PutSpec,
    Release,
    Renew,
    Save,
    Stop,
    Verify,
)
from decamp.events.model import Image, MemberId
from decamp.events.reports import Heartbeat
from decamp.policy.core.nodes import liveness
from decamp.policy.core.scheduler import ports, replicas
from decamp.policy.core.state import Checkpoint, Job, Node, Run, Step, StoreTask, lease_records
from decamp.policy.core.state.fleet import Fleet

LIFETIME = 300.0
_ERRAND_PATIENCE = {
    "find": 10.0,
    "prune": 60.0,
    "verify": 300.0,
    "drill": 30.0,
    "note": 30.0,
    "recall": 30.0,
}
_SHORTEST_HOLD = 120.0
_SILENT_SLOWDOWN = 6


def send(fleet: Fleet, job: Job) -> None:
    """Send what the job is owed and has not been sent lately."""
    before = fleet.resend_at.pop(job.uid, {})
    after: dict[Hashable, float] = {}
    for key, name, rank in _to_members(job):
        node = fleet.nodes[name]
        if (at := before.get(key, 0.0)) <= fleet.now:
            fleet.out.commands.append(_member_command(fleet, job, node, key[0], rank))
            at = fleet.now + node.info.heartbeat * (_SILENT_SLOWDOWN if node.silent else 1)
        after[key] = at
    for serial, chore in job.chores.items():
        if (at := before.get(serial, 0.0)) <= fleet.now:
            at = fleet.now + _patience(fleet, job, chore)
            if not _run_errand(fleet, job, serial, chore):
                fleet.cut_off.setdefault(chore.store, {})[job.uid] = None
                continue
        after[serial] = at
    if after:
        fleet.resend_at[job.uid] = after
        fleet.wake(job, min(after.values()))


def resend(fleet: Fleet, node: Node) -> None:
    """The node may have missed something: do not wait for the timers."""
    for uid in fleet.index.jobs_at.get(node.name, ()):
        fleet.resend_at.pop(uid, None)
        fleet.owing[uid] = None


def reconcile(fleet: Fleet, node: Node, beat: Heartbeat) -> None:
    """Compare what a node runs with what it should. Stop the extra, and ask after the missing."""
    missing = {
        (job.uid, job.run.epoch, rank): member
        for job in fleet.jobs_at(node)
        if job.run
        for rank, member in enumerate(job.run.members)
        if member.node == node.name and not member.gone
    }
    leased = []
    for member_beat in beat.members:
        who, usage = member_beat.member, member_beat.usage
        job = fleet.jobs.get(who.job)
        if member := missing.pop((who.job, who.epoch, who.rank), None):
            # In a save the GPU's memory is counted as the host's, or twice.
            if job and job.run and job.run.step is Step.RUNNING:
                member.measure(usage)
            if job and (fleet.now >= job.hush_until if job.spec.lease else member_beat.renew):
                leased.append(who)
        elif (
            job is None
            or who.epoch > job.last_epoch
            or lease_records.is_found(job, who, beat.incarnation)
        ):
            ask_for_claim(fleet, node, who)
        elif job.awaits(who):
            if who.rank not in job.found:
                ask_for_claim(fleet, node, who)
        elif stray := next((each for each in job.strays if each.id == who), None):
            # If records were lost, the node may take our stop for a repeat of another command.
            stray.serial = job.next_serial()
            fleet.out.records["jobs", job.uid] = fleet.owing[job.uid] = None
        else:
            stop = Stop(member=who, serial=job.next_serial(), **address(fleet, node))
            fleet.out.commands.append(stop)
            fleet.out.records["jobs", job.uid] = None
    if leased:
        renewal = Renew(members=tuple(leased), uptime=beat.uptime, **address(fleet, node))
        fleet.out.commands.append(renewal)
    for uid, epoch, rank in missing:
        if (run := fleet.jobs[uid].run) and run.step is Step.RUNNING:
            who = MemberId(job=uid, epoch=epoch, rank=rank)
            fleet.out.commands.append(Probe(member=who, **address(fleet, node)))


def ask_for_claim(fleet: Fleet, node: Node, member: MemberId) -> None:
    """A member that is newer than our records is never stopped: it is they that are wrong."""
    if job := fleet.jobs.get(member.job):
        liveness.hush(fleet, job, liveness.all_heard_by(fleet, node))
    fleet.out.commands.append(Probe(member=member, details=True, **address(fleet, node)))


def base_of(job: Job, draft: Checkpoint, rank: int) -> Image | None:
    return next((each.images[rank] for each in job.checkpoints if each.number == draft.base), None)


def to_store(fleet: Fleet, store: str, needs: str | None = None) -> dict[str, Any] | None:
    """Address the nodes that reach a store in turn, so that one bad node cannot block an errand."""
    reaching = fleet.index.reaching[store]
    able = (it for it in reaching if needs is None or needs in fleet.nodes[it].info.features)
    if (name := next(able, None)) is None:
        return None
    reaching.move_to_end(name)
    return address(fleet, fleet.nodes[name]) | {"store": store}


def _patience(fleet: Fleet, job: Job, chore: StoreTask) -> float:
    patience = _ERRAND_PATIENCE[chore.kind]
    if chore.kind == "find" and job.live:
        # A manifest that has not come in the first minutes of a silence is less and less likely to.
        unheard = fleet.now - min(fleet.pulses[name].heard for name in job.live.nodes)
        return min(max(patience, unheard / 10), _ERRAND_PATIENCE["verify"])
    return patience


def _to_members(job: Job) -> Iterator[tuple[tuple[int, int, bool], str, int]]:
    """A key that changes when the command does, the node, and the rank."""
    for stray in job.strays:
        yield (stray.serial, stray.id.rank, False), stray.node, stray.id.rank
    if (run := job.run) and run.step is not Step.RUNNING:
        final = run.intent is not None and run.intent.leaves
        for rank, member in enumerate(run.members):
            if member.report is None:
                yield (run.serial, rank, final), member.node, rank


def _member_command(fleet: Fleet, job: Job, node: Node, serial: int, rank: int) -> Command:
    common = address(fleet, node) | {"serial": serial}
    run = job.run
    if run is None or run.serial != serial:
        return Stop(member=next(each.id for each in job.strays if each.serial == serial), **common)
    common["member"] = member = MemberId(job=job.uid, epoch=run.epoch, rank=rank)
    if run.step is Step.PREPARING:
        source = replicas.checkpoint(fleet, job.seed) if run.warm and job.seed else run.source
        image = source.images[rank] if source else None
        gpus, peers = run.members[rank].gpus, ports.peers(fleet, job, run)
        common["accept_files"] = job.comeback is not None and job.comeback.accept_files
        common["lease"] = lease_records.granted_to(job, member)
        common["ended_leases"] = lease_records.closed_names(job, rank)
        return Prepare(spec=job.spec, gpus=gpus, image=image, peers=peers, **common)
    if run.step is Step.ACTIVATING:
        return Activate(**common)
    if run.step is Step.SAVING and run.draft and run.intent:
        base, hold = base_of(job, run.draft, rank), _hold(job, run)
        return Save(
            method=run.draft.method, final=run.intent.leaves, base=base, hold=hold, **common
        )
    return Release(**common) if run.step is Step.RELEASING else Stop(**common)


def _hold(job: Job, run: Run) -> float | None:
    """Time for a gang's slowest member, and more after each save for which it was too little."""
    seconds = max(3 * run.estimate, _SHORTEST_HOLD) * 2.0 ** min(job.failed_saves, 4)
    return seconds if job.is_gang else None


def _run_errand(fleet: Fleet, job: Job, serial: int, chore: StoreTask) -> bool:
    if node := fleet.nodes.get(chore.node or ""):
        common = address(fleet, node) | {"store": chore.store}
    elif not (common := to_store(fleet, chore.store) or {}):
        return False
    common |= {"job": job.uid, "serial": serial}
    command: Command
    if chore.kind == "find":
        first, *second = chore.numbers
        command = Find(checkpoint=first, also=second[0] if second else None, **common)
    elif chore.kind == "note":
        command = PutSpec(spec=job.spec, **common)
    elif chore.kind == "recall":
        command = ListImages(**common)
    elif chore.kind == "prune":
        command = Prune(through=serial, keep=chore.numbers, leases=chore.leases, **common)
    else:
        wanted = [each for each in job.checkpoints if each.number in chore.numbers]
        common["images"] = tuple(image for each in wanted for image in each.images_of(chore.rank))
        command = Drill(spec=job.spec, **common) if chore.kind == "drill" else Verify(**common)
    fleet.out.commands.append(command)
    return True


def address(fleet: Fleet, node: Node) -> dict[str, Any]:
    expires = fleet.now + fleet.pulses[node.name].skew + LIFETIME
    return {"node": node.name, "incarnation": node.info.incarnation, "expires": expires}
