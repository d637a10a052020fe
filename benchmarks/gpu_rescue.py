"""Move a training job three times by notices, and compare it with a run that was never suspended.

    sudo .venv/bin/python benchmarks/gpu_rescue.py --python /path/to/python-with-pytorch

`--workload` is one process, one with DataLoader workers, four ranks under torchrun, or one
in a container. With `--adopt` it is started under `nohup`, and adopted once it trains. It exits
0 only if the final loss and weights are bit-identical and every step ran once.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fleet import decamp, fields, local_fleet, status, until

from support.fleet import DECAMP
from support.hosts import Host


@dataclass
class Workload:
    launcher: Sequence[str] = ()
    arguments: Sequence[str] = ()
    gib: float = 8.5


WORKLOADS = {
    "plain": Workload(),
    "loader": Workload(arguments=["--workers=2"]),
    # Each step sends a quarter of every rank's bytes through gloo.
    "torchrun": Workload(launcher=["-m", "torch.distributed.run", "--nproc-per-node=4"], gib=0.25),
    "container": Workload(),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="one with PyTorch and NumPy")
    parser.add_argument("--gib", type=float, help="by default 8.5, or 0.25 for each rank")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--workload", choices=WORKLOADS, default="plain")
    parser.add_argument("--moves", type=int, default=3)
    parser.add_argument("--adopt", action="store_true", help="start it outside decamp")
    options = parser.parse_args()
    workload, script = WORKLOADS[options.workload], Path(__file__).resolve().with_name("train.py")
    options.gib = options.gib or workload.gib
    train = [options.python, *workload.launcher, str(script), *workload.arguments]
    train += [f"--{name}={getattr(options, name)}" for name in ("gib", "steps", "device")]

    plain = subprocess.run(train, check=True, stdout=subprocess.PIPE, text=True).stdout
    with tempfile.TemporaryDirectory() as folder:
        flags = [f"--gpus={options.device == 'cuda':d}"]
        if options.workload == "container":
            flags.append(f"--bundle={bundle(Path(folder, 'bundle'), options.python)}")
        moved = rescue(Path(folder), flags, train, options)

    steps = [(int(step), float(at)) for step, at in fields(moved, "step")]
    gaps = sorted((after[1] - before[1], before[0]) for before, after in itertools.pairwise(steps))
    print(f"GPU memory in tensors: {int(fields(moved, 'held')[0][0]) / 2**30:.2f} GiB")
    for seconds, step in sorted(gaps[-options.moves - options.adopt :], key=lambda gap: gap[1]):
        print(f"the job stood still for {seconds:.1f} s after step {step}")
    print("never suspended:", *fields(plain, "result")[0])
    print("moved:          ", *fields(moved, "result")[0])
    each_once = [step for step, _ in steps] == list(range(1, options.steps + 1))
    same = each_once and fields(plain, "result") == fields(moved, "result")
    print("bit-identical, and every step ran once" if same else "THE RUNS DIFFER")
    return 0 if same else 1


def bundle(folder: Path, python: str) -> Path:
    """An empty root, into which the host's libraries and this Python are bound."""
    asking = [python, "-c", "import sys; print(sys.prefix, sys.base_prefix, sep='\\n')"]
    # Not the whole of /usr, since decamp puts the driver's files under /usr/local.
    prefixes = set(subprocess.check_output(asking, text=True).splitlines()) - {"/usr", "/usr/local"}
    wanted = ["/bin", "/etc", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64"]
    wanted += ["/usr/local/bin", "/usr/local/lib", *prefixes]
    paths = {*filter(os.path.exists, wanted), str(Path(__file__).resolve().parent)}
    mounts = [
        {"destination": path, "source": path, "type": "bind", "options": ["rbind", "ro"]}
        for path in sorted(paths)
    ]
    (folder / "rootfs/tmp").mkdir(parents=True)
    process = {"cwd": "/", "env": [f"PATH={os.environ['PATH']}"]}
    config = {"root": {"path": "rootfs"}, "process": process, "mounts": mounts}
    (folder / "config.json").write_text(json.dumps({"ociVersion": "1.0.2"} | config))
    return folder


def adopt(host: Host, train: list[str], log: Path) -> None:
    script = 'nohup "$@" </dev/null >"$0" 2>&1 & echo $!'
    pid = host.run("sh", "-c", script, log, *train, start_new_session=True).strip()
    until(lambda: log.exists() and fields(log.read_text(), "step"))
    print(host.run(*DECAMP, "adopt", "--name=train", pid), end="")


def rescue(folder: Path, flags: list[str], train: list[str], options: argparse.Namespace) -> str:
    log, steps, moves = folder / "train.log", options.steps, options.moves
    with local_fleet(folder, nodes=moves + 1) as fleet:
        if options.adopt:
            adopt(fleet.hosts["node-1"], train, log)
        else:
            decamp("run", "--name=train", f"--log={log}", *flags, "--", *train)
        for move in range(1, moves + 1):
            due = steps * move // (moves + 1)
            until(lambda due=due: len(fields(log.read_text(), "step")) >= due)
            node = status()["jobs"][0]["node"]
            decamp("notify", "spot.reclaim", f"--node={node}", "--deadline=2m", "--wait")
        until(lambda: status()["jobs"][0]["state"] in ("succeeded", "failed"))
        print(decamp("explain", "train"))
        if (job := status()["jobs"][0])["state"] != "succeeded" or job["epoch"] != moves + 1:
            sys.exit(f"the job did not succeed after {moves} moves:\n{log.read_text()[-2000:]}")
        return log.read_text()


if __name__ == "__main__":
    sys.exit(main())
