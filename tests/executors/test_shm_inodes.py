import mmap
import os
import tempfile

from decamp.executors.linux.descriptors import opened
from decamp.executors.methods.criu import shm_inodes


def test_a_device_that_the_job_has_had_skips_every_inode_that_it_may_remember():
    with opened("/dev/shm", os.O_PATH) as folder, tempfile.TemporaryFile(dir="/dev/shm") as file:
        file.truncate(1)
        status = os.fstat(file.fileno())
        with mmap.mmap(file.fileno(), 0):
            noted = shm_inodes.note(folder, [os.getpid()], {1: 7})
        assert noted[1] == 7 and noted[status.st_dev] >= status.st_ino

        shm_inodes.skip(folder, {status.st_dev: status.st_ino + 30_000})
        with tempfile.TemporaryFile(dir="/dev/shm") as new:
            assert os.fstat(new.fileno()).st_ino > status.st_ino + 30_000
