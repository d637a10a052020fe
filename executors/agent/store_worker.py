"""Commands that concern the store and no member. Each is done in the background."""

from functools import partial

import anyio
from anyio import to_thread

from decamp.events.commands import CheckLease, Drill, JobErrand, Prefetch, Survey
from decamp.executors.agent.drill import run_drill
from decamp.executors.agent.node import Node
from decamp.executors.agent.prefetch import prefetch
from decamp.executors.agent.store_tasks import run_errand, run_lease_check, run_survey
from decamp.executors.agent.transport import Link

_ERRANDS_AT_ONCE = 4


class Porter:
    def __init__(self, node: Node, link: Link) -> None:
        self._node = node
        self._link = link
        self._under_way: set[tuple[str, str, int]] = set()
        self._threads = anyio.CapacityLimiter(_ERRANDS_AT_ONCE)
        self._checks = anyio.CapacityLimiter(_ERRANDS_AT_ONCE)
        """Apart, since a recovery must not wait behind a verification."""

    async def survey(self, survey: Survey) -> None:
        site = self._node.site
        held = await to_thread.run_sync(
            run_survey, site.store, survey, site.access, abandon_on_cancel=True
        )
        self._link.post(Survey, held)

    async def check_lease(self, check: CheckLease) -> None:
        site = self._node.site
        work = partial(run_lease_check, site.store, check, site.access)
        if report := await to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._checks):
            self._link.post((CheckLease, check.job, check.lease), report)

    async def prefetch(self, hint: Prefetch) -> None:
        # On a link that the nodes share, it would slow the save that races the deadline.
        if not self._node.info.store_bandwidth:
            await prefetch(self._node.site, hint)

    async def run(self, errand: JobErrand) -> None:
        if (key := (errand.type, errand.job, errand.serial)) in self._under_way:
            return
        self._under_way.add(key)
        site = self._node.site
        if isinstance(errand, Drill):
            report = await run_drill(self._node.state_dir, site, errand)
        else:
            work = partial(run_errand, site.store, errand, site.access)
            report = await to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)
        self._under_way.remove(key)
        self._link.post(key, report)
