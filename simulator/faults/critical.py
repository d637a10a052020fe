"""Checks for the three worst failures: a job that runs twice, discarded work, a false success.

These checks apply even after the journal is lost.
"""

from collections import defaultdict
from collections.abc import Iterator

from decamp.events.api import Decision
from decamp.events.commands import Activate, Prepare
from decamp.events.model import JobState, MemberId
from decamp.policy.core import Output
from decamp.policy.core.state.job import Job
from decamp.rules import RuleSet
from decamp.simulator.faults.exemptions import Exemption, Exemptions
from decamp.simulator.world import World
from decamp.simulator.world.member import Copy

_SHUTDOWN_EARLY_BY, _SHUTDOWN_LATE_BY = 120.0, 600.0


class CriticalChecker:
    def __init__(self, world: World, exemptions: Exemptions) -> None:
        self._world, self._exemptions = world, exemptions
        self._declared_lost: set[MemberId] = set()
        self._lost: set[MemberId] = set()
        """The members declared lost that could not see their revoked lease before a new run."""
        self._committed: defaultdict[str, set[int]] = defaultdict(set)
        self._cold_by_hand: set[str] = set()
        self._cold_rules: set[str] = set()
        self._may_start_cold: set[str] = set()
        self._unasked: set[MemberId] = set()
        """The members that were prepared without an image, although no cold start was allowed."""
        self._rules: RuleSet | None = None
        self._succeeded: set[tuple[str, int]] = set()

    def resume_cold(self, name: str) -> None:
        self._cold_by_hand.add(name)

    def check_turn(self, output: Output) -> Iterator[str]:
        fleet = self._world.core.fleet
        if fleet.rules is not self._rules:  # Decisions made under earlier rules stay valid.
            self._rules = fleet.rules
            self._cold_rules |= _cold_rules(fleet.rules)
        for decision in output.decisions:
            self._learn(decision)
        for command in output.commands:
            if isinstance(command, Prepare):
                cold = command.image is None and command.member.job not in self._may_start_cold
                (self._unasked.add if cold else self._unasked.discard)(command.member)
            elif isinstance(command, Activate) and command.member in self._unasked:
                self._unasked.remove(command.member)
                yield from self._cold_start(command.member.job)
        for table, name in output.records:
            if table == "jobs" and (job := fleet.jobs.get(name)):
                self._committed[name].update(each.serial for each in job.checkpoints)
                yield from self._success(job)

    def check_world(self) -> Iterator[str]:
        for uid, copies in self._world.context.copies.items():
            for copy in (each for each in copies if each.id in self._declared_lost):
                if not self._world.store.answers(copy.node.incarnation):
                    self._lost.add(copy.id)
            if len(copies) > 1 and doubled_copies(
                computing := [it for it in copies if it.computing]
            ):
                counted = [it for it in computing if it.keeper.strict or it.id not in self._lost]
                if names := doubled_copies(counted):
                    yield f"one job computes in several places: {names}"
                self._exemptions.grant(Exemption.FALSE_LOSS, uid)

    def _learn(self, decision: Decision) -> None:
        uid = decision.uid or ""
        if (decision.event, decision.cause) == ("lease", "node.lost"):
            there = {it.id for it in self._world.copies(uid) if it.node.name == decision.node}
            self._declared_lost |= there
            records = self._world.core.fleet.jobs[uid].leases
            awaited = {each.lease.member for each in records if each.is_open}
            self._lost |= there - awaited  # A `node.lost` notice was believed at once.
        elif decision.event == "placed":
            by_hand = decision.cause == "manual" and decision.job in self._cold_by_hand
            asked = by_hand or decision.rule in self._cold_rules
            (self._may_start_cold.add if asked else self._may_start_cold.discard)(uid)

    def _cold_start(self, uid: str) -> Iterator[str]:
        spec = self._world.context.accounts[uid].spec
        for number in sorted(self._committed[uid]):
            images = self._world.store.durable(uid, number)
            if len(images) == spec.members and not any(each.damaged for each in images):
                yield f"{spec.name} starts from zero unasked, and has checkpoint {number}"

    def _success(self, job: Job) -> Iterator[str]:
        if job.state is not JobState.SUCCEEDED or (job.uid, job.epoch) in self._succeeded:
            return
        self._succeeded.add((job.uid, job.epoch))
        account = self._world.context.accounts[job.uid]
        if job.epoch in account.finished_in:
            return
        shut_down = account.shut_down_on.get(job.epoch, ())
        if shut_down and not any(map(self._is_being_reclaimed, shut_down)):
            self._exemptions.grant(Exemption.UNKNOWN_SHUTDOWN, job.uid)
        else:
            yield f"{job.name} is said to have succeeded, but its work is not done"

    def _is_being_reclaimed(self, name: str) -> bool:
        """Whether the engine knows of a reclaim of this node whose deadline is near."""
        fleet = self._world.core.fleet
        conditions = fleet.nodes[name].conditions.values() if name in fleet.nodes else ()
        deadlines = (
            each.deadline or each.since for each in conditions if each.kind == "spot.reclaim"
        )
        return any(-_SHUTDOWN_LATE_BY < each - fleet.now < _SHUTDOWN_EARLY_BY for each in deadlines)


def doubled_copies(copies: list[Copy]) -> str:
    """Return the copies' names, or an empty string if they are different ranks of one run."""
    ids = [copy.id for copy in copies]
    one_run = len({each.epoch for each in ids}) <= 1 and len(set(ids)) == len(ids)
    return "" if one_run else ", ".join(map(str, ids))


def _cold_rules(rules: RuleSet) -> set[str]:
    return {
        rule.name
        for rule in rules.rules
        if rule.do == "restart" or (rule.restore and rule.restore.otherwise == "cold_start")
    }
