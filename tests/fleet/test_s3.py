"""Images in a real S3 server, and moves through it with real CRIU."""

import os
import random
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from decamp.events.commands import OfflineSave
from decamp.events.model import MemberId
from decamp.events.reports import FailureKind
from decamp.executors.images import chunks, layout, save_requests, store_id, transfer
from decamp.executors.images.pruning import prune
from decamp.executors.linux import processes
from support.chain import Chain
from support.fleet import Fleet, wait_for
from support.images import Memory, add, fails_with, recall, save
from support.programs import need_criu
from support.s3 import SECRET, S3Server

CHUNK = 64 * 1024
BALLAST = 160 * 1024**2
NOISE = random.Random(0).randbytes(9 * CHUNK)
# As a sitecustomize, it keeps a save from ending before the test has acted, however late that is.
HOLD_MANIFESTS = """
import os, time
from obstore.store import S3Store
def put(self, key, *rest, put=S3Store.put, **options):
    while "/manifest-" in key and os.path.exists({held!r}):
        time.sleep(0.01)
    return put(self, key, *rest, **options)
S3Store.put = put
"""


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server.wait_until_up()


def test_images_in_a_bucket_are_shared_pruned_and_checked(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)
    store = s3.open("images", create=True)
    first = save(store, tmp_path, sources=[Memory(NOISE + b"first")])
    other = save(store, tmp_path, job="j10", sources=[Memory(b"other")])
    second = save(store, tmp_path, checkpoint=2, sources=[Memory(NOISE + b"next")], base=first)
    add(store, f"{layout.pack_folder('j1', 3, 0)}/abandoned", b"left")
    prune(store, "j1", 4, [2])
    assert (recall(store, second), second.stored) == (NOISE + b"next", 4)
    kept = list(transfer.read_manifest(store, second).chunks)
    assert store.list("jobs/j1/packs") == sorted({chunk.key for chunk in kept})

    key = max(kept, key=lambda chunk: chunk.offset).key
    for harmed in (bytes(len(store.get(key))), b"cut short"):
        store.put(key, harmed)
        with fails_with("image_damaged", FailureKind.IMAGE, f"s3://bucket/images/{key}"):
            recall(store, second)
    assert store.get_into(key, memoryview(bytearray(9)), CHUNK) == b""
    store.delete(key, key)
    with fails_with("image_missing", FailureKind.IMAGE, f"s3://bucket/images/{key}"):
        recall(store, second)
    prune(store, "j1", 5, [])
    assert (store.list("jobs/j1"), recall(store, other)) == ([], b"other")


def test_a_request_for_a_gangs_save_is_seen_by_its_own_run_until_it_is_pruned(s3):
    store = s3.open("requests", create=True)
    asker, other, later = (
        OfflineSave(
            member=MemberId(job="j1", epoch=epoch, rank=rank), checkpoint=3, method="application"
        )
        for epoch, rank in ((1, 1), (1, 0), (2, 0))
    )
    assert save_requests.asked_by(store, other) is None
    save_requests.write(store, asker)
    prune(store, "j1", 4, [3])
    assert [save_requests.asked_by(store, each) for each in (other, later)] == [1, None]
    prune(store, "j1", 5, [])
    assert store.list("jobs/j1") == []


def test_executors_that_start_together_agree_on_a_buckets_id(s3):
    together = threading.Barrier(2)

    def start(_):
        together.wait(30)
        return s3.open("race", create=True).id

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(start, range(2)))) == 1


def test_a_bucket_that_is_not_the_store_is_unavailable_and_condemns_nothing(s3):
    store = s3.open("lost", create=True)
    store.put("jobs/a/1/x", b"x")
    with fails_with(
        "store_unavailable", FailureKind.TRANSIENT, f"{store.id} is there instead of 0123"
    ):
        s3.open("lost", create=True, expect="0123")
    with fails_with(
        "store_unavailable", FailureKind.TRANSIENT, "^(?!.*guess).*give the executor cred"
    ):
        s3.open("lost", changed={"AWS_SECRET_ACCESS_KEY": "guess"})
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "is not there"):
        store.delete(store_id.NAME)
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "is not there"):
        store.get_into("jobs/a/1/absent", memoryview(bytearray(1)))
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "put that file back"):
        s3.open("lost", create=True)


@pytest.fixture
def fleet(s3, tmp_path):
    need_criu()
    with Fleet(tmp_path) as fleet:
        fleet.store = s3.url(tmp_path.name)
        fleet.start_engine(wait=False)
        yield fleet


def shim_of(chain):
    """The parent of its sandbox's first process."""
    (job,) = chain.copies()
    shim = processes.look(processes.look(job).parent).parent
    assert b"decamp.executors.shim" in processes.read(shim, "cmdline")
    return shim


def test_a_move_survives_the_servers_restart_in_mid_upload(s3, fleet, tmp_path):
    keys = tmp_path / "keys"
    keys.touch(0o600)
    keys.write_text("5a" * 32)
    flags = ("--key-file", keys, "--store-timeout", "2m")  # The machine may be busy.
    site, held = tmp_path / "site", tmp_path / "held"
    site.mkdir()
    (site / "sitecustomize.py").write_text(HOLD_MANIFESTS.format(held=str(held)))
    fleet.start_executor("a", *flags, env=s3.variables | {"PYTHONPATH": str(site)}, wait=False)
    fleet.start_executor("b", *flags, env=s3.variables)
    fleet.wait_for_node("a", state="ready")
    chain = Chain(fleet).run("--node", "a", ballast=BALLAST)
    store, uploader = s3.open(tmp_path.name), shim_of(chain)

    held.touch()
    moving = fleet.spawn("move", "move", "chain", "--to", "b", "--force")
    of_an_image = re.compile(r"/packs/\w+-[1-9]")  # Number 0 is the job's note.
    wait_for(lambda: any(map(of_an_image.search, store.list("jobs"))), "the first chunk")
    os.kill(uploader, signal.SIGSTOP)
    try:
        disk = shutil.disk_usage(tmp_path)
        if disk.free > 0.2 * disk.total:  # A nearly full disk is left alone.
            wait_for(lambda: any(fleet.state_dir("b").glob("shelf/*")), "b to fetch ahead")
        s3.kill()
    finally:
        held.unlink()
        os.kill(uploader, signal.SIGCONT)
    assert (fleet.job("chain")["state"], moving.poll()) == ("checkpointing", None)
    s3.start()
    assert moving.wait(120) == 0, fleet.output("move")
    assert chain.is_unbroken() and fleet.job("chain")["node"] == "b"
    assert "save_failed" not in [each["event"] for each in fleet.story("chain")]

    prying = f"cat {keys} {fleet.state_dir('b')}/site.json /proc/*/environ; env; echo looked"
    fleet.decamp("run", "--name", "pry", "--node", "b", "--", "sh", "-c", prying)
    fleet.wait_for_job("pry", state="succeeded")
    seen = fleet.decamp("logs", "pry").out
    assert "looked" in seen and SECRET not in seen and "5a5a5a5a5a" not in seen


def test_a_server_that_hangs_fails_the_save_and_the_job_runs_on(s3, fleet, tmp_path):
    fleet.start_executor("a", "--store-timeout", "3s", env=s3.variables)
    chain = Chain(fleet).run("--node", "a", ballast=BALLAST)
    store = s3.open(tmp_path.name)

    saving = fleet.spawn("save", "suspend", "chain")
    wait_for(lambda: store.list("jobs"), "the first chunk")
    with s3.stopped():
        assert saving.wait(60) == 1
        assert "is unavailable" in fleet.output("save")
        assert chain.is_unbroken()
