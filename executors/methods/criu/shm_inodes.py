"""Keeps a restored job's new files in /dev/shm from having the inode numbers of its old ones.

PyTorch remembers each shared tensor by its file's device and inode, and takes a file with the same
pair for the same tensor. A new /dev/shm counts from the start again, and often has the same device.
A data loader would then silently give an old batch in place of a new one.
"""

import os
from collections.abc import Iterable

from decamp.executors.linux import processes

_RECENT = 20_000
"""A tensor that is this new is taken to be a batch, which does not outlast as many more."""
_MOST = 5_000_000
"""It takes some seconds to use up a million numbers."""


def highest_to_avoid(folder: int, pids: Iterable[int], earlier: int) -> int:
    """Return the number that a restore must skip to. `earlier` is what this run has skipped to."""
    device = os.fstat(folder).st_dev
    name = b"%02x:%02x" % (os.major(device), os.minor(device))
    lines = (line.split() for pid in pids for line in processes.read(pid, "maps").splitlines())
    if not (mapped := sorted({int(each[4]) for each in lines if each[3] == name})):
        return earlier
    highest, latest = earlier, _use_one(folder) or 0
    for number in mapped:
        if number <= min(max(latest - _RECENT, highest + _RECENT), _MOST):
            highest = max(highest, number)
    return highest


def skip_to(folder: int, highest: int) -> None:
    last = 0
    # Only a tmpfs counts upwards. A disk gives the same number again.
    while last < highest and (number := _use_one(folder)) and number > last:
        last = number


def _use_one(folder: int) -> int | None:
    try:
        file = os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=folder)
    except OSError:  # Nor can the job make files there.
        return None
    try:
        return os.fstat(file).st_ino
    finally:
        os.close(file)
