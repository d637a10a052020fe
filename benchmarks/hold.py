"""A job that holds incompressible bytes, on a GPU or in its own memory, and prints `step TIME`.

When the file ASK appears it prints whether its bytes are intact, and draws new ones, so that no
save can share anything with the one before. If ASK says `finish`, it exits instead.
"""

import argparse
import os
import random
import time
import zlib
from pathlib import Path

BLOCK = 64 * 1024**2


class HostBlocks:
    def __init__(self, count: int) -> None:
        self.blocks = [bytearray(BLOCK) for _ in range(count)]

    def draw(self) -> None:
        noise = memoryview(os.urandom(2 * BLOCK))
        for block in self.blocks:
            start = random.randrange(BLOCK)
            memoryview(block)[:] = noise[start : start + BLOCK]

    def checksums(self) -> list[int]:
        return [zlib.crc32(block) for block in self.blocks]

    def work(self) -> None:
        pass


class GpuBlocks:
    def __init__(self, count: int) -> None:
        import torch

        self.blocks = [
            torch.empty(BLOCK // 8, dtype=torch.long, device="cuda") for _ in range(count)
        ]

    def draw(self) -> None:
        for block in self.blocks:
            block.random_(-(2**63), None)

    def checksums(self) -> list[int]:
        sums = (block.view(-1, 512).sum(1).cpu().numpy() for block in self.blocks)
        return [zlib.crc32(each.tobytes()) for each in sums]

    def work(self) -> None:
        self.blocks[0][0].item()


class JaxBlocks:
    """JAX takes most of the GPU for its pool, however little of that it uses."""

    def __init__(self, count: int) -> None:
        import jax

        self.jax, self.count = jax, count

    def draw(self) -> None:
        keys = self.jax.random.split(self.jax.random.key(random.randrange(2**31)), self.count)
        self.blocks = [self.jax.random.bits(key, (BLOCK // 4,)) for key in keys]

    def checksums(self) -> list[int]:
        return [zlib.crc32(block.reshape(-1, 1024).sum(1).tobytes()) for block in self.blocks]

    def work(self) -> None:
        self.blocks[0][0].item()


KINDS = {"cuda": GpuBlocks, "jax": JaxBlocks, "cpu": HostBlocks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ask", type=Path)
    parser.add_argument("--gib", type=float, required=True)
    parser.add_argument("--device", choices=KINDS, required=True)
    options = parser.parse_args()
    held = KINDS[options.device](int(options.gib * 2**30 / BLOCK))
    while True:
        held.draw()
        drawn = held.checksums()
        options.ask.unlink(missing_ok=True)
        while not options.ask.exists():
            held.work()
            print("step", time.time(), flush=True)
            time.sleep(0.01)
        print("intact", held.checksums() == drawn, flush=True)
        if options.ask.read_text() == "finish":
            return


if __name__ == "__main__":
    main()
