"""A job's directories travel with it, and no restore destroys what it finds in their place."""

import fcntl
import os
import shutil
import stat
import time

import pytest

from decamp.events.model import Owner
from decamp.events.reports import FailureKind, Phase
from decamp.executors.files import retention
from decamp.executors.images import layout
from decamp.executors.isolation import side_folders
from support import files
from support.bench import ME
from support.files import Obedient
from support.jobs import saver
from support.owners import NOBODY, python_for_all
from support.programs import need_criu
from support.records import await_record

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


UNTRACKED = "from decamp.executors.files import fanotify; fanotify._CLOEXEC_NONBLOCK_UNLIMITED = -1"
"""The kernel then refuses fanotify, so nothing records who writes what."""


def contents(folder):
    def describe(path):
        status = path.lstat()
        data = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        return status.st_mode, status.st_uid, data, path.is_symlink() and path.readlink()

    return {str(path.relative_to(folder)): describe(path) for path in folder.rglob("*")}


@pytest.fixture(params=["tracked", "untracked"])
def pair(bench, request):
    need_criu()
    untracked = request.param == "untracked"
    return bench.start(
        "a", "b", env=bench.patched("files.fanotify", UNTRACKED) if untracked else None
    )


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
    assert not list(work.parent.glob(".*.decamp"))


@pytest.mark.parametrize("pair", ["untracked"], indirect=True)
def test_with_no_record_an_older_checkpoint_brings_back_its_own_files_and_destroys_none(
    bench, pair, work, rewriter
):
    _, b = pair
    image = rewriter.save().image
    bench.await_progress()
    report = bench.member(b, rewriter.spec).prepare(image)
    assert (report.failure.code, report.failure.kind) == ("directory_busy", FailureKind.TRANSIENT)
    bench.assert_counted()

    rewriter.stop()
    (private := bench.folder / "private").mkdir(0o755)
    (work / "deep").rename(work / "results")
    (work / "deep").symlink_to(private)
    os.lchown(work / "deep", NOBODY.uid, NOBODY.gid)
    before = contents(work)
    abandoned = bench.member(b, rewriter.spec)
    assert abandoned.prepare(image).phase is Phase.PREPARED
    abandoned.stop()
    assert contents(work) == before and not list(work.parent.glob(".*.decamp"))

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


def write_as_a_colleague(path, text, mode=0o644):
    path.unlink(missing_ok=True)
    path.write_text(text)
    path.chmod(mode)
    os.chown(path, 65000, 65000)


@pytest.mark.parametrize("pair", ["untracked"], indirect=True)
def test_with_no_record_other_users_files_stay_and_the_owners_are_kept_aside(bench, pair, work):
    a, b = pair
    write_as_a_colleague(work / "notes", "first")
    job = Obedient(a, cwd=str(work), directories=(str(work),), owner=NOBODY)
    job.do("Path('total').write_text('1')")
    image = job.save()
    job.do("Path('total').write_text('2'); os.mkdir('later'); Path('later/own').write_text('2')")
    job.member.stop()
    theirs = dict.fromkeys(("notes", "review", "later/plot"), "a colleague's")
    for name, text in theirs.items():
        write_as_a_colleague(work / name, text)

    remark = job.restore(b, image)
    (aside,) = bench.folder.glob(".work.decamp/replaced-*")
    assert files.contents(work) == theirs | {"total": "1"}
    assert files.contents(aside) == {"total": "2", "later/own": "2"}
    assert f"stay so: {work / 'notes'}" in remark and str(aside) in remark

    b.host.call(retention.sweep, b.state_dir, time.time() + retention.KEPT_FOR)
    assert aside.exists()


@pytest.mark.parametrize("pair", ["untracked"], indirect=True)
def test_with_no_record_a_job_waits_for_another_users_file_that_it_may_have_written(
    bench, pair, work
):
    a, b = pair
    write_as_a_colleague(work / "table", "1", 0o666)
    job = Obedient(a, cwd=str(work), directories=(str(work),), owner=NOBODY)
    image = job.save()
    job.do("Path('table').write_text('2'); Path('later').touch()")
    job.member.stop()
    before = contents(work)
    failure = job.prepare(b, image).failure
    assert (failure.code, failure.kind) == ("files_changed", FailureKind.CHANGED)
    assert str(work / "table") in failure.message and contents(work) == before
    assert bench.member(b, job.spec).prepare(image, accept_files=True).phase is Phase.PREPARED
    assert files.contents(work) == {"table": "2"}


