"""Starting shims, and ending those of an executor that has stopped."""

import contextlib
import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from decamp.events.commands import Stop
from decamp.executors.linux import cgroup
from decamp.executors.protocol.failures import Failed
from decamp.executors.shim import standby
from decamp.executors.state.member_dir import MemberFolder, member_folders, notify, private, replace


class ShimPool:
    """Starts shims, and keeps a spare so that Python's start-up adds nothing to a move's pause."""

    def __init__(self, descriptors: Sequence[int] = ()) -> None:
        """`descriptors` are passed to each shim, for its job."""
        self._descriptors = descriptors
        self._lock = threading.Lock()
        self._spare: subprocess.Popen[bytes] | None = None
        self._children: list[subprocess.Popen[bytes]] = []

    def replenish(self) -> None:
        with self._lock:
            self._children = [child for child in self._children if child.poll() is None]
            if self._spare not in self._children:
                self._spare = self._spawn()

    def assign(self, folder: MemberFolder) -> None:
        """Hand a member to a shim, and wait until it takes over. It exits if the member ended."""
        with self._lock:
            shim, self._spare = self._spare, None
            if shim is None or shim.poll() is not None:
                shim = self._spawn()
        assert shim.stdin and shim.stdout
        with contextlib.suppress(BrokenPipeError), shim.stdin:
            shim.stdin.write(os.fsencode(folder.path))
        with shim.stdout:
            said = shim.stdout.read().decode(errors="replace").strip()
        if "Traceback" in said or shim.poll():
            cause = said.rpartition("\n")[2] or f"exit status {shim.returncode}"
            raise Failed("no_shim", f"a shim could not start: {cause}; check decamp's installation")

    def close(self) -> None:
        with self._lock:
            if spare := self._spare:
                self._spare = None
                spare.kill()
                spare.communicate()

    def _spawn(self) -> subprocess.Popen[bytes]:
        shim = subprocess.Popen(
            [sys.executable, "-P", "-m", standby.MODULE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=self._descriptors,
            start_new_session=True,
        )
        self._children.append(shim)
        return shim


def stop_members(state_dir: Path, grace: float = 0.0) -> None:
    """End every member and shim without the engine, and block until they are gone.

    With a `grace`, the jobs first get SIGTERM. Another call without one cuts that short.
    """
    folders = [folder for folder in member_folders(state_dir.absolute()) if folder.record.exists()]
    for folder in folders:
        # Serial 0 cannot be mistaken for a command of the engine's.
        stop = Stop(
            node="-", incarnation="", expires=0, member=folder.member, serial=0, grace=grace
        )
        replace(folder.commands / "stop.json", stop.model_dump_json().encode())
        notify(folder.shim_fifo)
    shims = ShimPool()
    for folder in folders:
        while True:
            with open(folder.lock, "ab", opener=private) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                record = folder.read_record()
            if record.phase.gone:
                break
            shims.assign(folder)
            time.sleep(0.05)  # For the new shim to take the lock.
        give_up = time.monotonic() + 1
        while not cgroup.remove(record.cgroups) and time.monotonic() < give_up:
            time.sleep(0.01)
