"""Makes the watchers that an operator asks for, and runs them. No other is even imported."""

import contextlib
import logging
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

import anyio
from anyio.abc import ObjectReceiveStream

from decamp.errors import DecampError
from decamp.events.api import SourceName
from decamp.events.bus import Bus
from decamp.events.notices import Notice
from decamp.events.sources import publisher
from decamp.events.sources.decoding import Undecodable
from decamp.events.sources.health import SourceError
from decamp.events.sources.publisher import SourceConfig, Watcher

log = logging.getLogger(__name__)

NODE_SOURCES = ("aws", "gcp", "azure", "nvml")

_TO_IDENTIFY = 5.0
_TO_ANSWER = 3.0
_UNREAD_AT_MOST = 1024


@dataclass(frozen=True)
class SourceSettings:
    metadata_url: str | None = None
    gcp_preemption_notice: float = 0.0
    azure_acknowledge: bool = False
    sqs_queue: str | None = None
    aws_endpoint: str | None = None
    hook_limit: float = 3600.0
    kubeconfig: Path | None = None
    namespace: str | None = None


@runtime_checkable
class _OnACloud(Protocol):
    async def identify(self) -> str: ...

    async def ask(self) -> list[Notice]:
        """Query the metadata service for a reclaim now, without waiting for the next poll."""


def make_watcher(name: SourceName, settings: SourceSettings) -> Watcher:
    url = settings.metadata_url
    match name:
        case "aws":
            from decamp.events.sources import aws

            return aws.AwsWatcher(url or aws.METADATA_URL)
        case "gcp":
            from decamp.events.sources import gcp

            return gcp.GcpWatcher(url or gcp.METADATA_URL, settings.gcp_preemption_notice)
        case "azure":
            from decamp.events.sources import azure

            acknowledge = settings.azure_acknowledge
            return azure.AzureWatcher(url or azure.METADATA_URL, acknowledge=acknowledge)
        case "nvml":
            from decamp.events.sources.nvml import NvmlWatcher

            return NvmlWatcher(socket.gethostname())
        case "sqs":
            if not settings.sqs_queue:
                raise DecampError("the source sqs needs its queue's URL; give --sqs-queue")
            with _from_extra("aws", name):
                from decamp.events.sources.sqs import SqsWatcher
            return SqsWatcher(settings.sqs_queue, settings.aws_endpoint, settings.hook_limit)
        case "kubernetes":
            with _from_extra("kubernetes", name):
                from decamp.events.sources.kubernetes_watcher import ClusterWatcher
            return ClusterWatcher(settings.kubeconfig, settings.namespace)


async def identify(watchers: Sequence[Watcher]) -> str | None:
    """The cloud's id of this machine, if a cloud is watched and answers soon."""
    for cloud in (each for each in watchers if isinstance(each, _OnACloud)):
        cause = "timed out"
        with anyio.move_on_after(_TO_IDENTIFY):
            while True:
                try:
                    return await cloud.identify()
                except SourceError as error:
                    cause = str(error)
                await anyio.sleep(0.25)
        log.warning("notices cannot find this node by its instance id, which is unknown: %s", cause)
    return None


async def ask_for_reclaims(watchers: Sequence[Watcher]) -> list[Notice]:
    """Ask the cloud for reclaim notices now, since the watcher's next poll would be too late."""
    for cloud in (each for each in watchers if isinstance(each, _OnACloud)):
        cause = "timed out"
        with anyio.move_on_after(_TO_ANSWER):
            try:
                return [each for each in await cloud.ask() if each.kind == "spot.reclaim"]
            except (SourceError, Undecodable) as error:
                cause = str(error)
        log.warning("the cloud does not say whether it is reclaiming this machine: %s", cause)
    return []


def notice_channel() -> tuple[Callable[[Notice], None], ObjectReceiveStream[Notice]]:
    """Create the in-process channel that carries notices from watchers to their executor."""
    send, receive = anyio.create_memory_object_stream[Notice](_UNREAD_AT_MOST)

    def on_notice(notice: Notice) -> None:
        with contextlib.suppress(anyio.WouldBlock, anyio.BrokenResourceError):
            send.send_nowait(notice)

    return on_notice, receive


@contextlib.asynccontextmanager
async def watching(
    bus: Bus, watchers: Sequence[Watcher], post: SourceConfig
) -> AsyncIterator[None]:
    try:
        async with anyio.create_task_group() as tasks:
            for watcher in watchers:
                tasks.start_soon(publisher.serve, bus, watcher, post)
            yield
            tasks.cancel_scope.cancel()
    except* SourceError as errors:
        raise DecampError(str(errors.exceptions[0])) from None


@contextlib.contextmanager
def _from_extra(extra: str, source: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise DecampError(
            f"the source {source} needs {error.name}; run: pip install 'decamp[{extra}]'"
        ) from None
