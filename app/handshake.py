"""The `application` handshake, for a training loop.

    handshake = Handshake()
    if handshake.restored:
        load(handshake.restored)
    while training:
        step()
        handshake.offer(save)

It needs only the standard library, so this file may be copied into a project. Outside decamp it
does nothing.
"""

import atexit
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

__all__ = ["Handshake"]

_POLL = 0.02
_SIZES = ("DECAMP_MEMBERS", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
"""The environment variables in which launchers give the number of ranks."""


class Handshake:
    """Make one early, in the main thread of every rank."""

    restored: Path | None
    """The folder that holds what the job last saved. None on a first or a cold start."""

    def __init__(self, everyone: Callable[[bool], bool] | None = None) -> None:
        """`everyone` is a collective call: it returns whether every rank passed it True.

        By default the ranks are those of `torch.distributed`, or else this process is alone.
        """
        self._everyone = everyone
        self._paths = [
            Path(os.environ[name])
            for name in ("DECAMP_SAVE_DIR", "DECAMP_ASKED", "DECAMP_SAVED")
            if "DECAMP_ASKED" in os.environ
        ]
        self.restored = self._paths[0] if self._paths and any(self._paths[0].iterdir()) else None
        if self._paths:
            # A handler shows decamp that the job can save. A file tells every rank when to.
            number = signal.Signals[f"SIG{os.environ['DECAMP_SIGNAL']}"]
            signal.signal(number, _do_nothing)
            signal.siginterrupt(number, False)
            atexit.register(_decline, number, self._paths[1], os.getpid())

    def offer(self, save: Callable[[Path], object]) -> bool:
        """Call `save` with the folder to write to, if a save is wanted, and say whether one was.

        Every rank must offer at the same steps. After a final save this never returns.
        """
        if not self._paths:
            return False
        folder, asked, saved = self._paths
        everyone = self._everyone = self._everyone or _usual_agreement()
        # Each local rank makes a folder before the vote. The last to remove its own tells decamp.
        # A collective call cannot replace that, since decamp may freeze another node at once.
        writing = saved.with_name("writing") / str(os.getpid())
        if mine := _request(asked):
            _sign_in(writing)
        # The second vote checks that all ranks saw the same request, and not a cancelled one.
        if agreed := everyone(bool(mine)) and everyone(_request(asked) == mine):
            save(folder)
        if mine:
            writing.rmdir()
        if not agreed:
            return False
        with contextlib.suppress(OSError):
            writing.parent.rmdir()
            # To answer a later request with this save would leave the other members waiting.
            if _request(asked) == mine:
                saved.with_name("waits").touch()  # So that an exit soon after is the job's own.
                saved.touch()
        # Poll, since an upload may take longer than the timeout of one collective call.
        while not everyone(not saved.exists()):
            time.sleep(_POLL)
        return True


def _do_nothing(*_: object) -> None:
    pass


def _decline(number: int, asked: Path, pid: int) -> None:
    """Delete the save request at exit, so that decamp does not blame the exit on its signal."""
    if os.getpid() == pid and signal.getsignal(number) is _do_nothing:
        asked.unlink(missing_ok=True)


def _request(asked: Path) -> tuple[int, int] | None:
    """Identify the pending save request by its file's inode and mtime, or return None."""
    try:
        status = asked.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns


def _sign_in(writing: Path) -> None:
    """Mark this rank as writing, and remove the marks of ranks that died in an earlier save."""
    writing.mkdir(parents=True, exist_ok=True)
    for other in writing.parent.iterdir():
        if not Path("/proc", other.name).exists():
            with contextlib.suppress(OSError):
                other.rmdir()


def _usual_agreement() -> Callable[[bool], bool]:
    torch = sys.modules.get("torch")
    if not (torch and torch.distributed.is_available() and torch.distributed.is_initialized()):
        if any(int(os.environ.get(name) or 1) > 1 for name in _SIZES):
            raise RuntimeError(
                "this job has several ranks, which must agree on the step at which they save; "
                "call torch.distributed.init_process_group first, or give Handshake `everyone`"
            )
        return bool
    group = torch.distributed.new_group(backend="gloo")  # On the CPU, so that no GPU waits for it.

    def everyone(mine: bool) -> bool:
        vote = torch.tensor([int(mine)], device="cpu")
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group)
        return bool(vote)

    return everyone
