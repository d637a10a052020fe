"""Moves jobs about while daemons are killed, frozen and cut off, and nodes lose power.

    python tests/soak [--seed N] [--moves N] [--pace SECONDS]

It needs root, and runs in network and PID namespaces of its own: no packet leaves it, and no
process outlives it. A seed fixes the faults and what is asked for, but not the timing.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from decamp.executors.linux import cgroup
from decamp.executors.state.member_dir import MemberFolder

_APART = (
    *("setpriv", "--pdeathsig=KILL"),
    *("unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"),
)
_INIT = ("sh", "-c", '"$@"; exit $?', "init")  # A shell reaps the shims of killed executors.


def main():
    parser = argparse.ArgumentParser("soak", description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--moves", type=int, default=200, help="at least this many")
    parser.add_argument("--pace", type=float, default=4, help="mean seconds between faults")
    given = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="decamp-soak-")
    print(f"seed {given.seed}, in {folder}", flush=True)
    run = ("-P", "-m", "soak.run", folder, *map(str, (given.seed, given.moves, given.pace)))
    paths = (str(Path(__file__).absolute().parents[1]), os.environ.get("PYTHONPATH"))
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        failed = subprocess.call([*_APART, *_INIT, sys.executable, *run], env=env)
    except KeyboardInterrupt:
        failed = True
    _remove_cgroups(Path(folder))
    if failed:
        again = f"--seed {given.seed} --moves {given.moves} --pace {given.pace}"
        sys.exit(f"FAILED with {again}; the logs are in {folder}")
    shutil.rmtree(folder)


def _remove_cgroups(folder):
    """They are all that a soak leaves outside its folder when it is cut short."""
    give_up = time.monotonic() + 5
    for record in folder.glob("nodes/*/members/*/record.json"):
        cgroups = MemberFolder(record.parent).read_record().cgroups
        while not cgroup.remove(cgroups) and time.monotonic() < give_up:
            time.sleep(0.05)


main()
