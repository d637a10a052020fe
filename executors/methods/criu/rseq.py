"""Where the kernel tells a process's threads which processor they are on.

It writes there while CRIU restores them, and need not write again, so a saved copy must not
replace those bytes. The addresses are in CRIU's core files.
"""

from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf

_THREAD_CORE, _RSEQ_ENTRY = 5, 15
_ADDRESS, _SIZE = 1, 2


def areas(images: Path, pid: int) -> list[range]:
    """In order."""
    threads = (processes.inner_pid(int(each.name)) for each in processes.entries(pid, "task"))
    found = (_area(images / f"core-{thread}.img") for thread in threads)
    return sorted(filter(None, found), key=lambda area: area.start)


def _area(core: Path) -> range:
    thread = protobuf.part(protobuf.read(core), _THREAD_CORE)
    numbers = protobuf.numbers(protobuf.part(thread, _RSEQ_ENTRY))
    address = numbers.get(_ADDRESS, 0)
    return range(address, address + numbers.get(_SIZE, 0))
