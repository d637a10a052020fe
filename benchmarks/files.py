"""Measure what it costs a job that decamp tracks the files it writes.

    sudo .venv/bin/python benchmarks/files.py

Each program times itself as a job that has a checkpoint, so that its writes are also recorded in
the store. It runs in turns on a node that tracks its files, and on one that is denied fanotify.
Then one job writes ten times as many files, to show that the time to write, save and restore them
and the shim's memory grow no faster than their number.
"""

import argparse
import contextlib
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from fleet import quiet_fleet

from decamp.executors.linux import processes
from support.fleet import Fleet, wait_for
from support.offline import enter_own_network

FEW, MANY = 10_000, 100_000
RULES = "version: 1\ndefaults: false\n"

_NO_FANOTIFY = "import decamp.executors.files.fanotify as it; it._CLOEXEC_NONBLOCK_UNLIMITED = -1"
_TIMED = """
import os, time
{setup}
print("ready", flush=True)
while not os.path.exists("go"):
    time.sleep(0.01)
began = time.perf_counter()
{work}
print(time.perf_counter() - began, flush=True)
while os.path.exists("go"):
    time.sleep(0.01)
"""
_WRITE = """
for number in range({count}):
    if number % 1000 == 0:
        os.makedirs(folder := f"{{top}}/{{number}}")
    with open(f"{{folder}}/{{number}}.json", "w") as file:
        file.write(f"{{number:1000}}")
"""
_SAVE_ARRAYS = f"""
for number in range({FEW}):
    if number % 1000 == 0:
        os.makedirs(folder := f"out/{{number}}")
    numpy.save(f"{{folder}}/{{number}}", numpy.random.rand(32, 32))
"""
_MODEL = """
import torch
torch.set_num_threads(1)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4)))
optimizer, batch = torch.optim.Adam(model.parameters()), torch.randn(64, 256)
"""
_TRAIN = """
for step in range(1000):
    optimizer.zero_grad()
    (loss := (model(batch) - batch).square().mean()).backward()
    optimizer.step()
    with open("metrics.csv", "a") as metrics:
        print(step, loss.item(), file=metrics)
    if step % 200 == 0:
        torch.save(model.state_dict(), "model.pt")
"""


def writer(count: int, top: str = "out") -> str:
    return _TIMED.format(setup=f"top = {top!r}", work=_WRITE.format(count=count))


class Turn:
    """One run of a program, in a folder of its own."""

    def __init__(self, fleet: Fleet, folder: Path, program: str) -> None:
        self.fleet, self.folder, self.name, self.log = fleet, folder, folder.name, folder / "log"
        self.command = ("env", f"--chdir={folder}", sys.executable, "-c", program)

    def time_on(self, node: str) -> float:
        flags = (f"--name={self.name}", f"--node={node}", f"--log={self.log}")
        self.fleet.decamp("run", *flags, "--", *self.command)
        self._await_lines(1)
        self.fleet.decamp("checkpoint", self.name)
        subprocess.run(["sync"], check=True)
        (self.folder / "go").touch()
        return float(self._await_lines(2)[1])

    def _await_lines(self, count: int) -> list[str]:
        wait_for(lambda: self.log.read_text().count("\n") >= count, timeout=300)
        return self.log.read_text().split()


@contextlib.contextmanager
def turn(fleet: Fleet, program: str) -> Iterator[Turn]:
    folder = Path(tempfile.mkdtemp(prefix="turn-", dir=fleet.folder))
    try:
        yield Turn(fleet, folder, program)
    finally:
        fleet.decamp("cancel", folder.name, code=None)
        for path in (folder, *(host.path("/tmp/out") for host in fleet.hosts.values())):
            shutil.rmtree(path, ignore_errors=True)


def slowdown(fleet: Fleet, what: str, program: str, rounds: int) -> None:
    times: dict[str, list[float]] = {"untracked": [], "a": []}
    for _ in range(rounds):
        for node, seconds in times.items():
            with turn(fleet, program) as run:
                seconds.append(run.time_on(node))
    without, tracked = map(statistics.median, times.values())
    low, _, high = statistics.quantiles(times["untracked"])
    print(f"{what}: {without:.3f} s untracked (quartiles {low:.3f} and {high:.3f}), ", end="")
    print(f"{tracked:.3f} s tracked, ratio {tracked / without:.2f}")


def costs(fleet: Fleet, count: int) -> dict[str, float]:
    """Of a job that writes this many files on its node's own disk, and moves with them."""
    with turn(fleet, writer(count, "/tmp/out")) as run:
        found = {"write (s)": run.time_on("a")}
        wait_for(lambda: fleet.job(run.name)["file_bytes"] >= 1000 * count, timeout=300)
        found["shim (MiB)"] = _shim_bytes(fleet) / 2**20
        for what, command in (("save (s)", ("suspend",)), ("restore (s)", ("resume", "--to=b"))):
            began = time.monotonic()
            fleet.decamp(*command, run.name, timeout=600)
            found[what] = time.monotonic() - began
        assert sum(1 for _ in fleet.hosts["b"].path("/tmp/out").glob("*/*")) == count
    return found


def _shim_bytes(fleet: Fleet) -> int:
    pids = fleet.hosts["a"].pids()
    return max(
        processes.resident_bytes(it) for it in pids if b"shim" in processes.read(it, "cmdline")
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=15, help="each figure is their median")
    parser.add_argument("--folder", type=Path, help="on the disk to measure; by default /tmp")
    options = parser.parse_args()
    enter_own_network()
    with tempfile.TemporaryDirectory(dir=options.folder) as top, quiet_fleet(Path(top)) as fleet:
        fleet.start("a", "b", rules=RULES)
        Path(top, "sitecustomize.py").write_text(_NO_FANOTIFY)
        fleet.start_executor("untracked", env={"PYTHONPATH": top})
        arrays = _TIMED.format(setup="import numpy", work=_SAVE_ARRAYS)
        slowdown(fleet, f"{FEW:,} arrays on disk", arrays, options.rounds)
        slowdown(fleet, f"{FEW:,} files on disk", writer(FEW), options.rounds)
        slowdown(fleet, f"{FEW:,} files in tmpfs", writer(FEW, "/tmp/out"), options.rounds)
        slowdown(fleet, "training", _TIMED.format(setup=_MODEL, work=_TRAIN), options.rounds)
        few, many = costs(fleet, FEW), costs(fleet, MANY)
        for what in few:
            print(
                f"{what}: {few[what]:.2f} for {FEW:,} files, {many[what]:.2f} for {MANY:,}", end=""
            )
            print(f", ratio {many[what] / few[what]:.1f}")


if __name__ == "__main__":
    main()
