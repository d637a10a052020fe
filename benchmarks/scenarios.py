"""One workload of everyday.py, in a fleet of its own, beside a run that is left alone."""

import contextlib
import itertools
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from fleet import quiet_fleet
from programs.common import STEPS
from workloads import WORKLOADS, Rows, Workload, rows_in

from support import hosts
from support.fleet import Fleet, Terminal, wait_for
from support.hosts import Host
from support.offline import in_own_network

log = logging.getLogger("everyday")
say = log.info

STEPS_BETWEEN = 4
RULES = "version: 1\nretention: {keep_last: 1}\n"  # Seven stores share one disk.
NO_RULES = f"{RULES}defaults: false\n"
"""Under these, nothing asks for a save."""
WITH_TIMER = f"{RULES}rules: [{{name: often, every: 1s, do: checkpoint}}]\n"
TWO_HEARTBEATS = 14

_ENV = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_CPU_ONLY = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
_CACHE_SETTINGS = ("TMPDIR", "XDG_CACHE_HOME", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
_INTERRUPTIONS = (signal.SIGALRM, signal.SIGINT, signal.SIGTERM)
_ENDED = ("succeeded", "failed", "cancelled")


class Interrupted(BaseException):
    pass


class Run:
    """A run of a workload, in a folder with its own copy of the programs."""

    def __init__(self, folder: Path, workload: Workload, python: str, device: str) -> None:
        self.folder, self.workload, self.python = folder, workload, python
        shutil.copytree(Path(__file__).with_name("programs"), folder)
        self.env = _ENV | workload.env | (_CPU_ONLY if device == "cpu" else {})

    def files_on(self, host: Host) -> dict[str, Rows]:
        found = {}
        for pattern in self.workload.files:
            files = list(host.path("/").glob(str(self.folder / pattern).lstrip("/")))
            found[pattern] = self.workload.read(pattern, files, self.python)
        return found


class Reference(Run):
    """The run that is left alone, on a host and a network of its own."""

    def start(self, host: Host) -> None:
        self.host, self.log = host, self.folder / "output.log"
        (self.folder / "hurry").touch()
        command = ("env", f"--chdir={self.folder}", *self.workload.command(self.python))
        with self.log.open("w") as output:
            options = {"env": os.environ | self.env, "stdout": output, "stderr": output}
            self.process = in_own_network(lambda: host.spawn(*command, **options))

    def output(self) -> str:
        assert self.process.wait() == 0, "the run that was left alone failed"
        return self.log.read_text()


class Job(Run):
    """The run that is given to decamp."""

    def submit(self, fleet: Fleet, gpus: int) -> None:
        self.fleet = fleet
        terminal = Terminal(self.folder, DECAMP_NATS=fleet.nats.url, **self.env)
        flags = ("--name=train", *([f"--gpus={gpus}"] if gpus else []))
        terminal.decamp("run", *flags, "--", *self.workload.command(self.python))
        self.log = Path(self.status()["log"])
        say("submitted")

    def status(self) -> dict:
        return self.fleet.decamp("status", "--json").json()["jobs"][0]

    def steps(self) -> list[int]:
        return [step for step, _ in rows_in(self.log.read_text())]

    def wait_for(self, condition: Callable[[], object]) -> None:
        for turn in itertools.count(1):
            if condition():
                return
            if turn % 20 == 0 and (status := self.status())["state"] in _ENDED:
                assert condition(), f"the job has {status['state']}: {status['reason']}"
            time.sleep(0.1)

    def trains(self) -> int:
        """Wait for some more steps, and return the last."""
        goal = len(self.steps()) + STEPS_BETWEEN
        self.wait_for(lambda: len(self.steps()) >= goal)
        return self.steps()[-1]

    def finish(self) -> dict:
        self.last_node = self.status()["node"]
        (self.folder / "hurry").touch()
        self.wait_for(lambda: self.status()["state"] == "succeeded")
        return self.status()

    def notify(self, kind: str, node: str, *flags: str) -> None:
        self.fleet.decamp("notify", kind, f"--node={node}", *flags, "--wait", timeout=600)


def lose_node(job: Job) -> int:
    """Take a checkpoint, let the job go on, and kill its node. Return the step it goes back to."""
    fleet = job.fleet
    job.trains()
    fleet.decamp("checkpoint", "train", timeout=600)
    before, after = None, job.status()
    # A save of decamp's own may come at any time, and would leave nothing to go back over.
    while not before or before["last_checkpoint"] != after["last_checkpoint"] or _is_saving(after):
        before = after
        job.trains()
        after = job.status()
    # A host can hang if a restored CUDA process is killed on its GPU.
    assert after["epoch"] == 1, "the job has been restored, so its node must not be killed"
    fleet.crash(after["node"])
    done, files = job.steps(), job.files_on(fleet.hosts[after["node"]])
    job.notify("node.lost", after["node"])
    job.trains()
    again = job.steps()[len(done)]
    say(f"node {after['node']} died after step {done[-1]}, and the job went back to step {again}")
    assert 0 < again <= done[-1], "the job did not go back to a checkpoint"
    for name, rows in files.items():
        assert rows and rows[-1][0] >= again, f"{name} had no row that had to be taken back"
    return again


def _is_saving(status: dict) -> bool:
    return status["state"] != "running"


def reclaim(job: Job) -> None:
    source, step = job.status()["node"], job.steps()[-1]
    job.notify("spot.reclaim", source, "--deadline=5m")
    job.trains()  # It fails if the training was over.
    target = job.status()["node"]
    say(f"node {source} was reclaimed after step {step}, and the job trains on {target}")
    assert target != source, "the job did not move"


def move_about(job: Job) -> list[int]:
    """One recovery and two reclaims. Return the steps that the job's output must show."""
    again = lose_node(job)
    died = next(step for step, after in itertools.pairwise(job.steps()) if after != step + 1)
    reclaim(job)
    reclaim(job)
    epoch = job.finish()["epoch"]
    assert epoch == 4, f"the job was restored {epoch - 1} times, where 3 were ordered"
    return [*range(died + 1), *range(again, STEPS)]


def leave_untouched(job: Job) -> list[int]:
    """A timer and a reclaim, neither of which may save the job. Return its steps likewise."""

    def refusal() -> str | None:
        warnings = job.status()["warnings"]
        return next((it for it in warnings if "share a GPU" in it and "application" in it), None)

    def timer_is_due() -> bool:
        status = fleet.status()
        return "often" in status["rules"]["names"] and status["jobs"][0]["work_at_risk"] > 1

    def reclaim_is_ruled_on() -> bool:
        return any(each["rule"] == "default-spot-reclaim" for each in fleet.story("train"))

    def put_in_force(rules: str) -> None:
        (fleet.folder / "new-rules").write_text(rules)
        (fleet.folder / "new-rules").replace(fleet.folder / "rules.yaml")

    fleet = job.fleet
    job.wait_for(job.steps)
    # A suspend would kill the ranks, so the engine has no rules until `status` shows the refusal.
    say(f"status says: {wait_for(refusal, 'status to show the refusal', TWO_HEARTBEATS)}")
    put_in_force(WITH_TIMER)
    job.wait_for(timer_is_due)
    job.trains()
    fleet.decamp("notify", "spot.reclaim", f"--node={job.status()['node']}", "--deadline=10m")
    job.wait_for(reclaim_is_ruled_on)
    job.trains()
    say("it trains on after a timer and a reclaim")
    assert refusal(), "status no longer shows the refusal"
    # Once its ranks have exited, the launcher alone could be saved.
    fleet.decamp("node", "uncordon", job.status()["node"])
    put_in_force(NO_RULES)
    job.wait_for(lambda: "often" not in fleet.status()["rules"]["names"])
    status = job.finish()
    assert status["epoch"] == 1 and not status["last_checkpoint"], "the job has been saved"
    return list(range(STEPS))


def compare(job: Job, reference: Reference, steps: list[int], device: str) -> None:
    output, expected = job.fleet.decamp("logs", "train").out, reference.output()
    losses = dict(rows_in(expected))
    assert_same("decamp's log", rows_in(output), [(step, losses[step]) for step in steps])
    results = [
        [line for line in text.splitlines() if line.startswith("result ")]
        for text in (output, expected)
    ]
    assert results[0] == results[1], f"the results differ: {results}"
    assert results[0][-1].split()[1] == device, f"it did not run on {device}: {results[0]}"
    files = job.files_on(job.fleet.hosts[job.last_node])
    for name, rows in reference.files_on(reference.host).items():
        assert [step for step, _ in rows] == list(range(STEPS)), f"{name} is wrong even left alone"
        assert_same(name, files[name], rows)
    say(f"bit-identical on {device}, with each row once in {', '.join(files) or 'its log'}")


def assert_same(name: str, rows: Rows, expected: Rows) -> None:
    for number, (row, due) in enumerate(itertools.zip_longest(rows, expected), start=1):
        assert row == due, f"row {number} of {name} is {row}, where {due} was due"


def diagnosis(fleet: Fleet) -> Iterator[str]:
    for command in (("status",), ("status", "--json"), ("explain", "train", "--all")):
        with contextlib.suppress(AssertionError, subprocess.TimeoutExpired):
            yield f"=== decamp {' '.join(command)}\n{fleet.decamp(*command, code=None).text}"
    patterns = ("job/*.log", "reference/*.log", "*.out", "nodes/**/*.log", "nodes/**/record.json")
    for file in (file for pattern in patterns for file in sorted(fleet.folder.glob(pattern))):
        with contextlib.suppress(OSError):
            text = file.read_text(errors="replace")
            yield f"=== {file.relative_to(fleet.folder)}\n{text[-100_000:]}"


def run(workload: Workload, folder: Path, python: str, device: str, report: Path) -> None:
    job = Job(folder / "job", workload, python, device)
    reference = Reference(folder / "reference", workload, python, device)
    with quiet_fleet(folder) as fleet:
        try:
            reference.start(fleet.hosts["reference"])
            if workload.movable:
                fleet.start("a", "b", "c", "d", rules=RULES)
            else:
                fleet.start("a", "b", rules=NO_RULES)
            job.submit(fleet, gpus=int(device == "cuda"))
            steps = move_about(job) if workload.movable else leave_untouched(job)
            compare(job, reference, steps, device)
        finally:
            # Nothing may cut the fleet's end short, since it takes jobs off the GPU first.
            for number in _INTERRUPTIONS:
                signal.signal(number, signal.SIG_IGN)
            failure = traceback.format_exc() if sys.exception() else "It passed."
            report.write_text("\n".join([failure, *diagnosis(fleet)]))


def main(name: str, python: str, device: str, timeout: str, report: str) -> int:
    def give_up(number: int, _: object) -> NoReturn:
        raise Interrupted("it ran out of time" if number == signal.SIGALRM else "it was stopped")

    logging.basicConfig(stream=sys.stdout, format=f"%(asctime)s {name}: %(message)s", datefmt="%X")
    log.setLevel(logging.INFO)
    for number in _INTERRUPTIONS:
        signal.signal(number, give_up)
    signal.alarm(int(timeout))
    hosts.SHARED.append(Path(python).parent)
    with tempfile.TemporaryDirectory(prefix=f"decamp-{name}-") as folder:
        for setting in _CACHE_SETTINGS:  # Caches must lie in their usual places, on each node.
            os.environ.pop(setting, None)
        try:
            run(WORKLOADS[name], Path(folder), python, device, Path(report))
        except (AssertionError, Interrupted) as failure:
            log.error("%s", failure)
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
