"""Reads fanotify's events from inside a job's PID namespace, and passes them to the shim.

The kernel numbers an event's process as its reader would. So here the job's events have a pid,
even after their process has exited, and everybody else's have none.

It also keeps the kernel's queue short, which every writer searches for an event to merge with.

It runs as a script under `python -I -S`, with the group's descriptor and a size as arguments. It
writes the length of each read and then what was read. It answers each byte on its input with all
the events so far, and then an empty read.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all the rest.
import os
import select
import sys
import time

_PAUSE = 0.002
_LONGEST_EVENT = 1024


def main(group: int, size: int) -> None:
    # A job may signal every process that it can see, and so may its scheduler.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    with open("/proc/self/comm", "w") as name:  # noqa: PTH123
        name.write("decamp-files")
    while True:
        asked = 0 in select.select([0, group], [], [])[0]
        while _pass_on(group, size) > size - _LONGEST_EVENT:
            pass
        if not asked:
            time.sleep(_PAUSE)
        elif os.read(0, 1):
            _write(b"")
        else:
            return


def _pass_on(group: int, size: int) -> int:
    try:
        _write(events := os.read(group, size))
    except BlockingIOError:
        return 0
    return len(events)


def _write(events: bytes) -> None:
    sys.stdout.buffer.write(len(events).to_bytes(4, "little") + events)
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
