"""GPU faults on the node: the driver's Xid events, through NVML."""

import contextlib
import functools
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, Final

import anyio
import pynvml
from anyio import to_thread

from decamp.events.notices import Notice
from decamp.events.sources.decoding import Context, Undecodable, parse_text, stamp
from decamp.events.sources.health import SourceError
from decamp.events.sources.publisher import Publisher
from decamp.events.xids import blame

_OFF_THE_BUS = 79
_STORM = timedelta(minutes=1)
"""Repeats of an Xid within this time are dropped. A broken GPU sends thousands."""
_LOG_LINE = re.compile(r"NVRM: Xid \([^)]*\): (\d{1,9})\b(.*)")
_CORRECTED = re.compile(r"\bNon-?fatal\b", re.IGNORECASE)
_OF_NVLINK = range(144, 151)
"""Only the kernel's log says whether one of these was fatal."""
_PART = "Xid events"


def fault(xid: int, gpu: str | None, context: Context) -> Iterator[Notice]:
    if blame(xid) != "noise":
        yield Notice(
            kind="gpu.fault",
            node=context.asker,
            xid=xid,
            gpu=gpu,
            id=f"{gpu or context.asker}/xid-{xid}{stamp(context.at)}",
            reason=f"the driver reports Xid {xid}",
            labels={"blame": blame(xid)},
        )


def decode(payload: bytes, context: Context) -> Iterator[Notice]:
    """Decode the Xid lines of the kernel's log, since NVML's own events have no text form."""
    if not (lines := _LOG_LINE.findall(parse_text(payload))):
        raise Undecodable("no line like 'NVRM: Xid (PCI:0000:05:00): 79, ...'")
    found = ((int(xid), _CORRECTED.search(rest)) for xid, rest in lines)
    for xid in dict.fromkeys(xid for xid, mild in found if not (mild and xid in _OF_NVLINK)):
        yield from fault(xid, None, context)


class Registration:
    """A subscription to every GPU's Xid events. Its methods block, so call them from a thread."""

    def __init__(self) -> None:
        self.handles: dict[str, Any] = {}
        self.trouble: SourceError | None = None
        """The error of a GPU that could not be registered, and so will report no events."""
        with contextlib.ExitStack() as cleanup:
            pynvml.nvmlInit()
            cleanup.callback(pynvml.nvmlShutdown)
            self._events = pynvml.nvmlEventSetCreate()
            cleanup.callback(pynvml.nvmlEventSetFree, self._events)
            for index in range(pynvml.nvmlDeviceGetCount()):
                self._register(index)
            if not self.handles:
                raise self.trouble or SourceError("NVML shows no GPU")
            self._cleanup = cleanup.pop_all()

    def wait(self) -> list[tuple[int, str | None]]:
        """The Xids of the next half second, each with its GPU."""
        try:
            event = pynvml.nvmlEventSetWait_v2(self._events, 500)
        except pynvml.NVMLError as error:
            if error.value == pynvml.NVML_ERROR_TIMEOUT:
                return []
            # A GPU that falls off the bus may fail to deliver its own Xid.
            if lost := [uuid for uuid, handle in self.handles.items() if _is_lost(handle)]:
                self.handles = {uuid: it for uuid, it in self.handles.items() if uuid not in lost}
                return [(_OFF_THE_BUS, uuid) for uuid in lost]
            raise
        # The GPU is known by its handle, since a broken one no longer gives its UUID.
        named = (
            uuid for uuid, handle in self.handles.items() if bytes(handle) == bytes(event.device)
        )
        return [(event.eventData, next(named, None))]

    def close(self) -> None:
        with contextlib.suppress(pynvml.NVMLError):
            self._cleanup.close()

    def _register(self, index: int) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            pynvml.nvmlDeviceRegisterEvents(
                handle, pynvml.nvmlEventTypeXidCriticalError, self._events
            )
            self.handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
        except pynvml.NVMLError as error:
            self.trouble = SourceError(f"GPU {index} reports no faults: {error}; see `nvidia-smi`")


def _is_lost(handle: Any) -> bool:
    try:
        pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        return bool(error.value == pynvml.NVML_ERROR_GPU_IS_LOST)
    return False


@contextlib.contextmanager
def _in_words() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise SourceError(f"NVML fails: {error}; see whether `nvidia-smi` works") from None


class NvmlWatcher:
    name: Final = "nvml"

    def __init__(self, machine: str) -> None:
        self._machine = machine
        self._told: dict[tuple[int, str | None], datetime] = {}

    async def check(self) -> str:
        with _in_words():
            registration = await to_thread.run_sync(Registration, abandon_on_cancel=True)
        await to_thread.run_sync(registration.close)
        if registration.trouble:
            raise registration.trouble
        count = len(registration.handles)
        return f"registered for the Xid events of {count} GPU{'s' * (count != 1)}"

    async def watch(self, publisher: Publisher) -> None:
        await publisher.health.keep(_PART, functools.partial(self._listen, publisher), 0)

    async def _listen(self, publisher: Publisher) -> None:
        own_thread = anyio.CapacityLimiter(1)
        with _in_words():
            registration = await to_thread.run_sync(Registration, limiter=own_thread)
            try:
                while True:
                    for xid, gpu in await to_thread.run_sync(registration.wait, limiter=own_thread):
                        self._tell(publisher, xid, gpu)
                    if registration.trouble:
                        publisher.health.failed(_PART, registration.trouble)
                    else:
                        publisher.health.heard(_PART)
            finally:
                registration.close()

    def _tell(self, publisher: Publisher, xid: int, gpu: str | None) -> None:
        now, last = datetime.now(UTC), self._told.get((xid, gpu))
        if last is None or now - last > _STORM:
            self._told[xid, gpu] = now
            publisher.tell(fault(xid, gpu, Context(now, self._machine)))
