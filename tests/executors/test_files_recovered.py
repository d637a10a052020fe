"""A job that goes back to a checkpoint finds its files as they were, and others keep theirs."""

import contextlib
import os
import signal
import sqlite3
import time
import zlib

from decamp.events.reports import Phase
from decamp.executors.images import layout
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import open_store
from decamp.executors.linux import processes
from support.bench import until
from support.files import Obedient, contents, network_folder, set_aside
from support.jobs import python
from support.owners import NOBODY
from support.programs import need_criu
from support.records import await_record


def owned(path, text):
    path.write_text(text)
    os.chown(path, NOBODY.uid, NOBODY.gid)


def test_all_that_the_job_wrote_since_goes_back_and_is_kept_aside(bench, work):
    # On a machine with many processes, a poll costs more and so comes less often.
    often = bench.patched("files.tracker", "it._REST_PER_POLL = 0")
    a, b, c = bench.start("a", "b", "c", env=often)
    owned(work / "history.csv", "an earlier job's\n")
    job = Obedient(a, cwd=str(work), owner=NOBODY)
    job.do("""
def replace(name, text): Path(name + ".new").write_text(text); os.rename(name + ".new", name)
metrics = open("metrics.csv", "w", 1); metrics.write("1\\n")
replace("state", "1"); Path("config").write_text("the job's")
Path("mapped").write_text("1" * 4096)
file = open("mapped", "r+")
view = mmap.mmap(file.fileno(), 0)
view[0] = view[0]
""")
    image, at_checkpoint = job.save(), contents(work)

    def run_on():
        draft = f"logs/run.{job.member.node.name}"  # No earlier run's record has this name.
        job.do(f"""
metrics.write("2\\n"); replace("state", "2"); view[0] = ord("2")
open("history.csv", "a").write("2\\n")
os.makedirs("{draft}"); Path("{draft}/events").write_text("2")
""")
        await_record(job, work / draft / "events")  # A network reports no folder's rename.
        job.do(f"os.rename('{draft}', 'logs/run')")

    run_on()
    owned(work / "config", "edited"), owned(work / "notes", "a colleague's")
    theirs, ran_on = {"config": "edited", "notes": "a colleague's"}, contents(work)
    await_record(job, work / "config", by="others")
    job.crash()
    remark = job.restore(b, image)
    assert contents(work) == at_checkpoint | theirs and not (work / "logs").exists()
    assert set_aside(work) == {name: it for name, it in ran_on.items() if name not in theirs}
    assert f"{work}/metrics.csv" in remark and f"{work}/.decamp-replaced-" in remark

    run_on()
    job.crash()  # Before it has a checkpoint of its own.
    job.restore(c, image)
    run_on()
    assert contents(work) == ran_on


TOTAL = """
import itertools, os, sqlite3, time
for step in itertools.count(1):
    with sqlite3.connect("total.db") as db:
        db.execute("pragma synchronous = off")
        db.execute("create table if not exists total as select 0 as n")
        db.execute("update total set n = n + 1")
    db.close()
    with open("rows.csv", "a") as rows:
        print(step, file=rows)
    open(f"step-{step}", "x").close()
    print(step)
    time.sleep(0.01)
    if os.path.exists(f"../end-at-{step}"):
        break
"""


def test_a_node_that_dies_in_mid_stride_leaves_no_step_counted_twice(bench, work):
    a, b = bench.start("a", "b")
    source = bench.member(a, bench.spec(*python(TOTAL), cwd=str(work))).start()
    bench.await_progress(5)
    image = source.save().image
    shim, later = source.shim(), b'/step-%d"' % (len(bench.lines()) + 30)

    def more_is_expected():
        """A pause in the new files ends that, and a recovery then waits for the job's owner."""
        segments = (bench.store / layout.changes_folder("j1")).glob("*[0-9]")
        stored = b"".join(zlib.decompress(each.read_bytes()[1:]) for each in segments)
        return later in stored and b'"unrecorded"' in stored

    while not processes.is_stopped(shim) or not more_is_expected():
        os.kill(shim, signal.SIGCONT)
        until(more_is_expected)
        os.kill(shim, signal.SIGSTOP)
        until(lambda: processes.is_still(shim))
    bench.await_progress()
    a.crash()
    last = len(bench.lines()) + 100
    (work.parent / f"end-at-{last}").touch()
    target = bench.member(b, source.spec).start(image)
    assert target.await_phase(Phase.EXITED).exit_code == 0, bench.lines()[-3:]
    remarks = [each.remark for each in target.reports()]
    assert len(bench.lines()) > last
    assert (work / "rows.csv").read_text().split() == [str(step) for step in range(1, last + 1)]
    with contextlib.closing(sqlite3.connect(work / "total.db")) as db:
        assert db.execute("select n from total").fetchall() == [(last,)], remarks


NO_COPIES = "it.SHARED = it.Allowance(5, 100)"


