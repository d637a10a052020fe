import json
import random
from pathlib import Path

import pytest

from decamp.events.commands import Verify
from decamp.events.manifest import Manifest, hash_of
from decamp.events.reports import FailureKind
from decamp.executors.agent.store_tasks import run_store_command
from decamp.executors.images import chunks, transfer
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import Access, open_store
from support.images import Memory, fails_with, flip_a_bit, manifest_of, recall, save, swap_in

CHUNK = 4096
NOISE = random.Random(0).randbytes(3 * CHUNK)
DATA = NOISE + bytes(CHUNK) + b"a secret " * CHUNK
OLD, NEW = "01" * 32, "AB" * 32


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)


@pytest.fixture
def store_with(tmp_path):
    def store_with(*lines):
        (tmp_path / "keys").write_text("\n".join(lines))
        access = Access(key_file=tmp_path / "keys" if lines else None)
        return open_store(str(tmp_path / "store"), access, create=True)

    return store_with


@pytest.fixture
def put(tmp_path):
    (tmp_path / "empty").mkdir()
    return lambda store, **more: save(store, tmp_path / "empty", sources=[Memory(DATA)], **more)


def first_chunks(store, image):
    """The first two chunks, each with its pack's path."""
    one, two, *_ = transfer.read_manifest(store, image).chunks
    return [(Path(store.locate(chunk.key)), chunk) for chunk in (one, two)]


def test_the_store_shows_neither_content_nor_its_hashes(store_with, put):
    store = store_with(OLD)
    images = [put(store, job=job) for job in ("j1", "j2")]
    assert recall(store, images[0]) == DATA
    everything = b"".join(map(store.get, store.list("jobs")))
    for telling in (NOISE[:16], b"a secret", hash_of(NOISE[:CHUNK]).encode(), OLD.encode()):
        assert telling not in everything
    first, second = (next(transfer.read_manifest(store, each).chunks).hash for each in images)
    assert first != second


def test_the_first_key_writes_and_the_others_still_open(store_with, put):
    plain = put(store_with())
    old = put(store_with(OLD), checkpoint=2, base=plain)
    both = store_with("# rotated in May", f"{NEW}  # current", "", OLD)
    new = put(both, checkpoint=3, base=old)
    newer = put(both, checkpoint=4, base=new)
    assert all(recall(both, each) == DATA for each in (plain, old, new, newer))
    assert old.stored > len(NOISE) < new.stored and newer.stored == 0
    prune(store_with(), "j1", 5, [4])
    assert recall(store_with(NEW), newer) == DATA


def test_a_key_that_comes_first_in_mid_save_does_not_change_the_image(store_with, tmp_path):
    (tmp_path / "empty").mkdir()
    streams = transfer.upload(store_with(OLD), "j1", 1, 0, tmp_path / "empty", [Memory(DATA)])
    first = transfer.commit(store_with(OLD), manifest_of(streams))
    assert transfer.commit(store_with(NEW, OLD), manifest_of(streams)) == first


@pytest.mark.parametrize(("lines", "fix"), [([NEW], "keys holds only"), ([], "--key-file")])
def test_a_wrong_or_missing_key_is_named_and_the_image_is_not_blamed(
    store_with, put, tmp_path, lines, fix
):
    writer = store_with(OLD)
    image, store = put(writer), store_with(*lines)
    with fails_with(
        "key_missing", FailureKind.NODE, f"with key {writer.keyring.ids[0]}, and .*{fix}"
    ):
        recall(store, image)
    address = {"node": "n", "incarnation": "i", "expires": 0, "job": "j1", "serial": 9}
    command = Verify(**address, store=store.id, images=[image])
    access = Access(key_file=tmp_path / "keys" if lines else None)
    report = run_store_command(store.locate(""), command, access)
    assert (report.failure.code, report.damaged) == ("key_missing", {})


@pytest.mark.parametrize(
    ("line", "cause"), [("# none", "holds no key"), (f"{OLD}\n{NEW[1:]}", "line 2 is not 64")]
)
def test_a_bad_key_file_is_refused_without_showing_it(store_with, line, cause):
    with fails_with("key_file", FailureKind.NODE, f"^(?!.*ABAB).*{cause}.*openssl rand -hex 32"):
        store_with(line)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path, it, _: flip_a_bit(path, it.offset),
        lambda path, it, _: flip_a_bit(path, it.offset + 100),
        lambda path, it, _: flip_a_bit(path, it.offset + it.stored - 1),
        lambda path, *_: path.write_bytes(b"cut"),
        lambda path, it, other: swap_in(path, it, *other),
    ],
    ids=["nonce", "text", "tag", "cut", "swapped"],
)
def test_a_harmed_chunk_is_refused_by_name_in_every_image_that_shares_it(store_with, put, harm):
    store = store_with(OLD)
    first = put(store)
    second = put(store, checkpoint=2, base=first)
    (path, chunk), other = first_chunks(store, second)
    harm(path, chunk, other)
    for image in (first, second):
        with fails_with("image_damaged", FailureKind.IMAGE, str(path)):
            recall(store, image)


def test_a_chunk_of_the_same_content_cannot_stand_in_from_another_place(store_with, put):
    store = store_with(OLD)
    first, second = put(store), put(store, checkpoint=2)
    swap_in(*first_chunks(store, second)[0], *first_chunks(store, first)[0])
    with fails_with("image_damaged", FailureKind.IMAGE, "swapped for another chunk"):
        recall(store, second)


def test_nor_can_one_from_the_same_pack(store_with, tmp_path):
    store = store_with(OLD)
    store.threads = 1
    (tmp_path / "empty").mkdir()
    image = save(store, tmp_path / "empty", sources=[Memory(NOISE[:CHUNK] * 2)])
    one, two = first_chunks(store, image)
    swap_in(*two, *one)
    with fails_with("image_damaged", FailureKind.IMAGE, "swapped for another chunk"):
        recall(store, image)


@pytest.mark.parametrize("signed", [True, False])
def test_chunks_cannot_be_reordered_without_the_key(store_with, put, signed):
    store, key = store_with(OLD), "jobs/j1/1/manifest-0.json"
    put(store)
    fields = json.loads(store.get(key))
    fields["streams"][0]["chunks"].reverse()
    altered = Manifest.model_validate(fields if signed else fields | {"key_id": None})
    store.put(key, altered.encode((lambda _: fields["signature"]) if signed else None))
    with fails_with("image_damaged", FailureKind.IMAGE, "altered by someone without its key"):
        transfer.find(store, "j1", 1, 0)
