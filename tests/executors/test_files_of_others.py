"""A recovery takes back only what the job did, and says what it could not tell or undo."""

import contextlib
import os
import signal
import sqlite3
import subprocess
import time

import pytest

from decamp.events.reports import Phase
from decamp.executors.files.series import Series
from support.bench import until
from support.files import Obedient, contents, network_folder, set_aside
from support.owners import NOBODY
from support.programs import need_criu
from support.records import await_record, segments

GIT = "git -c user.name=x -c user.email=x@localhost"
OLD = 2.1
"""Seconds after which a file is certainly older than a checkpoint, whatever the server's clock."""


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def shell(line, folder):
    return subprocess.check_output(line, shell=True, cwd=folder, text=True)


def test_what_was_there_before_the_job_is_never_taken_for_a_file_that_it_made(bench, work):
    a, b = bench.start("a", "b")
    os.chown(work, 0, 0)
    shell(f"git init -q . && echo 1 > tracked && git add . && {GIT} commit -qm first", work)
    for name in ("../registry/models.json", ".venv/package/module.py", ".venv/package/other.py"):
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text("old")
    (database := work.parent / "database/runs.db").parent.mkdir()
    sql(database, "create table runs as select 1")
    time.sleep(OLD)
    job = Obedient(a, cwd=str(work))
    job.do("import sqlite3")
    image = job.save()
    job.do(f"""
assert not os.system("touch tracked; git status >/dev/null; {GIT} commit -qm second --allow-empty")
Path("../registry/models.json.new").write_text("old, new"); time.sleep(0.01)
os.rename("../registry/models.json.new", "../registry/models.json")
os.rename(".venv/package", ".venv/~ackage"); os.mkdir(".venv/package")
Path(".venv/package/module.py").write_text("new"); time.sleep(0.2); shutil.rmtree(".venv/~ackage")
with sqlite3.connect("{database}") as db: db.execute("insert into runs values (2)")
""")
    job.crash()
    job.member = bench.member(b, job.spec)
    prepared = job.member.prepare(image, accept_files=True)
    assert prepared.failure is None
    assert "first" in shell("git log", work) and "tracked" not in shell("git status -s", work)
    assert (
        work / "../registry/models.json"
    ).read_text() == "old" or "models.json" in prepared.remark
    assert (work / "../registry/models.json").exists()
    assert sql(database, "select * from runs") == [(1,)] or "runs.db" in prepared.remark
    assert (1,) in sql(database, "select * from runs")
    if work.parent == bench.folder:  # On a network, no event shows that the folder was replaced.
        assert (work / ".venv/package/module.py").exists()


@pytest.mark.parametrize("age", [0, OLD])
def test_a_job_that_has_deleted_a_large_file_from_a_distant_folder_waits_for_it(bench, pair, age):
    a, b = pair
    (task := bench.folder / "queue/task").parent.mkdir()
    (cwd := bench.folder / "work").mkdir()
    task.write_text("too large for a copy" * 100_000)
    time.sleep(age)  # An old one is described when the job first writes beside it.
    job = Obedient(a, cwd=str(cwd))
    job.do("import tempfile")
    image = job.save()
    job.do(f"[tempfile.TemporaryDirectory(dir='{task.parent}') for _ in range(2000)]")
    job.do(f"os.unlink('{task}')")
    job.crash()
    message = job.prepare(b, image).failure.message
    assert message.startswith(f"{task} was deleted by the job, which may have read it first")


def test_a_flood_of_temporary_folders_is_not_taken_for_deleted_inputs(bench):
    late = "read = it.Watcher.read; "
    late += "it.Watcher.read = lambda *a, **k: (read(*a, **k), it.time.sleep(0.25))[0]"
    job = Obedient(bench.start("a", env=bench.patched("files.watcher", late)))
    job.save()
    job.do("""
for n in range(20_000, 0, -1):
    os.mkdir(f"/tmp/{n:05}"); time.sleep(0 if n % 40 else 0.004); os.rmdir(f"/tmp/{n:05}")
Path("/tmp/last").touch()
""")
    await_record(job, "/tmp/last")
    changes = [each for segment in segments(job) for each in segment.get("changes", ())]
    assert not [each for each in changes if each.get("before", {}).get("kind") == "unknown"]


