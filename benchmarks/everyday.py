"""Show that everyday training programs come through moves unchanged.

    sudo .venv/bin/python benchmarks/everyday.py --python /path/to/python-with-the-frameworks

Each program runs on nodes that differ, and is submitted with no flag but its name and `--gpus 1`.
It loses its node, goes back to an older checkpoint, and is moved by two reclaims. Its losses,
weights and files must be those of a run that was left alone. The exception is `two-ranks`, whose
NCCL ranks share a GPU: decamp must say that it cannot save them, and leave them untouched.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fleet  # noqa: F401  # It puts `support` on the path.
from workloads import WORKLOADS

from support.hosts import can_differ
from support.offline import in_own_network

_TIME_TO_STOP = 90


def main() -> int:
    options = _parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.at_once or len(options.workloads)) as threads:
        try:
            passed = list(threads.map(lambda name: _passes(name, options), options.workloads))
        finally:
            threads.shutdown(cancel_futures=True)
    print(f"{sum(passed)} of {len(passed)} passed. All that was logged is in {options.out}.")
    return 0 if all(passed) else 1


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", help=f"by default all: {', '.join(WORKLOADS)}")
    parser.add_argument("--python", default=sys.executable, help="one with the frameworks")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("build/everyday"), help="for the logs")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each workload")
    parser.add_argument("--at-once", type=int, help="how many run side by side; by default all")
    options = parser.parse_args()
    known = [name for name, it in WORKLOADS.items() if it.movable or options.device == "cuda"]
    options.workloads = list(dict.fromkeys(options.workloads)) or known
    if unknown := [name for name in options.workloads if name not in known]:
        parser.error(f"{unknown[0]} is no workload for {options.device}; try {', '.join(known)}")
    if not (python := shutil.which(options.python)):
        parser.error(f"{options.python} is no program; give --python the path of a Python")
    options.python = Path(python).absolute()
    if not can_differ():
        parser.error("CRIU and the nodes' namespaces need root; run it with sudo")
    return options


def _passes(name: str, options: argparse.Namespace) -> bool:
    report, began = options.out.absolute() / f"{name}.txt", time.monotonic()
    command = [sys.executable, Path(__file__).with_name("scenarios.py"), name]
    command += [options.python, options.device, str(options.timeout), report]
    scenario = in_own_network(lambda: subprocess.Popen(command))
    try:
        verdict = "FAILED" if scenario.wait(options.timeout + _TIME_TO_STOP) else "passed"
    except subprocess.TimeoutExpired:
        verdict = f"FAILED, and could not stop its fleet (process {scenario.pid})"
    os.write(1, f"{name} {verdict} after {time.monotonic() - began:.0f} s\n".encode())
    return verdict == "passed"


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
