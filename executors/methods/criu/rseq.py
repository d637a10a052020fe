"""Finds the rseq areas, in which the kernel tells a process's threads which CPU they are on.

It writes there while CRIU restores them, and need not write again, so a saved copy must not replace
those bytes. The addresses are in CRIU's core files.
"""

from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf


def areas(images: Path, pid: int) -> list[range]:
    """Return the address ranges of a process's rseq areas, sorted."""
    threads = (processes.inner_pid(int(each.name)) for each in processes.entries(pid, "task"))
    entries = (protobuf.core(images, thread).thread_core.rseq_entry for thread in threads)
    found = (range(it.rseq_abi_pointer, it.rseq_abi_pointer + it.rseq_abi_size) for it in entries)
    return sorted(filter(None, found), key=lambda area: area.start)
