"""Publishes decisions and outcomes, each exactly once, after the journal has them."""

import contextlib
import secrets
from collections.abc import Sequence

import anyio
import nats.errors
import nats.js.errors
from nats.aio.msg import Msg
from nats.js.api import Header

from decamp.events.api import Decision, Outcome
from decamp.events.bus import PART, Bus, Unanswered
from decamp.events.retry import hedged
from decamp.events.subjects import Subjects
from decamp.policy.core import Output
from decamp.policy.engine.journal.codec import LogEntry

_ID = Header.MSG_ID.value
_AT_ONCE = 512
_REJECTS = ("malformed", "refused", "junk")


def lines(subjects: Subjects, out: Output) -> list[LogEntry]:
    """Build log entries, decisions first, so that whoever sees an outcome can look up why."""
    told = [(_subject(subjects, each), each.model_dump_json()) for each in out.decisions]
    told += [(subjects.outcome(each.ticket), _fitted(each)) for each in out.outcomes]
    batch = secrets.token_hex(8)
    return [LogEntry(f"{batch}.{at}", subject, body) for at, (subject, body) in enumerate(told)]


def one_by_one(out: Output) -> list[Output]:
    singles = [Output(decisions=[each]) for each in out.decisions]
    return singles + [Output(outcomes=[each]) for each in out.outcomes]


async def publish(bus: Bus, entries: Sequence[LogEntry]) -> None:
    for start in range(0, len(entries), _AT_ONCE):
        await _publish(bus, entries[start : start + _AT_ONCE])


async def _publish(bus: Bus, entries: Sequence[LogEntry]) -> None:
    """Publish a batch and count the acks, which costs a third as much as a future for each."""
    inbox, receipts, complete = bus.client.new_inbox(), [], anyio.Event()

    async def on_receipt(receipt: Msg) -> None:
        receipts.append(receipt.data)
        if len(receipts) == len(entries):
            complete.set()

    subscription = await bus.client.subscribe(inbox, cb=on_receipt)
    try:
        for line in entries:
            await bus.client.publish(line.subject, line.body.encode(), inbox, {_ID: line.id})
        with anyio.fail_after(5):
            await complete.wait()
    finally:
        with contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()
    for receipt in receipts:
        if not receipt or b'"error":' in receipt:
            raise Unanswered(receipt.decode(errors="replace") or "its stream does not answer")


async def unpublished(bus: Bus, entries: Sequence[LogEntry]) -> Sequence[LogEntry]:
    """Return the entries not yet published. NATS forgets ids too soon to deduplicate them."""
    stream = bus.subjects.stream("story")
    try:
        last = await hedged(lambda: bus.jetstream.get_last_msg(stream, ">"))
    except nats.js.errors.NotFoundError:
        return entries
    ids = [line.id for line in entries]
    newest = (last.headers or {}).get(_ID)
    return entries[ids.index(newest) + 1 :] if newest in ids else entries


def _subject(subjects: Subjects, decision: Decision) -> str:
    if decision.job is not None:
        return subjects.of("decision", "job", decision.job)
    if decision.node is not None:
        return subjects.of("decision", "node", decision.node)
    # Each subject keeps only its latest entries, so rejected messages get a separate one.
    return subjects.of("decision", "junk" if decision.event in _REJECTS else "fleet")


def _fitted(outcome: Outcome) -> str:
    """Encode an outcome to fit one message, dropping first the jobs that need no attention."""
    jobs = sorted(outcome.jobs, key=lambda job: (job.ok, not job.left_behind))
    while len((body := outcome.model_dump_json()).encode()) > PART and jobs:
        jobs = jobs[: len(jobs) // 2]
        outcome = outcome.model_copy(update={"jobs": tuple(jobs)})
    return body
