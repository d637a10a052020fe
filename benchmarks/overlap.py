"""How much of a move's pause is saved when the target fetches while the source still writes.

    sudo .venv/bin/python benchmarks/overlap.py [--mib 1024] [--rate 100]

It needs SeaweedFS's `weed` on PATH. Each node reaches that S3 server on loopback through a relay
that carries `--rate` MB a second each way, as its own network link would.
"""

import argparse
import asyncio
import os
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from pause import Job

from support.fleet import Fleet
from support.s3 import S3Server

ROUNDS = 3


class Changing(Job):
    """Draws new bytes after each move, so that what its last checkpoint lends is of no use."""

    def ask(self, what: str) -> None:
        super().ask("again")


class Link:
    def __init__(self, port: int, rate: float) -> None:
        self._port, self._rate = port, rate
        self._free_at = {"up": 0.0, "down": 0.0}
        loop = asyncio.new_event_loop()
        server = loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=loop.run_forever, daemon=True).start()

    async def _serve(self, ours: asyncio.StreamReader, back: asyncio.StreamWriter) -> None:
        theirs, onward = await asyncio.open_connection("127.0.0.1", self._port, limit=2**20)
        both = self._carry("up", ours, onward), self._carry("down", theirs, back)
        await asyncio.gather(*both, return_exceptions=True)

    async def _carry(self, way: str, source: asyncio.StreamReader, to: asyncio.StreamWriter):
        while data := await source.read(2**18):
            self._free_at[way] = max(self._free_at[way], time.monotonic()) + len(data) / self._rate
            await asyncio.sleep(self._free_at[way] - time.monotonic())
            to.write(data)
            await to.drain()
        to.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--rate", type=float, default=100)
    options = parser.parse_args()
    held = argparse.Namespace(python=sys.executable, gib=options.mib / 1024, device="cpu")
    # A node on a link that it shares with others does not fetch ahead.
    nodes = {"in-turn": ["--store-bandwidth=1TB/s"], "overlapped": []}
    pauses: dict[str, list[float]] = {node: [] for node in nodes}
    with (
        tempfile.TemporaryDirectory() as folder,
        S3Server(Path(folder, "s3")) as s3,
        Fleet(Path(folder, "fleet")) as fleet,
    ):
        fleet.store = s3.wait_until_up().url("images")
        fleet.start_engine()
        for node, flags in nodes.items():
            link = Link(urlsplit(s3.variables["AWS_ENDPOINT"]).port, options.rate * 1e6)
            fleet.start_executor(node, *flags, env=s3.variables | {"AWS_ENDPOINT": link.url})
        job = Changing(Path(folder), "held", held)
        fleet.decamp("run", "--name=held", "--node=overlapped", f"--log={job.log}", *job.command)
        for node in [*nodes] * ROUNDS:

            def move(node: str = node) -> dict[str, float]:
                # A checked move stores most bytes beforehand, which leaves nothing to overlap.
                fleet.decamp("move", "held", f"--to={node}", "--force")
                return {}

            pauses[node].append(job.time(move)["pause"])
    for node, each in pauses.items():
        shown = ", ".join(f"{pause:.1f}" for pause in each)
        print(f"{node}: a pause of {statistics.median(each):.1f} s, the median of {shown}")
    in_turn, overlapped = map(statistics.median, pauses.values())
    print(
        f"overlapped, to in turn: {overlapped / in_turn:.2f}, at a load of {os.getloadavg()[0]:.1f}"
    )


if __name__ == "__main__":
    main()
