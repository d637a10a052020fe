"""The controller: finds the groups that need a pass, and gives each one pass at a time."""

import asyncio
import collections
import logging
import math
from collections.abc import Sequence

import anyio

from decamp.events.api import Decision
from decamp.events.bus import Address
from decamp.events.kubernetes import names
from decamp.events.kubernetes.disruption import KubernetesObject
from decamp.events.pods import PodStatus
from decamp.events.retry import is_a, keep_trying
from decamp.kubernetes import decisions, pods
from decamp.kubernetes.api import Cluster, ClusterError
from decamp.kubernetes.cache import PodCache
from decamp.kubernetes.engine_link import EngineLink
from decamp.kubernetes.node_labels import NodeLabels
from decamp.kubernetes.reconciler import RETRY, Parts, Reconciler
from decamp.kubernetes.records import LiveJobs

log = logging.getLogger(__name__)

_WORKERS = 32
_EARLY_DECISIONS = 256


class Controller:
    def __init__(self, cluster: Cluster, address: Address) -> None:
        self._cluster = cluster
        self._cache = PodCache(self._wake)
        self._jobs = LiveJobs(cluster)
        self._engine = EngineLink(address)
        self._parts = Parts(cluster, self._engine, self._cache, self._jobs, NodeLabels(cluster))
        self._queue: asyncio.Queue[str] = asyncio.Queue()
        self._due: set[str] = set()
        self._busy: set[str] = set()
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._group_of_job: dict[str, str] = {}
        self._early: collections.deque[Decision] = collections.deque(maxlen=_EARLY_DECISIONS)
        """About jobs that no answer has shown yet."""
        self._knows_namespaces = anyio.Event()
        self._knows_pods = anyio.Event()
        self._pod_watch = anyio.CancelScope()

    async def run(self) -> None:
        def warn(cause: str) -> None:
            log.warning("cannot read the controller's ConfigMap: %s", cause)

        await keep_trying(self._jobs.load, is_a(ClusterError), pause=RETRY, warn=warn)
        for key, jobs in self._jobs.groups.items():
            self._group_of_job |= dict.fromkeys(jobs, key)
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._follow_namespaces)
                tasks.start_soon(self._follow_pods)
                # A pass before this would tell the engine that a group's pods are gone.
                await self._knows_pods.wait()
                tasks.start_soon(self._engine.run, self._on_poll, self._on_decision)
                tasks.start_soon(self._jobs.keep_written)
                for _ in range(_WORKERS):
                    tasks.start_soon(self._work)
        finally:
            for timer in self._timers.values():
                timer.cancel()

    async def _follow_namespaces(self) -> None:
        def opted_in(namespace: KubernetesObject) -> bool:
            return pods.label(namespace, names.RESCUE) == "true"

        def take(opted: set[str]) -> None:
            if opted != self._cache.namespaces:
                self._cache.namespaces = opted
                self._pod_watch.cancel()  # Their pods have to be listed.
            self._knows_namespaces.set()

        def on_list(found: list[KubernetesObject]) -> None:
            take({each["metadata"]["name"] for each in found})

        def on_change(namespace: KubernetesObject, exists: bool) -> None:
            name, opted = namespace["metadata"]["name"], self._cache.namespaces
            if exists and opted_in(namespace):
                take(opted | {name})
            else:
                opted.discard(name)

        await self._cluster.follow("Namespace", opted_in, on_list, on_change)

    async def _follow_pods(self) -> None:
        def on_list(found: list[KubernetesObject]) -> None:
            self._cache.replace(found)
            self._knows_pods.set()

        await self._knows_namespaces.wait()
        while True:
            with anyio.CancelScope() as self._pod_watch:
                await self._cluster.follow("Pod", self._cache.wants, on_list, self._cache.update)

    def _on_poll(self, statuses: Sequence[PodStatus]) -> None:
        """Wake the groups that differ from the engine's view, those with no pod among them."""
        answers: dict[str, list[PodStatus]] = {}
        for status in statuses:
            self._cache.add(status.group.id, status.group)
            answers.setdefault(status.group.id, []).append(status)
        for key, group in self._cache.groups.items():
            answer = answers.get(key, [])
            if group.unanswered_since is not None or _gist(answer) != _gist(group.statuses):
                self._wake(key)
        for key in self._jobs.groups.keys() - self._cache.groups.keys():
            for job in self._jobs.of(key):
                self._group_of_job.pop(job, None)
            self._jobs.set(key, {})

    def _on_decision(self, decision: Decision) -> None:
        key = self._group_of_job.get(decision.uid or "", "")
        if group := self._cache.groups.get(key):
            if decisions.event_for(decision):
                group.decisions.append(decision)
            self._wake(key)
        elif "/" in (decision.job or ""):
            self._early.append(decision)

    def _wake(self, key: str) -> None:
        if key not in self._due:
            self._due.add(key)
            if key not in self._busy:
                self._queue.put_nowait(key)

    async def _work(self) -> None:
        while True:
            key = await self._queue.get()
            self._due.remove(key)
            if timer := self._timers.pop(key, None):
                timer.cancel()
            self._busy.add(key)
            again = await self._reconcile(key)
            self._busy.remove(key)
            group = self._cache.groups[key]
            if key in self._due:
                self._queue.put_nowait(key)
            elif again < math.inf:
                self._timers[key] = asyncio.get_running_loop().call_later(again, self._wake, key)
            elif not (group.pods or group.departed or group.statuses or self._jobs.of(key)):
                self._cache.forget(key)
            await anyio.lowlevel.checkpoint()

    async def _reconcile(self, key: str) -> float:
        before = self._jobs.of(key)
        try:
            return await Reconciler(self._parts, key, self._cache.groups[key]).run()
        except ClusterError as error:
            log.warning("group %s waits: %s", key, error)
            return RETRY
        except Exception:  # One odd pod must not leave every other at its gate.
            log.exception("group %s waits", key)
            return 10 * RETRY
        finally:
            self._index_jobs(key, set(before), set(self._jobs.of(key)))

    def _index_jobs(self, key: str, before: set[str], after: set[str]) -> None:
        for job in before - after:
            self._group_of_job.pop(job, None)
        if new := after - before:
            self._group_of_job |= dict.fromkeys(new, key)
            for decision in [each for each in self._early if each.uid in new]:
                self._early.remove(decision)
                self._on_decision(decision)


def _gist(statuses: Sequence[PodStatus]) -> dict[tuple[str, str | None], PodStatus]:
    return {(each.uid, each.pod): each for each in statuses}
