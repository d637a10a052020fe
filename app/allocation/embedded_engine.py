"""An engine for one job, inside its wrapper. Its journal is one file in the store."""

import contextlib
import json
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Hashable
from functools import partial
from urllib.parse import quote

import anyio
from anyio import to_thread

from decamp.allocation.engine import DecisionCallback
from decamp.allocation.exec_options import ExecOptions
from decamp.allocation.job_lock import JobLock, fetch
from decamp.errors import DecampError
from decamp.events.api import JobStatus, Outcome, Query, Request
from decamp.events.bus import new_ticket
from decamp.events.commands import Command
from decamp.events.model import JobState
from decamp.events.notices import Notice
from decamp.events.reports import Heartbeat, Report
from decamp.events.retry import is_a, keep_trying
from decamp.executors.agent.transport import Transport
from decamp.executors.images import ImageError
from decamp.executors.images.pruning import prune
from decamp.policy.calls.sender import Sender, sending
from decamp.policy.core import CallAttempted, Core, Input, Listening, Noticed, Output
from decamp.policy.core.queries import answers
from decamp.policy.core.state import records
from decamp.policy.core.state.durable import State
from decamp.policy.turn import take_turn
from decamp.rules import RuleSet

log = logging.getLogger(__name__)

_STALLED_AFTER = 2.0
_RETRY = 1.0
_LAST_CALLS = 5.0
_LAST_CALLS_BEFORE_A_REQUEUE = 1.0
"""Seconds to wait on exit for webhooks. The next allocation sends what is left."""
_FOLLOWS_THE_ALLOCATION = (
    *("gpus", "priority", "owner", "method", "signal"),
    *("saves_and_exits", "resume_args", "saved_codes", "adapters"),
)


