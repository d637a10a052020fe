"""How long a move stops a job: with the library, through the driver, and with stock CRIU.

    sudo .venv/bin/python benchmarks/pause.py --gib 16 --python /path/to/python-with-pytorch
    sudo .venv/bin/python benchmarks/pause.py --gib 2 --device cpu

The ways take turns, each with a new job. A pause is the longest gap between two of a job's steps.
`periodic` is a checkpoint with the library. It exits 1 unless every byte comes back.
"""

import argparse
import contextlib
import ctypes
import itertools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from fleet import ONLY_RECLAIMS, decamp, fields, local_fleet, move, status, story, until

from decamp.executors.cuda.checkpoint import Cuda
from decamp.executors.runtimes.stopwatch import Stopwatch

Figures = dict[str, float]

WAYS = ("library", "driver", "stock", "periodic")

_PR_SET_CHILD_SUBREAPER = 36


class Job:
    def __init__(self, folder: Path, name: str, options: argparse.Namespace) -> None:
        self.name = name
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
        self.ask("finish")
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
        os.waitpid(self._pid, 0)

    def _criu(self, verb: str, images: str, *options: str) -> None:
        # Its image folder holds no plugins, so the CUDA plugin stays out, as it does in decamp.
        places = (f"--images-dir={images}", f"--libdir={images}", "--no-default-config", "-v1")
        done = subprocess.run(["criu", verb, *places, "--log-file=log", *options])
        if done.returncode:
            sys.exit(Path(images, "log").read_text()[-2000:])


class HostMemory(threading.Thread):
    """Watches how far the machine's memory in use rises, with files in memory counted apart."""

    def __init__(self) -> None:
        super().__init__(daemon=True)
        self._done = threading.Event()
        self._samples = [self._sample()]
        self.start()

    def run(self) -> None:
        while not self._done.wait(0.05):
            self._samples.append(self._sample())

    def peak_beyond(self, stored: float) -> float:
        self._done.set()
        self.join()
        files, others = (max(each) - each[0] for each in zip(*self._samples, strict=True))
        return others + max(files - stored, 0)

    @staticmethod
    def _sample() -> tuple[int, int]:
        rows = map(str.split, Path("/proc/meminfo").read_text().splitlines())
        sizes = {row[0]: int(row[1]) * 1024 for row in rows}
        return sizes["Shmem:"], sizes["MemTotal:"] - sizes["MemAvailable:"] - sizes["Shmem:"]


def laps(job: Job, event: str, prefix: str) -> Figures:
    figures = story(job.name)[event][-1]["figures"]
    return {name.replace("lap", prefix): lap for name, lap in figures.items() if "lap." in name}


def rescue(job: Job) -> Figures:
    """A reclaim notice, through the engine."""
    memory = HostMemory()
    move(job.name)
    notice, saved = (story(job.name)[event][-1] for event in ("notice", "saved"))
    stored = saved["figures"]["stored"]
    figures = {"durable": saved["at"] - notice["at"], "GiB stored": stored / 2**30}
    figures["GiB of host memory"] = memory.peak_beyond(stored) / 2**30
    return figures | laps(job, "saved", "save") | laps(job, "running", "load")


def checkpoint(job: Job) -> Figures:
    decamp("checkpoint", job.name)
    return laps(job, "saved", "save")


def with_decamp(job: Job, way: str, folder: Path, *, on_gpu: bool) -> Figures:
    flags = [f"--name={job.name}", f"--gpus={on_gpu:d}", f"--log={job.log}"]
    decamp("run", *flags, *["--no-gpu-library"] * (way == "driver"), "--", *job.command)
    figures = job.time(partial(checkpoint if way == "periodic" else rescue, job))
    until(lambda: all(each["state"] == "succeeded" for each in status()["jobs"]))
    shutil.rmtree(folder / "store/jobs", ignore_errors=True)  # The next job needs the room.
    return figures


def with_stock_criu(job: Job, folder: Path, *, on_gpu: bool) -> Figures:
    with contextlib.closing(Stock(job, folder, on_gpu=on_gpu)) as stock:
        figures = job.time(stock.move)
        stock.wait()
    return figures


def measure(options: argparse.Namespace, folder: Path) -> Iterator[tuple[str, Figures]]:
    on_gpu = options.device != "cpu"
    with local_fleet(folder, nodes=2, rules=ONLY_RECLAIMS):
        for turn, way in itertools.product(range(options.repeats), options.ways):
            job = Job(folder, f"{way}-{turn}", options)
            if way == "stock":
                yield way, with_stock_criu(job, folder, on_gpu=on_gpu)
            else:
                yield way, with_decamp(job, way, folder, on_gpu=on_gpu)


def show(title: str, figures: Figures) -> None:
    print(f"{title:14}", *(f"{name} {value:.2f} " for name, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=16)
    parser.add_argument("--device", choices=["cuda", "jax", "cpu"], default="cuda")
    parser.add_argument("--python", default=sys.executable, help="one with PyTorch and NumPy (GPU)")
    parser.add_argument("--folder", default="/dev/shm", help="where both keep their images")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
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
    for other in ("driver", "stock"):
        if {"library", other} <= medians.keys():
            ratio = medians["library"]["pause"] / medians[other]["pause"]
            print(f"the library's pause, to that of {other}: {ratio:.2f}")


if __name__ == "__main__":
    main()
