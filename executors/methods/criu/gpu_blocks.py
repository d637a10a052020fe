"""Moves detached blocks of GPU memory to and from an image, beside the driver's and CRIU's work."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from decamp.events.manifest import Manifest, Stream
from decamp.executors.cuda.copier import Contents, Copier
from decamp.executors.cuda.library import Block
from decamp.executors.images import transfer
from decamp.executors.images.store import Store
from decamp.executors.linux import processes
from decamp.executors.methods.method import Take
from decamp.executors.protocol.failures import Failed

_PREFIX = "gpu-"


class Transfer:
    """One copy in the background. Leaving the `with` block awaits it, or after an error ends it."""

    def __init__(self, gpus: Sequence[str]) -> None:
        self._gpus = gpus
        self._started: Copier | None = None
        self._thread = ThreadPoolExecutor(1)
        self._result: Callable[[], None] = lambda: None
        self.suspended = threading.Event()
        """To be set once the driver has freed the rest of the job's GPU memory."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.suspended.set()
        if error and self._started:
            self._started.abandon()
        self._thread.shutdown()
        if self._started:
            self._started.close()
        if not error:
            self._result()

    def warm(self) -> None:
        """Start the copier while the job still runs."""
        self._copier().await_driver()

    def save(self, blocks: Mapping[int, Sequence[Block]], take: Take) -> None:
        """Begin to save blocks, which are given by pid."""
        named = {
            f"{_PREFIX}{processes.inner_pid(pid)}-{block.id:x}": block
            for pid, of_process in blocks.items()
            for block in of_process
        }

        if not named:
            return
        copier, sources = self._copier(), self._contents(named)

        def run() -> None:
            if not started:
                self.suspended.wait()
                copier.start()
            take.blocks(sources, copier.buffers)

        started = False
        with contextlib.suppress(Failed):  # The job may fill its GPU, or have it in exclusive mode.
            copier.start()
            started = True
        self._begin(run)
        # The driver does one such thing at a time, so the copy would wait for the whole suspend.
        with contextlib.suppress(Failed):  # The copy reports any failure that lasts.
            for source in sources if started else ():
                source.map()

    def load(self, store: Store, manifest: Manifest, blocks: Mapping[str, Block]) -> None:
        """Begin to make and fill blocks, which are given by the names of their streams."""
        if not blocks:
            return
        copier, sinks = self._copier(), {each.name: each for each in self._contents(blocks)}

        def run() -> None:
            copier.start()
            transfer.fill(store, manifest, sinks, copier.buffers)

        self._begin(run)

    def _copier(self) -> Copier:
        self._started = self._started or Copier(self._gpus[0])
        return self._started

    def _contents(self, blocks: Mapping[str, Block]) -> list[Contents]:
        return [Contents(name, block, self._copier()) for name, block in blocks.items()]

    def _begin(self, run: Callable[[], None]) -> None:
        def run_and_end() -> None:
            with contextlib.closing(self._copier()):
                run()

        self._result = self._thread.submit(run_and_end).result


def holds_block(stream: Stream) -> bool:
    return stream.kind == "range" and stream.name.startswith(_PREFIX)


def listed_in(manifest: Manifest) -> Iterator[tuple[str, int, Block]]:
    """Yield each block of an image, with the name of its stream and its process's inner pid."""
    for stream in filter(holds_block, manifest.streams):
        inner_pid, block_id = stream.name.removeprefix(_PREFIX).split("-")
        yield stream.name, int(inner_pid), Block(int(block_id, 16), stream.size)


def verify(store: Store, manifest: Manifest) -> None:
    """Check an image's blocks without a GPU."""
    streams = tuple(filter(holds_block, manifest.streams))
    transfer.verify(store, manifest.model_copy(update={"streams": streams}))
