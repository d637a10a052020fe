"""Knows shared memory by its inode, as PyTorch does, and keeps some while it makes more."""

import itertools
import mmap
import os
import sys
import time


def share():
    file = os.open("/dev/shm", os.O_TMPFILE | os.O_RDWR)
    os.ftruncate(file, mmap.PAGESIZE)
    status, memory = os.fstat(file), mmap.mmap(file, 0)
    os.close(file)
    return (status.st_dev, status.st_ino), memory


for _ in range(20):
    share()
kept = dict(share() for _ in range(5))
for step in itertools.count(1):
    if any(share()[0] in kept for _ in range(30)):
        sys.exit("a new file has the number of one that is still in use")
    print(step, flush=True)
    time.sleep(0.05)
