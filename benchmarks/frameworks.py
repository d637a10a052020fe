"""Show that unmodified training scripts with two ranks save themselves, and lose nothing by it.

    sudo .venv/bin/python benchmarks/frameworks.py --python /path/to/python-with-the-frameworks

Each goes through a reclaim, a driver upgrade and the loss of a node. Its weights must be those of
the framework's own stop and resume at the same steps, and except for Lightning also those of a run
that was left alone. On a GPU, the two NCCL ranks share it, and the job is given no method. On the
CPU they use gloo and could be frozen, so the job is given `--method application`.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import shutil
import signal
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, NoReturn

from fleet import quiet_fleet
from programs.common import STEPS
from scenarios import Interrupted, Job, Reference, diagnosis
from workloads import Workload

from support import hosts
from support.fleet import Fleet, Terminal
from support.offline import enter_own_network


class Scenario(NamedTuple):
    program: str
    members: int = 1
    has_own_resume: bool = True


SCENARIOS = {
    "trainer": Scenario("ranks_trainer"),
    "lightning": Scenario("ranks_lightning"),
    "trainer-gang": Scenario("ranks_trainer", members=2),
    "lightning-gang": Scenario("ranks_lightning", members=2),
    "fsdp-gang": Scenario("ranks_fsdp", members=2, has_own_resume=False),
}

_STEPS_BETWEEN = 2
_TIME_TO_STOP = 90
_INTERRUPTIONS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM)
_RULES = """
version: 1
defaults: false
retention: {keep_last: 9}
rules:
  - {name: reclaim, on: spot.reclaim, do: migrate}
  - {name: upgrade, on: driver.upgrade, when: job.saves_itself, do: migrate, method: application}
  - {name: lost, on: node.lost, do: recover}
