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

from __future__ import annotations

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
        self._requests = requests = Requests() if "DECAMP_ASKED" in os.environ else None
        self.restored = requests.folder if requests and any(requests.folder.iterdir()) else None
        if requests:
            # A handler shows decamp that the job can save. A file tells every rank when to.
            number = signal.Signals[f"SIG{os.environ['DECAMP_SIGNAL']}"]
            signal.signal(number, _do_nothing)
            signal.siginterrupt(number, False)
            atexit.register(_decline, number, requests.asked, os.getpid())
            with contextlib.suppress(OSError):  # Shows `decamp exec` what the handler is for.
                requests.asked.with_name("waits").touch()

    def offer(self, save: Callable[[Path], object]) -> bool:
        """Call `save` with the folder to write to, if a save is wanted, and say whether one was.

        Every rank must offer at the same steps. After a final save this never returns.
        """
        if not (requests := self._requests):
            return False
        everyone = self._everyone = self._everyone or _usual_agreement()
        if mine := requests.pending():
            requests.sign_in()
        if not requests.confirm(mine, everyone(bool(mine)), everyone):
            return False
        try:
            save(requests.folder)
        except BaseException:
            requests.fail()
            raise
        requests.finish(mine)
        return requests.wait(mine)


class Requests:
    """The files through which decamp asks the ranks of one node to save, and they answer.

    Each rank signs in before the vote, and the last to sign out tells decamp. No collective call
    follows the save, since decamp may freeze or kill another node as soon as that has answered.
    """

    def __init__(self) -> None:
        self.folder = Path(os.environ["DECAMP_SAVE_DIR"])
        self.asked = Path(os.environ["DECAMP_ASKED"])
        self._saved = Path(os.environ["DECAMP_SAVED"])
        self._writers = self._saved.with_name("writing")
        self._failed = self._saved.with_name("failed")

    @property
    def _mark(self) -> Path:
        return self._writers / str(os.getpid())

    def pending(self) -> str | None:
        """Identify the pending request by its file's inode and mtime, or return None."""
        try:
            status = self.asked.stat()
        except FileNotFoundError:
            return None
        return f"{status.st_ino}-{status.st_mtime_ns}"

    def sign_in(self) -> None:
        """Mark this rank as writing, and remove the marks of ranks that died in an earlier save."""
        self._mark.mkdir(parents=True, exist_ok=True)
        for other in self._writers.iterdir():
            if not Path("/proc", other.name).exists():
                with contextlib.suppress(OSError):
                    other.rmdir()

    def confirm(
        self, request: str | None, all_asked: bool, everyone: Callable[[bool], bool]
    ) -> bool:
        """Vote again, to check that no rank saw a request that has since been called off."""
        if all_asked:
            with contextlib.suppress(OSError):
                self._failed.rmdir()  # Every rank has left the last save, and none is in the next.
            if everyone(self.pending() == request):
                return True
        if request:
            with contextlib.suppress(OSError):
                self._mark.rmdir()
        return False

    def finish(self, request: str | None, commit: Callable[[], object] = bool) -> bool:
        """Sign out, and say if this rank was the node's last, which commits and tells decamp."""
        self._mark.rmdir()
        try:
            self._writers.rmdir()
        except OSError:
            return False
        # To answer a later request with this save would leave the other members waiting.
        if self.pending() == request and not self._failed.exists():
            commit()
            self._saved.with_name("waits").touch()  # So that an exit soon after is the job's own.
            if self.pending() == request:
                self._saved.touch()
        return True

    def fail(self) -> None:
        """Tell the node's other ranks that there will be no save."""
        with contextlib.suppress(OSError):
            try:
                self._mark.rename(self._failed)  # Unlike a new file, this works on a full disk.
            except FileNotFoundError:
                self._failed.mkdir()

    def wait(self, request: str | None) -> bool:
        """Wait until decamp has done with the folder. Return False if a rank failed to save."""
        while not self._failed.exists():
            if self.pending() != request and not self._saved.exists():
                return True
            time.sleep(_POLL)
        return False


def _do_nothing(*_: object) -> None:
    pass


def _decline(number: int, asked: Path, pid: int) -> None:
    """Delete the save request at exit, so that decamp does not blame the exit on its signal."""
    if os.getpid() == pid and signal.getsignal(number) is _do_nothing:
        asked.unlink(missing_ok=True)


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
