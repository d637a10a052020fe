"""The host memory that an image says it needs."""

from support.bench import until
from support.jobs import python, saver
from support.programs import need_criu

MIB = 2**20

SHARING = """
import mmap, os, time
MIB = 2**20
private, untouched = b"x" * (64 * MIB), mmap.mmap(-1, 1024 * MIB, mmap.MAP_PRIVATE)
for path in ("/dev/shm/kept", "/var/tmp/travels"):
    with open(path, "wb") as file:
        file.writelines([b"y" * MIB] * 32)
for _ in range(3):
    if not os.fork():
        break
else:
    print("ready")
time.sleep(600)
"""


def test_it_counts_shared_pages_once_and_neither_untouched_ones_nor_files(bench):
    need_criu()
    node = bench.start("a")
    member = bench.member(node, bench.spec(*python(SHARING))).start()
    until(bench.lines)
    assert 96 * MIB < member.save().image.origin.memory < 128 * MIB

    member = bench.member(node, bench.spec(*saver()), job="j2").start()
    assert 0 < member.save("application").image.origin.memory < 16 * MIB
