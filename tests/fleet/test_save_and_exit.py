"""Jobs that save by exiting, between nodes that do not share the folder that they save to."""

import importlib.util
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid

import pytest

from decamp.executors.linux import processes
from support import exiting
from support.exiting import RESUME, is_whole, progresses
from support.fleet import TIMEOUT, Fleet, Terminal, wait_for
from support.programs import missing, need_criu, program

WATER = """
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
"""
BUSY = "import signal as s; s.signal(15, lambda *_: exit()); sum(range(10**7)); s.pause()"
DRIVER = 'import subprocess as s, sys; s.run(sys.argv[1:], stderr=s.PIPE); print("published")'
WORK = """
import time
while time.process_time() < 0.3:
    sum(range(10**5))
print("working", flush=True)
while True:
    time.sleep(0.01)
    sum(range(10**5))
"""
STEPS = 20_000
DYNAMICS = f"nsteps={STEPS}\ndt=0.002\ncoulombtype=reaction-field\nrcoulomb=0.8\nrvdw=0.8\n"


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    need_criu()  # Only root sees which files a job writes.
    with Fleet(tmp_path_factory.mktemp("exits")) as fleet:
        yield fleet.start("a", "b")


class Job:
    def __init__(self, fleet):
        self.fleet, self.name = fleet, f"job-{uuid.uuid4().hex[:8]}"
        self.folder = fleet.folder / self.name
        self.folder.mkdir()
        self.program = exiting.command(self.folder)
        self.state = f"/tmp/{self.name}"

    def run(self, *command, flags=RESUME):
        (self.folder / "job.yaml").write_text(f"{{name: {self.name}, cwd: {self.folder}}}")
        place = ("-f", self.folder / "job.yaml", "--node=a", "--log", self.folder / "log")
        self.fleet.decamp("run", *place, *flags, "--", *command)

    def log(self):
        return (self.folder / "log").read_text()

    def do(self, verb, *flags, code=0):
        return self.fleet.decamp(verb, self.name, *flags, code=code)

    def finish(self):
        progresses(self.log)
        (self.folder / "finish").touch()
        self.fleet.wait_for_job(self.name, state="succeeded")


@pytest.fixture
def job(nodes):
    yield (made := Job(nodes))
    made.do("cancel", code=None)


@pytest.mark.parametrize(
    ("arguments", "flags"),
    [
        ((), ()),
        (("--signal=USR2", "--code=140"), ("--signal=USR2",)),
        (("--code=99",), ("--saved-code=99",)),
    ],
)
def test_a_checkpoint_and_a_move_lose_no_step(job, arguments, flags):
    job.run(*job.program, job.state, *arguments, flags=(*RESUME, *flags))
    progresses(job.log)
    assert "method: application (it saves and exits)" in job.do("status").out
    job.do("checkpoint")
    job.fleet.wait_for_job(job.name, state="running", node="a", epoch=2)
    progresses(job.log)
    job.do("move", "--to=b")
    job.finish()
    assert is_whole(job.log())


@pytest.mark.parametrize(
    "script",
    [
        '{} "$@"; echo published',
        'trap "echo cleaned" EXIT; sleep 600 & timeout 600 {} "$@" | tee -a copy; echo published',
        '{} "$@" & trap "kill $!" TERM; wait; echo published',
        'python3 -c "$BUSY" & {} "$@"; echo published',
        'exec python3 -c "$DRIVER" {} "$@"',
    ],
)
def test_a_wrapper_script_does_not_take_the_save_for_the_end(job, script):
    line = script.format(shlex.join((*job.program, job.state)))
    (job.folder / "run.sh").write_text(f"BUSY='{BUSY}'\nDRIVER='{DRIVER}'\n{line}")
    job.run("bash", "run.sh")
    progresses(job.log)
    job.do("move", "--to=b")
    job.finish()
    assert is_whole(job.log())
    assert job.log().count("published") == 1


def test_a_wrapper_that_drops_the_resume_arguments_is_warned_of(job):
    (job.folder / "run.sh").write_text(f"{shlex.join((*job.program, job.state))}; echo done")
    job.run("sh", "run.sh")
    progresses(job.log)
    job.do("checkpoint")
    wait_for(lambda: "program.py was started without" in job.do("status").out, job.log)


