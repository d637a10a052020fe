import errno
import os
import shutil
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decamp.events.reports import FailureKind
from decamp.executors.images.store import Access, open_store
from decamp.executors.images.store_id import NAME as MARKER
from support.images import add, fails_with

OPERATIONS = {
    "check": lambda store: store.check(),
    "put": lambda store: store.put("jobs/a/1/new", b"new"),
    "add": lambda store: add(store, "jobs/a/1/new", b"new"),
    "get_into": lambda store: store.get_into("jobs/a/1/old", memoryview(bytearray(9))),
    "sync": lambda store: store.sync("jobs/a/1"),
    "get": lambda store: store.get("jobs/a/1/old"),
    "list": lambda store: store.list("jobs/a"),
    "delete": lambda store: store.delete("jobs/a/1/old"),
}


@pytest.fixture
def root(tmp_path):
    return tmp_path / "the store"


@pytest.fixture
def store(root):
    return open_store(str(root), create=True)


def test_what_is_put_can_be_listed_read_and_deleted(store, root):
    store.put("jobs/a/1/x", b"first")
    store.put("jobs/a/1/x", b"second")
    store.put("jobs/a/10/y", b"")
    assert store.list("jobs/a") == ["jobs/a/1/x", "jobs/a/10/y"]
    assert store.list("jobs/a/1") == ["jobs/a/1/x"]
    assert store.get("jobs/a/1/x") == b"second"
    assert store.get_into("jobs/a/1/x", memoryview(bytearray(3))) == b"sec"
    for key in store.list("jobs/a") * 2:
        store.delete(key)
    assert store.list("jobs/a") == []
    assert sorted(path.name for path in root.rglob("*")) == [MARKER, "jobs"]


def test_everything_is_private_whatever_the_umask(root):
    umask = os.umask(0)
    try:
        open_store(str(root), create=True).put("jobs/a/1/x", b"secret")
    finally:
        os.umask(umask)
    for path in (root, *root.rglob("*")):
        assert path.stat().st_mode & 0o777 == (0o700 if path.is_dir() else 0o600)


