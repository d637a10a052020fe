"""Tracks the loss of NATS data, and the checks that the engine is exempt from as a result."""

from collections import defaultdict

from decamp.events.commands import Command, MemberCommand, Prune
from decamp.events.model import MemberId
from decamp.events.reports import Phase
from decamp.policy.core import Output
from decamp.policy.core.state.job import Job
from decamp.policy.core.state.run import Running
from decamp.simulator.faults.exemptions import Exemption, Exemptions
from decamp.simulator.world import World


class DataLoss:
    """The records that the engine lost. See "NATS has lost its data" in docs/out-of-touch.md."""

    def __init__(self, world: World, exemptions: Exemptions) -> None:
        self.forgotten: set[str] = set()
        """The jobs that have lost a record."""
        self.misled: set[str] = set()
        """The jobs whose records are stale, which the engine cannot know and so acts on."""
        self.rolled_back = False
        self._world, self._exemptions = world, exemptions
        self._serials: dict[str, int] = {}
        self._prunes: defaultdict[str, list[Prune]] = defaultdict(list)
        self._earlier: dict[str, int] = {}
        """How many of each job's prune commands were based on records that are lost or stale."""

    def forget(self, jobs: set[str], *, rolled_back: bool) -> None:
        self.forgotten, self.rolled_back = set(jobs), rolled_back
        for uid in jobs if rolled_back else ():
            self.mislead(uid)
        self._earlier = {uid: len(self._prunes[uid]) for uid in jobs}

    def mislead(self, uid: str) -> None:
        self.misled.add(uid)
        self._exemptions.grant(Exemption.LOST_RECORDS, uid)

    def note(self, command: Command) -> None:
        if isinstance(command, MemberCommand | Prune):
            uid = command.job if isinstance(command, Prune) else command.member.job
            self._serials[uid] = max(command.serial, self._serials.get(uid, 0))
        if isinstance(command, Prune):
            self._prunes[command.job].append(command)
            if command.job in self.misled:
                self._earlier[command.job] = len(self._prunes[command.job])

    def doomed(self, uid: str, number: int) -> bool:
        """Whether a prune command that the engine no longer knows of deletes this checkpoint."""
        earlier = self._prunes[uid][: self._earlier.get(uid, 0)]
        doomed = any(number <= each.through and number not in each.keep for each in earlier)
        if doomed:
            self._exemptions.grant(Exemption.STALE_PRUNE, uid)
        return doomed

    def set_right(self, output: Output) -> list[MemberId]:
        """Unmark the jobs whose stale records are correct again, and return their member ids."""
        jobs = self._world.core.fleet.jobs
        known = [jobs[uid] for uid in sorted(self.misled) if uid in jobs] if output.records else []
        right = [job for job in known if self._is_right(job)]
        self.misled.difference_update(job.uid for job in right)
        return [MemberId(job=job.uid, epoch=job.epoch) for job in right]

    def _is_right(self, job: Job) -> bool:
        run, copies = job.run, self._world.copies(job.uid)
        if run is None or not isinstance(run.phase, Running) or job.store_tasks or job.terminating:
            return False
        truly = [
            (copy.node.name, copy.id.epoch, copy.phase, copy.status.answered) for copy in copies
        ]
        caught_up = job.serial >= self._serials.get(job.uid, 0)
        believed = [(name, run.epoch, Phase.RUNNING, run.serial) for name in run.present]
        return caught_up and sorted(truly) == sorted(believed)
