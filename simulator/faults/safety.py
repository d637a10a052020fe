"""Checks the safety invariants after every step, against the simulated world's true state."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

from decamp.events.api import Decision
from decamp.events.commands import Activate, Command, OfflineSaves, Prepare, Save, Stop
from decamp.events.model import Image, MemberId
from decamp.events.reports import Failure, Phase
from decamp.policy.core import Output
from decamp.policy.core.state import invariants
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.job import Discovered, Job
from decamp.simulator.faults.critical import CriticalChecker, doubled_copies
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.faults.durability import DurabilityChecker
from decamp.simulator.faults.exemptions import Exemption, Exemptions
from decamp.simulator.faults.resources import ResourceChecker
from decamp.simulator.world import World
from decamp.simulator.world.member import Copy

NO_RESTORE = "does_not_open"
"""The code of a drill that fails through its node's fault."""


class Violation(Exception):
    """A safety or liveness guarantee was violated."""


class SafetyChecker:
    """Checks the world, and the part of the engine's output that reached the journal."""

    def __init__(self, world: World) -> None:
        self.answered: set[str] = set()
        self.obeyed: Counter[str] = Counter()
        """How many job requests the engine has accepted for each job name."""
        self.excused: set[tuple[str, int]] = set()
        """Saves by members that were fenced or declared lost, which may stay in the store."""
        self.exemptions = Exemptions()
        self.critical = CriticalChecker(world, self.exemptions)
        self.data_loss = DataLoss(world, self.exemptions)
        self.durability = DurabilityChecker(world, self.data_loss)
        self._resources = ResourceChecker(world, self.exemptions)
        self._world = world
        self._sent_to: dict[MemberId, str] = {}
        self._written_off: set[MemberId] = set()
        """The members that were fenced or declared lost, and may still be running."""
        self._condemned: set[MemberId] = set()
        self._lost_a_node: set[MemberId] = set()
        """The members of runs for which the decision log records a lost node."""
        self._may_start_cold: set[str] = set()
        self._has_run: set[str] = set()
        self._saved_by: dict[tuple[str, int], set[MemberId]] = {}
        self._newest_good: dict[str, int] = {}
        self._last_restored: dict[str, int] = {}
        self._unordered: set[tuple[str, int]] = set()
        """The checkpoints that were written by an offline save, without a command."""
        self._over: dict[tuple[str, int], int] = {}
        """The final checkpoints of gangs that have become whole, by job and epoch."""
        self._found: set[str] = set()
        """The jobs that a rescan has found, and that are not yet adopted."""
        self._failed_drills: set[tuple[str, str]] = set()
        """The jobs and nodes whose last drill since the job's last save began did not restore."""
        world.context.committed = self._committed

    def lose_records(self, before: dict[str, Job], jobs: set[str], *, rolled_back: bool) -> None:
        self.data_loss.forget(jobs, rolled_back=rolled_back)
        self._resources.lose_records(jobs)
        for uid in sorted(jobs):
            self._last_restored.pop(uid, None)
            newest, job = self._newest_good.pop(uid, None), before.get(uid)
            if newest and job and not (job.state.ended or job.is_gang):
                self.durability.numbers.setdefault(uid, newest)
            running = [copy.id for copy in self._world.copies(uid) if _begun(copy)]
            self._condemned.update(each for each in self._members(uid) if each not in running)

    def check_turn(self, output: Output) -> None:
        self.answered.update(outcome.ticket for outcome in output.outcomes)
        demand(self.critical.check_turn(output))
        for decision in output.decisions:
            self._learn(decision)
            demand(self._checked_move(decision))
            demand(self.durability.check_decision(decision))
            demand(self._blame(decision))
        for command in output.commands:
            self.data_loss.note(command)
            demand(self._judge(command))
        for member in self.data_loss.set_right(output):
            self._start_afresh(member)
        if output.records:
            fleet = self._world.core.fleet
            for job in fleet.jobs.values():
                if job.uid not in self.data_loss.misled:
                    demand(self._checkpoints(job))
            demand(self.durability.check_store())
            demand(self._resources.check_records(self.data_loss.misled))
            if fleet.now:  # A new leader has no queues until its first turn.
                demand(invariants.violations(fleet))

    def check_world(self) -> None:
        demand(self.critical.check_world())
        demand(self._one_copy())
        demand(self._resources.check_world(self._is_uncounted))
        demand(self.durability.check_store())
        for job in self._world.core.fleet.jobs.values():
            if job.uid not in self.data_loss.misled:
                demand(self._images(job))

    def is_unknown(self, copy: Copy) -> bool:
        """Whether neither the journal nor any executor has a record of this copy."""
        unattended = any(copy in it.live for it in self._world.displaced)
        return unattended and copy.id.job in self.data_loss.forgotten

    def _committed(self, copy: Copy, image: Image) -> None:
        uid, number, fleet = image.job, image.checkpoint, self._world.core.fleet
        age = (copy.id.epoch, copy.imaged_at)
        self.durability.ages[uid, number] = max(age, self.durability.ages.get((uid, number), age))
        self._saved_by.setdefault((uid, number), set()).add(copy.id)
        members, gang = self._world.context.accounts[uid].spec.members, self._gang(copy.id)
        durable = (each.image for each in self._world.store.durable(uid, number) if each.image)
        final = sum(each.final and each.origin.epoch == copy.id.epoch for each in durable)
        if final == members > 1:
            self._over[uid, copy.id.epoch] = number
        offline = copy.offline_number == number
        if not self._written_off.isdisjoint(gang):
            self.excused.update([(uid, number)] if copy.offline_save or offline else ())
        elif self._condemned.isdisjoint(gang):
            unheard_of = uid not in fleet.jobs or isinstance(fleet.jobs[uid].phase, Discovered)
            if final == members or (unheard_of and members == 1):
                self.durability.numbers[uid] = number
        if offline:
            self._unordered.add((uid, number))

    def _members(self, uid: str | None) -> list[MemberId]:
        return [member for member in self._sent_to if member.job == uid]

    def _gang(self, member: MemberId) -> list[MemberId]:
        """List all the members of this member's run."""
        count = self._world.context.accounts[member.job].spec.members
        return [member.model_copy(update={"rank": rank}) for rank in range(count)]

    def _take_for_the_one(self, member: MemberId) -> None:
        """Treat this member's run as the job's current one, and all other runs as given up."""
        self._written_off.update(self._members(member.job))
        for each in self._gang(member):
            self._written_off.discard(each)
            if each in self._sent_to:
                self._sent_to[each] = self._sent_to.pop(each)

    def _start_afresh(self, member: MemberId) -> None:
        self._take_for_the_one(member)
        self._newest_good.pop(member.job, None)
        self._last_restored.pop(member.job, None)
        ages = self.durability.ages.items()
        self.durability.ages = {key: age for key, age in ages if key[0] != member.job}
        self._saved_by = {key: by for key, by in self._saved_by.items() if key[0] != member.job}

    def _adopted(self, uid: str) -> None:
        member = MemberId(job=uid, epoch=self._world.core.fleet.jobs[uid].epoch)
        if member.epoch != self._members(uid)[-1].epoch or self._written_off & set(
            self._gang(member)
        ):
            self.data_loss.mislead(uid)  # The record that it was given up is lost.
        self._found.discard(uid)
        self._take_for_the_one(member)

    def _learn(self, decision: Decision) -> None:
        event, uid = decision.event, decision.uid
        if event == "lost":
            sent = self._sent_to.items()
            self._written_off.update(member for member, node in sent if node == decision.node)
            copies = (copy for each in self._world.context.copies.values() for copy in each)
            self._excuse({copy.id for copy in copies if copy.node.name == decision.node})
        elif event in ("fenced", "stop"):
            for member in self._gang(self._members(uid)[-1]):
                fenced = event == "fenced" and self._sent_to.get(member) == decision.node
                (self._written_off if fenced else self._condemned).add(member)
                self._excuse({member} if fenced else set())
            save = (uid or "", self.durability.numbers.get(uid or "", 0))
            if event == "stop" and save not in self._unordered:  # The save is called off.
                self.durability.numbers.pop(save[0], None)
        elif event == "notice" and decision.cause == "node.lost":
            for latest in self._members(uid)[-1:]:
                self._lost_a_node.update(self._gang(latest))
        elif event == "adopted" and uid:
            self._adopted(uid)
        elif event == "found" and decision.cause == "manual" and uid:
            self._found.add(uid)
        elif event == "cold_start" and uid:
            self._may_start_cold.add(uid)
        elif event == "running" and uid:
            self._has_run.add(uid)
            self._may_start_cold.discard(uid)
        elif event == "asked" and decision.job:
            self.obeyed[decision.job] += 1
            self._written_off.update(self._members(uid) if uid in self._found else ())
            self._found.discard(uid or "")

    def _excuse(self, members: set[MemberId]) -> None:
        self.excused.update(save for save, by in self._saved_by.items() if by & members)

    def _judge(self, command: Command) -> Iterator[str]:
        match command:
            case Prepare(member=member) | Stop(member=member) if (
                member.job in self.data_loss.misled
            ):
                self._sent_to.setdefault(member, command.node)
            case Prepare(member=member):
                self._sent_to.pop(member, None)
                self._sent_to[member] = command.node
                cold = command.image is None and member.job in self._has_run
                if cold and member.job not in self._may_start_cold:
                    yield f"{command.spec.name} starts from the beginning, and nobody is told"
            case Activate(member=member):
                self._sent_to[member] = command.node
            case Save(member=member):
                self._saved_by.setdefault((member.job, command.serial), set()).add(member)
            case OfflineSaves(saves=saves):
                for save in saves:
                    writers = self._gang(save.member)
                    self._saved_by[save.member.job, save.checkpoint] = set(writers)
            case Stop(member=member) if member not in self._written_off | self._condemned:
                for copy in self._world.copies(member.job):
                    if copy.id == member and _begun(copy) and not self._cannot_go_on(copy):
                        yield f"{member} is running, and is stopped with no reason on record"

    def _checked_move(self, decision: Decision) -> Iterator[str]:
        uid = decision.uid or ""
        if decision.event == "drilled" and decision.cause == "node.drain":
            if decision.code == NO_RESTORE:
                self._failed_drills.add((uid, decision.node or ""))
        elif decision.event == "drilled":  # Another drill may have shown otherwise.
            self._failed_drills = {each for each in self._failed_drills if each[0] != uid}
        elif decision.event == "save":
            job = self._world.core.fleet.jobs[uid]
            intent = job.run and job.run.intent
            if intent and intent.leaves and intent.cause == "node.drain" and not intent.deadline:
                for target in job.reservation:
                    if (uid, target.node) in self._failed_drills:
                        yield f"{job.name} goes to {target.node}, where its drill has just failed"
            self._failed_drills = {each for each in self._failed_drills if each[0] != uid}

    def _cannot_go_on(self, copy: Copy) -> bool:
        """Whether the copy's gang has made a final save, or has lost a member."""
        gang = self._world.context.gangs.get((copy.id.job, copy.id.epoch))
        return gang is not None and (
            bool(gang.cause or self._written_off.intersection(self._gang(copy.id)))
            or all(each.left_saved for each in gang.ranks.values())
            or (copy.id in self._lost_a_node and any(map(self._outlived, gang.ranks.values())))
        )

    def _outlived(self, copy: Copy) -> bool:
        """Whether the copy's machine has rebooted or gone, so that its exit may be unreported."""
        machine = self._world.machines.get(copy.node.name)
        return machine is None or machine.info.incarnation != copy.node.incarnation

    def _blame(self, decision: Decision) -> Iterator[str]:
        job = self._world.core.fleet.jobs.get(decision.uid or "")
        own_fault = (decision.event, decision.code) == ("ended", "exited")
        if own_fault and job and job.uid not in self.data_loss.forgotten:
            gang = self._world.context.gangs.get((job.uid, job.epoch))
            if gang and gang.cause != "exited":
                yield f"{job.name} is blamed for an exit that followed from this: {gang.cause}"

    def _one_copy(self) -> Iterator[str]:
        holders: dict[str, Copy] = {}
        for uid, copies in self._world.context.copies.items():
            counted = [copy for copy in copies if copy.id not in self._written_off]
            begun = [each for each in counted if _begun(each) and not each.left_saved]
            if uid not in self.data_loss.misled and (live := doubled_copies(begun)):
                yield f"one job has several live copies: {live}"
            for copy in copies:
                if copy.computing and (number := self._over.get((uid, copy.id.epoch))):
                    yield f"{copy.id} runs on after its gang's final checkpoint {number}"
                for uuid in copy.gpus:
                    if (other := holders.setdefault(uuid, copy)).id.job == uid:
                        continue
                    if self._is_given_up(other) or self._is_given_up(copy):
                        self.exemptions.grant(Exemption.SHARED_GPU, uid)
                        holders[uuid] = copy if self._is_given_up(other) else other
                    else:
                        yield f"{uuid} is used by both {other.id} and {copy.id}"

    def _is_given_up(self, copy: Copy) -> bool:
        unknown = copy.id.job in self.data_loss.misled or self.is_unknown(copy)
        return unknown or copy.id in self._written_off or self._is_abandoned(copy)

    def _is_uncounted(self, copy: Copy) -> bool:
        """Whether it was given up. An abandoned start stays for a while once its node is back."""
        job = self._world.core.fleet.jobs.get(copy.id.job)
        recorded = job and any(place.node == copy.node.name for place in job.assignments)
        return self._is_given_up(copy) or not (recorded or _begun(copy))

    def _is_abandoned(self, copy: Copy) -> bool:
        """Whether the copy never ran, and its start was given up while its node was unreachable."""
        fleet = self._world.core.fleet
        job, node = fleet.jobs.get(copy.id.job), fleet.nodes.get(copy.node.name)
        given_up = not (job and job.run and job.run.epoch == copy.id.epoch)
        unheard = node and (node.silent or node.info.incarnation != copy.node.incarnation)
        return bool(unheard) and given_up and not _begun(copy)

    def _checkpoints(self, job: Job) -> Iterator[str]:
        was = self._newest_good.get(job.uid, 0)
        good = [each.serial for each in job.checkpoints if not each.fault]
        newest = good[-1] if good else 0
        self._newest_good[job.uid] = newest
        kept = {each.serial: each for each in job.checkpoints}
        age = partial(self.durability.age, job.uid)
        if age(newest) < age(was) and was not in kept and not job.state.ended:
            yield f"{job.name} has lost its newest good checkpoint, number {was}"
        if any(age(number) > age(newest) for number in good):
            yield f"checkpoint {newest} of {job.name} is taken for its newest, and is not"
        if (run := job.run) and run.source and run.started is not None:
            self._last_restored[job.uid] = run.source.serial
        elif job.restored and job.restored == self._world.context.accounts[job.uid].revived:
            self._last_restored[job.uid] = job.restored  # That run began and ended in one turn.
        if (restored := self._last_restored.get(job.uid)) and restored not in kept:
            stored = self._world.store.durable(job.uid, restored)
            if stored and not (any(each.damaged for each in stored) or job.state.ended):
                yield f"{job.name} has lost the checkpoint that last restored, number {restored}"
        recalled = any(each.node == "" for each in job.checkpoints if each.serial == newest)
        fresh = age(newest) > age(was) and not recalled
        if fresh and (writers := self._saved_by.get((job.uid, newest))):
            source = max(writers, key=lambda each: (each.epoch, each.rank))
            for copy in self._world.copies(job.uid):
                if (
                    copy.id.epoch > source.epoch
                    and _begun(copy)
                    and copy.id not in self._written_off
                ):
                    yield f"{source} has committed a checkpoint, although {copy.id} replaced it"
        yield from self._images(job)

    def _images(self, job: Job) -> Iterator[str]:
        store = self._world.store
        held = store.images.get(job.uid, {})
        for checkpoint in job.checkpoints:
            what = f"checkpoint {checkpoint.serial} of {job.name}"
            if checkpoint.serial not in held:
                if not self.data_loss.doomed(job.uid, checkpoint.serial):
                    yield f"{what} is on record, but was deleted from the store"
            elif checkpoint.fault:
                if not any(isinstance(store.read(each), Failure) for each in checkpoint.images):
                    yield f"{what} is whole, but is taken for damaged"
            elif self._is_torn(job, checkpoint):
                yield f"{what} does not show all its members at one instant"

    def _is_torn(self, job: Job, checkpoint: Checkpoint) -> bool:
        """Whether a gang's images are inconsistent. Those found by a listing are not checked."""
        if not (job.is_gang and checkpoint.node) or self.data_loss.doomed(
            job.uid, checkpoint.serial
        ):
            return False
        return not self._world.store.is_one_instant(job.uid, checkpoint.serial, job.spec.members)


def _begun(copy: Copy) -> bool:
    """Whether the copy has started running, even if a save or its lease now pauses it."""
    return copy.phase in (Phase.RUNNING, Phase.SAVING, Phase.HELD)


def demand(faults: Iterator[str]) -> None:
    for fault in faults:
        raise Violation(fault)