@pytest.mark.parametrize("pair", ["tracked"], indirect=True)
def test_a_job_that_rewrites_its_files_goes_back_to_an_older_checkpoint(
    bench, pair, work, rewriter
):
    image = rewriter.save().image
    bench.await_progress(10)
    rewriter.stop()
    before = contents(work)
    member = bench.member(pair[1], rewriter.spec)
    remark, lines = member.prepare(image).remark, len(bench.lines())
    member.activate()
    bench.await_progress(15)
    assert int(bench.lines()[lines]) < lines and bench.lines()[lines + 14].isdigit()
    (aside,) = bench.folder.glob(".work.decamp/replaced-*")
    assert str(aside) in remark
    for name in ("journal", "held", "deep/replaced"):
        assert contents(aside)[name] == before[name]


def test_what_others_do_to_the_directory_of_a_suspended_job_stays(bench, pair, work):
    a, b = pair
    for name in ("train.py", "notes"):
        (work / name).write_text("as submitted")
    job = Obedient(a, cwd=str(work), directories=(str(work),))
    job.do("metrics = open('metrics', 'w', 1); print(1, file=metrics)")
    image = job.save(final=True)
    other = Obedient(b, "j2", cwd=str(work))
    other.do("os.mkdir('results'); Path('results/model').write_text('of another job')")
    (work / "train.py").write_text("edited")
    before = files.contents(work)
    job.restore(b, image)
    assert files.contents(work) == before
    assert not list(bench.folder.glob(".work.decamp/replaced-*"))
    job.do("print(2, file=metrics); assert Path('metrics').read_text() == '1\\n2\\n'")


