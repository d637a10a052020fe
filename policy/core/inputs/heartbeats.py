"""Takes in a node's heartbeat, and compares what the node runs with what it should."""

from decamp.events.commands import Probe, Renew, Reregister, Stop
from decamp.events.model import MemberId
from decamp.events.reports import Heartbeat
from decamp.events.unsupported import refusal_for
from decamp.policy.core.inputs import membership, pods
from decamp.policy.core.intents import offline_saves
from decamp.policy.core.nodes import shared_gpus
from decamp.policy.core.outputs import commands
from decamp.policy.core.recovery import adoption
from decamp.policy.core.runs import resumption
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.fleet import Fleet
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.node import Node
from decamp.policy.core.state.observations import NodeLiveness
from decamp.policy.core.state.run import Member, Run, Running

_NOTICEABLE_BYTES = 256 * 2**20


def observe(fleet: Fleet, beat: Heartbeat) -> None:
    node = fleet.nodes.get(beat.node)
    if node is None or node.info.incarnation != beat.incarnation:
        if node:
            fleet.liveness[node.name].other = beat.incarnation
        if node is None or beat.incarnation not in node.past_incarnations or node.absent:
            fleet.out.commands.append(Reregister(node=beat.node))
        return
    membership.hear(fleet, node)
    observed = fleet.liveness[node.name]
    observed.skew = max(beat.at - fleet.now, 0.0)
    _note_refusals(fleet, observed, beat)
    was, observed.gpu_free = observed.gpu_free, dict(beat.gpu_free)
    if any(free - was.get(gpu, free) > _NOTICEABLE_BYTES for gpu, free in beat.gpu_free.items()):
        fleet.offer(node.name)
    _reconcile_members(fleet, node, beat)
    pods.observe_heartbeat(fleet, beat)
    offline_saves.on_heartbeat(fleet, node)
    observed.listeners = {each.job: each for each in beat.listeners}
    for listener in beat.listeners:
        resumption.by_client(fleet, node, listener)
    if beat.listeners or node.name in fleet.index.listening:
        observed.listeners_sent = fleet.due.listeners[node.name] = None


def _note_refusals(fleet: Fleet, observed: NodeLiveness, beat: Heartbeat) -> None:
    before, observed.refusals, observed.warnings = observed.refusals, {}, {}
    for member_beat in beat.members:
        who, usage = member_beat.member, member_beat.usage
        if not (before or usage.refusals or usage.refusal_codes or usage.warnings):
            continue
        key, job = (who.job, who.epoch), fleet.jobs.get(who.job)
        if not (job and (run := job.run) and run.epoch == who.epoch):
            continue
        refusals = usage.refusals or tuple(map(refusal_for, usage.refusal_codes))
        if not isinstance(run.phase, Running):  # A save or a restore changes what processes hold.
            refusals = before.get(key, ())
        if refusals:
            observed.refusals[key] = refusals
        if usage.warnings:
            observed.warnings[key] = usage.warnings
        if bool(refusals) != (key in before):
            fleet.due.jobs[job.uid] = fleet.due.offline_saves[beat.node] = None
        if key in before and not refusals:  # A rescue that it held up goes on at once.
            run.lasting_failures.pop("criu", None)
            job.failed_saves, job.retry_at = 0, 0.0
            fleet.update(job)


def _note_adapter(fleet: Fleet, job: Job, run: Run, member: Member, adapter: str) -> None:
    """Note that a training has begun or ended. A save that had no method is tried again at once."""
    member.adapter = adapter
    if run.adapter:
        run.lasting_failures.pop("application", None)
        job.failed_saves, job.retry_at = 0, 0.0
    fleet.due.offline_saves.update(dict.fromkeys(run.nodes))
    fleet.update(job)


def _reconcile_members(fleet: Fleet, node: Node, beat: Heartbeat) -> None:
    """Renew the leases of the members that belong, stop the others, and probe the missing."""
    missing = {
        (job.uid, run.epoch, rank): member
        for job in fleet.jobs_at(node)
        if (run := job.run)
        for rank, member in enumerate(run.members)
        if member.node == node.name and not member.gone
    }
    leased = []
    for member_beat in beat.members:
        who, usage = member_beat.member, member_beat.usage
        job = fleet.jobs.get(who.job)
        if member := missing.pop((who.job, who.epoch, who.rank), None):
            member.idle_time = usage.idle_time  # A client may come during a save.
            # In a save the GPU's memory is counted as the host's, or twice.
            if job and (run := job.run) and isinstance(run.phase, Running):
                fleet.measure(member, usage)
                if usage.adapter != member.adapter:
                    _note_adapter(fleet, job, run, member, usage.adapter)
            if job and (
                fleet.now >= job.start_blocked_until if job.spec.lease else member_beat.renew
            ):
                leased.append(who)
        elif (
            job is None
            or who.epoch > job.last_epoch
            or lease_records.is_found(job, who, beat.incarnation)
        ):
            adoption.ask_for_details(fleet, node, who)
        elif job.awaits(who):
            if who.rank not in job.discovered:
                adoption.ask_for_details(fleet, node, who)
        elif old := next((each for each in job.terminating if each.id == who), None):
            # If records were lost, the node may take our stop for a repeat of another command.
            old.serial = job.next_serial()
            fleet.journal("jobs", job.uid)
            fleet.due.commands[job.uid] = None
        elif not shared_gpus.hold_until_stopped(fleet, job, node, who):
            stop = Stop(member=who, serial=job.next_serial(), **commands.address(fleet, node))
            fleet.out.commands.append(stop)
            fleet.journal("jobs", job.uid)
    if leased:
        renewal = Renew(members=tuple(leased), uptime=beat.uptime, **commands.address(fleet, node))
        fleet.out.commands.append(renewal)
    for uid, epoch, rank in missing:
        if (run := fleet.jobs[uid].run) and isinstance(run.phase, Running):
            who = MemberId(job=uid, epoch=epoch, rank=rank)
            fleet.out.commands.append(Probe(member=who, **commands.address(fleet, node)))
