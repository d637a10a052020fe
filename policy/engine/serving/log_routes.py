"""Decides who may read a job's log, and which node sends it. The engine never sees its bytes."""

import contextlib
import itertools
import os
from collections.abc import AsyncIterator
from functools import partial

import anyio
import nats.errors
from nats.aio.msg import Msg
from pydantic import ValidationError

from decamp.events.bus import Bus, is_inbox
from decamp.events.logs import ALL_JOBS, FEATURE, LogQuery, LogRoute, ReadLog
from decamp.events.model import Owner
from decamp.events.senders import Sender
from decamp.events.values import describe_invalid
from decamp.policy.core.inputs import authorization
from decamp.policy.core.state.checkpoint import Checkpoint
from decamp.policy.core.state.fleet import Fleet, Refused
from decamp.policy.core.state.job import Job, Suspended
from decamp.policy.core.state.run import Activating, Preparing

_WAITING = 1024
_OTHER_NODES = 2
"""How many other nodes are tried after the one where the job last ran."""
_NODES_SEARCHED = 64


@contextlib.asynccontextmanager
async def routing(bus: Bus, fleet: Fleet) -> AsyncIterator[None]:
    """Answer log queries in this context. Each takes constant time, so no turn waits long."""

    async def answer(question: Msg) -> None:
        if not is_inbox(question.reply):
            return
        _, sender = bus.subjects.split(question.subject)
        try:
            found, command = route(fleet, sender, LogQuery.model_validate_json(question.data))
        except ValueError as error:
            cause = describe_invalid(error) if isinstance(error, ValidationError) else error
            found, command = LogRoute(error=f"malformed query: {cause}", refusal="no_log"), None
        if command:
            await bus.send(bus.subjects.of("command", command.node), command)
        await bus.answer(question, found)

    subject = bus.subjects.under("log")
    subscription = await bus.client.subscribe(subject, cb=answer, pending_msgs_limit=_WAITING)
    try:
        yield
    finally:
        with anyio.move_on_after(1, shield=True), contextlib.suppress(nats.errors.Error):
            await subscription.unsubscribe()


def route(fleet: Fleet, sender: str, query: LogQuery) -> tuple[LogRoute, ReadLog | None]:
    """Return the reader's answer and the node's command. `sender` is the subject's suffix."""
    if (job := fleet.jobs.get(query.job)) is None:
        return LogRoute(error="the engine no longer knows of the job"), None
    try:
        other_user = _check_reader(job, sender, query.user)
    except Refused as refusal:
        return LogRoute(error=str(refusal), refusal="forbidden"), None
    if group := job.spec.pod:
        pod = shown.name if (shown := job.shown_pod) else "POD"
        read = f"kubectl logs --namespace {group.namespace} {pod} --container {group.container}"
        return LogRoute(error=f"its output is its pod's; use `{read}`", refusal="no_log"), None
    if job.spec.log == os.devnull:
        where = "the output of its `decamp exec`" if job.allocated else os.devnull
        return LogRoute(error=f"it has no log, since it writes to {where}", refusal="no_log"), None
    if not (last_nodes := _last_nodes(job)):
        return LogRoute(), None
    if query.rank >= job.spec.members:
        return LogRoute(error=f"it has no member {query.rank}", refusal="no_log"), None

    last = last_nodes[query.rank] if query.rank < len(last_nodes) else None
    # Other users may not read from images, which do not record the log's permissions.
    checkpoint = None if other_user else next(iter(job.good_checkpoints), None)
    sources = [last, *_other_nodes(fleet, checkpoint, last)]
    answer = partial(LogRoute, members=job.spec.members, more=query.source + 1 < len(sources))
    name = sources[query.source] if query.source < len(sources) else None
    if name is None:
        return answer(error="it is not known where it last ran"), None
    if obstacle := _obstacle(fleet, name):
        return answer(error=obstacle), None

    if query.source == 0 or (checkpoint and checkpoint.store != fleet.nodes[name].info.host.store):
        checkpoint = None
    command = ReadLog(
        node=name,
        reader=sender.partition(".")[0],
        ticket=query.ticket,
        job=job.uid,
        path=job.spec.log,
        owner=job.spec.owner,
        other_user=other_user,
        offset=query.offset,
        ran_here=query.source == 0,
        image=checkpoint.images[query.rank] if checkpoint else None,
    )
    stale = checkpoint.number if checkpoint and _has_run_since(job, checkpoint) else None
    return answer(node=name, stale_checkpoint=stale), command


def _check_reader(job: Job, sender: str, claimed: Owner) -> Owner | None:
    """Raise `Refused`, or return the user whose file permissions the node must also check.

    A server without roles authenticates nobody, and its clients can already run jobs as any user.
    The claimed user is then trusted, so that the log's mode works as it does on a shared disk.
    """
    if sender.partition(".")[2] == ALL_JOBS:
        return None
    if bound := Sender.read("request", sender).owner:
        authorization.check_owner(job, bound)
        return None
    return None if claimed.uid in (0, job.spec.owner.uid) else claimed


def _last_nodes(job: Job) -> tuple[str, ...]:
    """Return the node where each rank runs or last ran. Failed starts do not count."""
    if job.run and not isinstance(job.run.phase, Preparing | Activating):
        return tuple(job.run.nodes)
    plan = job.phase.resume_plan if isinstance(job.phase, Suspended) else job.plan
    if plan and plan.former:
        return plan.former
    for newest in job.good_checkpoints[:1]:
        if not _has_run_since(job, newest):
            return (newest.node,)
    return (job.last_node,) if job.last_node else ()


def _has_run_since(job: Job, checkpoint: Checkpoint) -> bool:
    began_again = job.restored == checkpoint.serial or job.saved_progress < checkpoint.progress
    return began_again or job.exit_code is not None or not checkpoint.images[0].final


def _other_nodes(fleet: Fleet, checkpoint: Checkpoint | None, last: str | None) -> list[str]:
    """List fallback nodes: those that reach the checkpoint (`last` last), or else any other."""
    near = fleet.index.reaching.get(checkpoint.store) if checkpoint else None
    searched = itertools.islice(near or fleet.index.open, _NODES_SEARCHED)
    able = [name for name in searched if (near or name != last) and not _obstacle(fleet, name)]
    return sorted(able, key=lambda name: name == last)[:_OTHER_NODES]


def _obstacle(fleet: Fleet, name: str) -> str | None:
    node = fleet.nodes.get(name)
    if node is None or node.lost_at is not None:
        return f"{name} is gone"
    if node.silent:
        return f"{name} is silent"
    if FEATURE not in node.info.features:
        return f"the executor of {name} is too old to send logs, and needs an upgrade"
    return None
