"""The example's batch script under a real Slurm. One preemption serves all: requeues are slow."""

import shutil
import sys
from pathlib import Path

from support.fleet import Fleet, wait_for
from support.programs import need_criu
from support.slurm import CPUS, Slurm
from support.wrappers import numbers_in

EXAMPLE = Path(__file__).parents[2] / "examples/slurm"


class Batch:
    def __init__(self, slurm, folder, **env):
        shutil.copytree(EXAMPLE, folder)
        self.folder = folder
        env |= {
            "PATH": f"{Path(sys.executable).parent}:{slurm.env['PATH']}",
            "XDG_DATA_HOME": str(folder / "data"),
            "TMPDIR": str(folder),
            "PYTHONUNBUFFERED": "",  # Or Slurm's own lines might come within one of the job's.
        }
        self.id = slurm.run("sbatch", "--parsable", "count.sbatch", cwd=folder, env=env)
        self.name = f"slurm-{self.id}"

    @property
    def output(self):
        file = self.folder / f"{self.name}.out"
        return file.read_text() if file.exists() else ""

    @property
    def count(self):
        return numbers_in(self.output)

    def progresses(self):
        before = len(self.count)
        wait_for(lambda: len(self.count) > before + 1, lambda: f"progress after\n{self.output}")

    def says(self, words):
        wait_for(lambda: words in self.output, lambda: f"{words!r} in\n{self.output}")


def test_jobs_are_preempted_requeued_and_resumed_with_their_count(tmp_path):
    need_criu()
    with Slurm() as slurm, Fleet(tmp_path / "fleet") as fleet:
        fleet.start_engine(wait=False)
        slurm.wait_until_up()
        alone = Batch(slurm, tmp_path / "alone", DECAMP_METHOD="application")
        managed = Batch(slurm, tmp_path / "managed", DECAMP_NATS=fleet.nats.url)
        unwanted = Batch(slurm, tmp_path / "unwanted")
        brief = Batch(slurm, tmp_path / "brief", DECAMP_METHOD="application")
        for each in (alone, managed, unwanted, brief):
            each.progresses()
        first = fleet.wait_for_job(managed.name, state="running")["node"]

        # Or a requeued job might start early, and be preempted again.
        slurm.run("scontrol", "update", "PartitionName=low", "State=DOWN")
        slurm.run("scancel", unwanted.id)
        slurm.run("scancel", "--batch", "--signal=USR1", brief.id)  # As ahead of its time limit.
        brief.says("is back in the queue")
        slurm.wait_for_job(unwanted.id, "CANCELLED", 0)
        unwanted.says(f"with --name {unwanted.name}, goes on with it")
        assert list(unwanted.folder.glob("data/decamp/store/allocations/*/journal.json"))

        urgent = slurm.run("sbatch", "--parsable", "-phigh", f"--ntasks={CPUS}", "--wrap=true")
        for each in (alone, managed):
            each.says("decamp: preempted: ")
            each.says("is back in the queue")
        slurm.wait_for_job(urgent, "COMPLETED", 0)
        slurm.run("scontrol", "update", "PartitionName=low", "State=UP")
        for each in (alone, managed, brief):
            slurm.wait_for_job(each.id, "RUNNING", 1)
            each.says(" from checkpoint ")
            each.progresses()
        assert fleet.wait_for_job(managed.name, state="running")["node"] != first
        story = " ".join(each["message"] for each in fleet.story(managed.name))
        assert "rule default-preempt says migrate" in story
        assert "criu" in fleet.decamp("checkpoints", "list", managed.name).out

        for each in (alone, managed, brief):
            (each.folder / "finish").touch()
        for each in (alone, managed, brief):
            slurm.wait_for_job(each.id, "COMPLETED", 1)
            assert each.count == list(range(len(each.count))), each.output
        fleet.wait_for_job(managed.name, state="succeeded")
        assert slurm.job(unwanted.id) == ("CANCELLED", 0)
        assert not list(tmp_path.glob("*/decamp-exec-*"))
