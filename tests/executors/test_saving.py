"""What may meet a save while it uploads: a failure, a reclaim, an exit and a stop."""

import os
import signal
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest

from decamp.events.commands import Release, Save
from decamp.events.model import Host, MemberId, Origin
from decamp.events.reports import Phase
from decamp.executors.images import chunks
from decamp.executors.images.store import open_store
from decamp.executors.linux import inventory, processes
from decamp.executors.methods.method import Capture
from decamp.executors.protocol.failures import Failed
from decamp.executors.protocol.member import MemberStatus
from decamp.executors.runtimes.process_tree import ProcessTree
from decamp.executors.shim.saving import Saving
from decamp.executors.state.member_dir import MemberFolder, replace
from support.bench import until
from support.jobs import python
from support.programs import need_criu
from support.slow_disk import SlowDisk

MIB = 2**20
WHO = MemberId(job="a" * 12, epoch=1, rank=0)
TO = {"node": "a", "incarnation": "", "expires": 0, "member": WHO}
LARGE = f"""
import os, signal, sys
block = os.urandom({96 * MIB})
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(0))
print("ready", flush=True)
while True:
    signal.pause()
"""


@pytest.fixture
def disk(bench):
    need_criu()
    return SlowDisk(bench.folder / "disk")


@pytest.fixture
def member(bench, disk):
    member = bench.member(bench.start("a", env=disk.env), bench.spec(*python(LARGE))).start()
    until(bench.lines)
    return member


def test_a_failed_upload_gives_back_its_copy_of_the_jobs_memory(bench, disk, member):
    shim = processes.look(member.pids()[0]).parent
    with disk.held():
        order = member.send(Save, method="criu", final=False)
        until(disk.waiting.exists)
        assert processes.resident_bytes(shim) > 96 * MIB
        bench.store.rename(bench.folder / "unmounted")
    assert member.answer(order).failure.code == "store_unavailable"
    assert processes.resident_bytes(shim) < 96 * MIB


def test_a_job_that_finished_during_an_upload_is_not_reported_as_stopped(disk, member):
    with disk.held():
        member.send(Save, method="criu", final=False)
        until(disk.waiting.exists)
        os.kill(member.pids()[1], signal.SIGUSR1)
        until(lambda: not member.pids())
        ended = member.stop()
    assert (ended.phase, ended.exit_code) == (Phase.EXITED, 0)


def test_no_upload_holds_up_the_news_that_the_job_has_finished(disk, member):
    with disk.held():
        member.send(Save, method="criu", final=False)
        until(disk.waiting.exists)
        os.kill(member.pids()[1], signal.SIGUSR1)
        until(lambda: not member.pids())
    ended = member.await_report(lambda report: report.phase.gone)
    assert (ended.phase, ended.exit_code, ended.image) == (Phase.EXITED, 0, None)


@pytest.fixture
def job(tmp_path):
    """One with no processes."""
    (folder := MemberFolder(tmp_path / str(WHO))).save_dir.mkdir(parents=True)
    folder.create()
    folder.record.write_text(MemberStatus(phase=Phase.SAVING).model_dump_json())
    return ProcessTree(folder)


def save(job, memory=(), hold=None):
    def capture(take):
        take.memory(memory, lambda: None)
        return Capture(job.folder.save_dir)

    store = open_store(str(job.folder.path.with_name("store")), create=True)
    order = Save(**TO, serial=1, method="criu", final=False, hold=hold)
    method, hooks = SimpleNamespace(capture=capture), SimpleNamespace(pre_stop=lambda final: None)
    return Saving(job, order, method, hooks, Origin(host=Host(store=store.id))).run(store)


def test_a_release_cuts_a_members_upload_short(job):
    pieces, release, begun = 2000, Release(**TO, serial=2), []

    def read(offset, into):
        begun.append(offset)
        if offset == 0:
            replace(job.folder.command_file(release.serial), release.model_dump_json().encode())
        time.sleep(0.01)

    memory = SimpleNamespace(name="memory", size=pieces * chunks.SIZE, read=read)
    with pytest.raises(Failed, match="another member"):
        save(job, [memory], hold=600)
    assert 0 < len(begun) < pieces


def test_a_save_yields_no_manifest_once_a_stop_may_have_deleted_its_files(job):
    manifests = []
    thread = threading.Thread(target=lambda: manifests.append(save(job)))
    with job.lock:  # As a stop holds it, while it empties the member's folder.
        thread.start()
        thread.join(0.3)
        assert not manifests
    thread.join()
    assert manifests


def test_a_save_folder_is_discarded_however_deeply_the_job_has_nested_it(job):
    subprocess.run(["mkdir", "-p", "d/" * 1500], cwd=job.folder.save_dir, check=True)
    job.folder.discard_data()
    assert not job.folder.data.exists()


def test_a_job_whose_lease_lapsed_is_stopped_as_soon_as_a_failed_dump_lets_go_of_it(tmp_path):
    (folder := MemberFolder(tmp_path)).record.write_text(
        MemberStatus(phase=Phase.SAVING, boot_id=inventory.boot_id()).model_dump_json()
    )
    with (
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process,
        subprocess.Popen(["cat"], stdin=subprocess.PIPE) as criu,
    ):
        folder.init.write_bytes(processes.read(process.pid, "stat"))
        job = ProcessTree(folder)
        job.expect_frozen()
        job.criu_process = criu
        threading.Thread(target=job.lapse).start()
        try:
            until(lambda: job.lapsed)
            assert not processes.is_still(process.pid)
            criu.kill()
            until(lambda: processes.is_still(process.pid))
        finally:
            process.kill()