class EmbeddedEngine:
    """An in-process engine. It also implements its executor's `Transport` and its own `Effects`."""

    def __init__(
        self, options: ExecOptions, core: Core, lock: JobLock, on_decision: DecisionCallback
    ) -> None:
        self._options = options
        self._core = core
        self._lock = lock
        self._on_decision = on_decision
        self._inputs: list[Input] = []
        self._undelivered: list[Hashable] = []
        self._taken = 0
        """How many of the undelivered reports the current turn is handling."""
        self._outcomes: dict[str, Outcome] = {}
        self._stirred = anyio.Event()
        self._call_errors: set[str] = set()
        self._turned = anyio.Event()
        self._turn = anyio.Lock()
        self._routes: dict[str, Callable[[Command], None]] = {}
        self._send, self._commands = anyio.create_memory_object_stream[Command](math.inf)

    @property
    def transport(self) -> Transport:
        return self

    def route(self, node: str, deliver: Callable[[Command], None]) -> None:
        """Have this node's commands go to an executor in another process."""
        self._routes[node] = deliver

    @contextlib.asynccontextmanager
    async def open(self, announce: Callable[[], None]) -> AsyncIterator[AsyncIterator[Command]]:
        yield self._commands

    def post(self, topic: Hashable, report: Report) -> None:
        self._undelivered.append(topic)
        self._give(report)

    @property
    def waiting(self) -> Collection[Hashable]:
        return self._undelivered

    async def heard(self) -> None:
        """Return at once: inputs are handled in order, so no heartbeat passes the registration."""

    async def beat(self, beat: Heartbeat) -> None:
        self._give(beat)

    async def job(self) -> JobStatus | None:
        async with self._turn:
            query = Query(about="status", job=self._options.name)
            jobs = answers.answer(self._core, time.time(), query).jobs
        return max(jobs, key=lambda job: (not job.state.ended, job.since), default=None)

    async def ask(self, request: Request) -> Outcome:
        self._give(request)
        return await self.outcome(request.ticket)

    async def tell(self, notice: Notice) -> str:
        self._give(Noticed(notice, ticket := new_ticket()))
        while self._inputs or self._turn.locked():
            await self._turned.wait()
        return ticket

    async def outcome(self, ticket: str) -> Outcome:
        while ticket not in self._outcomes:
            await self._turned.wait()
        return self._outcomes[ticket]

    async def finish(self) -> None:
        """Delete a succeeded or cancelled job's checkpoints, as no engine remains to prune them."""
        job = await self.job()
        await self._await_calls(ended=job is None or job.state.ended)
        if job and job.state in (JobState.SUCCEEDED, JobState.CANCELLED):
            await self._turn.acquire()  # Never released: another turn would rewrite the journal.
            with contextlib.suppress(ImageError):
                await to_thread.run_sync(self._erase, abandon_on_cancel=True)

    async def decide(self) -> None:
        source = f"/decamp/exec/{quote(self._options.name, safe='')}"
        with self._send, self._commands:
            async with sending(self._core.fleet, source, self._attempted) as calls:
                while True:
                    self._stirred = anyio.Event()
                    async with self._turn:
                        wake_at = await self._take_turn(calls)
                    self._turned.set()
                    self._turned = anyio.Event()
                    with anyio.move_on_after(min(wake_at - time.time(), _STALLED_AFTER / 2)):
                        await self._stirred.wait()

    def _attempted(self, attempt: CallAttempted) -> None:
        if attempt.error and attempt.error not in self._call_errors:
            self._call_errors.add(attempt.error)
            log.warning("a call to a webhook failed, and will be tried again: %s", attempt.error)
        self._give(attempt)

    async def _await_calls(self, *, ended: bool) -> None:
        waiting = self._core.fleet.state.calls
        with anyio.move_on_after(_LAST_CALLS if ended else _LAST_CALLS_BEFORE_A_REQUEUE):
            while waiting or self._turn.locked():
                await self._turned.wait()
        for rule, count in Counter(call.data.rule for call in waiting.values()).items():
            fate = "the job has ended" if ended else "its next allocation will try again"
            log.warning("calls of rule %s that were not delivered: %d; %s", rule, count, fate)

    def _give(self, message: Input) -> None:
        self._inputs.append(message)
        self._stirred.set()

    async def _take_turn(self, calls: Sender) -> float:
        inputs, self._inputs, self._taken = self._inputs, [], len(self._undelivered)
        if time.time() > self._core.fleet.now + _STALLED_AFTER:  # A scheduler may suspend us.
            inputs.insert(0, Listening())
        out = await take_turn(self._core, time.time(), inputs, self)
        calls.follow(out)
        return out.wake_at or math.inf

    async def journal(self, out: Output) -> None:
        if out.records:
            await self._keep(_encode(self._core.fleet.state))

    async def send(self, commands: list[Command]) -> None:
        for command in commands:
            self._routes.get(command.node, self._send.send_nowait)(command)

    async def publish(self, out: Output) -> None:
        for decision in out.decisions:
            self._on_decision(decision)
            if decision.event == "call_dropped":
                log.warning("%s", decision.message)
        self._outcomes |= {outcome.ticket: outcome for outcome in out.outcomes}

    async def acknowledge(self) -> None:
        del self._undelivered[: self._taken]

    async def _keep(self, journal: bytes) -> None:
        def write() -> None:
            store = self._options.open_store()
            store.put(_key(self._options), journal)
            store.sync(self._options.folder)

        async def attempt() -> None:
            while not self._lock.holds():  # noqa: ASYNC110
                await anyio.sleep(_RETRY)  # Another wrapper may own the journal by now.
            await to_thread.run_sync(write, abandon_on_cancel=True)

        warn = partial(log.error, "nothing is saved until the store takes writes: %s")
        await keep_trying(attempt, is_a(ImageError), pause=_RETRY, warn=warn)

    def _erase(self) -> None:
        store = self._options.open_store()
        for uid in self._core.fleet.jobs:
            prune(store, uid, sys.maxsize, keep=())
        store.delete(_key(self._options))


@contextlib.asynccontextmanager
async def start(
    options: ExecOptions, rules: RuleSet, lock: JobLock, on_decision: DecisionCallback
) -> AsyncIterator[EmbeddedEngine]:
    engine = EmbeddedEngine(
        options, Core(rules, await to_thread.run_sync(_load, options)), lock, on_decision
    )
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(engine.decide)
        yield engine
        tasks.cancel_scope.cancel()


def _key(options: ExecOptions) -> str:
    return f"{options.folder}/journal.json"


def _encode(state: State) -> bytes:
    rows = [[*key, json.loads(records.encode(state, key))] for key in records.keys(state)]
    return json.dumps({"format": records.FORMAT, "records": rows}).encode()


def _load(options: ExecOptions) -> State:
    store = options.open_store()
    try:
        data = fetch(store, _key(options))
    except KeyError:
        return State()
    where = store.locate(_key(options))
    try:
        journal = json.loads(data)
        if journal["format"] > records.FORMAT:
            raise DecampError(f"{where} has format {journal['format']}; upgrade decamp")
        rows = {(table, name): it for table, name, it in journal["records"]}
        state = records.rebuild(rows, journal["format"])
    except (ValueError, LookupError, TypeError):
        raise DecampError(
            f"{where} is damaged; put it back from a backup, or delete it to start {options.name} "
            "from the beginning"
        ) from None
    changes = {name: getattr(options.submitted_spec, name) for name in _FOLLOWS_THE_ALLOCATION}
    for job in state.jobs.values():
        job.spec = job.spec.model_copy(update=changes)
    return state