@pytest.mark.parametrize("line", ["echo begun && {}\n", '{} "$@" | cat'])
def test_a_line_for_the_shell_gets_the_resume_arguments(job, line):
    job.run("bash", "-e", "-c", line.format(shlex.join((*job.program, job.state))))
    progresses(job.log)
    job.do("move", "--to=b")
    job.finish()
    assert is_whole(job.log())


def test_under_torchrun_only_the_ranks_are_signalled(job):
    if not importlib.util.find_spec("torch"):
        missing("PyTorch is not installed")
    # Had torchrun been signalled, it would kill a rank that still saves after this long.
    launcher = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--shutdown-timeout=0")
    meeting = ("--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")
    job.run(sys.executable, *launcher, *meeting, "program.py", job.state, "--loaders")
    for rank in (0, 1):
        progresses(job.log, rank)
    (job.folder / "slow-1").touch()
    move = job.fleet.spawn("move", "move", job.name, "--to=b")
    wait_for((job.folder / "saving-1").exists, job.log)
    assert job.fleet.job(job.name)["state"] == "checkpointing"
    (job.folder / "slow-1").unlink()
    assert move.wait(TIMEOUT) == 0, job.log()
    progresses(job.log, 1)
    job.finish()
    assert is_whole(job.log(), 0)
    assert is_whole(job.log(), 1)


def test_a_half_written_save_is_taken_back(job):
    job.run(*job.program, job.state)
    progresses(job.log)
    job.do("checkpoint")
    job.fleet.wait_for_job(job.name, state="running", epoch=2)
    progresses(job.log)
    saved = int(job.fleet.hosts["a"].path(f"{job.state}/state-0").read_text())
    (job.folder / "crash").touch()
    assert "--saved-code 1" in job.do("checkpoint", code=1).text
    (job.folder / "crash").unlink()
    job.fleet.wait_for_job(job.name, state="running", epoch=3)
    job.finish()
    assert exiting.steps(job.log().partition("the disk is full")[2])[0] == saved


def test_a_program_that_has_no_handler_yet_is_frozen_instead(job):
    helper = "import signal; signal.signal(15, print); signal.pause()"
    job.run("sh", "-c", f"{sys.executable} -c '{helper}' & {sys.executable} -c '{WORK}'; :")
    wait_for(job.log, "its work to tell the program from its helper")
    job.do("checkpoint")
    assert "criu" in job.fleet.decamp("checkpoints", "list", job.name).out
    assert job.fleet.job(job.name)["epoch"] == 1


def test_a_trap_that_would_kill_a_program_that_is_still_loading_is_not_run(job):
    job.run(
        "bash",
        "-c",
        f'{sys.executable} -c "import signal; signal.pause()" & trap "kill $!" TERM; wait',
    )
    job.do("checkpoint")
    assert "criu" in job.fleet.decamp("checkpoints", "list", job.name).out


def test_a_save_goes_on_after_its_lease_has_run_out_and_been_renewed(tmp_path):
    need_criu()
    with Fleet(tmp_path) as fleet:
        job = Job(fleet.start("a"))
        line = f'{shlex.join((*job.program, job.state))} "$@"; echo published'
        job.run("sh", "-c", line, flags=(*RESUME, "--lease=3s"))
        progresses(job.log)
        (job.folder / "slow-0").touch()
        fleet.spawn("checkpoint", "checkpoint", job.name)
        wait_for((job.folder / "saving-0").exists, job.log)
        fleet.kill("engine")
        (shim,) = fleet.state_dir("a").glob("members/*/shim.log")
        wait_for(lambda: "the job is frozen" in shim.read_text(), shim.read_text)
        (job.folder / "slow-0").unlink()
        fleet.restart("engine")
        fleet.wait_for_job(job.name, state="running", epoch=2)
        job.finish()
        assert is_whole(job.log())
        assert job.log().count("published") == 1


