"""What saves and restores ask of a bucket, counted at a stand-in."""

import itertools
import random
import threading
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from decamp.events.manifest import Chunk, hash_of
from decamp.events.reports import FailureKind
from decamp.executors.images import chunks, layout, packs, sharing, store, transfer, window
from decamp.executors.images.pruning import prune
from support.bucket import PAGE, Bucket
from support.fleet import wait_for
from support.images import Memory, add, fails_with, recall, save

CHUNK = 64 * 1024
NOISE = random.Random(0).randbytes(40 * CHUNK)


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)
    with Bucket() as bucket:
        yield bucket


def test_a_save_lists_only_the_packs_that_it_uses(bucket, tmp_path):
    opened = bucket.open()
    folders = ("jobs/j1/chunks", layout.pack_folder("j1", 1, 0), layout.pack_folder("j1", 3, 1))
    bucket.add({f"{folder}/1-0-{n}": b"x" for folder in folders for n in range(PAGE + 1)})
    first = save(opened, tmp_path, checkpoint=2, sources=[Memory(NOISE)])
    bucket.requests.clear()
    second = save(opened, tmp_path, checkpoint=3, sources=[Memory(NOISE + b"more")], base=first)
    base, own = (f"{layout.pack_folder('j1', number, 0)}/" for number in (2, 3))
    assert sorted(key for kind, key in bucket.requests if kind == "list") == sorted(
        [base, base, own]
    )
    prune(opened, "j1", 4, [3])
    assert recall(opened, second) == NOISE + b"more"
    assert opened.list(folders[0]) == opened.list(folders[1]) == []


@pytest.mark.parametrize(("others", "listings"), [(0, 1), (PAGE - 100, 1 + 5)])
def test_many_folders_are_listed_as_one_unless_much_else_lies_there(
    bucket, monkeypatch, others, listings
):
    monkeypatch.setattr(sharing, "_FEW_FOLDERS", 4)
    opened, keys = bucket.open(), [f"{layout.pack_folder('j1', n, 0)}/pack" for n in range(5)]
    bucket.add(dict.fromkeys(keys, b"x"))
    bucket.add({f"{layout.pack_folder('j1', 1, 1)}/{n}": b"x" for n in range(others)})
    used = [Chunk(key=key, hash=hash_of(b"x"), size=1, stored=1, codec="raw") for key in keys]
    bucket.requests.clear()
    sharing.check_present(opened, used)
    assert sum(kind == "list" for kind, _ in bucket.requests) == listings
    opened.delete(keys[2])
    with fails_with("store_unavailable", FailureKind.TRANSIENT, f"{keys[2]} vanished"):
        sharing.check_present(opened, used)


def test_several_chunks_make_one_object(bucket, tmp_path):
    save(bucket.open(), tmp_path, sources=[Memory(NOISE)])
    assert bucket.count("put", "/packs/") <= 40 / packs.CHUNKS + 3


def test_tiny_files_take_a_few_requests_each_way(bucket, tmp_path):
    (source := tmp_path / "source").mkdir()
    for number in range(300):
        (source / str(number)).write_bytes(NOISE[number:][:100])
    opened = bucket.open()
    transfer.download(opened, transfer.read_manifest(opened, save(opened, source)), tmp_path / "to")
    assert all((tmp_path / f"to/{n}").read_bytes() == NOISE[n:][:100] for n in range(300))
    assert bucket.count("put", "/packs/") == bucket.count("get", "/packs/") <= 4


def test_a_pack_that_ends_before_a_chunk_is_damaged(bucket, tmp_path):
    opened = bucket.open()
    image = save(opened, tmp_path, sources=[Memory(NOISE)])
    key = max(transfer.read_manifest(opened, image).chunks, key=lambda it: it.offset).key
    bucket.objects[key] = bucket.objects[key][:CHUNK]
    with fails_with("image_damaged", FailureKind.IMAGE, f"{key} .* ends within or before"):
        recall(opened, image)


def test_a_refused_pack_fails_the_save_and_the_others_are_removed(bucket, tmp_path):
    opened, puts = bucket.open(), itertools.count()
    bucket.refuse = lambda kind, _: kind == "put" and next(puts) == 5 and 403
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "credentials"):
        save(opened, tmp_path, sources=[Memory(NOISE)])
    wait_for(lambda: opened.list("jobs") == [])


@pytest.mark.parametrize("status", [429, 503])
def test_a_throttled_request_is_made_again(bucket, tmp_path, status):
    opened = bucket.open()
    bucket.refuse = lambda kind, key: bucket.requests.count((kind, key)) == 1 and status
    assert recall(opened, save(opened, tmp_path, sources=[Memory(b"state")])) == b"state"


@pytest.mark.parametrize("status", [429, 503])
def test_a_request_is_throttled_without_end_only_while_others_succeed(bucket, monkeypatch, status):
    """The client gives up at once here, as it otherwise does after most of the store's timeout."""
    monkeypatch.setattr("decamp.executors.images.bucket._RETRIES", 0)
    opened = bucket.open()

    def refuse(kind, key):
        if kind == "put" and bucket.count("put", key) < 5:
            opened.peek("other")
            opened.peek("other")  # By now the first answer has surely been noted.
        return kind == "put" and status

    bucket.refuse = refuse
    with fails_with("store_unavailable", FailureKind.TRANSIENT, f"{status}.*overloaded"):
        add(opened, "jobs/pack", b"data")
    assert bucket.count("put", "pack") >= 5


def test_a_listing_is_not_given_up_while_its_keys_arrive(bucket, monkeypatch):
    opened, clock, looked = bucket.open(), [0.0], threading.Semaphore(0)

    def slowly(folder):
        for number in range(5):
            clock[0] += 20
            yield f"jobs/{number}", 1
            while looked.acquire(blocking=False):
                pass
            assert all(looked.acquire(timeout=10) for _ in range(2))

    def now():
        if threading.current_thread() is waiting:
            looked.release()
        return clock[0]

    waiting, result = threading.current_thread(), Future.result
    monkeypatch.setattr(Future, "result", lambda self, _: result(self, 0.001))
    monkeypatch.setattr(store, "time", SimpleNamespace(monotonic=now))
    monkeypatch.setattr(opened._backend, "list", slowly)
    opened._answered = 0.0
    assert len(opened.list("jobs")) == 5


@pytest.mark.parametrize(
    "expected",
    [
        # A distant store is slow from the start, and more requests do help there.
        {2: window.MOST, 4: window.FEWEST, 2.5: window.MOST},
        # On a link that is full from the start, more would run into their timeout.
        {8: window.FEWEST, 7: window.MOST, 7.6: window.FEWEST},
    ],
)
def test_more_requests_run_at_once_until_they_get_slow(monkeypatch, expected):
    spent = []
    monkeypatch.setattr(window, "time", SimpleNamespace(monotonic=lambda: sum(spent)))
    requests = window.Window(quick=1, timeout=30)

    def allowed_after(seconds):
        for _ in range(window.MOST):
            requests.start(lambda: spent.append(seconds), 2**24)
            requests.wait()
        return requests.allowed

    assert {seconds: allowed_after(seconds) for seconds in expected} == expected
