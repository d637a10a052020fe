"""Capabilities that a root job had on its old node, and that this executor cannot grant.

A container's root often lacks some. CRIU would crash the job as it restored them, and then hang.
So they are taken out of the image, and the job has what it would have if it had started here.
"""

import os
from pathlib import Path

from decamp.executors.linux import processes
from decamp.executors.methods.criu import protobuf


def limit(images: Path) -> None:
    ours = int(processes.status(os.getpid())["CapBnd"], 16)
    for path in images.glob("core-*.img"):
        with protobuf.amending(path) as (core,):
            it = core.thread_core.creds
            for words in (it.cap_inh, it.cap_prm, it.cap_eff, it.cap_bnd, it.cap_amb):
                for index in range(len(words)):
                    words[index] &= ours >> 32 * index
