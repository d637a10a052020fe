"""Capabilities that a root job had on its old node, and that this executor cannot grant.

A container's root often lacks some. CRIU would crash the job as it restored them, and then hang.
So they are taken out of the image, and the job has what it would have if it had started here.
"""

import os
from collections import Counter
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf

_THREAD_CORE, _CREDENTIALS = 5, 10
_SETS = (9, 10, 11, 12, 19)
"""Inheritable, permitted, effective, bounding and ambient. Each is a list of 32-bit words."""


def limit(images: Path) -> None:
    ours = int(processes.status(os.getpid())["CapBnd"], 16)
    for path in images.glob("core-*.img"):
        core = protobuf.read(path)
        thread = protobuf.part(core, _THREAD_CORE)
        credentials = protobuf.part(thread, _CREDENTIALS)
        if (limited := _within(credentials, ours)) != credentials:
            thread = protobuf.replace(thread, _CREDENTIALS, limited)
            protobuf.write(path, protobuf.replace(core, _THREAD_CORE, thread))


def _within(credentials: bytes, ours: int) -> bytes:
    parts = []
    words_seen: Counter[int] = Counter()
    for number, word, encoded in protobuf.fields(credentials):
        if number in _SETS and isinstance(word, int):
            encoded = protobuf.field(number, word & (ours >> 32 * words_seen[number]))
            words_seen[number] += 1
        parts.append(encoded)
    return b"".join(parts)
