"""Reads fanotify's events from inside a job's PID namespace, and passes them to the shim.

The kernel numbers an event's process as its reader would. So here the job's events have a pid,
even after their process has exited, and everybody else's have none.

It runs as a script under `python -I -S`, with the group's descriptor and a size as arguments. For
each byte on its input, it writes the length of one read and then what was read.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes longer to import than all the rest.
import os
import sys


def main(group: int, size: int) -> None:
    # A job may signal every process that it can see, and so may its scheduler.
    _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    with open("/proc/self/comm", "w") as name:  # noqa: PTH123
        name.write("decamp-files")
    while os.read(0, 1):
        try:
            events = os.read(group, size)
        except BlockingIOError:
            events = b""
        sys.stdout.buffer.write(len(events).to_bytes(4, "little") + events)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
