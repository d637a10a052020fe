"""Keeps a restored job's new files in /dev/shm from being taken for its old ones.

PyTorch remembers each shared tensor by its file's device and inode, and takes a file with the same
pair for the same tensor. A new /dev/shm counts from the start again, and often has the same device.
A data loader would then silently give an old batch in place of a new one.

The sandbox's /dev/shm is given a device that the job has not had. A pod's or the host's cannot be
chosen, so its inode numbers are used up instead.
"""

import os
from collections.abc import Iterable, Mapping

from decamp.executors.linux import processes


def note(folder: int, pids: Iterable[int], earlier: Mapping[int, int]) -> dict[int, int]:
    """Return the highest inode that the job may remember on each device, this one included."""
    device = os.fstat(folder).st_dev
    name = b"%02x:%02x" % (os.major(device), os.minor(device))
    lines = (line.split() for pid in pids for line in processes.read(pid, "maps").splitlines())
    mapped = [int(each[4]) for each in lines if each[3] == name]
    return {**earlier, **({device: max(earlier.get(device, 0), *mapped)} if mapped else {})}


def skip(folder: int, remembered: Mapping[int, int]) -> None:
    last, highest = 0, remembered.get(os.fstat(folder).st_dev, 0)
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
