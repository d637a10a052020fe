"""The engine's main loop, which waits to lead, replays the journal, and then runs turns."""

import contextlib
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

import anyio
from nats.aio.msg import Msg

from decamp.events.api import Decision
from decamp.events.bus import Bus, BusError
from decamp.events.retry import in_words
from decamp.policy.calls.sender import sending
from decamp.policy.core import CallAttempted, Core, Input, Listening, Output, Reloaded
from decamp.policy.core.inputs import rejects
from decamp.policy.core.state.durable import State
from decamp.policy.engine import decision_log, election, gc_tuning, streams
from decamp.policy.engine.background import Background
from decamp.policy.engine.effects import OUTAGE, NatsEffects, expect_stream, publish_entries
from decamp.policy.engine.inbox import Inbox, ticket_of
from decamp.policy.engine.journal.codec import Unencodable
from decamp.policy.engine.journal.replay import Reader
from decamp.policy.engine.journal.writer import Deposed, Journal
from decamp.policy.engine.metrics import Metrics
from decamp.policy.engine.quarantine import SUSPECT_FOR, Subject, class_of, record_subject
from decamp.policy.engine.rule_reloader import RuleReloader
from decamp.policy.engine.serving import log_routes
from decamp.policy.engine.serving.dashboard import Dashboard
from decamp.policy.engine.serving.query_server import QueryServer
from decamp.policy.engine.source_health import Sources
from decamp.policy.turn import CoreCrashed, take_turn

log = logging.getLogger(__name__)

_BATCH = 1024
_TICK = 0.2
_CONFIRM_EVERY = 2.0
_STALLED_AFTER = 2.0
_READ_EVERY = 1.0
_UNREADABLE_FOR = 300.0
_MEMORY_KEEPS = 5.0
"""How long a former leader keeps its state. After that, another engine may have changed it."""
_LOGGED = ("job", "uid", "node", "event", "cause", "rule")


async def serve(bus: Bus, rules: Path | None, *, metrics: Metrics | None = None) -> None:
    """Run the engine, as the leader or as a standby, until cancelled."""
    engine = _Engine(bus, RuleReloader(rules), metrics)
    try:
        async with engine.sources.listening(bus), anyio.create_task_group() as tasks:
            tasks.start_soon(engine.reloader.watch_signal)
            tasks.start_soon(engine.reloader.watch_files)
            with gc_tuning.restrained():
                await engine.run()
    except* BusError as errors:
        raise errors.exceptions[0] from None


