import os
import random
import shutil
import stat
import struct
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from decamp.events.manifest import hash_of
from decamp.events.model import Owner
from decamp.events.reports import FailureKind
from decamp.executors.images import buffers, chunks, packs, transfer, tree
from decamp.executors.images.compression import Compressor, Throughput
from decamp.executors.images.store import open_store
from support.fleet import wait_for
from support.images import Memory, fails_with, flip_a_bit, manifest_of, recall, save, swap_in
from support.programs import missing

CHUNK = 64 * 1024
NOISE = random.Random(0).randbytes(3 * CHUNK + 17)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)


@pytest.fixture
def store(tmp_path):
    return open_store(str(tmp_path / "store"), create=True)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def target(tmp_path):
    return tmp_path / "target"


@pytest.fixture
def user():
    if os.geteuid() != 0:
        missing("giving files to another user needs root")
    return Owner(uid=54321, gid=54322)


def restore(store, image, target, owner=None):
    transfer.download(store, transfer.read_manifest(store, image), target, owner)


def contents(folder):
    def describe(path):
        status = path.lstat()
        body = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
        return status.st_mode, status.st_mtime_ns, body

    return {path.relative_to(folder): describe(path) for path in folder.rglob("*")}


def test_a_tree_comes_back_with_its_names_modes_times_and_links(store, source, target):
    (source / "deep/er/empty").mkdir(parents=True)
    (source / "deep/weights").write_bytes(NOISE + bytes(2 * CHUNK) + NOISE)
    (source / "exact").write_bytes(NOISE[:CHUNK])
    for name in (b"\xff\xfe", b"a\nb", b"100%41", b"-rf", b"...", b" ", b"x" * 255):
        (source / os.fsdecode(name)).write_bytes(name)
    (source / "nothing").touch(0o751)
    (source / "latest").symlink_to("deep/weights")
    (source / "dangling").symlink_to(os.fsdecode(b"../\xff"))
    (source / "deep").chmod(0o550)
    os.utime(source / "exact", ns=(1, 1_234_567_890_123_456_789))
    restore(store, save(store, source), target)
    assert contents(target) == contents(source)


def test_an_empty_folder_is_an_image_too(store, source, target):
    image = save(store, source)
    restore(store, image, target)
    assert (image.size, contents(target)) == (0, {})


def test_zeros_take_no_room_text_less_and_noise_no_more(store, source):
    def stored(data):
        (source / "state").write_bytes(data)
        before = store.list("jobs")
        image = save(store, source)
        added = [key for key in store.list("jobs/j1/packs") if key not in before]
        assert image.stored == sum(len(store.get(key)) for key in added)
        return image.stored

    assert (stored(NOISE), stored(bytes(4 * CHUNK))) == (len(NOISE), 0)
    assert stored(b"text " * CHUNK) < CHUNK / 10


@pytest.mark.parametrize("size", [1, 4096, 4097, 3 * 4096 + 5])
def test_one_byte_anywhere_keeps_a_chunk_from_being_taken_for_zeros(size):
    data = memoryview(bytearray(size) + b"beyond")[:size]
    assert buffers.is_zero(data)
    for at in range(size):
        data[at] = 1
        assert not buffers.is_zero(data)
        data[at] = 0


