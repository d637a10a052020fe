"""A program that saves on a signal and exits, as Megatron and submitit's scripts do."""

import sys

from support.fleet import wait_for

# It notes each step in `steps` and its state in `state`, both in the folder that it is given.
SOURCE = """
import argparse, os, signal, sys, time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("folder", type=Path)
parser.add_argument("--resume")
parser.add_argument("--signal", default="TERM")
parser.add_argument("--code", type=int, default=0)
parser.add_argument("--loaders", action="store_true")
given = parser.parse_args()
rank, asked = os.environ.get("RANK", "0"), []
given.folder.mkdir(exist_ok=True)
state = given.folder / f"state-{rank}"
step = int(state.read_text()) if given.resume == "the last" else 0
signal.signal(signal.Signals[f"SIG{given.signal}"], lambda *_: asked.append(True))
if given.loaders:
    import torch
    batches = iter(torch.utils.data.DataLoader(range(10**9), num_workers=1))
while not (asked or os.path.exists("finish")):
    os.write(1, f"rank {rank} step {step}\\n".encode())
    step += 1
    time.sleep(0.02)
if asked:
    state.write_text("half")
    Path(f"saving-{rank}").touch()
    while os.path.exists(f"slow-{rank}"):
        time.sleep(0.02)
    if os.path.exists("crash"):
        sys.exit("the disk is full")
    if given.loaders:
        [next(batches) for _ in range(5)]
    assert len(asked) == 1
    state.write_text(str(step))
    sys.exit(given.code)
"""
RESUME = ("--saves-and-exits", "--resume-args", "--resume 'the last'")


def command(folder):
    (folder / "program.py").write_text(SOURCE)
    return sys.executable, "program.py"


def steps(text, rank=0):
    prefix = f"rank {rank} step "
    return [int(line.removeprefix(prefix)) for line in text.splitlines() if line.startswith(prefix)]


def progresses(read, rank=0):
    before = len(steps(read(), rank))
    wait_for(lambda: len(steps(read(), rank)) > before + 2, read)


def is_whole(text, rank=0):
    """Whether no step was lost or repeated."""
    return (seen := steps(text, rank)) == list(range(len(seen)))
