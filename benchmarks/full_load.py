"""Show that the library does no harm to a training that keeps its GPU fully busy.

    sudo .venv/bin/python benchmarks/full_load.py moves --python /path/to/python-with-pytorch
    sudo .venv/bin/python benchmarks/full_load.py steps --python /path/to/python-with-pytorch

`moves` moves it twenty times, and exits 0 only if every loss and the weights are those of a run
without decamp, made beside it. `steps` compares the time of a step with the library and without it.
"""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from fleet import ONLY_RECLAIMS, decamp, fields, local_fleet, move, status, story, until

from decamp.executors.isolation import gpu_library

PROGRAM = Path(__file__).resolve().with_name("programs") / "with_full_load.py"
ALLOCATORS = {"plain": "", "expandable": "expandable_segments:True", "graph": ""}
LEAD = 300
"""More steps than the run without decamp can be ahead, so that both end at the same one."""


def end_at(step: int) -> None:
    Path("last.new").write_text(str(step))
    Path("last.new").replace("last")


def results(output: str) -> list[list[str]]:
    return [each[:2] for each in fields(output, "step")] + fields(output, "result")


def say(progress: str) -> None:
    print(time.strftime("%X"), progress, flush=True)


def follow(alone: subprocess.Popen[str], log: Path) -> int:
    """Compare each line of the run without decamp, which its pipe keeps from getting far ahead."""
    moved: list[list[str]] = []

    def has_line() -> bool:
        moved[:] = moved if len(moved) > count else results(log.read_text())
        return len(moved) > count

    count = 0
    for due in itertools.chain.from_iterable(map(results, alone.stdout)):
        until(has_line)
        if moved[count] != due:
            sys.exit(f"THE RUNS DIFFER: {moved[count]}, where {due} was due")
        count += 1
    return count


def compare_moved(command: list[str], options: argparse.Namespace) -> None:
    def steps() -> int:
        return len(fields(log.read_text(), "step"))

    def trains() -> None:
        goal = steps() + 3
        until(lambda: steps() >= goal or compared.done())
        if compared.done():
            sys.exit(f"the run without decamp has ended after {compared.result()} lines")

    log, on_gpu = Path("train.log").absolute(), options.device == "cuda"
    end_at(10**9)
    with local_fleet(Path.cwd(), nodes=2, rules=ONLY_RECLAIMS), ThreadPoolExecutor() as pool:
        decamp("run", "--name=train", f"--gpus={on_gpu:d}", f"--log={log}", "--", *command)
        alone = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, pipesize=4096)
        try:
            compared = pool.submit(follow, alone, log)
            for number in range(1, options.moves + 1):
                trains()
                move("train")
                say(f"move {number} is done, and no step has differed")
            trains()
            end_at(steps() + (LEAD if on_gpu else 10 * LEAD))
            until(lambda: status()["jobs"][0]["state"] == "succeeded")
            lines = compared.result()
        finally:
            alone.kill()
        around = sum("lap.blocks" in each["figures"] for each in story("train")["saved"])
    if lines != len(results(log.read_text())) or not fields(log.read_text(), "result"):
        sys.exit(f"THE RUNS DIFFER: the one without decamp has ended after {lines} lines")
    say(f"the job took {steps()} steps, and {around} of its saves used the library")
    print(f"{options.kind}: every loss and the weights are bit-identical")


def compare_steps(command: list[str], options: argparse.Namespace) -> None:
    end_at(options.steps)
    seconds: dict[str, list[float]] = {"": [], str(gpu_library.FILE): []}
    for _, preload in itertools.product(range(3), seconds):
        env = os.environ | {"LD_PRELOAD": preload}
        steps = fields(subprocess.check_output(command, text=True, env=env), "step")
        warm = [float(at) for _, _, at in steps[len(steps) // 4 :]]
        seconds[preload].append((warm[-1] - warm[0]) / (len(warm) - 1))
    without, with_it = map(statistics.median, seconds.values())
    print(f"{options.kind}: a step takes {without * 1000:.2f} ms without the library, median of 3,")
    print(f"and {with_it / without:.3f} times that with it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["moves", "steps"])
    parser.add_argument("--kind", choices=ALLOCATORS, default="plain")
    parser.add_argument("--python", default=sys.executable, help="one with PyTorch and NumPy")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--folder", default="/dev/shm", help="where the images are kept")
    parser.add_argument("--moves", type=int, default=20)
    parser.add_argument("--steps", type=int, default=256, help="in each timed run")
    options = parser.parse_args()
    os.environ |= {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[options.kind], "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        os.chdir(folder)
        compare = compare_moved if options.what == "moves" else compare_steps
        compare([options.python, str(PROGRAM), options.kind], options)


if __name__ == "__main__":
    main()
