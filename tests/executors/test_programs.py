"""Each program in `programs/` has one trait that checkpointers find hard, and is moved with it.

A program prints 1, 2, 3... and exits if its trait breaks. Its header may have these after `case:`.

    user             It is submitted as an ordinary user.
    imports=MODULE   It needs the tests' own Python, with that module.
    neighbour=NODES  `PROGRAM neighbour` runs on those nodes, outside the job.
    recover          At the end it works on after a checkpoint, and goes back to that elsewhere.
    warn=PATTERN     It cannot be saved. Heartbeats say so in such words, and a try does no harm.
    say=PATTERN      It loses its trait, and a remark says so in such words.
"""

import importlib.util
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from decamp.events.reports import Phase
from decamp.executors.linux import processes
from support.bench import ME, Bench, until
from support.drills import drill
from support.nats import NatsServer
from support.owners import NOBODY, python_for_all
from support.programs import missing, need_criu, program

PROGRAMS = sorted(Path(__file__).with_name("programs").iterdir())
PROGRAMS = [each for each in PROGRAMS if each.suffix in (".c", ".java", ".js", ".py", ".sh")]
ONCE_FOR_EVERY_JOB = "a restore resets each process's CPU time and start time"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    need_criu()
    folder = Path(tempfile.mkdtemp(prefix="decamp-test-"))
    folder.chmod(0o1777)
    nats = NatsServer(tmp_path_factory.mktemp("nats")).start()
    try:
        with Bench(folder, nats.url) as bench:
            bench.start("a", "b")
            yield bench
    finally:
        nats.kill()
    shutil.rmtree(folder)


class Case:
    def __init__(self, bench, source):
        header = re.search(r"case: (.*)", source.read_text())
        self.words = dict(it.partition("=")[::2] for it in (header[1] if header else "").split())
        if source.name == "drops-root.py" and processes.may_read_all_limits():
            del self.words["warn"]
        self.bench, self.name, self.members, self.neighbours = bench, source.stem, [], []
        (folder := bench.folder / self.name).mkdir()
        folder.chmod(0o777)
        bench.log = folder / "log"
        self.command = _build(Path(shutil.copy(source, folder)), self.words.get("imports"))
        owner = NOBODY if "user" in self.words else ME
        self.spec = bench.spec(*self.command, cwd=str(folder), owner=owner)

    def start_neighbours(self):
        for name in self.words.get("neighbour", ""):
            self.neighbours.append(it := self.bench.hosts[name].spawn(*self.command, "neighbour"))
            until(lambda it=it: it.poll() is not None or _is_waiting(it.pid))

    def start(self, node, image=None):
        member = self.bench.member(
            self.bench.nodes[node], self.spec, job=self.name.replace("-", "_")
        )
        self.members.append(member)
        return member.start(image)

    def save(self, *, final=False):
        report = self.members[-1].save(final=final)
        assert report.image, report.failure
        return report.image

    def runs_on(self):
        goal = len(self.bench.lines()) + 3
        until(lambda: len(self.bench.lines()) >= goal or not self.members[-1].pids())
        assert self.members[-1].pids(), self.bench.lines()[-9:]

    def refusals(self):
        ours = {member.id for member in self.members}
        present = (it for beat in self.bench.heartbeats for it in beat.members if it.member in ours)
        return {each.message for it in present for each in it.usage.refusals}

    def remarks(self):
        return {report.remark for member in self.members for report in member.reports()} - {""}

    def close(self):
        for member in self.members:
            if not member.reports()[-1].phase.gone:
                member.stop()
        for neighbour in self.neighbours:
            neighbour.kill()
            neighbour.wait()


def _build(source, module):
    if module:
        if not importlib.util.find_spec(module):
            missing(f"{module} is not installed")
        return [sys.executable, source]
    if source.suffix == ".c":
        subprocess.run(
            [program("gcc"), "-pthread", source, "-o", source.with_suffix("")], check=True
        )
        return [source.with_suffix("")]
    if source.suffix == ".py":
        return [python_for_all(), source]
    return [program({".sh": "bash", ".java": "java", ".js": "node"}[source.suffix]), source]


def _is_waiting(pid):
    return re.search(rb"nanosleep|accept|skb_wait", processes.read(pid, "wchan"))


@pytest.fixture(params=PROGRAMS, ids=lambda source: source.stem)
def case(shared, request):
    case = Case(shared, request.param)
    yield case
    case.close()


def test_a_program_moves_with_its_trait_or_its_owner_is_told(case):
    case.start_neighbours()
    member = case.start("a")
    case.runs_on()
    if pattern := case.words.get("warn"):
        [warning] = until(case.refusals)
        assert re.search(pattern, warning) and "application method" in warning
        assert int(re.search(r"\(pid (\d+)\)", warning)[1]) in member.pids()
        report = member.save(final=True)
        assert (report.phase, report.failure.message) == (Phase.RUNNING, warning)
        case.runs_on()
        return
    assert drill(case.bench.nodes["b"], case.spec, case.save()) == {}
    case.runs_on()
    case.start("b", case.save(final=True))
    if pattern := case.words.get("say"):
        assert any(re.search(pattern, each, re.I) for each in case.remarks()), case.remarks()
        return
    case.runs_on()
    member = case.start("a", case.save(final=True))
    case.runs_on()
    lines = case.bench.lines()
    assert lines == [str(step + 1) for step in range(len(lines))]
    assert not case.refusals() and case.remarks() == {ONCE_FOR_EVERY_JOB}
    if "recover" in case.words:
        image = case.save()
        case.runs_on()
        member.stop()
        case.start("b", image)
        case.runs_on()