@pytest.mark.parametrize(("rate", "compressed"), [(1e6, True), (1e11, False)])
def test_weights_are_compressed_only_for_a_store_that_is_slow(rate, compressed):
    draw = random.Random(0)
    weights = b"".join(struct.pack("<f", draw.gauss(0, 0.02))[2:] for _ in range(CHUNK))
    pace = Throughput(threads=1)
    for _ in range(100):
        pace.wrote(2**22, 2**22 / rate)
    room = memoryview(bytearray(len(NOISE)))
    assert bool(Compressor(pace).compress(memoryview(weights), room)) == compressed
    assert Compressor(pace).compress(memoryview(NOISE), room) is None
    assert Compressor(pace).compress(memoryview(b"repeats " * (len(room) // 8)), room)


def test_ranges_travel_beside_the_folder_and_come_back_with_it_or_later(store, source, target):
    (source / "state").write_bytes(NOISE)
    data = bytes(CHUNK) + NOISE
    image = save(store, source, sources=[Memory(data, "now"), Memory(NOISE, "later"), Memory(b"")])
    manifest = transfer.read_manifest(store, image)
    now, later = Memory(b"?" * len(data)), Memory(bytes(len(NOISE)))
    transfer.download(store, manifest, target, sinks={"now": now})
    assert contents(target) == contents(source)
    assert (now.data, now.zeros) == (b"?" * CHUNK + NOISE, {(0, CHUNK)})
    transfer.fill(store, manifest, {"later": later})
    assert later.data == NOISE


def test_two_threads_add_to_one_upload_and_fill_from_one_store_at_once(store):
    together = threading.Barrier(2)

    class Paired(Memory):
        def read(self, offset, into):
            if offset == CHUNK:
                together.wait(60)
            super().read(offset, into)

    sources = [Paired(random.Random(name).randbytes(20 * CHUNK), name) for name in "ab"]
    with transfer.Upload(store, "j1", 1, 0) as upload, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda each: upload.add_ranges([each]), sources))
        image = transfer.commit(store, manifest_of(upload.finish()))
        found = pool.map(lambda each: recall(store, image, each.name), sources)
        assert list(found) == [each.data for each in sources]


def test_what_a_source_or_a_sink_raises_comes_out_unchanged(store, source, target):
    class Gone(Memory):
        def read(self, *_):
            raise ProcessLookupError

        write = read

    with pytest.raises(ProcessLookupError):
        save(store, source, sources=[Memory(NOISE, "first"), Gone(NOISE)])
    wait_for(lambda: store.list("jobs") == [], "the packs to be discarded")
    manifest = transfer.read_manifest(store, save(store, source, sources=[Memory(NOISE)]))
    with pytest.raises(ProcessLookupError):
        transfer.download(store, manifest, target, sinks={"memory": Gone(NOISE)})


def test_links_are_never_followed_and_a_fifo_is_left_out(store, source, target, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "secret").write_text("secret")
    before = outside.stat(), contents(outside)
    (source / "to folder").symlink_to(outside)
    (source / "to file").symlink_to(outside / "secret")
    os.mkfifo(source / "fifo")
    image = save(store, source)
    restore(store, image, target)
    assert image.size == 0
    assert sorted(path.name for path in target.iterdir()) == ["to file", "to folder"]
    assert (outside.stat().st_ctime_ns, contents(outside)) == (before[0].st_ctime_ns, before[1])


def test_a_link_in_place_of_the_folder_itself_is_refused(store, source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    with fails_with("folder_unreadable", FailureKind.NODE):
        save(store, tmp_path / "link")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to(__file__)])
def test_a_file_replaced_just_before_it_is_opened_fails_the_save(store, source, monkeypatch, make):
    (source / "state").touch()
    real_open = os.open

    def replace_first(path, *arguments, **options):
        if path == b"state":
            (source / "state").unlink()
            make(source / "state")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(os, "open", replace_first)
    with fails_with("folder_unreadable", FailureKind.NODE, "state"):
        save(store, source)


@pytest.mark.parametrize("size", [CHUNK, 9 * CHUNK])
def test_a_file_that_shrinks_or_grows_while_it_is_read_fails_the_save(source, size):
    (source / "state").write_bytes(NOISE)
    entries = tree.read_tree(source, CHUNK)
    _, pieces = next(entries)
    first = next(pieces)
    os.truncate(source / "state", size)
    with fails_with("folder_unreadable", FailureKind.NODE, "changed meanwhile"):
        first.read(memoryview(bytearray(first.size)))


def test_a_tree_too_deep_to_restore_is_refused_when_it_is_saved(store, source):
    source.joinpath(*"d" * (tree.MAX_DEPTH + 1)).mkdir(parents=True)
    with fails_with("folder_unreadable", FailureKind.NODE, "nested too deeply"):
        save(store, source)


def test_a_user_cannot_have_another_users_private_file_saved(store, source, user):
    os.chown(source, user.uid, user.gid)
    (source / "not mine").touch(0o600)
    with fails_with("folder_unreadable", FailureKind.NODE, "another user's private file"):
        save(store, source)


def test_files_go_to_their_owner_without_set_id_bits(store, source, target, user):
    (source / "bin").mkdir()
    (source / "bin/program").touch()
    (source / "bin/program").chmod(0o6755)
    (source / "link").symlink_to(source / "bin")
    restore(store, save(store, source), target, user)
    for name in ("bin", "bin/program", "link"):
        assert (target / name).lstat()[stat.ST_UID : stat.ST_GID + 1] == (user.uid, user.gid)
    assert stat.S_IMODE((target / "bin/program").stat().st_mode) == 0o755
    assert (source / "bin").stat().st_uid == 0


def test_nothing_is_unpacked_over_other_files(store, source):
    (source / "state").write_text("mine")
    with fails_with("folder_unwritable", FailureKind.NODE, "not empty"):
        restore(store, save(store, source), source)


