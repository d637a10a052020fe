"""A job that goes back to a checkpoint finds its files as they were, and others keep theirs."""

import contextlib
import os
import sqlite3
import time

from decamp.events.reports import Phase
from decamp.executors.images import keys
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import open_store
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
    a, b, c = bench.start("a", "b", "c")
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
    later = """
metrics.write("2\\n"); replace("state", "2"); view[0] = ord("2")
open("history.csv", "a").write("2\\n")
os.makedirs("logs/run.tmp"); Path("logs/run.tmp/events").write_text("2"); time.sleep(0.2)
os.rename("logs/run.tmp", "logs/run")
"""
    job.do(later)
    owned(work / "config", "edited"), owned(work / "notes", "a colleague's")
    theirs, ran_on = {"config": "edited", "notes": "a colleague's"}, contents(work)
    await_record(job, work / "config", by="others")
    job.crash()
    remark = job.restore(b, image)
    assert contents(work) == at_checkpoint | theirs and not (work / "logs").exists()
    assert set_aside(work) == {name: it for name, it in ran_on.items() if name not in theirs}
    assert f"{work}/metrics.csv" in remark and f"{work}/.decamp-replaced-" in remark

    job.do(later)
    job.crash()  # Before it has a checkpoint of its own.
    job.restore(c, image)
    job.do(later)
    assert contents(work) == ran_on


TOTAL = """
import os, sqlite3, time
for step in range(1, 301):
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
    while step == 290 and not os.path.exists("../go"):
        time.sleep(0.01)
"""


def test_a_node_that_dies_in_mid_stride_leaves_no_step_counted_twice(bench, work):
    a, b = bench.start("a", "b")
    source = bench.member(a, bench.spec(*python(TOTAL), cwd=str(work))).start()
    bench.await_progress(5)
    image = source.save().image
    until(lambda: list((bench.store / keys.changes_folder("j1")).glob("*[0-9]")))
    bench.await_progress(30)
    a.crash()
    (work.parent / "go").touch()
    target = bench.member(b, source.spec).start(image)
    assert target.await_phase(Phase.EXITED).exit_code == 0, bench.lines()[-3:]
    remarks = [each.remark for each in target.reports()]
    assert len(bench.lines()) > 300
    assert (work / "rows.csv").read_text().split() == [str(step) for step in range(1, 301)]
    with contextlib.closing(sqlite3.connect(work / "total.db")) as db:
        assert db.execute("select n from total").fetchall() == [(300,)], remarks


def test_a_file_too_large_to_copy_is_cut_back_renamed_back_left_or_waited_for(bench):
    need_criu()
    with network_folder(bench.folder) as work:
        small = bench.patched("files.scope", "it.SHARED = it.Allowance(5, 100)")
        a, b = bench.start("a", "b", env=small)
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
    assert not list((bench.store / keys.changes_folder("j1")).glob("*"))
    job.move(a)
    job.do("assert Path('/tmp/local').read_text() == '1' and not os.path.exists('/tmp/later')")
    assert set_aside(a.path("/tmp")) == {"later": "2", "local": "2"}


UNHEARD = (
    "import os; real = it.Recorder._send; "
    "it.Recorder._send = lambda self, *args: "
    "not os.path.exists(f'{self._site.store}/../unheard') and real(self, *args)"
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
