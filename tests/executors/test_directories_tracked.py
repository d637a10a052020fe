"""In a declared directory, too, a restore takes back only what the job did."""

import os
import shutil
import time
from dataclasses import replace

from decamp.executors.files import retention
from support.bench import until
from support.files import Obedient, contents
from support.owners import NOBODY
from support.programs import need_criu
from support.records import await_record


def test_an_edit_and_a_deletion_stay_and_a_file_that_the_job_holds_is_as_it_was(bench, pair):
    (work := bench.folder / "work").mkdir()
    for name in ("run.sh", "config", "draft", "data"):
        (work / name).write_text("as submitted")
    job = Obedient(pair[0], cwd=str(work), directories=(str(work),))
    job.do("script = open('run.sh'); Path('result').write_text('1')")
    image = job.save(final=True)
    for name in ("run.sh", "config", "result"):
        (work / name).write_text("edited")
    (work / "draft").unlink()
    before, remark = contents(work), job.restore(pair[1], image)
    assert contents(work) == before
    assert all(str(work / name) in remark for name in ("run.sh", "config", "result")), remark
    job.do("assert script.read() == 'as submitted'")


def test_a_recovery_takes_back_the_jobs_writes_of_any_size_and_nobody_elses(bench, work):
    small = bench.patched("files.scope", "it.SHARED = it.LOCAL = it.Allowance(5, 100)")
    a, b = bench.start("a", "b", env=small)
    for name, text in {"table": "0" * 2**21, "task": "to do", "config": "as submitted"}.items():
        (work / name).write_text(text)
        os.chown(work / name, NOBODY.uid, NOBODY.gid)
    job = Obedient(a, cwd=str(work), directories=(str(work),), owner=NOBODY)
    job.do("Path('model').write_text('of the checkpoint')")
    image, at_checkpoint = job.save(), contents(work)
    job.do("""
open("table", "r+").write("1"); Path("model").write_text("later"); os.unlink("task")
Path("new").write_text("later")
""")
    await_record(job, *(work / name for name in ("table", "model", "new")))
    a.crash()
    theirs = {"config": "edited", "theirs": "a colleague's"}
    for name, text in theirs.items():
        (work / name).write_text(text)
    remark = job.restore(b, image)
    assert contents(work) == at_checkpoint | theirs
    (aside,) = work.parent.glob(".work.decamp/replaced-*")
    assert sorted(contents(aside)) == ["model", "new", "table"]
    assert str(aside) in remark and f"{work}/theirs is new" in remark


def test_it_travels_whole_between_nodes_own_disks_and_hides_nothing_of_anybodys(bench, pair):
    a, b = pair
    a.run(
        "sh", "-c", "mkdir -p /tmp/out/empty; cd /tmp/out; echo 1 | tee task config; ln -s x link"
    )
    job = Obedient(a, directories=("/tmp/out",))
    job.do("os.chdir('/tmp/out'); Path('total').write_text('1')")
    assert job.move(b) == ""
    job.do("assert sorted(os.listdir()) == ['config', 'empty', 'link', 'task', 'total']")
    job.do("os.unlink('task'); Path('total').write_text('2')")
    b.path("/tmp/out/config").write_text("edited")
    a.path("/tmp/out/theirs").write_text("made after the job had left")
    remark, expected = job.move(a), {"config": "edited", "total": "2"}
    assert contents(a.path("/tmp/out")) == expected | {"theirs": "made after the job had left"}
    (aside,) = a.path("/tmp").glob(".out.decamp/replaced-*")
    assert contents(aside) == {"config": "1\n", "task": "1\n"} and aside.name in remark
    a.host.call(retention.sweep, a.state_dir, time.time() + 2 * retention.KEPT_FOR)
    assert contents(aside), "the job did not write these"

    image = job.save(final=True)
    b.path("/tmp/out/total").write_text("another job's")
    assert "/tmp/out/total is somebody else's" in job.prepare(b, image).failure.message
    assert b.path("/tmp/out/total").read_text() == "another job's"