def test_chunks_and_every_folder_above_are_synced_before_the_manifest(store, source, monkeypatch):
    (source / "state").write_bytes(NOISE)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    save(store, source)
    manifest, *chunk_paths = (Path(store.locate(key)) for key in store.list("jobs"))

    def inodes(paths):
        return {path.stat().st_ino for path in paths}

    at = synced.index(manifest.stat().st_ino)
    assert set(synced[: at - 5]) >= inodes(chunk_paths)
    assert set(synced[at - 5 : at]) == inodes(chunk_paths[0].parents[:5])
    assert set(synced[at + 1 :]) == inodes(manifest.parents[:4])


def test_an_upload_that_fills_the_store_removes_what_it_wrote_and_nothing_else(tmp_path, source):
    small = tmp_path / "small"
    small.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", small]).returncode:
        missing("mounting a tmpfs needs root")
    try:
        store = open_store(str(small), create=True)
        save(store, source, sources=[Memory(NOISE)])
        before = store.list("jobs")
        with fails_with(
            "store_unavailable", FailureKind.TRANSIENT, "No space left.*free some space"
        ):
            save(store, source, checkpoint=2, sources=[Memory(NOISE * 8)])
        wait_for(lambda: store.list("jobs") == before)
    finally:
        subprocess.run(["umount", "--lazy", small], check=True)


@pytest.mark.parametrize("at", [2, packs.CHUNKS], ids=["open pack", "closed pack"])
@pytest.mark.parametrize("removed", ["store", "store/jobs"])
def test_chunks_removed_in_mid_upload_fail_it(store, source, tmp_path, removed, at):
    class Thief(Memory):
        def read(self, offset, into):
            super().read(offset, into)
            if offset == at * CHUNK:
                shutil.rmtree(tmp_path / removed)

    store.threads = 1
    with fails_with("store_unavailable", FailureKind.TRANSIENT):
        transfer.upload(store, "j1", 1, 0, source, [Thief(NOISE * 2)])
    assert (tmp_path / "store").exists() == (removed != "store")


@pytest.mark.parametrize("data", [NOISE, b"text " * CHUNK], ids=["raw", "zstd"])
@pytest.mark.parametrize(
    ("harm", "code"),
    [
        (lambda path, it, _: flip_a_bit(path, it.offset + it.stored // 2), "image_damaged"),
        (lambda path, it, _: flip_a_bit(path, it.offset + 6), "image_damaged"),
        (lambda path, it, _: os.truncate(path, it.offset + it.stored - 1), "image_damaged"),
        (lambda path, *_: os.truncate(path, 0), "image_damaged"),
        (lambda path, it, other: swap_in(path, it, path, other), "image_damaged"),
        (lambda path, *_: path.unlink(), "image_missing"),
    ],
    ids=["flipped", "flipped header", "cut", "emptied", "swapped", "deleted"],
)
def test_a_harmed_chunk_is_refused_by_name(store, source, target, data, harm, code):
    (source / "state").write_bytes(data)
    store.threads = 1
    manifest = transfer.read_manifest(store, save(store, source))
    other, harmed = manifest.streams[0].chunks[:2]
    harm(second := Path(store.locate(harmed.key)), harmed, other)
    with fails_with(code, FailureKind.IMAGE, str(second)):
        transfer.verify(store, manifest)
    with fails_with(code, FailureKind.IMAGE, str(second)):
        transfer.download(store, manifest, target)


def test_a_well_formed_manifest_that_is_not_the_pinned_one_is_refused(store, source):
    image = save(store, source)
    transfer.commit(store, manifest_of(final=True))
    with fails_with("image_damaged", FailureKind.IMAGE, "not the manifest that was committed"):
        transfer.read_manifest(store, image)


def test_a_newer_manifest_blames_the_node_and_not_the_image(store, source):
    newer = b'{"v": 4}'
    image = save(store, source).model_copy(update={"digest": hash_of(newer)})
    store.put("jobs/j1/1/manifest-0.json", newer)
    with fails_with("image_format", FailureKind.NODE, "version 4.*the release that wrote it"):
        transfer.read_manifest(store, image)


def test_an_image_may_use_the_chunks_of_another(store, source, target):
    (source / "state").write_bytes(NOISE)
    streams = transfer.read_manifest(store, save(store, source)).streams
    restore(store, transfer.commit(store, manifest_of(streams, checkpoint=2)), target)
    assert contents(target) == contents(source)


def test_neither_memory_nor_descriptors_are_held_for_each_chunk(store, source, target, monkeypatch):
    # pathlib interns names, and now and then Python makes its whole table of them anew.
    monkeypatch.setattr(sys, "intern", str)
    (source / "state").write_bytes(NOISE * 100)
    before = set(Path("/proc/self/fd").iterdir())
    tracemalloc.start()
    try:
        restore(store, save(store, source), target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 100 * len(NOISE) / 8
    assert len(set(Path("/proc/self/fd").iterdir())) <= len(before)
