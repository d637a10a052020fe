"""Reads AWS's messages from an SQS queue, and holds lifecycle hooks. It needs the `aws` extra.

A message is deleted only once its notices are durable, or its hook is released. So the queue is
the record of what is still to do, and a watcher that dies loses nothing.
"""

import contextlib
import functools
import logging
import re
import threading
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, Final
from urllib.parse import urlsplit

import anyio
import botocore.config
import botocore.exceptions
import botocore.session
from anyio import to_thread

from decamp.events.notices import Notice
from decamp.events.sources import eventbridge
from decamp.events.sources.decoding import Context, Reading, read, time_if_any
from decamp.events.sources.eventbridge import Event, Hook, UnknownReservation
from decamp.events.sources.health import SourceError
from decamp.events.sources.publisher import Publisher

log = logging.getLogger(__name__)

_LONG_POLL = 20
_HIDDEN_FOR = 30
_HEARTBEAT = 10.0
"""Well within the shortest timeout that a hook can have, which is 30 s."""
_FIRST_RECEIVED = "ApproximateFirstReceiveTimestamp"
_REGION = re.compile(r"(?:^|\.)([a-z]{2}(?:-[a-z]+)+-\d+)\.")


class _HookIsOver(SourceError):
    pass


class _Aws:
    """botocore's blocking clients, each made when first needed."""

    def __init__(self, queue: str, endpoint: str | None) -> None:
        parts = urlsplit(queue)
        region = _REGION.search(parts.hostname or "")
        self._region = region[1] if region else None
        self._endpoints = {"sqs": endpoint or f"{parts.scheme}://{parts.netloc}"}
        self._endpoint = endpoint
        self._clients: dict[str, Any] = {}
        self._making = threading.Lock()

    async def call(self, service: str, operation: str, **parameters: object) -> Any:
        def blocking() -> Any:
            return getattr(self._client(service), operation)(**parameters)

        try:
            return await to_thread.run_sync(blocking, abandon_on_cancel=True)
        except botocore.exceptions.ClientError as error:
            over = "no active lifecycle action" in str(error).lower()
            raise (_HookIsOver if over else SourceError)(str(error)) from None
        except botocore.exceptions.BotoCoreError as error:
            if isinstance(error, botocore.exceptions.NoCredentialsError):
                self._clients.pop(service, None)  # A client looks for them only when it is made.
            raise SourceError(str(error)) from None

    def _client(self, service: str) -> Any:
        with self._making:
            if service not in self._clients:
                self._clients[service] = botocore.session.get_session().create_client(
                    service,
                    region_name=self._region,
                    endpoint_url=self._endpoints.get(service, self._endpoint),
                    config=botocore.config.Config(
                        connect_timeout=3,
                        read_timeout=_LONG_POLL + 5 if service == "sqs" else 5,
                        retries={"total_max_attempts": 1},
                    ),
                )
            return self._clients[service]


