"""Huge pages for a restore's full mappings, with real CRIU."""

import mmap
import re
from pathlib import Path

import pytest

from decamp.executors.linux import processes
from decamp.executors.methods.criu import hugepages
from support.bench import until
from support.jobs import python

JOB = """
import ctypes, hashlib, mmap, os, time
MIB, kept = 2**20, []
for size, advice in (10, mmap.MADV_NORMAL), (20, mmap.MADV_NORMAL), (10, mmap.MADV_NOHUGEPAGE):
    made = mmap.mmap(-1, size * MIB + 4096, mmap.MAP_PRIVATE)
    made.madvise(advice)
    made.write(os.urandom(10 * MIB))
    kept.append(made)
starts = [ctypes.addressof(ctypes.c_char.from_buffer(made)) for made in kept]
for made, start in zip(kept, starts):  # Its last page keeps it from merging with the next.
    ctypes.CDLL(None).mprotect(ctypes.c_void_p(start + len(made) - 4096), 4096, 0)
while True:
    print(*starts, hashlib.md5(b"".join(made[: 10 * MIB] for made in kept)).hexdigest())
    time.sleep(0.1)
"""


def advice(pid, address):
    smaps = processes.read(pid, "smaps").decode()
    for start, end, flags in re.findall(r"(?ms)^(\w+)-(\w+) .*?^VmFlags:(.*?)$", smaps):
        if int(start, 16) <= address < int(end, 16):
            return set(flags.split()) & {"hg", "nh"}
    return None


@pytest.mark.skipif(not hugepages.available(), reason="this kernel has no huge pages")
def test_only_a_full_mapping_that_has_not_refused_them_is_advised(bench, pair):
    a, b = pair
    source = bench.member(a, bench.spec(*python(JOB))).start()
    until(bench.lines)
    *starts, _ = bench.lines()[0].split()
    assert [advice(source.pids()[1], int(at)) for at in starts] == [set(), set(), {"nh"}]
    image = source.save(final=True).image
    source.stop()
    before = len(bench.lines())
    target = bench.member(b, source.spec).start(image)
    assert [advice(target.pids()[1], int(at)) for at in starts] == [{"hg"}, set(), {"nh"}]
    until(lambda: len(bench.lines()) > before + 2)
    assert len(set(bench.lines()[: before + 2])) == 1


def test_a_kernel_without_them_is_given_no_advice(monkeypatch):
    monkeypatch.setattr(mmap, "MADV_HUGEPAGE", 9999)  # It is refused in the same way.
    monkeypatch.setattr(hugepages, "_filled", pytest.fail)
    hugepages.advise(Path("images"), "a manifest")
    assert not hugepages.available()
