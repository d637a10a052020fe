"""What an executor reads as a job's log, and what it refuses to."""

import os
import shutil
import tempfile
import threading
from pathlib import Path

import anyio
import pytest

from decamp.events.bus import Address, join
from decamp.events.connection import connect
from decamp.events.logs import PIECE, LogPiece, ReadLog
from decamp.events.model import Host, NodeInfo, Origin, Owner
from decamp.executors.agent import log_server
from decamp.executors.agent.log_reader import STREAM, LogReader
from decamp.executors.images.store import open_store
from decamp.executors.state.member_dir import NodeConfig
from support import images
from support.bench import until
from support.owners import NOBODY

ROOT, OTHER = Owner(uid=0, gid=0), Owner(uid=61002, gid=61002)

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it takes other users' rights")


@pytest.fixture
def folder():
    path = Path(tempfile.mkdtemp())  # Other users cannot enter pytest's own.
    path.chmod(0o755)
    yield path
    shutil.rmtree(path)


def command(path="/nowhere", owner=NOBODY, **fields):
    usual = {"node": "a", "reader": "r", "ticket": "t", "job": "j1", "offset": 0, "ran_here": True}
    return ReadLog(path=str(path), owner=owner, **usual | fields)


def reader(folder, **fields):
    host = Host(store="s")
    info = NodeInfo(name="a", boot_id="b", state_id="s", host=host, **{"allow_root": True} | fields)
    hidden = (folder / "state",)
    return LogReader(
        info,
        NodeConfig(
            store=str(folder / "store"), host=host, criu=None, sandboxed=True, hidden=hidden
        ),
    )


def write(path, owner, mode):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(b"words")
    os.chown(path, owner.uid, owner.gid)
    path.chmod(mode)
    return path


@as_root
def test_only_a_file_that_the_job_could_read_and_write_is_sent(folder):
    os.mkfifo(folder / "fifo")
    closed = write(folder / "closed/log", NOBODY, 0o644)
    closed.parent.chmod(0o700)
    for target, owner, complaint in [
        (write(folder / "own", NOBODY, 0o400), NOBODY, ""),
        (write(folder / "common", OTHER, 0o666), NOBODY, ""),
        (write(folder / "private", OTHER, 0o622), NOBODY, "Permission denied"),
        (write(folder / "public", ROOT, 0o644), NOBODY, "is not its log"),
        (closed, NOBODY, "Permission denied"),
        (write(folder / "state/secret", NOBODY, 0o666), NOBODY, "hides from jobs"),
        (folder / "state/secret", ROOT, "hides from jobs"),
        ("/proc/self/environ", ROOT, "hides from jobs"),
        (folder / "fifo", ROOT, "keeps nothing to read"),
        (folder, ROOT, "keeps nothing to read"),
    ]:
        (link := folder / "link").unlink(missing_ok=True)
        link.symlink_to(target)
        for path in (target, link):
            piece = reader(folder).read(command(path, owner))
            assert complaint in piece.error and piece.data == (b"" if complaint else b"words")
    assert os.geteuid() == 0


@as_root
def test_a_node_sends_no_file_of_a_job_that_did_not_or_may_not_run_there(folder):
    log = write(folder / "log", ROOT, 0o644)
    assert reader(folder).read(command(log, ROOT)).data
    assert not reader(folder).read(command(log, ROOT, ran_here=False)).data
    assert not reader(folder, allow_root=False).read(command(log, ROOT)).data


@as_root
@pytest.mark.parametrize("executor", [0, NOBODY.uid])
def test_another_user_reads_only_what_the_logs_mode_allows(folder, executor):
    def read(mode):
        log = write(folder / "log", NOBODY, mode)
        return reader(folder, uid=executor).read(command(log, other_user=OTHER))

    assert read(0o644).data == b"words"
    assert (read(0o600).data, read(0o600).refusal) == (b"", "forbidden")


def test_a_log_in_an_image_is_read_at_any_offset_and_its_damage_is_told(folder):
    store = open_store(str(folder / "store"), create=True)
    (folder / "empty").mkdir()
    log = os.urandom(4 * PIECE) + bytes(4 * PIECE) + b"end"
    image = images.save(store, folder / "empty", sources=[images.Memory(log, STREAM)])
    image = image.model_copy(update={"origin": Origin(host=Host(store=store.id))})
    node = reader(folder)
    for offset in (0, 5, 4 * PIECE - 7, 8 * PIECE - 1, len(log), len(log) + 9):
        piece = node.read(command(image=image, offset=offset, ran_here=False))
        assert (piece.data == log[offset : offset + PIECE], piece.size) == (True, len(log))
    for pack in folder.glob("store/**/packs/*/*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    assert "is damaged" in node.read(command(image=image, ran_here=False)).error


@pytest.mark.anyio
async def test_a_log_that_hangs_takes_one_thread_and_holds_up_no_other(nats_server, monkeypatch):
    monkeypatch.setattr(log_server, "_TIMEOUT", 0.01)
    mended, began = threading.Event(), []

    class Disk:
        def read(self, command):
            began.append(command.job)
            if command.job == "hung":
                mended.wait()
            return LogPiece(data=b"words")

    with anyio.fail_after(60):
        async with connect(Address(nats_server.url), "test") as bus:
            server = log_server.LogServer(bus)

            async def ask(job):
                async with bus.subscribe(bus.subjects.of("output", "r", "t")) as parts:
                    server.take(command(job=job))
                    return LogPiece.unpack(await join(parts))

            async with anyio.create_task_group() as tasks:
                tasks.start_soon(server.run, Disk())
                server.take(command(job="hung"))
                assert "waiting for an earlier read" in (await ask("hung")).error
                assert (await ask("well")).data == b"words"
                tasks.cancel_scope.cancel()
    until(lambda: "hung" in began)
    mended.set()
    assert sorted(began) == ["hung", "well"]
