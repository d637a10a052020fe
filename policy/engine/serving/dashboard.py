"""Scans the fleet in the leader's spare time, for the metrics and for every open dashboard.

Dashboards query over NATS, so that a standby serves the same page as the leader.
"""

import contextlib
import logging
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator, Sequence

import anyio
import nats.errors
from nats.aio.msg import Msg
from pydantic import ValidationError

from decamp.events.api import Answer, Decision, SourceStatus
from decamp.events.bus import Bus, is_inbox
from decamp.events.values import describe_invalid
from decamp.policy.core import Core
from decamp.policy.core.outputs import outbox
from decamp.policy.engine import fleet_stats
from decamp.policy.engine.background import Background, steps
from decamp.policy.engine.metrics import Metrics
from decamp.policy.engine.serving import dashboard_view
from decamp.policy.engine.source_health import Sources

log = logging.getLogger(__name__)

_REMEMBERED = 1024
_WAITING = 64
_DEAF_SHOWN = 3
_REST = 1.0
_IDLE = 100
"""The pause between two scans, as a multiple of the time that the last one took."""
_IDLE_FOR_A_PAGE = 20
_JOBS_AT_ONCE = 1024
_WATCHED_FOR = 600.0
"""How long scans continue after a dashboard's last query, unless metrics keep them running."""


class Dashboard:
    def __init__(
        self,
        bus: Bus,
        core: Core,
        sources: Sources,
        background: Background,
        metrics: Metrics | None,
    ) -> None:
        self._bus = bus
        self._core = core
        self._sources = sources
        self._background = background
        self._metrics = metrics
        self._asked_at = -math.inf
        self._latest: deque[Decision] = deque(maxlen=_REMEMBERED)
        self._too_slow: set[str] = set()
        self._stats = fleet_stats.FleetStats()
        self._stats_keep = 0.0
        self._watchers: Sequence[SourceStatus] = ()
        self._questions: dict[bytes, deque[Msg]] = {}
        """The waiting queries by payload, so that identical ones share an answer."""
        self._arrived = anyio.Event()

    def remember(self, decisions: Sequence[Decision]) -> None:
        self._latest.extendleft(decisions)

    @contextlib.asynccontextmanager
    async def looking(self) -> AsyncIterator[None]:
        subject = self._bus.subjects.of("board")
        subscription = await self._bus.client.subscribe(subject, cb=self._on_question)
        failure = None
        try:
            async with anyio.create_task_group() as tasks:
                for routine in (self._keep_answering, self._keep_counting, self._keep_fitting):
                    tasks.start_soon(routine)
                try:
                    yield
                except Exception as error:  # Re-raised below, so no ExceptionGroup wraps it.
                    failure = error
                tasks.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
                await subscription.unsubscribe()
        if failure:
            raise failure

    async def _on_question(self, question: Msg) -> None:
        room = question.data in self._questions or len(self._questions) < _WAITING
        if room and is_inbox(question.reply):
            self._questions.setdefault(question.data, deque(maxlen=_WAITING)).append(question)
            self._asked_at = time.monotonic()
            self._arrived.set()

    async def _keep_answering(self) -> None:
        while True:
            await self._arrived.wait()
            self._arrived = anyio.Event()
            while self._questions:
                asked = next(iter(self._questions))
                answer = await self._answer(asked)
                for question in self._questions.pop(asked):
                    with contextlib.suppress(nats.errors.Error):
                        await self._bus.answer(question, answer)

    async def _answer(self, question: bytes) -> dashboard_view.DashboardView | Answer:
        try:
            asked = dashboard_view.DashboardQuery.model_validate_json(question)
        except ValidationError as error:
            return Answer(error=f"malformed question: {describe_invalid(error)}")
        try:
            return await self._draw(asked)
        except Exception:
            log.exception("a page could not be answered")
            return Answer(error="the page trips a fault in the engine, whose log has more")

    async def _draw(self, asked: dashboard_view.DashboardQuery) -> dashboard_view.DashboardView:
        fleet, run = self._core.fleet, self._background.run
        if time.monotonic() > self._stats_keep:
            await self._count()
        jobs, of_jobs = await run(dashboard_view.jobs(fleet, asked, self._too_slow))
        nodes, of_nodes = await run(dashboard_view.nodes(fleet, asked))
        latest, _ = await run(dashboard_view.latest(self._latest, asked))
        (job, node), _ = await run(dashboard_view.opened(fleet, asked))
        return dashboard_view.DashboardView(
            now=time.time(),
            cost=of_jobs + of_nodes,
            stats=self._stats,
            jobs=jobs,
            nodes=nodes,
            job=job,
            node=node,
            rules=dashboard_view.rules(fleet),
            latest=latest,
            deaf=tuple(self._watchers[:_DEAF_SHOWN]),
            calls=tuple(each for each in outbox.status(fleet) if each.error or each.dropped),
            aside=tuple(
                f"{kind} {fleet.jobs[name].name if name in fleet.jobs else name}".strip()
                for kind, name in sorted(fleet.quarantined)
            ),
        )

    async def _count(self) -> float:
        fleet = self._core.fleet
        self._stats, of_fleet = await self._background.run(fleet_stats.take(fleet, self._too_slow))
        watchers, of_watchers = await self._background.run(
            self._sources.scan(self._core, time.time())
        )
        self._watchers = [each for each in watchers if each.state != "listening"]
        self._stats_keep = time.monotonic() + _IDLE_FOR_A_PAGE * (of_fleet + of_watchers)
        if self._metrics:
            self._metrics.show(self._stats, watchers)
        return of_fleet + of_watchers

    async def _keep_counting(self) -> None:
        while self._metrics:
            cost = 0.0
            with _surviving("the fleet could not be counted"):
                cost = await self._count()
            await anyio.sleep(max(_REST, _IDLE * cost))

    async def _keep_fitting(self) -> None:
        fleet, idle = self._core.fleet, 0  # The first pass never pauses: it fills the count.
        while True:
            if self._metrics or time.monotonic() < self._asked_at + _WATCHED_FOR:
                for uids in steps([*self._too_slow, *fleet.jobs], _JOBS_AT_ONCE):
                    with _surviving("saves could not be estimated"):
                        _, cost = await self._background.run(
                            fleet_stats.find_too_slow(fleet, uids, self._too_slow)
                        )
                        await anyio.sleep(idle * cost)
                idle = _IDLE
            await anyio.sleep(_REST)


@contextlib.contextmanager
def _surviving(words: str) -> Iterator[None]:
    """Log and suppress an exception, so that a bug in a scan does not stop the engine."""
    try:
        yield
    except Exception:
        log.exception(words)
