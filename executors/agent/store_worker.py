"""Runs the commands that concern the store rather than a member, in the background."""

from functools import partial

import anyio
from anyio import to_thread

from decamp.events.commands import CheckLease, Drill, JobStoreCommand, ListJobs, Prefetch
from decamp.executors.agent.drill import run_drill
from decamp.executors.agent.node import Node
from decamp.executors.agent.prefetch import prefetch
from decamp.executors.agent.store_tasks import list_jobs, run_lease_check, run_store_command
from decamp.executors.agent.transport import Transport

_TASKS_AT_ONCE = 4


class StoreWorker:
    def __init__(self, node: Node, transport: Transport) -> None:
        self._node = node
        self._transport = transport
        self._under_way: set[tuple[str, str, int]] = set()
        self._threads = anyio.CapacityLimiter(_TASKS_AT_ONCE)
        self._checks = anyio.CapacityLimiter(_TASKS_AT_ONCE)
        """A separate limit for lease checks, so that a recovery never waits for a verification."""

    async def list_jobs(self, survey: ListJobs) -> None:
        node_config = self._node.node_config
        held = await to_thread.run_sync(
            list_jobs, node_config.store, survey, node_config.access, abandon_on_cancel=True
        )
        self._transport.post(ListJobs, held)

    async def check_lease(self, check: CheckLease) -> None:
        node_config = self._node.node_config
        work = partial(run_lease_check, node_config.store, check, node_config.access)
        if report := await to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._checks):
            self._transport.post((CheckLease, check.job, check.lease), report)

    async def prefetch(self, hint: Prefetch) -> None:
        # On a shared link, prefetching would slow a save that has a deadline.
        if not self._node.info.store_bandwidth:
            await prefetch(self._node.node_config, hint)

    async def run(self, command: JobStoreCommand) -> None:
        if (key := (command.type, command.job, command.serial)) in self._under_way:
            return
        self._under_way.add(key)
        node_config = self._node.node_config
        if isinstance(command, Drill):
            report = await run_drill(self._node.state_dir, node_config, command)
        else:
            work = partial(run_store_command, node_config.store, command, node_config.access)
            report = await to_thread.run_sync(work, abandon_on_cancel=True, limiter=self._threads)
        self._under_way.remove(key)
        self._transport.post(key, report)