class _Engine:
    def __init__(self, bus: Bus, reloader: RuleReloader, metrics: Metrics | None) -> None:
        self.bus = bus
        self.reloader = reloader
        self.metrics = metrics or Metrics()
        self.sources = Sources()
        self.health, self.quarantine = self.metrics.health, self.metrics.health.quarantine
        self._scraped = metrics
        self._reconnected = False
        self._attempts: list[CallAttempted] = []
        self._reader = Reader(bus)
        self._memory: tuple[Journal, State] | None = None
        """The journal and state from when this engine last led, while they may be current."""
        bus.on_reconnect.append(lambda: setattr(self, "_reconnected", True))

    async def run(self) -> None:
        vote = election.Election(self.bus)
        while True:
            began = time.monotonic()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_up, began)
                await vote.wait(self.health.stand_by)
                tasks.cancel_scope.cancel()
            self._age_memory(began)
            try:
                async with election.leading(self.bus):
                    await self._lead()
            except Deposed as cause:
                log.warning("no longer leading: %s", cause)
            except CoreCrashed:
                self._memory = None
                log.exception("a fault in the core; starting again from the journal")
            except OUTAGE as cause:
                if self.health.outage != (words := in_words(cause)):
                    log.warning("cannot lead yet, and will keep trying: %s", words)
                    self.health.outage = words
            finally:
                self.metrics.step_down()
            await anyio.sleep(0.25)

    async def _keep_up(self, since: float) -> None:
        """Follow the journal as a standby. Errors are not fatal until this engine leads."""
        while True:
            await anyio.sleep(_READ_EVERY)
            self._age_memory(since)
            try:
                await self._reader.catch_up()
            except OUTAGE:
                continue
            except Exception as error:
                log.warning("this standby cannot read the journal: %s", error)
                await anyio.sleep(_UNREADABLE_FOR)

    def _age_memory(self, waiting_since: float) -> None:
        if time.monotonic() - waiting_since > _MEMORY_KEEPS:
            self._memory = None

    async def _lead(self) -> None:
        await streams.create(self.bus)
        journal, inbox = Journal(self.bus), Inbox(self.bus)
        state, unpublished = await journal.replay(self._reader)
        if self._memory and journal.is_remnant_of(self._memory[0]):
            log.error("NATS has lost the journal, or part of it; writing it again from memory")
            state, unpublished = self._memory[1], []
            await journal.rewrite(state)
        unpublished = list(await decision_log.unpublished(self.bus, unpublished))
        await journal.append(state, (), unpublished)  # From here on, no earlier leader can commit.
        await publish_entries(self.bus, journal, unpublished)
        core = Core(self.reloader.rules, state, self.quarantine.subjects)
        self._memory = journal, state
        log.info(
            "leading fleet %s: %d nodes, %d jobs",
            self.bus.address.fleet,
            len(state.nodes),
            len(state.jobs),
        )
        self.health.lead()
        await self._keep_turning(core, journal, inbox)

    async def _keep_turning(self, core: Core, journal: Journal, inbox: Inbox) -> None:
        answers, background = QueryServer(self.bus, core, self.sources), Background(inbox.wake)
        dashboard = Dashboard(self.bus, core, self.sources, background, self._scraped)
        async with (
            log_routes.routing(self.bus, core.fleet),
            inbox.listening(),
            contextlib.aclosing(answers),
            dashboard.looking(),
            sending(
                core.fleet, f"/decamp/{self.bus.address.fleet}", self._attempts.append
            ) as calls,
        ):
            self._reconnected = False
            await inbox.rewind()
            last_turn = last_confirmed = time.monotonic()
            while True:
                was_away = await self._stay_connected(journal, inbox)
                began = time.monotonic()
                out = await self._turn(
                    core, journal, inbox, was_away or began - last_turn > _STALLED_AFTER
                )
                last_turn, took = began, time.monotonic() - began
                self.health.last_turn = time.time()
                with self.quarantine.suppress("page"):
                    dashboard.remember(out.decisions)
                with self.quarantine.suppress("calls"):
                    calls.follow(out)
                # Confirm leadership before answering, since a frozen leader's state is stale.
                if time.monotonic() - last_confirmed > _CONFIRM_EVERY:
                    if await journal.confirm() and await inbox.has_lost_deliveries():
                        log.warning("deliveries from the inbox went astray; asking for them again")
                        await self._rewind(inbox)  # On failure, the next check retries.
                    last_confirmed = time.monotonic()
                for question in inbox.take_queries():
                    await answers.take(question)
                await answers.advance(took)
                await self._sweep(core, journal)
                rest = min(_TICK, background.advance(took), (out.wake_at or math.inf) - time.time())
                await inbox.wait(0.0 if answers.pending else rest)

    async def _stay_connected(self, journal: Journal, inbox: Inbox) -> bool:
        """Wait out any NATS outage, and return whether there was one."""
        if self.bus.client.is_connected and not self._reconnected:
            return False
        while True:
            self._reconnected = False
            ours = self.bus.client.is_connected and await journal.confirm()
            # A cluster's consumer outlives a server. A new one would need two elections.
            if ours and (self.bus.clustered or await self._rewind(inbox)):
                return True
            await anyio.sleep(0.1)

    async def _rewind(self, inbox: Inbox) -> bool:
        try:
            await inbox.rewind()
        except OUTAGE:
            await expect_stream(self.bus, "inbox")
            return False
        return True

    async def _turn(self, core: Core, journal: Journal, inbox: Inbox, was_away: bool) -> Output:
        began = time.monotonic()
        stored, heartbeats = self.quarantine.take(inbox, _BATCH)
        news, self.reloader.news = self.reloader.news, []
        if any(isinstance(each, Reloaded) for each in news):
            ahead = self.quarantine.withholds_records
            self.quarantine.clear()
            if ahead:
                raise CoreCrashed("the state has changes that were withheld from the journal")
        inputs: list[Input] = [*news, *([Listening()] if was_away else ())]
        try:
            read = [self._read(inbox, message) for message in stored]
        except Exception as error:
            raise self._blame(None, stored) from error
        inputs += [*read, *heartbeats, *self._attempts]
        self._attempts.clear()
        effects = NatsEffects(self.bus, journal, self.quarantine, core.fleet.state, stored)
        try:
            out = await take_turn(core, time.time(), inputs, effects)
        except CoreCrashed as error:
            raise self._blame(core.fleet.working_on, stored, read) from error.__cause__
        except Unencodable as error:
            # A spec that cannot be encoded is blamed on the message that submitted it.
            culprit = None if error.key[0] == "specs" and stored else record_subject(error.key)
            raise self._blame(culprit, stored, read) from error
        with self.quarantine.suppress("limits"):
            inbox.slow_down(rejects.flooders(core.fleet))
        with self.quarantine.suppress("metrics"):
            took = time.monotonic() - began if stored else None
            self.metrics.count(inputs, out, took)
        with self.quarantine.suppress("log"):
            for decision in out.decisions:
                _log(decision)
        return out

    def _blame(
        self, working_on: Subject | None, stored: Sequence[Msg] = (), read: Sequence[Input] = ()
    ) -> CoreCrashed:
        alike = class_of(stored[0], read[0]) if read else None
        # If many items have raised since the rules changed, the change is the likely cause.
        if self.quarantine.blame(working_on, stored, alike) and self.reloader.roll_back(
            SUSPECT_FOR
        ):
            self.quarantine.clear()
            self.quarantine.subjects.add(("rules", "change"))
        return CoreCrashed()

    async def _sweep(self, core: Core, journal: Journal) -> None:
        """Advance the sweep, unless a record is quarantined: its last good copy would be purged."""
        if not self.quarantine.withholds_records:
            try:
                await journal.sweep(core.fleet.state)
            except Unencodable as error:
                raise self._blame(record_subject(error.key)) from error

    def _read(self, inbox: Inbox, message: Msg) -> Input:
        if not (self.quarantine.poison and ticket_of(message) in self.quarantine.poison):
            read = inbox.read(message)
            if not (
                self.quarantine.subjects and class_of(message, read) in self.quarantine.subjects
            ):
                return read
        return inbox.unreadable(message, "it trips a fault in the engine, whose log has more")


def _log(decision: Decision) -> None:
    fields = {name: getattr(decision, name) for name in _LOGGED}
    log.info("%s: %s", decision.job or decision.node or "fleet", decision.message, extra=fields)