KILLED_HALF_WAY = (
    f"{UNTRACKED}; import os; real = it._version; "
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
    saved, side_folder = (work / "step").read_text(), bench.folder / ".work.decamp"

    def prepared_over(text):
        (work / "step").write_text(text)
        os.utime(work / "step", (1, 1))  # As an earlier run would have left it.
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
    (side_folder / "lock").write_text("a successor's, on a file system without locks")
    member.stop()
    assert (work / "step").read_text() == saved
    (side_folder / "unfinished").unlink()

    (bench.folder / "die").touch()
    prepared_over("third").await_phase(Phase.BROKEN)
    (bench.folder / "die").unlink()
    prepared_over("fourth").stop()
    failure = start_anew()
    assert failure.code == "bad_directory" and str(side_folder / "unfinished") in failure.message

    (elsewhere / "step").unlink()
    bench.member(node, spec).start(image).stop()
    assert (work / "step").read_text() == (elsewhere / "step").read_text() == saved
    assert start_anew() is None
    kept = {path.read_text() for path in side_folder.glob("replaced-*/step")}
    assert kept == {"first", "second", "third", "fourth"}


@pytest.mark.parametrize("pair", ["tracked"], indirect=True)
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
    assert f"{mine}/secret" in report.remark
    image = report.image
    manifest = bench.store / layout.manifest(image.job, image.checkpoint, 0)
    assert "0/step" in manifest.read_text() and "secret" not in manifest.read_text()
    (mine / "secret").unlink()
    (mine / "step").unlink()
    member = bench.member(b, spec).start(image)
    assert (mine / "step").read_text() == (member.folder.save_dir / "step").read_text()
    assert [path.name for path in member.folder.save_dir.iterdir()] == ["step"]
    assert (mine / ".decamp/lock").exists()
    bench.assert_counted()

    unusable = dict.fromkeys((sealed / "new", sealed, bench.store), "bad_directory")
    for path, code in (unusable | {mine: "directory_busy"}).items():
        other = bench.member(a, spec.model_copy(update={"directories": (str(path),)}), job="j2")
        other.prepare()
        failure = other.activate().failure
        assert (failure.code, failure.kind) == (code, FailureKind.JOB)
        assert str(path) in failure.message


def test_no_directory_lies_within_one_that_another_job_is_at_work_in(bench):
    node = bench.start("a")
    outer, inner = bench.folder / "outer", bench.folder / "outer/deep/inner"

    def member(job, *paths):
        return bench.member(node, bench.spec(*saver(), directories=tuple(map(str, paths))), job=job)

    def assert_refused(path, other):
        (newcomer := member("new", path)).prepare()
        failure = newcomer.activate().failure
        assert (failure.code, failure.kind) == ("directory_busy", FailureKind.JOB)
        assert f"{path} overlaps {other}," in failure.message

    first = member("outer", outer, outer / "own").start()
    assert (outer / "own").is_dir()
    assert_refused(inner, outer)
    image = first.save("application", final=True).image

    second = member("inner", inner).start()
    member("beside", inner.with_name("inner2")).start().stop()
    (inner / "result").write_text("newer than the image")
    assert_refused(outer, inner)
    member("outer", outer).start(image)
    assert (inner / "result").read_text() == "newer than the image"
    second.stop()


def test_another_users_directory_within_a_jobs_is_refused_or_harmless(bench):
    need_criu()
    a, b = bench.start("a", "b")
    (outer := bench.folder / "outer").mkdir()
    os.chown(outer, NOBODY.uid, NOBODY.gid)
    outer.chmod(0o777)
    job = Obedient(a, cwd=str(outer), directories=(str(outer),), owner=NOBODY)
    job.do("Path('total').write_text('1')")
    image = job.save()
    theirs = {"owner": Owner(uid=65000, gid=65000), "umask": 0o077}
    spec = bench.spec(*saver(), directories=(str(outer / "inner"),), **theirs)
    (inner := bench.member(b, spec, job="j2")).prepare()
    failure = inner.activate().failure
    assert (failure.code, failure.kind) == ("directory_busy", FailureKind.JOB)
    assert f"overlaps {outer}," in failure.message

    job.do("Path('total').write_text('2')")
    await_record(job, outer / "total")
    a.crash()  # Nothing holds its lock now, so the other is admitted.
    bench.member(b, spec, job="j2").start()
    (outer / "inner/result").write_text("theirs")
    job.restore(b, image)
    job.move(b)
    assert files.contents(outer)["total"] == "1"
    assert (outer / "inner/result").read_text() == "theirs"

    job.member.stop()
    (newcomer := bench.member(b, job.spec, job="j3")).prepare()
    assert f"overlaps {outer / 'inner'}," in newcomer.activate().failure.message


@pytest.mark.parametrize("side_folder", ["a/.b.decamp", "a/b/.decamp"])
def test_only_a_lock_that_is_held_shows_a_member_at_work(tmp_path, side_folder):
    inner = tmp_path / "a/b"
    for folder in (
        inner / "c",
        tmp_path / side_folder,
        tmp_path / "a/b.decamp",
        tmp_path / "....decamp",
    ):
        folder.mkdir(parents=True, exist_ok=True)
    with (tmp_path / side_folder / "lock").open("w") as lock:
        assert (
            side_folders.overlapping(tmp_path, (), ME)
            is side_folders.overlapping(inner / "c", (), ME)
            is None
        )
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert (
            side_folders.overlapping(tmp_path, (), ME)
            == side_folders.overlapping(inner / "c", (), ME)
            == inner
        )
        assert side_folders.overlapping(tmp_path, {b"a"}, ME) is None
        assert side_folders.overlapping(tmp_path / side_folder / "replica", (), ME) is None


def test_what_is_the_executors_own_is_not_overwritten_by_another_nodes_image(bench):
    (own := bench.folder / "work/own").mkdir(parents=True)
    a, b = bench.start("a"), bench.start("b", private=[own])
    (own / "state").write_text("as a saw it")
    spec = bench.spec(*saver(), directories=(str(own.parent),))
    image = bench.member(a, spec).start().save("application", final=True).image
    (own / "state").write_text("as b has it")
    bench.member(b, spec).start(image)
    assert (own / "state").read_text() == "as b has it"


@pytest.mark.parametrize("pair", ["tracked", "untracked"], indirect=True)
def test_a_fetched_file_keeps_the_acl_that_shuts_out_its_group(pair, work):
    job = Obedient(pair[0], cwd=str(work), directories=(str(work),))
    job.do("""
import struct
rules = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
Path("model").write_text("1"); os.setxattr("model", "system.posix_acl_access", acl)
""")
    image = job.save(final=True)
    shutil.rmtree(work)
    job.restore(pair[1], image)
    job.do("assert os.getxattr('model', 'system.posix_acl_access') == acl")