def test_a_member_that_has_heard_of_the_save_from_its_peer_has_not_finished(job):
    line = f'RANK=$DECAMP_RANK exec {shlex.join((*job.program, job.state))} "$@"'
    job.run("sh", "-c", line, flags=(*RESUME, "--members=2"))
    progresses(job.log, 1)
    (init,) = job.fleet.state_dir("b").glob(f"members/{job.fleet.job(job.name)['uid']}-*/init.stat")
    # A node's clock is its own, so the start time in that file is not the one that we see.
    (main,) = processes.family(int(init.read_text().split()[0]))[1:]
    (job.folder / "slow-1").touch()
    os.kill(main, signal.SIGTERM)
    wait_for((job.folder / "saving-1").exists, job.log)
    job.fleet.processes["b"].send_signal(signal.SIGSTOP)  # So that its command comes late.
    asked = job.fleet.spawn("checkpoint", "checkpoint", job.name)
    wait_for((job.folder / "saving-0").exists, job.log)
    (job.folder / "slow-1").unlink()
    processes.await_exit(main)
    time.sleep(0.3)
    job.fleet.processes["b"].send_signal(signal.SIGCONT)
    assert asked.wait(TIMEOUT) == 0
    job.fleet.wait_for_job(job.name, state="running", epoch=2)
    progresses(job.log, 1)
    job.finish()
    assert is_whole(job.log(), 0)
    assert is_whole(job.log(), 1)


def test_gromacs_is_rescued_and_ends_as_if_left_alone(job):
    def gmx(*arguments):
        subprocess.run([program("gmx"), "-quiet", *arguments], cwd=job.folder, check=True)

    (job.folder / "topol.top").write_text(WATER)
    (job.folder / "grompp.mdp").write_text(DYNAMICS)
    gmx("solvate", "-cs", "spc216", "-box", "2.2", "-o", "conf.gro", "-p", "topol.top")
    gmx("grompp")
    output = f"/tmp/{job.name}"
    mdrun = ("mdrun", "-nt", "1", "-reprod", "-s", "topol.tpr")
    flags = ("--saves-and-exits", f"--resume-args=-cpi {output}.cpt")
    job.run("gmx", *mdrun, "-deffnm", output, flags=flags)
    wait_for(lambda: "starting mdrun" in job.log(), job.log)
    job.fleet.decamp("notify", "job.preempt", "--job", job.name, "--wait")
    gmx(*mdrun, "-deffnm", "alone")
    job.fleet.wait_for_job(job.name, state="succeeded", node="b")
    assert "continuing from step" in job.log()
    moved = job.fleet.hosts["b"].path(f"{output}.gro").read_text()
    assert moved == (job.folder / "alone.gro").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--resume-args=-x",), "need --saves-and-exits"),
        (("--saves-and-exits", "--resume-args=it's"), "left open"),
        (("--saves-and-exits", "--saved-code=256"), "255"),
    ],
)
def test_mistaken_flags_are_named(nodes, flags, words):
    assert words in nodes.decamp("run", "--name=x", *flags, "true", code=None).err


def test_without_root_a_save_that_was_cut_short_waits_for_a_person(tmp_path):
    # With no capability, root can no more see what a job writes than any other user.
    with Terminal(tmp_path, TMPDIR=str(tmp_path)) as terminal:
        if os.geteuid() == 0:
            terminal.launchers["exec"] = ("setpriv", "--bounding-set=-all", "--inh-caps=-all")
        words = ("--name=job", "--store=store", *RESUME, *exiting.command(tmp_path), "out")

        def read():
            return terminal.output("exec")

        terminal.spawn("exec", "exec", *words)
        progresses(read)
        assert terminal.kill("exec", signal.SIGTERM) == 75
        terminal.spawn("exec", "exec", *words)
        progresses(read)
        assert is_whole(read())
        whole = (tmp_path / "out/state-0").read_text()
        (tmp_path / "crash").touch()
        terminal.kill("exec", signal.SIGTERM)

        (tmp_path / "crash").unlink()

        refused = terminal.spawn("exec", "exec", *words)
        assert refused.wait(3 * TIMEOUT) == 1
        assert "its last save was cut short" in read()
        (tmp_path / "out/state-0").write_text(whole)
        terminal.spawn("exec", "exec", "--accept-files", *words)
        progresses(read)
