"""A job's temporary files and output pipe, which are cleaned up however the wrapper ends.

Run as a program, it is the guard that clears up after a wrapper that was killed.
"""

import contextlib
import os
import select
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path

from decamp.executors.agent.shim_pool import stop_members
from decamp.executors.linux import privileges

_PIPES = Path("/run/decamp-exec")
# The guard is only a shell until needed. It inherits the lock, so the lock outlasts the job.
_GUARD = 'trap "" HUP INT TERM USR1 USR2 XCPU; read -r _ || exec "$@"'
_TO_DRAIN = 10.0
_REMOVALS = 4


class Workspace:
    def __init__(self, key: str, locks: Sequence[int]) -> None:
        self._path = Path(tempfile.mkdtemp(prefix="decamp-exec-"))
        self.state_dir = self._path / "state"
        self.output = _pipe_for(key, self._path)
        """The job's log: a named pipe that is copied to the wrapper's stdout."""
        clear = (sys.executable, "-P", "-m", __name__, self._path, self.output)
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "decamp-guard", *clear],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=locks,
            start_new_session=True,
        )
        self.output.unlink(missing_ok=True)
        os.mkfifo(self.output, 0o600)
        self._mouth = os.open(self.output, os.O_RDWR)  # Held open to avoid EOF between two runs.
        source = os.open(self.output, os.O_RDONLY)
        self._relay = threading.Thread(target=_relay, args=(source,), daemon=True)
        self._relay.start()

    def close(self) -> None:
        """Stop the job's processes, wait for them and clean up. Stop the executor first."""
        _clear(self._path, self.output)
        self._guard.communicate(b"\n")
        os.close(self._mouth)
        self._relay.join(_TO_DRAIN)


def own_output() -> tuple[Path, ...]:
    """Return the files behind stdout and stderr. Slurm's may be where a restore reverts files."""
    paths = (Path(f"/proc/self/fd/{number}").resolve() for number in (1, 2))
    return tuple({path for path in paths if os.path.isfile(path)})  # noqa: PTH113


def _pipe_for(key: str, workspace: Path) -> Path:
    """Return the output pipe's path. As root it never varies, since CRIU images record it."""
    with contextlib.suppress(OSError):
        if privileges.may_change_user():
            _PIPES.mkdir(mode=0o700, exist_ok=True)
            return _PIPES / key
    return workspace / "output"


def _relay(source: int) -> None:
    while data := os.read(source, 2**16):
        with contextlib.suppress(OSError):  # A closed stdout must not kill the job.
            while data:
                select.select([], [1], [])  # It may have been left non-blocking.
                data = data[os.write(1, data) :]


def _clear(workspace: Path, output: Path) -> None:
    stop_members(workspace / "state")
    output.unlink(missing_ok=True)
    # A shim's standby starts when that has exited, and may create its few files meanwhile.
    for _ in range(_REMOVALS):
        shutil.rmtree(workspace, ignore_errors=True)


if __name__ == "__main__":
    _clear(*map(Path, sys.argv[1:]))
