"""`srun decamp exec` as an unprivileged user, under a real Slurm with two nodes."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.fleet import wait_for
from support.jobs import saver
from support.ports import free_port
from support.programs import missing
from support.slurm import SIGNALS_ONLY_TASKS, WARNS_THE_WRAPPER, TwoNodeSlurm
from support.wrappers import numbers_in

EXAMPLES = Path(__file__).parents[2] / "examples"
TRAINER = EXAMPLES / "frameworks/with_trainer.py"
QUIET = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
STEPS = 100
SLOW = 200
"""Four interpreters import PyTorch at once."""

# Runs the example as it is. Until the file `go` exists, it makes a step only once a second.
GATED = """
import os, runpy, time
sleep = time.sleep
time.sleep = lambda s: sleep(s if s != 1 else 0 if os.path.exists("go") else 1)
runpy.run_path("with_trainer.py", run_name="__main__")
"""


class Batch:
    def __init__(self, slurm, *arguments):
        self._slurm = slurm
        env = {
            "PATH": f"{Path(sys.executable).parent}:{slurm.env['PATH']}",
            "XDG_DATA_HOME": str(slurm.home / "data"),
            "TMPDIR": str(slurm.scratch),
        }
        self.id = slurm.run("sbatch", "--parsable", *arguments, env=env | QUIET)

    def output(self, suffix=""):
        file = self._slurm.home / f"slurm-{self.id}{suffix}.out"
        return file.read_text() if file.exists() else ""

    def says(self, words):
        wait_for(lambda: words in self.output(), lambda: f"{words!r} in\n{self.output()}", SLOW)

    def is_preempted(self):
        slurm = self._slurm
        urgent = slurm.run("sbatch", "--parsable", "-phigh", "--nodes=2", "--wrap=true")
        self.says("is back in the queue")
        slurm.wait_for_job(urgent, "COMPLETED", 0)


def left_alone(folder):
    """The weights that the same two ranks reach without decamp."""
    torchrun = (sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}")
    command = [*torchrun, "--nproc-per-node=2", TRAINER, f"--steps={STEPS}"]
    output = subprocess.check_output(
        command, cwd=folder, env=os.environ | QUIET, text=True, timeout=SLOW
    )
    return re.search(r"weights \w{64}", output)[0]


@pytest.mark.timeout(600)
def test_an_unmodified_trainer_is_preempted_and_ends_with_the_weights_of_a_run_left_alone(tmp_path):
    if not importlib.util.find_spec("transformers"):
        missing("transformers is not installed")
    with TwoNodeSlurm(WARNS_THE_WRAPPER) as slurm:
        for each in (EXAMPLES / "slurm/two-nodes.sbatch", TRAINER):
            shutil.copy(each, slurm.home)
        (slurm.home / "gated.py").write_text(GATED)
        slurm.wait_until_up()
        job = Batch(slurm, "two-nodes.sbatch", "gated.py", f"--steps={STEPS}", "--pause=1")
        job.says("step 2\n")
        job.is_preempted()
        (slurm.home / "go").touch()
        weights = left_alone(tmp_path)  # Meanwhile, since a requeued job has to wait.
        job.says(f"slurm-{job.id} has finished")
        slurm.wait_for_job(job.id, "COMPLETED", 1)

        output = job.output()
        assert output.count("is saved and stopped") == output.count(" from checkpoint ") == 1
        steps = re.findall(r"(?<!at )(?<!from )step (\d+)", output)
        assert steps == [str(it + 1) for it in range(STEPS)], output
        assert weights in output


def test_a_preemption_that_begins_with_sigterm_saves_both_tasks_and_requeues_once():
    with TwoNodeSlurm(SIGNALS_ONLY_TASKS) as slurm:
        *shell, script = saver()
        script = 'echo "$DECAMP_RANK $(hostname) $(id -u) $DECAMP_PEERS"' + script
        command = shlex.join([*shell, script.replace("exit 7", "exit 0")])
        wrapper = f"decamp exec -- {command} --rdzv-id=$RANDOM"
        srun = f"srun --output=slurm-%j-%t.out --error=slurm-%j.out {wrapper}"
        (slurm.home / "job").write_text(f"#!/bin/bash\ntrap : TERM\n{srun}\n")
        slurm.wait_until_up()
        job = Batch(slurm, "--nodes=2", "--requeue", "--open-mode=append", "job")
        wait_for(lambda: all("\n3\n" in job.output(each) for each in ("-0", "-1")), job.output)
        job.is_preempted()
        job.says(" from checkpoint ")
        (slurm.home / "finish").touch()
        slurm.wait_for_job(job.id, "COMPLETED", 1)

        for rank, host in enumerate(["alpha", "beta"]):
            lines = job.output(f"-{rank}").splitlines()
            assert lines.count(f"{rank} {host} 65534 alpha,beta") == 2
            count = numbers_in(job.output(f"-{rank}"))
            assert count == list(range(len(count)))