def test_what_brief_commands_write_just_after_the_job_has_ended_stays(bench):
    (work := bench.folder / "work").mkdir()
    ended, written = bench.folder / "ended", bench.folder / "written"
    wait = f"touch {ended}; until [ -e {written} ]; do sleep 0.1; done; sleep 0.3"
    slow_end = bench.patched(
        "shim.teardown", f"it.kept_layers.keep = lambda *_: it.os.system({wait!r})"
    )
    a, b = bench.start("a", env=slow_end), bench.start("b")
    job = Obedient(a, cwd=str(work))
    image = job.save()
    os.kill(job.member.pids()[1], signal.SIGTERM)
    until(ended.exists)
    shell(f"for n in $(seq 20); do touch theirs-$n; done; touch {written}", work)
    job.member.await_phase(Phase.EXITED)
    job.restore(b, image)
    assert (len(contents(work)), set_aside(work)) == (20, {})


def test_a_database_that_the_job_holds_keeps_what_others_added_after_its_node_died(bench, pair):
    a, b = pair
    sql(study := bench.folder / "study.db", "create table trials as select 'first'")
    job = Obedient(a)
    job.do(f"import sqlite3; db = sqlite3.connect('{study}'); db.execute('select * from trials')")
    image = job.save()
    job.crash()
    sql(study, "insert into trials values ('theirs')")
    os.utime(study, (later := time.time() + 60, later))
    assert f"{study} is open for writing" in job.prepare(b, image).failure.message
    assert sql(study, "select * from trials") == [("first",), ("theirs",)]


def test_what_other_machines_wrote_before_the_job_did_stays(bench):
    with network_folder(bench.folder) as folder:
        # On a machine with many processes, a poll costs more and so comes less often.
        a, b = bench.start("a", "b", env=bench.patched("files.tracker", "it._REST_PER_POLL = 0"))
        (folder / "sweep.csv").write_text("header\n")
        job = Obedient(a, cwd=str(folder))
        job.do("Path('own.csv').write_text('ours\\n')")
        image = job.save()
        for name in ("sweep.csv", "new.csv"):
            with (folder / name).open("a") as file:
                file.write("theirs\n")
        theirs = contents(folder)
        time.sleep(1)  # A poll passes over a file that is only just made.
        with (folder / "own.csv").open("a") as file:
            file.write("theirs\n")
        await_record(job, folder / "own.csv", by="others")
        job.do("Path('/tmp/later').touch()")
        await_record(job, "/tmp/later")  # So the poll that found it is over.
        job.do("[open(name, 'a').write('ours\\n') for name in os.listdir()]")
        job.crash()
        assert "own.csv has been added to by others" in job.restore(b, image)
        assert contents(folder) == theirs | {"own.csv": "ours\ntheirs\nours\n"}


def test_a_write_through_a_new_mapping_and_a_rename_into_another_folder_go_back(bench, work):
    a, b = bench.start("a", "b")
    job = Obedient(a, cwd=str(work), owner=NOBODY)
    job.do("os.mkdir('tmp'); os.mkdir('out'); Path('out/state').write_text('1')")
    job.do("Path('sum').write_text('1')")
    image, at_checkpoint = job.save(), contents(work)
    job.do("""
with open("sum", "r+b") as file: view = mmap.mmap(file.fileno(), 0)
view[0] = ord("2"); view.flush()
Path("tmp/draft").write_text("2"); time.sleep(0.1); os.rename("tmp/draft", "out/state")
""")
    await_record(job, work / "sum", work / "out/state")
    job.crash()
    job.restore(b, image)
    assert contents(work) == at_checkpoint
    assert set_aside(work) == {"sum": "2", "out/state": "2"}