def test_a_directory_with_more_files_than_can_be_tracked_goes_back_whole(bench):
    need_criu()
    a, b = bench.start("a", "b", env=bench.patched("files.scope", "it.MOST_FILES = 4"))
    job = Obedient(a, directories=(str(work := bench.folder / "work"),))
    job.do("[Path(f'work/{it}').write_text('1') for it in 'ghijkl']")
    image, at_checkpoint = job.save(), contents(work)
    job.do("[Path(f'work/{it}').write_text('2') for it in 'ghijklm']")
    a.crash()
    assert "has been moved to" in job.restore(b, image)
    assert contents(work) == at_checkpoint


def test_a_restore_that_was_killed_while_it_filled_a_directory_is_completed(bench):
    need_criu()
    dies = (
        "import os; real = it.Restore._put; it.Restore._put = lambda self, *args: "
        f"(real(self, *args), os.path.exists('{bench.folder}/die') and os._exit(1))"
    )
    node = bench.start("a", env=bench.patched("files.restore", dies))
    job = Obedient(node, directories=(str(work := bench.folder / "work"),))
    job.do("[Path(f'work/{it}').write_text('1') for it in 'xyz']")
    image, at_checkpoint = job.save(final=True), contents(work)
    shutil.rmtree(work)
    (bench.folder / "die").touch()
    job.prepare(node, image)
    assert len(contents(work)) == 1
    (bench.folder / "die").unlink()
    job.restore(node, image)
    assert contents(work) == at_checkpoint


def test_what_recoveries_set_aside_is_listed_and_then_removed_unless_it_was_touched(bench, pair):
    a, b = pair
    (cwd := bench.folder / "cwd").mkdir()
    os.chown(cwd, NOBODY.uid, NOBODY.gid)
    job = Obedient(a, cwd=str(cwd), directories=(str(cwd / "out"),), owner=NOBODY)
    job.do("def step(text): [Path(it).write_text(text) for it in ('out/total', 'rows')]")
    job.do("step('0')")
    for number, node in enumerate((a, a, a, b), 1):
        image = job.save()
        job.do(f"step('{number}')")
        job.member.stop()
        remark = job.restore(node, image)
    job.member.stop()

    def left():
        return sorted([*cwd.glob(".decamp-replaced-*"), *cwd.glob(".out.decamp/replaced-*")])

    folders = left()
    assert len(folders) == 8
    assert all(str(each) in remark for each in folders), remark
    (folders[0] / "notes").write_text("the owner's")
    (folders[-1] / "total").write_text("edited by the owner")
    retention.sweep(b.state_dir, time.time())
    assert left() == folders
    retention.sweep(b.state_dir, time.time() + retention.KEPT_FOR)  # It made only two of them.
    assert left() == [folders[0], folders[-1]]
    assert contents(cwd / "out") == {"total": "0"}
    assert not list((b.state_dir / "set-aside").iterdir())


def test_the_executor_removes_what_is_due_with_its_owners_rights(bench):
    need_criu()
    node = bench.start("a")
    young, due, roots = folders = [bench.folder / name for name in ("young", "due", "roots")]
    for folder in folders:
        folder.mkdir()
        (folder / "rows").write_text("1")
    for folder in (young, due):
        os.chown(folder, NOBODY.uid, NOBODY.gid)
    old = (replace(retention.seal(str(each)), since=0) for each in (due, roots))
    retention.note(node.state_dir, [retention.seal(str(young)), *old], NOBODY)
    until(lambda: len(list((node.state_dir / "set-aside").iterdir())) == 1)
    assert not due.exists() and contents(young) == contents(roots) == {"rows": "1"}


def test_a_restore_removes_what_is_due_where_no_executor_stays_to_do_it(bench):
    need_criu()
    a, b = (
        bench.start("a"),
        bench.start("b", env=bench.patched("files.retention", "it.KEPT_FOR = 0")),
    )
    job = Obedient(a, directories=(str(bench.folder / "out"),))
    image = job.save()
    job.do("Path('out/total').write_text('1')")
    job.member.stop()
    job.restore(a, image)
    (aside,) = bench.folder.glob(".out.decamp/replaced-*")
    job.move(b)
    assert not aside.exists()
