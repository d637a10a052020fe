"""How long a move makes a job stand still: with stock CRIU, in the driver alone, and with decamp.

    sudo .venv/bin/python benchmarks/pause.py --gib 16 --python /path/to/python-with-pytorch
    sudo .venv/bin/python benchmarks/pause.py --gib 2 --device cpu

Two like jobs run side by side, and take turns. A pause is the longest gap between two of a job's
steps. It exits 1 unless every byte comes back.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fleet import decamp, fields, local_fleet, status, story, until

from decamp.executors.cuda.checkpoint import Cuda
from decamp.executors.runtimes.stopwatch import Stopwatch

Figures = dict[str, float]

_PR_SET_CHILD_SUBREAPER = 36


class Job:
    def __init__(self, folder: Path, name: str, options: argparse.Namespace) -> None:
        self.log, self._ask = folder / f"{name}.log", folder / f"{name}.ask"
        self.log.touch()
        self.command = [options.python, str(Path(__file__).resolve().with_name("hold.py"))]
        self.command += [str(self._ask), f"--gib={options.gib}", f"--device={options.device}"]

    def steps(self) -> list[float]:
        return [float(at) for (at,) in fields(self.log.read_text(), "step")]

    def await_step(self) -> None:
        now = time.time()
        until(lambda: max(self.steps(), default=0) > now)

    def time(self, move: Callable[[], Figures]) -> Figures:
        self.await_step()
        first = len(self.steps()) - 1
        figures = move()
        self.await_step()
        pause = max(after - before for before, after in itertools.pairwise(self.steps()[first:]))
        self.ask("again")
        self.await_step()
        return {"pause": pause} | figures

    def ask(self, what: str) -> None:
        asked = len(fields(self.log.read_text(), "intact"))
        self._ask.write_text(what)
        until(lambda: len(fields(self.log.read_text(), "intact")) > asked)
        if ["False"] in fields(self.log.read_text(), "intact"):
            sys.exit(f"THE BYTES DIFFER in {self.log.stem}'s job")


class Stock:
    """What one would script: the driver's four calls, around `criu dump` and `criu restore`."""

    def __init__(self, job: Job, folder: Path, *, on_gpu: bool) -> None:
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        with job.log.open("a") as log:
            self._process = subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._folder, self._pid = folder, self._process.pid
        self._cuda, self._on_gpu = Cuda(), [self._pid] * on_gpu

    def _suspend(self, pids: list[int]) -> None:
        self._cuda.lock(pids)
        self._cuda.suspend()

    def driver_alone(self) -> Figures:
        watch = Stopwatch()
        self._suspend(self._on_gpu)
        watch.lap("suspend")
        self._cuda.resume()
        watch.lap("resume")
        return watch.laps

    def move(self) -> Figures:
        with tempfile.TemporaryDirectory(dir=self._folder) as images:
            watch = Stopwatch()
            self._suspend(self._on_gpu)
            watch.lap("suspend")
            self._criu("dump", images, f"--tree={self._pid}")
            subprocess.run(["sync", *Path(images).iterdir()], check=True)
            watch.lap("save")
            os.waitpid(self._pid, 0)
            watch.lap("between")
            self._criu("restore", images, "--restore-detached")
            watch.lap("load")
            self._cuda.resume()
            watch.lap("resume")
        return watch.laps | {"durable": watch.laps["suspend"] + watch.laps["save"]}

    def close(self) -> None:
        """Killing a restored process that holds GPU memory has been seen to hang its host."""
        with contextlib.suppress(ChildProcessError):
            if not os.waitpid(self._pid, os.WNOHANG)[0]:
                self._suspend(self._cuda.find(self._on_gpu))
                self._process.kill()
        self._cuda.close()

    def wait(self) -> None:
        self._process.wait()

    def _criu(self, verb: str, images: str, *options: str) -> None:
        # Its image folder holds no plugins, so the CUDA plugin stays out, as it does in decamp.
        places = (f"--images-dir={images}", f"--libdir={images}", "--no-default-config", "-v1")
        done = subprocess.run(["criu", verb, *places, "--log-file=log", *options])
        if done.returncode:
            sys.exit(Path(images, "log").read_text()[-2000:])


def rescue(job: Job) -> Figures:
    """A reclaim notice, through the engine."""
    node = status()["jobs"][0]["node"]
    decamp("notify", "spot.reclaim", f"--node={node}", "--deadline=5m", "--wait")
    job.await_step()
    told = story("held")
    notice, saved, running = (told[event][-1] for event in ("notice", "saved", "running"))
    saving, loading = (
        {name.removeprefix("lap."): lap for name, lap in figures.items() if "lap." in name}
        for figures in (saved["figures"], running["figures"])
    )
    saving.pop("check")  # The job still runs.
    figures = {"suspend": saving.pop("suspend", 0.0), "resume": loading.pop("resume")}
    figures |= {"save": sum(saving.values()), "load": sum(loading.values())}
    figures |= {"durable": saved["at"] - notice["at"], "GiB": saved["figures"]["stored"] / 2**30}
    figures |= {f"save.{name}": lap for name, lap in saving.items()}
    return figures | {f"load.{name}": lap for name, lap in loading.items()}


def measure(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    on_gpu = options.device == "cuda"
    theirs, ours = Job(folder, "stock", options), Job(folder, "decamp", options)
    with (
        contextlib.closing(Stock(theirs, folder, on_gpu=on_gpu)) as stock,
        local_fleet(folder, nodes=options.repeats + 1),
    ):
        decamp("run", "--name=held", f"--gpus={on_gpu:d}", f"--log={ours.log}", "--", *ours.command)
        theirs.await_step()
        for _ in range(options.repeats):
            yield "decamp", ours.time(partial(rescue, ours))
            if on_gpu:
                yield "driver", theirs.time(stock.driver_alone)
            yield "stock", theirs.time(stock.move)
        for job in (theirs, ours):
            job.ask("finish")
        stock.wait()
        until(lambda: status()["jobs"][0]["state"] == "succeeded")


def show(title: str, figures: Figures) -> None:
    print(f"{title:14}", *(f"{name} {value:.2f} " for name, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--python", default=sys.executable, help="one with PyTorch and NumPy (GPU)")
    parser.add_argument("--folder", default="/dev/shm", help="where both keep their images")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    runs: dict[str, list[Figures]] = {}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for way, figures in measure(options, Path(folder)):
            runs.setdefault(way, []).append(figures)
            show(way, figures)
    print(f"\nSeconds, median of {options.repeats}. Every byte came back.")
    medians = {
        way: {name: statistics.median(run.get(name, 0) for run in each) for name in each[0]}
        for way, each in runs.items()
    }
    for way, figures in medians.items():
        show(way, figures)
    ours, stock = medians["decamp"], medians["stock"]
    print(f"pause, to stock CRIU's: {ours['pause'] / stock['pause']:.2f}")
    speed = (stock["save"] + stock["load"]) / (ours["save"] + ours["load"])
    print(f"speed of save plus load, to stock CRIU's: {speed:.2f}")
    if driver := medians.get("driver"):
        print(f"pause, to the driver's alone: {ours['pause'] / driver['pause']:.2f}")
        with_huge_pages = ours["suspend"] + ours["resume"]
        print(f"pause, to the driver's with huge pages: {ours['pause'] / with_huge_pages:.2f}")


if __name__ == "__main__":
    main()