def test_a_file_too_large_to_copy_is_cut_back_renamed_back_left_or_waited_for(bench):
    need_criu()
    with network_folder(bench.folder) as work:
        a, b = bench.start("a", "b", env=bench.patched("files.scope", NO_COPIES))
        job = Obedient(a, cwd=str(work))
        job.do("[Path(it).write_text('checkpoint') for it in ('log', 'last', 'table')]")
        image = job.save()
        job.do("""
open("log", "a").write(" and after"); Path("last.new").write_text("a newer model")
os.rename("last.new", "last"); open("table", "r+").write("CHECK")
""")
        job.crash()
        before = contents(work)
        failure = job.prepare(b, image).failure
        assert failure.message.startswith(f"{work}/table was changed by the job after its")
        assert contents(work) == before
        (work / "table").write_text("checkpoint")
        assert f"{work}/last has been written anew" in job.restore(b, image)
        assert contents(work) == {
            "log": "checkpoint",
            "last": "a newer model",
            "table": "checkpoint",
        }
        assert set_aside(work) == {"log.from-byte-10": " and after"}


def test_a_large_file_that_was_replaced_or_deleted_is_waited_for_if_the_job_read_it_first(bench):
    need_criu()
    with network_folder(bench.folder) as work:
        a, b = bench.start("a", "b", env=bench.patched("files.scope", NO_COPIES))
        os.chown(work, NOBODY.uid, NOBODY.gid)
        owned(work / "task", "too large for a copy" * 100_000)
        job = Obedient(a, cwd=str(work), owner=NOBODY)
        job.do(
            "def save(name, text): Path(name + '~').write_text(text); os.rename(name + '~', name)"
        )
        job.do("[save(it, 'at step 1') for it in ('last', 'best', 'old', 'total', 'sum')]")
        job.do("Path('last').read_text()")
        image = job.save()
        (work / "last").read_text()  # As a colleague's evaluation would.
        Obedient(a, name="j2", cwd=str(bench.folder)).do(f"Path('{work}/best').read_text()")
        job.do("Path('rows').write_text('2')")
        await_record(job, work / "rows")
        job.do("save('last', 'at step 2'); Path('best').write_text('step 2'); os.unlink('old')")
        await_record(job, work / "last", work / "best")
        await_record(job, work / "old", flag="removed")
        job.do("[Path(it).read_text() for it in ('last', 'best')]")
        count = """
save("total", Path("total").read_text().replace("1", "2"))
with open("sum", "r+") as file: file.read(); file.seek(0); file.truncate(); file.write("2")
"""
        job.do(f"{count}\nPath('task').read_text(); os.unlink('task')")
        await_record(job, work / "total", work / "sum")
        await_record(job, work / "total", work / "sum", work / "task", flag="was_read")
        job.crash()
        before = contents(work)
        why = "by the job, which may have read it first, and its checkpoint has no copy"
        assert job.prepare(b, image).failure.message.split("; ")[:-1] == [
            f"{work}/sum, {work}/total was changed {why}",
            f"{work}/task was deleted {why}",
        ]
        assert contents(work) == before

        owned(work / "task", "too large for a copy" * 100_000)
        owned(work / "total", "at step 1"), owned(work / "sum", "at step 1")
        remark = job.restore(b, image)
        assert f"{work}/best, {work}/last has been written anew" in remark
        assert f"{work}/old was deleted by the job" in remark


def test_a_restored_job_that_reads_a_large_file_and_replaces_it_waits_too(bench):
    need_criu()
    with network_folder(bench.folder) as work:
        a, b = bench.start("a", "b", env=bench.patched("files.scope", NO_COPIES))
        job = Obedient(a, cwd=str(work))
        job.do("Path('total').write_text('at step 1')")
        job.restore(b, image := job.save(final=True))
        job.do("Path('total').read_text(); Path('total').write_text('2')")
        await_record(job, work / "total")
        job.member.stop()
        message = job.prepare(a, image).failure.message
        assert message.startswith(f"{work}/total was changed by the job, which may have read it")


def test_what_the_job_deleted_on_a_network_comes_back_but_not_what_another_machine_did(bench):
    need_criu()
    with network_folder(bench.folder) as work:
        a, b = bench.start("a", "b")
        for name in ("task-1", "task-2"):
            (work / name).write_text("given")
        job = Obedient(a, cwd=str(work))
        job.do("os.mkdir('old'); [Path(it).write_text('1') for it in ('old/model', 'lock')]")
        job.do("Path('result').write_text('1')")
        job.move(b)  # Or the job's newest files would be followed, whoever removes them.
        image, expected = job.save(), contents(work)
        job.do("shutil.rmtree('old'); os.unlink('lock'); os.unlink('task-1')")
        await_record(job, work / "old", work / "lock", work / "task-1", flag="removed")
        for name in ("result", "task-2"):
            (bench.folder / "exported" / name).unlink()
            del expected[name]
        until(lambda: not (work / "result").exists() and not (work / "task-2").exists())
        job.member.stop()
        assert (
            job.restore(a, image) == f"{work}/result is gone, with no sign that the job deleted it"
        )
        assert contents(work) == expected


