"""A job's directories travel with it, and no restore destroys what it finds in their place."""

import fcntl
import os
import shutil
import stat

import pytest

from decamp.events.reports import Blame, Phase
from decamp.executors.runtimes import annexes
from support.jobs import saver
from support.owners import NOBODY, python_for_all

REWRITING = """
import itertools, mmap, os, time
os.makedirs("deep/sealed"); open("deep/sealed/inside", "w").write("kept")
os.chmod("deep/sealed", 0o555); os.symlink("/etc/shadow", "link")
held = open("held", "w+"); held.truncate(4096)
unlinked = open("one name", "w"); os.link("one name", "another"); os.unlink("one name")
mapped = mmap.mmap(held.fileno(), 4096)
for step in itertools.count():
    if step:
        last = str(step - 1)
        assert open("deep/replaced").read() == last == mapped[:8].decode().strip()
        assert open("journal").read().split() == list(map(str, range(step)))
        assert [name for name in os.listdir() if name.startswith("step-")] == ["step-" + last]
        os.unlink("step-" + last)
    open("step-%d" % step, "w").close(); mapped[:8] = b"%8d" % step
    open("draft", "w").write(str(step)); os.replace("draft", "deep/replaced")
    open("journal", "a").write("%d " % step)
    print(step, flush=True); time.sleep(0.01)
    if os.path.exists("../finish"):
        raise SystemExit(7)
"""


def contents(folder):
    def describe(path):
        status = path.lstat()
        data = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_uid, data, path.is_symlink() and path.readlink()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


@pytest.fixture
def work(bench, pair):
    """A directory that holds the job's log too."""
    (work := bench.folder / "work").mkdir()
    os.chown(work, NOBODY.uid, NOBODY.gid)
    bench.log = work / "job.log"
    return work


@pytest.fixture
def rewriter(bench, pair, work):
    command = (python_for_all(), "-c", REWRITING)
    spec = bench.spec(*command, cwd=str(work), directories=(str(work),), owner=NOBODY)
    member = bench.member(pair[0], spec).start()
    bench.await_progress()
    return member


def test_a_job_that_rewrites_its_files_survives_two_moves(bench, pair, work, rewriter):
    a, b = pair
    untouched = (work / "deep/sealed/inside").stat()
    member = rewriter.move(b)  # As on a shared file system.
    assert os.path.samestat((work / "deep/sealed/inside").stat(), untouched)
    bench.await_progress()
    image, before = member.save(final=True).image, contents(work)
    log = bench.log.read_text()
    shutil.rmtree(work)  # As on another machine's own disk.
    member = bench.member(a, member.spec)
    assert member.prepare(image).remark == ""
    bench.log.write_text(log)
    assert contents(work) == before
    member.activate()
    bench.assert_counted()
    (bench.folder / "finish").touch()
    assert member.await_phase(Phase.EXITED).exit_code == 7, bench.lines()[-9:]
    assert (work / "deep/replaced").read_text() == bench.lines()[-1]
    assert not list(bench.folder.rglob("*.decamp"))


def test_an_older_checkpoint_brings_back_its_own_files_and_destroys_none(
    bench, pair, work, rewriter
):
    _, b = pair
    image = rewriter.save().image
    bench.await_progress()
    report = bench.member(b, rewriter.spec).prepare(image)
    assert (report.failure.code, report.failure.blame) == ("directory_busy", Blame.PASSING)
    bench.assert_counted()

    rewriter.stop()
    (private := bench.folder / "private").mkdir(0o755)
    (work / "deep").rename(work / "results")
    (work / "deep").symlink_to(private)
    before = contents(work)
    abandoned = bench.member(b, rewriter.spec)
    assert abandoned.prepare(image).phase is Phase.PREPARED
    abandoned.stop()
    assert contents(work) == before and not list(bench.folder.rglob("*.decamp"))

    member = bench.member(b, rewriter.spec)
    remark, lines = member.prepare(image).remark, len(bench.lines())
    member.activate()
    bench.await_progress(5)
    assert 0 < int(bench.lines()[lines]) < lines and bench.lines()[lines + 4].isdigit()
    (aside,) = bench.folder.glob(".work.decamp/replaced-*")
    assert str(aside) in remark
    assert contents(aside).items() <= before.items()
    assert {"journal", "held", "deep", "results/sealed/inside"} <= contents(aside).keys()
    assert not list(private.iterdir())


KILLED_HALF_WAY = (
    "import os; real = it._version; "
    "it._version = lambda path: os._exit(1) if (path.parents[1] / 'die').exists() else real(path)"
)