def test_a_store_has_one_id_by_every_path(store, root, tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(root)
    monkeypatch.chdir(tmp_path)
    for location in (root.as_uri(), f"file://localhost{root}", "link", "./the store/"):
        assert open_store(location, create=True).id == store.id
    assert open_store("another", create=True).id != store.id


def test_executors_that_start_together_agree_on_the_id(tmp_path):
    together = threading.Barrier(8)

    def start(root):
        together.wait(30)
        return open_store(str(root), create=True).id

    with ThreadPoolExecutor(8) as pool:
        for attempt in range(10):
            root = tmp_path / str(attempt) / "store"
            assert len(set(pool.map(start, [root] * 8))) == 1
            assert [path.name for path in root.iterdir()] == [MARKER]


@pytest.mark.parametrize("location", ["ftp://host/a", "file://host/a", "file://", "", "a\0"])
def test_other_locations_are_refused_with_an_example(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fails_with("store_location", FailureKind.NODE, "file:///mnt/images"):
        open_store(location, create=True)
    assert not list(tmp_path.iterdir())


def test_a_key_that_is_absent_from_a_healthy_store_is_missing(store, root):
    with fails_with("image_missing", FailureKind.IMAGE, f"{root}/jobs/a/1/x is missing"):
        store.get("jobs/a/1/x")


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("left", ["nothing", "mount point", "file", "other store", "cut marker"])
def test_a_store_that_went_away_is_unavailable_and_is_not_recreated(store, root, operation, left):
    store.put("jobs/a/1/old", b"old")
    away = root.rename(root.with_name("away"))
    if left == "file":
        root.touch()
    elif left == "other store":
        open_store(str(root), create=True)
    elif left != "nothing":
        root.mkdir()
        if left == "cut marker":
            (root / MARKER).write_text('{"v": 1, "i')
    before = sorted(root.parent.rglob("*"))
    with fails_with("store_unavailable", FailureKind.TRANSIENT, str(root)):
        OPERATIONS[operation](store)
    assert sorted(root.parent.rglob("*")) == before

    if root.exists():
        root.rename(root.with_name("stand-in"))
    away.rename(root)
    OPERATIONS[operation](store)


def test_a_store_that_vanishes_in_mid_read_does_not_blame_the_image(store, root, monkeypatch):
    store.put("jobs/a/1/x", b"x")
    real_open = os.open

    def vanish_first(path, *arguments, **options):
        if path == "x":
            shutil.rmtree(root)
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", vanish_first)
    with fails_with("store_unavailable", FailureKind.TRANSIENT):
        store.get("jobs/a/1/x")


def test_an_executor_that_knows_its_store_creates_no_other(root):
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "mount it again"):
        open_store(str(root), create=True, expect="0123")
    assert not root.exists()


def test_images_that_lost_their_marker_are_not_given_a_new_id(store, root):
    store.put("jobs/a/1/x", b"x")
    (root / MARKER).unlink()
    with fails_with("store_unavailable", FailureKind.TRANSIENT, "put that file back"):
        open_store(str(root), create=True)


def test_a_newer_store_is_refused_by_name(store, root):
    (root / MARKER).write_text('{"v": 2}')
    with fails_with("image_format", FailureKind.NODE, "has version 2"):
        store.check()


def test_a_failed_write_keeps_the_old_value_and_leaves_no_draft(store, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    store.put("jobs/a/1/x", b"old")
    monkeypatch.setattr(os, "fsync", full)
    for write in (store.check, lambda: store.put("jobs/a/1/x", b"new")):
        with fails_with(
            "store_unavailable", FailureKind.TRANSIENT, "No space left.*free some space"
        ):
            write()
    assert store.list("jobs") == ["jobs/a/1/x"]
    assert store.get("jobs/a/1/x") == b"old"


def test_deleting_one_checkpoint_does_not_trip_the_writing_of_the_next(store):
    def churn(key):
        for _ in range(100):
            store.put(key, b"x")
            assert store.get(key) == b"x"
            store.delete(key)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(churn, ["jobs/a/1/x", "jobs/a/2/x"]))
    assert store.list("jobs") == []


def test_a_folder_that_hangs_is_given_up_for_every_purpose(store, root, monkeypatch):
    """The hang is faked. `tests/fleet/test_s3.py` has a real one."""
    impatient = [open_store(str(root), Access(timeout=1)) for _ in OPERATIONS]
    back = threading.Event()

    def hang(*_, **__):
        back.wait(60)
        raise OSError(errno.EIO, "too late")

    def attempt(operation, store):
        with fails_with(
            "store_unavailable", FailureKind.TRANSIENT, "not answered for 1s.*--store-timeout"
        ):
            operation(store)

    monkeypatch.setattr(os, "open", hang)
    try:
        with ThreadPoolExecutor(16) as pool:
            opening = pool.submit(attempt, lambda _: open_store(str(root), Access(timeout=1)), None)
            list(pool.map(attempt, OPERATIONS.values(), impatient))
            opening.result()
    finally:
        back.set()


@pytest.mark.parametrize("location", ["s3://", "s3://me:secret@bucket", "s3://bucket/a?secret"])
def test_a_malformed_bucket_is_refused_without_repeating_it(location):
    with fails_with("store_location", FailureKind.NODE, "^(?!.*secret).*like s3://bucket/images"):
        open_store(location)


def test_without_the_extra_a_bucket_is_refused_with_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "decamp.executors.images.bucket", raising=False)
    for name in ("obstore", "obstore.exceptions", "obstore.store"):
        monkeypatch.setitem(sys.modules, name, None)
    with fails_with("store_location", FailureKind.NODE, r"pip install 'decamp\[objects\]'"):
        open_store("s3://bucket/images")


@pytest.mark.parametrize(
    ("look", "found"),
    [
        (lambda store, key: store.get(key), b"data"),
        (lambda store, key: store.peek(key), b"data"),
        (lambda store, key: store.get_into(key, memoryview(bytearray(9)), 1), b"ata"),
        (lambda store, key: [*store.sizes(key.rpartition("/")[0]).values()], [4]),
    ],
    ids=["get", "peek", "get_into", "sizes"],
)
def test_a_name_that_nfs_remembers_as_missing_is_found(tmp_path, monkeypatch, look, found):
    store, key = open_store(str(tmp_path), create=True), "jobs/j1/packs/ab-1-0/pack"
    store.put(key, b"data")
    remembered, really_open = set(tmp_path.glob("jobs/**/*")), os.open

    def as_nfs(path, *rest, dir_fd=None, **named):
        whole = (Path(f"/proc/self/fd/{dir_fd}").readlink() if dir_fd else Path()) / path
        if remembered & {whole, *whole.parents}:
            raise FileNotFoundError(path)
        remembered.difference_update([each for each in remembered if each.parent == whole])
        return really_open(path, *rest, dir_fd=dir_fd, **named)

    monkeypatch.setattr(os, "open", as_nfs)
    assert look(store, key) == found
