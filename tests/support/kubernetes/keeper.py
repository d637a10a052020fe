"""The process that owns a cluster's folder and cgroups, and removes them when it is told to.

It prints the folder. It ends at SIGTERM, at the end of its input (so when the test dies), or
after a few hours. With `--detached` it ignores its input.
"""

import contextlib
import fcntl
import os
import shutil
import signal
import sys
import tempfile
import threading
from pathlib import Path

from support.kubernetes import cgroups

_PREFIX = "decamp-cluster-"
_LONGEST_LIFE = 4 * 3600
_ENDINGS = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


def group_of(folder):
    return [Path(line) for line in (folder / "cgroups").read_text().splitlines()]


def _remove_abandoned():
    """A keeper cannot clean up if its whole PID namespace is killed. The next one does."""
    for record in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/cgroups"):
        with contextlib.suppress(OSError), (record.parent / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if cgroups.remove(group_of(record.parent)):
                shutil.rmtree(record.parent)


def _end_with_input():
    while os.read(0, 1):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


def main():
    signal.pthread_sigmask(signal.SIG_BLOCK, _ENDINGS)
    _remove_abandoned()
    with contextlib.ExitStack() as stack:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        fcntl.flock(stack.enter_context((folder / "lock").open("w")), fcntl.LOCK_EX)
        stack.callback(shutil.rmtree, folder)
        group = cgroups.child(cgroups.parent(), folder.name)
        (folder / "cgroups").write_text("".join(f"{each}\n" for each in group))
        (folder / "keeper.pid").write_text(str(os.getpid()))
        stack.callback(cgroups.destroy, group)
        cgroups.make(group)
        cgroups.prepare_for_children(group)
        cgroups.make(cgroups.child(group, "control"))
        print(folder, flush=True)
        if "--detached" not in sys.argv:
            threading.Thread(target=_end_with_input, daemon=True).start()
        signal.sigtimedwait(_ENDINGS, _LONGEST_LIFE)


if __name__ == "__main__":
    main()
