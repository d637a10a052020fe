"""Makes room under a pod's memory limits for the GPU memory that the driver stages in its job."""

import contextlib
import errno
import logging
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from decamp.events.values import Model
from decamp.executors.linux import cgroup
from decamp.executors.pods.container import PodContainer
from decamp.executors.state.member_dir import replace

log = logging.getLogger(__name__)

_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes", "memory.memsw.limit_in_bytes")
"""From the inside out: in version 1 the last may never be below the one before."""
_RECLAIMABLE = ("active_file", "inactive_file", "slab_reclaimable")
_UNLIMITED = 2**62


class _Raised(Model):
    v: Literal[1] = 1
    limits: dict[Path, int] = {}  # noqa: RUF012
    """The pod's own limits, by file, innermost first."""
    by: int = 0


class MemoryLimit:
    def __init__(self, container: PodContainer, record: Path) -> None:
        """`record` is written ahead of any change, so that a later shim can undo it."""
        self._container, self._record = container, record

    def raise_by(self, size: int) -> None:
        """Set the limits at least this far above the pod's own."""
        was = self._read()
        if (size := -(-size // mmap.PAGESIZE) * mmap.PAGESIZE) <= was.by:
            return
        raised = _Raised(limits=was.limits or dict(self._limits()), by=size)
        replace(self._record, raised.model_dump_json().encode())
        for file, limit in reversed(raised.limits.items()):
            file.write_text(str(limit + size))

    def put_back(self) -> None:
        """Restore the pod's own limits. If one is still exceeded, a later call tries again."""
        raised = self._read()
        try:
            for file, limit in raised.limits.items():
                with contextlib.suppress(FileNotFoundError):  # The pod has ended.
                    _lower(file, limit)
        except OSError as error:
            log.warning("the pod's memory limit cannot be lowered yet: %s", error)
        else:
            self._record.unlink(missing_ok=True)

    def _read(self) -> _Raised:
        with contextlib.suppress(FileNotFoundError):
            return _Raised.model_validate_json(self._record.read_bytes())
        return _Raised()

    def _limits(self) -> Iterator[tuple[Path, int]]:
        for own in cgroup.of(self._container.pid):
            for folder in filter(self._is_the_pods, (own, *own.parents)):
                for file in (folder / name for name in _FILES):
                    with contextlib.suppress(FileNotFoundError, ValueError):  # It may be `max`.
                        if (limit := int(file.read_text())) < _UNLIMITED:
                            yield file, limit

    def _is_the_pods(self, folder: Path) -> bool:
        """The systemd driver writes the pod's UID with underscores."""
        return self._container.pod in str(folder).replace("_", "-")


def _lower(file: Path, limit: int) -> None:
    """Refuse a limit that is exceeded, as version 1 does. Version 2 would kill the container."""
    if file.name == "memory.max":
        stat = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
        reclaimable = sum(int(stat.get(name, 0)) for name in _RECLAIMABLE)
        if int(file.with_name("memory.current").read_text()) - reclaimable > limit:
            raise OSError(errno.EBUSY, "the pod uses more than its own limit")
    file.write_text(str(limit))