def test_a_write_through_a_mapping_that_no_poll_has_found_makes_the_job_wait(bench):
    need_criu()
    a, b = bench.start("a", "b", env=bench.patched("files.tracker", "it._SHORTEST_POLL = 600"))
    (work := bench.folder / "work").mkdir()
    job = Obedient(a, cwd=str(work))
    job.do("Path('sum').write_text('1')")
    image = job.save()
    job.do("file = open('sum', 'r+b'); view = mmap.mmap(file.fileno(), 0); view[0] = ord('2')")
    time.sleep(OLD)
    job.do("Path('later').write_text('2')")
    await_record(job, work / "later")
    os.kill(job.member.shim(), signal.SIGSTOP)  # Or it might see the dying job close the file.
    a.crash()
    assert f"{work}/sum has changed since the job's writes" in job.prepare(b, image).failure.message


def test_a_series_varies_only_in_the_numbers_that_the_jobs_own_files_vary_in():
    series = Series(["out/seed1-step1.json", "out/seed1-step2.json", "out/seed1.log"])
    assert series.of("out/seed1-step30.json")
    assert not any(map(series.of, ["out/seed2-step3.json", "out/seed2.log", "out/seed1-step3"]))


def test_read_only_folders_links_in_a_folders_place_and_odd_names_go_back(bench, pair):
    a, b = pair
    (folder := bench.folder / "work").mkdir()
    os.chown(folder, NOBODY.uid, NOBODY.gid)
    job = Obedient(a, cwd=str(folder), owner=NOBODY)
    job.do("os.mkdir('best'); Path('best/model').write_text('1')")
    image = job.save()
    job.do("""
os.mkdir("second"); Path("second/model").write_text("2"); os.chmod("second", 0o555)
shutil.rmtree("best"); os.symlink("second", "best"); open(b"caf\\xe9", "w").close()
""")
    job.crash()
    assert "caf\\udce9" in job.restore(b, image)
    assert contents(folder) == {"best/model": "1"} and not (folder / "second").exists()


@pytest.mark.parametrize("older", [False, True])
def test_a_large_file_that_was_half_written_at_the_checkpoint_is_so_again(bench, older):
    with network_folder(bench.folder) as folder:
        small = bench.patched("files.scope", "it.SHARED = it.Allowance(5, 100)")
        a, b = bench.start("a", "b", env=small)
        job = Obedient(a, cwd=str(folder))
        job.do("Path('model.pt').write_text('an older one')" if older else "pass")
        job.do("file = open('model.tmp', 'wb', 0); file.write(b'first half')")
        image = job.save()
        finish = "file.write(b', second'); file.close(); time.sleep(0.1)"
        job.do(finish := f"{finish}; os.rename(file.name, 'model.pt')")
        job.crash()
        job.restore(b, image)
        job.do(finish)
        assert contents(folder) == {"model.pt": "first half, second"}


def test_each_nodes_own_clone_and_a_file_with_a_fixed_time_survive_moves(bench, pair):
    for node in pair:
        node.run("sh", "-c", "git init -q /tmp/clone; cd /tmp/clone; touch file; git add file")
    job = Obedient(pair[0], cwd="/tmp/clone")
    job.do("def unpack(text): Path('/tmp/shard').write_text(text); os.utime('/tmp/shard', (5, 5))")
    job.do("unpack('1'); assert not os.system('git update-index --force-write-index')")
    assert ".git/index is another on this node" in job.move(pair[1])
    job.do("unpack('2')")
    job.move(pair[0])
    assert pair[0].path("/tmp/shard").read_text() == "2"


@pytest.mark.parametrize("work", ["network"], indirect=True)
def test_a_database_stays_if_its_journal_is_gone_before_the_shim_hears_of_it(bench, work):
    a, b = bench.start("a", "b")
    (database := work.parent / "database/runs.db").parent.mkdir()
    sql(database, "create table runs as select 1")
    time.sleep(OLD)
    job = Obedient(a, cwd=str(work))
    job.do("import sqlite3")
    image, shim = job.save(), job.member.shim()
    os.kill(shim, signal.SIGSTOP)
    try:
        job.do(
            f"with sqlite3.connect('{database}') as db: db.execute('insert into runs values (2)')"
        )
    finally:
        os.kill(shim, signal.SIGCONT)
    job.crash()
    assert bench.member(b, job.spec).prepare(image, accept_files=True).failure is None
    assert (1,) in sql(database, "select * from runs")
