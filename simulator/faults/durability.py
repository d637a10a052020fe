"""Checks that the engine neither deletes nor ignores a durable image that it has no record of."""

from collections.abc import Iterator

from decamp.events.api import Decision
from decamp.policy.core.state.job import Job
from decamp.simulator.faults.data_loss import DataLoss
from decamp.simulator.world import World

_SHORTEST_SEARCH = 60.0


class DurabilityChecker:
    """Tracks one checkpoint per job: the last final one, or the newest when records were lost."""

    def __init__(self, world: World, data_loss: DataLoss) -> None:
        self.numbers: dict[str, int] = {}
        self.ages: dict[tuple[str, int], tuple[int, float]] = {}
        """Each image's epoch and time, for ordering, since offline saves are numbered early."""
        self._world, self._data_loss = world, data_loss

    def age(self, uid: str, number: int) -> tuple[int, float]:
        return self.ages.get((uid, number), (0, float(number > 0)))

    def check_decision(self, decision: Decision) -> Iterator[str]:
        uid = decision.uid or ""
        if uid not in self.numbers or self._excused(uid):
            return
        number = self.numbers[uid]
        job = self._world.core.fleet.jobs.get(uid)
        if decision.event in ("saved", "ended"):
            del self.numbers[uid]
        elif decision.event == "placed" and job:
            del self.numbers[uid]
            if not (self._on_record(job, number) or self._gave_up_looking(job)):
                yield f"{job.name} is started without a look at checkpoint {number}"

    def check_store(self) -> Iterator[str]:
        jobs, images = self._world.core.fleet.jobs, self._world.store.images
        for uid, number in list(self.numbers.items()):
            if self._excused(uid) or (uid in jobs and self._on_record(jobs[uid], number)):
                del self.numbers[uid]
            elif number not in images[uid]:
                yield f"checkpoint {number} of {uid} was durable in time, and has been pruned"

    def unclaimed(self) -> Iterator[str]:
        for uid, number in self.numbers.items():
            if uid not in self._data_loss.forgotten:
                yield f"checkpoint {number} of {uid} was durable in time, and was never taken up"

    def _excused(self, uid: str) -> bool:
        return uid in self._data_loss.misled or self._data_loss.doomed(uid, self.numbers[uid])

    def _gave_up_looking(self, job: Job) -> bool:
        """Whether the job has waited for the store for as long as the shortest rule allows."""
        plan, now = job.plan, self._world.core.fleet.now
        looking = job.unconfirmed_checkpoint or job.is_listing
        return bool(looking and plan and now >= plan.since + _SHORTEST_SEARCH)

    def _on_record(self, job: Job, number: int) -> bool:
        """Whether the job's records hold this checkpoint or a later one."""
        age = self.age(job.uid, number)
        return any(self.age(job.uid, each.serial) >= age for each in job.checkpoints)
