"""Time an urgent job that takes another's place, and a parked model server's first answer.

    sudo TMPDIR=/dev/shm .venv/bin/python benchmarks/turns.py --python /path/to/python-with-pytorch

Two trainings that cannot run together take turns under the pack `make-room`: on the only GPU, or
with `--device cpu` on the node's CPUs. Then a server is suspended for being idle, and woken by a
request. It exits 0 only if both trainings end as undisturbed runs do, and the answers are the same.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from fleet import decamp, fields, local_fleet, status, story, until

from decamp.executors.linux import inventory

HERE = Path(__file__).resolve().parent
PORT = 8000
"""The fleet has a network of its own."""
RULES = """
version: 1
defaults: false
proof: false
packs: [make-room]
rules:
  - name: park
    while: job.port > 0 && job.idle_time > duration('3s')
    do: suspend
"""
_TRAIN_WITH_BALLAST = """
import runpy, sys, torch
gib, device, sys.argv = float(sys.argv[1]), sys.argv[2], sys.argv[3:]
generator = torch.Generator(device).manual_seed(1)
ballast = [torch.rand(2**24, device=device, generator=generator) for _ in range(int(16 * gib))]
runpy.run_path(sys.argv[0], run_name="__main__")
print("result ballast", sum(each.view(torch.int32).sum().item() for each in ballast), flush=True)
"""
"""Fills the GPU with random numbers, which takes far less time than to make a model that large."""


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    options = _parse_options()
    with tempfile.TemporaryDirectory() as folder, local_fleet(Path(folder), 1, RULES):
        passed = [
            PARTS[part](options, Path(folder)) for part in PARTS if options.only in (None, part)
        ]
    return not all(passed)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--python", default=sys.executable, help="one with PyTorch and NumPy")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--only", choices=list(PARTS))
    parser.add_argument("--gib", type=float, help="for the training that yields; by default 16")
    parser.add_argument("--server-gib", type=float, help="by default 4 on a GPU")
    options = parser.parse_args()
    on_gpu, gpus = options.device == "cuda", inventory.read_gpus()[1]
    if on_gpu and len(gpus) != 1:
        parser.error(f"it needs a machine with one GPU, not {len(gpus)}; try --device cpu")
    options.gib = options.gib or (16 if on_gpu else 0.2)
    # The urgent one needs a GiB more than the other leaves.
    options.urgent_gib = gpus[0].memory / 2**30 - options.gib + 1 if on_gpu else options.gib
    options.server_gib = options.server_gib or (4 if on_gpu else 0.1)
    # A save holds the GPU's memory in the host's, and so does a store on tmpfs.
    room = min(
        inventory.host_free(os.getpid()) / 2.3, shutil.disk_usage(tempfile.gettempdir()).free / 1.2
    )
    if options.only != "wake" and options.gib * 2**30 > room:
        parser.error(
            f"the memory and $TMPDIR have room to save {room / 2**30:.0f} GiB, not "
            f"{options.gib:.0f}; give less with --gib, or set TMPDIR to a larger file system"
        )
    print(f"On {gpus[0].chip if on_gpu else 'the CPU'}:")
    return options


def take_turns(options: argparse.Namespace, folder: Path) -> bool:
    model = min(options.gib, 0.5) if options.device == "cuda" else 0.01
    train = [options.device, str(HERE / "train.py"), f"--gib={model}", f"--device={options.device}"]
    ballast = {"low": options.gib - model, "urgent": options.urgent_gib - model}
    steps = {"low": 250 if options.device == "cuda" else 60, "urgent": 20}
    commands = {
        name: [
            options.python,
            "-c",
            _TRAIN_WITH_BALLAST,
            str(ballast[name]),
            *train,
            f"--steps={n}",
        ]
        for name, n in steps.items()
    }
    wants = "--gpus=1" if options.device == "cuda" else f"--cpus={status()['nodes'][0]['cpus']}"

    def submit(name: str, priority: int) -> None:
        flags = [f"--name={name}", f"--priority={priority}", f"--log={folder / name}", wants]
        decamp("run", *flags, "--", *commands[name])

    def logged(name: str, tag: str) -> list[list[str]]:
        return fields((folder / name).read_text(), tag)

    # One after the other, since they do not fit together.
    alone = {name: subprocess.check_output(it, text=True) for name, it in commands.items()}
    submit("low", 10)
    until(lambda: logged("low", "step") or _has_ended("low"))
    submitted = time.time()
    submit("urgent", 90)
    until(lambda: _has_ended("urgent") and _has_ended("low"))

    low, urgent = ([float(at) for _, at in logged(name, "step")] for name in steps)
    before, after = sum(at < urgent[0] for at in low), sum(at > urgent[-1] for at in low)
    started = story("urgent")["running"][0]["at"]
    print(f"The trainings hold {options.gib:.1f} and {options.urgent_gib:.1f} GiB.")
    print(f"urgent: started {started - submitted:.1f} s after its submission")
    print(f"urgent: first step {urgent[0] - submitted:.1f} s after its submission")
    print(f"low: {before} steps before it and {after} after it, of {len(low)}")
    if after:
        print(f"low: next step {low[-after] - urgent[-1]:.1f} s after the urgent job's last")
    same = {name: logged(name, "result") == fields(alone[name], "result") for name in steps}
    for name in steps:
        print(f"{name}: {'bit-identical to' if same[name] else 'DIFFERS from'} an undisturbed run")
    return all(same.values()) and after > 0 and before + after == steps["low"]


def wake(options: argparse.Namespace, folder: Path) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask() -> tuple[bytes, float]:
        began = time.monotonic()
        answer = direct.open(f"http://127.0.0.1:{PORT}/7", timeout=120).read()
        return answer, time.monotonic() - began

    serve = [options.python, str(HERE / "serve.py"), f"--gib={options.server_gib}"]
    flags = ["--name=model", f"--port={PORT}", f"--ready=http://127.0.0.1:{PORT}/0"]
    flags += [f"--log={folder / 'model'}", f"--gpus={options.device == 'cuda':d}"]
    began = time.monotonic()
    decamp("run", *flags, "--", *serve, f"--device={options.device}")
    expected, awake = ask()
    print(f"server of {options.server_gib:g} GiB: cold start {time.monotonic() - began:.1f} s")
    until(lambda: _job("model")["wakes_on"])
    answer, parked = ask()
    print(f"server: first answer {parked:.1f} s when parked, and {awake:.3f} s when running")
    print(f"server: {'the same' if answer == expected else 'A DIFFERENT'} answer")
    decamp("cancel", "model")
    return answer == expected


def _job(name: str) -> dict:
    return next(job for job in status()["jobs"] if job["name"] == name)


def _has_ended(name: str) -> bool:
    if (job := _job(name))["state"] == "failed":
        sys.exit(decamp("explain", name) + decamp("logs", name)[-2000:])
    return job["state"] == "succeeded"


PARTS = {"turns": take_turns, "wake": wake}

if __name__ == "__main__":
    sys.exit(main())