class SqsWatcher:
    name: Final = "sqs"

    def __init__(self, queue: str, endpoint: str | None, hook_limit: float) -> None:
        self._queue = queue
        self._aws = _Aws(queue, endpoint)
        self._hook_limit = hook_limit

    async def check(self) -> str:
        count = "ApproximateNumberOfMessages"
        said = await self._sqs("get_queue_attributes", AttributeNames=[count])
        if count not in said.get("Attributes", ()):
            raise SourceError(f"what answers at {self._queue} is not a queue; check --sqs-queue")
        return f"{self._queue} answers, and holds about {said['Attributes'][count]} messages"

    async def watch(self, publisher: Publisher) -> None:
        await publisher.health.keep("the queue", functools.partial(self._receive, publisher), 0.05)

    async def _receive(self, publisher: Publisher) -> None:
        await publisher.stored()  # While NATS is down, the rest are safer in the queue.
        said = await self._sqs(
            "receive_message",
            MaxNumberOfMessages=10,
            WaitTimeSeconds=_LONG_POLL,
            VisibilityTimeout=_HIDDEN_FOR,
            AttributeNames=[_FIRST_RECEIVED],
        )
        for message in said.get("Messages", ()):
            publisher.tasks.start_soon(self._handle, publisher, message)

    async def _handle(self, publisher: Publisher, message: dict[str, Any]) -> None:
        payload, receipt = message["Body"].encode(errors="replace"), message["ReceiptHandle"]
        try:
            notices, fault = await self._read(payload)
            event = eventbridge.open_message(payload) if notices else None
            if event and (hook := eventbridge.hook_in(event)):
                await self._hold(publisher, hook, notices[0], receipt, _in_hand_for(message))
            elif event:
                _announce(publisher, event, notices)
                await publisher.stored()
            if fault:
                log.warning("deleting a message that cannot be read: %s: %.500r", fault, payload)
            await self._sqs("delete_message", ReceiptHandle=receipt)
        except Exception as error:
            log.warning("a message goes back to the queue: %s: %.500r", error, payload)
            publisher.health.failed("its messages", error)
        else:
            publisher.health.heard("its messages")

    async def _read(self, payload: bytes) -> Reading:
        context = Context(datetime.now(UTC))
        reading = read(eventbridge.decode, payload, context)
        if not isinstance(reading.fault, UnknownReservation):
            return reading
        reservation = reading.fault.reservation
        filters = [{"Name": "capacity-reservation-id", "Values": [reservation]}]
        said = await self._aws.call("ec2", "describe_instances", Filters=filters)
        instances = [it["InstanceId"] for each in said["Reservations"] for it in each["Instances"]]
        context = replace(context, reservations={reservation: instances})
        return read(eventbridge.decode, payload, context)

    async def _hold(
        self, publisher: Publisher, hook: Hook, notice: Notice, receipt: str, held: float
    ) -> None:
        """Keep an instance alive until its jobs are safe. One that is not ours is left alone."""
        ours = True
        with contextlib.suppress(_HookIsOver):
            await self._extend(hook, receipt)  # First, since an old message must drain nothing.
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._keep_extending, hook, receipt)
                with anyio.move_on_after(self._hook_limit - held) as limit:
                    ours = await publisher.evacuate(notice)
                tasks.cancel_scope.cancel()
            if limit.cancelled_caught:
                log.warning("%s is not known to be empty; its hook runs out", hook.instance)
            elif ours and hook.group and hook.name:
                await self._act("complete_lifecycle_action", hook, LifecycleActionResult="CONTINUE")
                log.info("no job is left on %s, so its hook is released", hook.instance)

    async def _keep_extending(self, hook: Hook, receipt: str) -> None:
        while True:
            await anyio.sleep(_HEARTBEAT)
            with contextlib.suppress(_HookIsOver):
                await self._extend(hook, receipt)

    async def _extend(self, hook: Hook, receipt: str) -> None:
        try:
            await self._act("record_lifecycle_action_heartbeat", hook)
        except _HookIsOver:
            raise
        except SourceError as error:
            log.warning("cannot hold the hook of %s: %s", hook.instance, error)
        with contextlib.suppress(SourceError):  # At worst it comes again, and is held twice.
            await self._sqs(
                "change_message_visibility", ReceiptHandle=receipt, VisibilityTimeout=_HIDDEN_FOR
            )

    async def _act(self, operation: str, hook: Hook, **more: str) -> None:
        which = {"LifecycleActionToken": hook.token} if hook.token else {}
        await self._aws.call(
            "autoscaling",
            operation,
            AutoScalingGroupName=hook.group,
            LifecycleHookName=hook.name,
            InstanceId=hook.instance,
            **which | more,
        )

    async def _sqs(self, operation: str, **parameters: object) -> Any:
        return await self._aws.call("sqs", operation, QueueUrl=self._queue, **parameters)


def _in_hand_for(message: dict[str, Any]) -> float:
    """Seconds since SQS first delivered the message, so that redelivery cannot extend a hook."""
    first = time_if_any(message.get("Attributes", {}).get(_FIRST_RECEIVED))
    return (datetime.now(UTC) - first).total_seconds() if first else 0.0


def _announce(publisher: Publisher, event: Event, notices: list[Notice]) -> None:
    if (revision := eventbridge.revision_of(event)) is None:
        publisher.tell(notices)
        return
    # A new date replaces the old one. SQS does not keep order, so older revisions are dropped.
    identity, written = revision
    for notice in notices:
        topic = f"{identity}/{notice.node}"
        if publisher.active.is_newest(topic, (written or datetime.now(UTC)).timestamp()):
            publisher.hold(topic, Reading([notice]))