def test_what_the_job_deleted_or_renamed_comes_back_and_a_file_shared_with_others_stays(
    bench, pair
):
    a, b = pair
    (work := bench.folder / "work/queue").mkdir(parents=True)
    work = work.parent
    for name in ("queue/1", "queue/2", "sweep.csv"):
        (work / name).write_text("given\n")
    job = Obedient(a, cwd=str(work))
    job.do("os.mkdir('old'); Path('old/model').write_text('1'); Path('/tmp/local').write_text('1')")
    image, at_checkpoint = job.save(), contents(work)
    job.do("""
shutil.rmtree("old"); os.rename("queue/1", "done"); shutil.rmtree("queue")
open("sweep.csv", "a").write("ours\\n"); Path("/tmp/later").write_text("2")
Path("/tmp/local").write_text("2")
""")
    with (work / "sweep.csv").open("a") as sweep:
        sweep.write("theirs\n")
    job.crash()
    assert f"{work}/sweep.csv has been added to by others" in job.restore(b, image)
    assert contents(work) == at_checkpoint | {"sweep.csv": "given\nours\ntheirs\n"}

    a.restart()  # Its disk still has what the lost run left there.
    newer = job.save()
    prune(open_store(str(bench.store)), "j1", newer.checkpoint, [newer.checkpoint])
    assert not list((bench.store / layout.changes_folder("j1")).glob("*"))
    job.move(a)
    job.do("assert Path('/tmp/local').read_text() == '1' and not os.path.exists('/tmp/later')")
    assert set_aside(a.path("/tmp")) == {"later": "2", "local": "2"}


UNHEARD = (
    "import os; real = it.Recorder._send; "
    "it.Recorder._send = lambda self, *args: "
    "not os.path.exists(f'{self._node_config.store}/../unheard') and real(self, *args)"
)


def test_what_a_job_may_have_written_while_the_store_was_away_makes_it_wait(bench):
    need_criu()
    a, b = bench.start("a", "b", env=bench.patched("files.changes", UNHEARD))
    (work := bench.folder / "work").mkdir()
    job = Obedient(a, cwd=str(work))
    job.do("[Path(it).write_text('1') for it in ('total', 'rows', 'step-1', 'step-2')]")
    job.do("log = open('log', 'ab', 0); log.write(b'1')")
    image, at_checkpoint = job.save(), contents(work)
    job.do("open('rows', 'a').write('2')")
    await_record(job, work / "rows")
    (bench.folder / "unheard").touch()
    job.do("log.write(b'3'); [open(it, 'a').write('3') for it in ('total', 'rows', 'step-3')]")
    a.crash()
    names = ("log", "rows", "total", "step-3")
    for name in names:  # As after an outage that is longer than any gap between two records.
        os.utime(work / name, (later := time.time() + 60, later))
    before, failure = contents(work), job.prepare(b, image).failure
    assert failure.code == "files_changed" and "--accept-files" in failure.message
    assert all(str(work / name) in failure.message for name in names), failure.message
    assert contents(work) == before

    (work / "step-3").unlink()
    for name, text in at_checkpoint.items():
        (work / name).write_text(text)
    job.restore(b, image)
    assert contents(work) == at_checkpoint


def test_an_edit_after_the_job_has_been_stopped_is_clearly_not_the_jobs(bench, pair):
    (work := bench.folder / "work").mkdir()
    job = Obedient(pair[0], cwd=str(work))
    job.do("Path('config').write_text('1')")
    image = job.save()
    job.member.stop()
    job.prepare(pair[1], image)
    job.member.stop()
    (work / "config").write_text("edited")
    assert f"{work}/config has changed, with no sign" in job.restore(pair[1], image)
    assert contents(work) == {"config": "edited"}


def test_a_newer_checkpoint_finds_its_files_after_an_older_one_was_given_up(bench, pair):
    (work := bench.folder / "work").mkdir()
    job = Obedient(pair[0], cwd=str(work))
    job.do("Path('total').write_text('1')")
    older = job.save()
    job.do("Path('total').write_text('2')")
    await_record(job, work / "total")
    newer = job.save(final=True)
    job.prepare(pair[1], older)
    assert contents(work) == {"total": "1"}
    job.member.stop()
    job.restore(pair[1], newer)
    assert contents(work) == {"total": "2"}


def test_no_journal_is_left_that_sqlite_would_apply(bench, work):
    a, b = bench.start("a", "b")
    job = Obedient(a, cwd=str(work))
    job.do("Path('runs.db').write_text('1' * 512)")
    image = job.save()
    job.do("Path('runs.db').write_text('2' * 512)")
    job.crash()
    (work / "runs.db-journal").write_text("of a transaction that began in the node's last instant")
    job.restore(b, image)
    assert contents(work) == {"runs.db": "1" * 512}