def test_a_directory_is_never_run_on_half_restored_nor_undone_under_another_hand(bench):
    node = bench.start("a", env=bench.patched("runtimes.directory", KILLED_HALF_WAY))
    (work := bench.folder / "work").mkdir()
    (elsewhere := bench.folder / "elsewhere").mkdir()
    (work / "linked").symlink_to(elsewhere)
    job = saver(before="echo $i | tee work/step > work/linked/step")
    spec = bench.spec(*job, directories=(str(work), str(work / "linked")))
    image = bench.member(node, spec).start().save("application", final=True).image
    saved, annex = (work / "step").read_text(), bench.folder / ".work.decamp"

    def prepared_over(text):
        (work / "step").write_text(text)
        (member := bench.member(node, spec)).prepare(image)
        return member

    def start_anew():
        (member := bench.member(node, spec)).prepare()
        return member.activate().failure

    member = prepared_over("first")
    (work / "step").write_text("edited meanwhile")
    member.stop()
    assert (work / "step").read_text() == "edited meanwhile"

    member = prepared_over("second")
    (annex / "lock").write_text("a successor's, on a file system without locks")
    member.stop()
    assert (work / "step").read_text() == saved
    (annex / "unfinished").unlink()

    (bench.folder / "die").touch()
    prepared_over("third").await_phase(Phase.BROKEN)
    (bench.folder / "die").unlink()
    prepared_over("fourth").stop()
    failure = start_anew()
    assert failure.code == "bad_directory" and str(annex / "unfinished") in failure.message

    (elsewhere / "step").unlink()
    bench.member(node, spec).start(image).stop()
    assert (work / "step").read_text() == (elsewhere / "step").read_text() == saved
    assert start_anew() is None
    kept = {path.read_text() for path in annex.glob("replaced-*/step")}
    assert kept == {"first", "second", "third", "fourth"}


def test_directories_travel_with_a_job_that_saves_itself_and_with_its_owners_rights(bench, pair):
    a, b = pair
    (sealed := bench.folder / "sealed").mkdir(0o755)
    (mine := sealed / "rank-0").mkdir()
    os.chown(mine, NOBODY.uid, NOBODY.gid)
    job = saver(before=f"echo $i > {mine}/step")
    spec = bench.spec(*job, owner=NOBODY, directories=(f"{sealed}/rank-{{rank}}",))
    member = bench.member(a, spec).start()
    (mine / "secret").touch(0o600)
    report = member.save("application", final=True)
    assert report.phase is Phase.RUNNING and f"{mine}/secret" in report.failure.message
    (mine / "secret").unlink()
    image = member.save("application", final=True).image
    (mine / "step").write_text("stale")
    member = bench.member(b, spec).start(image)
    assert (mine / "step").read_text() == (member.folder.save_dir / "step").read_text()
    assert [path.name for path in member.folder.save_dir.iterdir()] == ["step"]
    assert [path.read_text() for path in mine.glob(".decamp/replaced-*/step")] == ["stale"]
    bench.assert_counted()

    unusable = dict.fromkeys((sealed / "new", sealed, bench.store), "bad_directory")
    for path, code in (unusable | {mine: "directory_busy"}).items():
        other = bench.member(a, spec.model_copy(update={"directories": (str(path),)}), job="j2")
        other.prepare()
        failure = other.activate().failure
        assert (failure.code, failure.blame) == (code, Blame.JOB)
        assert str(path) in failure.message


def test_no_directory_lies_within_one_that_another_job_is_at_work_in(bench):
    node = bench.start("a")
    outer, inner = bench.folder / "outer", bench.folder / "outer/deep/inner"

    def member(job, *paths):
        return bench.member(node, bench.spec(*saver(), directories=tuple(map(str, paths))), job=job)

    def assert_refused(path, other):
        (newcomer := member("new", path)).prepare()
        failure = newcomer.activate().failure
        assert (failure.code, failure.blame) == ("directory_busy", Blame.JOB)
        assert f"{path} overlaps {other}," in failure.message

    first = member("outer", outer, outer / "own").start()
    assert (outer / "own").is_dir()
    assert_refused(inner, outer)
    image = first.save("application", final=True).image

    second = member("inner", inner).start()
    member("beside", inner.with_name("inner2")).start().stop()
    (inner / "result").write_text("newer than the image")
    assert_refused(outer, inner)
    failure = member("outer", outer).prepare(image).failure
    assert (failure.code, failure.blame) == ("directory_busy", Blame.PASSING)
    assert (inner / "result").read_text() == "newer than the image"

    second.stop()
    member("outer", outer).start(image)


@pytest.mark.parametrize("annex", ["a/.b.decamp", "a/b/.decamp"])
def test_only_a_lock_that_is_held_shows_a_member_at_work(tmp_path, annex):
    inner = tmp_path / "a/b"
    for folder in (inner / "c", tmp_path / annex, tmp_path / "a/b.decamp", tmp_path / "....decamp"):
        folder.mkdir(parents=True, exist_ok=True)
    with (tmp_path / annex / "lock").open("w") as lock:
        assert annexes.overlapping(tmp_path, ()) is annexes.overlapping(inner / "c", ()) is None
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert annexes.overlapping(tmp_path, ()) == annexes.overlapping(inner / "c", ()) == inner
        assert annexes.overlapping(tmp_path, {b"a"}) is None
        assert annexes.overlapping(tmp_path / annex / "replica", ()) is None


def test_what_is_the_executors_own_is_not_overwritten_by_another_nodes_image(bench):
    (own := bench.folder / "work/own").mkdir(parents=True)
    a, b = bench.start("a"), bench.start("b", private=[own])
    (own / "state").write_text("as a saw it")
    spec = bench.spec(*saver(), directories=(str(own.parent),))
    image = bench.member(a, spec).start().save("application", final=True).image
    (own / "state").write_text("as b has it")
    bench.member(b, spec).start(image)
    assert (own / "state").read_text() == "as b has it"