"""
"""As the default rules, without their timer."""
_TORCHRUN = '"$0" -m torch.distributed.run'
_ON_ONE_NODE = f"{_TORCHRUN} --standalone --nproc-per-node=2"
_AS_A_GANG = (
    f'{_TORCHRUN} --nnodes=2 --node-rank="$DECAMP_RANK" --master-addr="${{DECAMP_PEERS%%,*}}"'
)


class GatedJob(Job):
    """It takes only as many steps as it is allowed."""

    allowed = 0

    def submit_as(self, fleet: Fleet, members: int, device: str) -> None:
        self.fleet, self.members = fleet, members
        self.allow(1)
        job_file = self.folder / "job.yaml"
        job_file.write_text(f"version: 1\nname: train\nmembers: {members}\n")
        flag = "--gpus=1" if device == "cuda" else "--method=application"
        terminal = Terminal(self.folder, DECAMP_NATS=fleet.nats.url, **self.env)
        terminal.decamp("run", "-f", job_file, flag, "--", *self.workload.command(self.python))
        self.log = Path(self.status()["log"])

    def allow(self, steps: int) -> None:
        self.allowed = steps
        (self.folder / "allowed.new").write_text(str(steps))
        (self.folder / "allowed.new").replace(self.folder / "allowed")

    def steps(self) -> list[int]:
        text = self.log.read_text() if self.log.exists() else ""
        return [int(step) for step in re.findall(r"^step (\d+)\n", text, re.MULTILINE)]

    def is_at_gate(self) -> bool:
        return self.steps()[-1:] == [self.allowed]

    def trains(self) -> int:
        self.allow(self.allowed + _STEPS_BETWEEN)
        self.wait_for(self.is_at_gate)
        return self.allowed

    def saves_for(self, *command: str) -> int:
        """Run a command, and let the job step while it is asked to save. Return where it saved."""

        def asked() -> int:
            return len(list(self.fleet.folder.glob("nodes/*/*/*/data/handshake/asked")))

        def saved() -> list[str]:
            return re.findall(r"saved at step (\d+)\n", self.log.read_text())

        def has_saved() -> bool:
            if asked() == self.members and self.is_at_gate():
                self.allow(self.allowed + 1)
            assert not ordered.done() or saved() != before, ordered.result().text
            return saved() != before

        # The engine learns of each run's adapter from a heartbeat. To suspend NCCL ranks that share
        # a GPU would kill them, so nothing is asked before this shows.
        self.wait_for(lambda: (it := self.status())["adapter"] and it["method"] == "application")
        before = saved()
        with ThreadPoolExecutor() as threads:
            ordered = threads.submit(self.fleet.decamp, *command, timeout=_TIME_TO_STOP)
            self.wait_for(has_saved)
            ordered.result()
        return int(saved()[-1])

    def moves_for(self, notice: str, *flags: str) -> int:
        source = self.status()["nodes"][-1]
        step = self.saves_for("notify", notice, f"--node={source}", *flags, "--wait")
        self.trains()
        assert source not in self.status()["nodes"], f"the job is still on {source}"
        return step


def move_about(job: GatedJob) -> list[int]:
    """Return the steps from which the job was resumed."""
    job.trains()
    stops = [job.moves_for("spot.reclaim", "--deadline=5m"), job.moves_for("driver.upgrade")]
    stops.append(job.saves_for("checkpoint", "train"))
    died, node = job.trains(), job.status()["nodes"][-1]
    job.fleet.crash(node)
    job.notify("node.lost", node)
    job.allow(STEPS + 1)
    job.wait_for(lambda: job.steps()[-1] != died)
    return [*stops, died]


def check_history(job: GatedJob, stops: list[int], died: int) -> None:
    job.wait_for(lambda: job.status()["state"] == "succeeded")
    expected = [*range(1, died + 1), *range(stops[-1] + 1, STEPS + 1)]
    assert job.steps() == expected, f"it took the steps {job.steps()}, where {expected} were due"
    assert job.status()["epoch"] == 4, "it was not started exactly four times"
    listed = job.fleet.decamp("checkpoints", "list", "train", "--json").json()["checkpoints"]
    methods = [each["method"] for each in listed]
    assert methods == ["application"] * 3, f"its checkpoints were made by {methods}"


def results_in(output: str) -> list[str]:
    return re.findall(r"^result (.*)", output, re.MULTILINE)


def run(scenario: Scenario, fleet: Fleet, python: str, device: str) -> str:
    launcher = _ON_ONE_NODE if scenario.members == 1 else _AS_A_GANG
    workload = Workload(f"{launcher} {scenario.program}.py", {})
    job = GatedJob(fleet.folder / "job", workload, python, device)
    fleet.start(*"abcde"[: 3 + scenario.members], rules=_RULES)
    job.submit_as(fleet, scenario.members, device)
    *stops, died = move_about(job)

    own = f"own_resume.py {scenario.program} {' '.join(map(str, stops))}"
    program = own if scenario.has_own_resume else f"{scenario.program}.py"
    workload = Workload(f"{_ON_ONE_NODE} {program}", {})
    reference = Reference(fleet.folder / "reference", workload, python, device)
    (reference.folder / "allowed").write_text(str(STEPS + 1))
    reference.start(fleet.hosts["reference"])

    check_history(job, stops, died)
    [result], expected = results_in(job.log.read_text()), results_in(reference.output())
    assert {result} == set(expected), f"its weights are {result}, where {expected} were due"
    assert result.split()[0] == device, f"it did not run on {device}"
    return f"passed on {device}, resumed from the steps {stops}"


def run_alone(name: str, options: argparse.Namespace) -> NoReturn:
    """Run one scenario with a fleet and a network of its own, and exit."""

    def give_up(number: int, _: object) -> NoReturn:
        raise Interrupted("it ran out of time" if number == signal.SIGALRM else "it was stopped")

    enter_own_network()
    for number in _INTERRUPTIONS:
        signal.signal(number, give_up)
    signal.alarm(options.timeout)
    hosts.SHARED.append(options.python.parents[1])
    began, failure = time.monotonic(), ""
    with (
        tempfile.TemporaryDirectory(prefix=f"decamp-{name}-") as folder,
        quiet_fleet(Path(folder)) as fleet,
    ):
        try:
            verdict = run(SCENARIOS[name], fleet, str(options.python), options.device)
        except (Exception, Interrupted) as error:
            verdict, failure = f"FAILED: {error}", traceback.format_exc()
        for number in _INTERRUPTIONS:  # The fleet's end takes jobs off the GPU.
            signal.signal(number, signal.SIG_IGN)
        report = "\n".join([failure or verdict, *diagnosis(fleet)])
        (options.out / f"{name}.txt").write_text(report)
    os.write(1, f"{name} ({time.monotonic() - began:.0f} s) {verdict}\n".encode())
    sys.exit(bool(failure))


def main() -> int:
    options = _parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    fork, passed = multiprocessing.get_context("fork"), 0
    names = iter(options.scenarios)
    while batch := list(itertools.islice(names, options.at_once)):
        children = [fork.Process(target=run_alone, args=(name, options)) for name in batch]
        for child in children:
            child.start()
        for child in children:
            child.join(options.timeout + _TIME_TO_STOP)
            passed += child.exitcode == 0
    print(f"{passed} of {len(options.scenarios)} passed. All that was logged is in {options.out}.")
    return 0 if passed == len(options.scenarios) else 1


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("scenarios", nargs="*", help=f"by default all: {', '.join(SCENARIOS)}")
    parser.add_argument("--python", default=sys.executable, help="one with the frameworks")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--out", type=Path, default=Path("build/frameworks"), help="for the logs")
    parser.add_argument("--timeout", type=int, default=300, help="seconds for each scenario")
    parser.add_argument("--at-once", type=int, help="how many run side by side; by default all")
    options = parser.parse_args()
    # A gang's members would each need a GPU.
    known = [name for name, it in SCENARIOS.items() if it.members == 1 or options.device == "cpu"]
    options.scenarios = list(dict.fromkeys(options.scenarios)) or known
    if unknown := [name for name in options.scenarios if name not in known]:
        parser.error(f"{unknown[0]} is no scenario for {options.device}; try {', '.join(known)}")
    if not (python := shutil.which(options.python)):
        parser.error(f"{options.python} is no program; give --python the path of a Python")
    options.python, options.out = Path(python).absolute(), options.out.absolute()
    if not hosts.can_differ():
        parser.error("the nodes' namespaces need root; run it with sudo")
    return options


if __name__ == "__main__":
    sys.exit(main())
