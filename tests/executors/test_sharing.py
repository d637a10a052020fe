import os
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from decamp.events.manifest import Chunk, Stream, hash_of
from decamp.events.reports import FailureKind
from decamp.executors.images import chunks, layout, transfer
from decamp.executors.images.manifests import commit
from decamp.executors.images.pruning import prune
from decamp.executors.images.store import open_store
from support.images import Memory, fails_with, flip_a_bit, manifest_of, recall, save

CHUNK = 4096
FROZEN = random.Random(0).randbytes(8 * CHUNK)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)


def state(step):
    return FROZEN + random.Random(f"step {step}").randbytes(CHUNK)


class Job:
    """Two packs of its memory never change, and one chunk does."""

    def __init__(self, folder):
        self.store = open_store(str(folder / "store"), create=True)
        self.store.threads = 1  # So that chunks fill the packs in order.
        self.empty = folder / "empty"
        self.empty.mkdir()

    def save(self, number, base=None, memory=Memory):
        sources = [memory(state(number))]
        return save(self.store, self.empty, checkpoint=number, sources=sources, base=base)

    def prune(self, through, *keep):
        prune(self.store, "j1", through, keep)

    def restores(self, *images):
        return all(recall(self.store, each) == state(each.checkpoint) for each in images)

    def packs(self):
        """The largest come first."""
        sizes = self.store.sizes("jobs/j1/packs")
        return [Path(self.store.locate(key)) for key in sorted(sizes, key=sizes.get, reverse=True)]

    def manifest(self, number):
        return Path(self.store.locate(layout.manifest("j1", number, 0)))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_a_checkpoint_stores_only_what_its_base_lacks_and_outlives_it(job):
    first = job.save(1)
    second = job.save(2, first)
    third = job.save(3, second)
    assert [each.stored for each in (first, second, third)] == [9 * CHUNK, CHUNK, CHUNK]
    job.prune(4, 3)
    assert job.restores(third) and len(job.packs()) == 3
    job.prune(5)
    assert job.store.list("jobs") == []


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, CHUNK - 1)])
def test_chunks_that_are_gone_are_stored_again(job, harm):
    first = job.save(1)
    harm(job.packs()[0])
    second = job.save(2, first)
    assert job.restores(second) and second.stored == 5 * CHUNK


@pytest.mark.parametrize(("unchanged", "kept"), [(1, 0), (2, 1)])
def test_a_pack_that_is_mostly_unused_is_given_up(job, unchanged, kept):
    image = None
    for number in (1, 2, 3):
        data = FROZEN[: unchanged * CHUNK] + random.Random(number).randbytes(3 * CHUNK)
        image = save(job.store, job.empty, checkpoint=number, sources=[Memory(data)], base=image)
    job.prune(4, 3)
    assert recall(job.store, image) == data
    assert len(job.store.list(layout.pack_folder("j1", 1, 0))) == kept


@pytest.mark.parametrize("is_there", [True, False])
def test_a_stream_is_reused_from_a_mostly_unused_pack_while_that_is_there(job, is_there):
    with transfer.Upload(job.store, "j1", 1, 0) as first:
        first.add_files([transfer.Bytes("file", FROZEN[:CHUNK])])
        first.add_ranges([Memory(FROZEN[CHUNK : 4 * CHUNK])])
        file, _ = first.finish()
    base = commit(job.store, manifest_of([file]))
    (pack,) = job.packs()
    if not is_there:
        pack.unlink()
    assert transfer.Upload(job.store, "j1", 2, 0, base).reuse("file") == is_there


def test_an_image_from_before_packs_restores_beside_new_ones_until_it_is_pruned(job):
    key, data = "jobs/j1/chunks/1-0-attempt-000000", FROZEN[:CHUNK]
    job.store.put(key, data)
    chunk = Chunk(key=key, hash=hash_of(data), size=CHUNK, stored=CHUNK, codec="raw")
    old = commit(job.store, manifest_of([Stream(name="memory", chunks=[chunk])], v=2))
    new = job.save(2, old)
    job.prune(3, 1, 2)
    assert recall(job.store, old) == data
    job.prune(3, 2)
    assert job.restores(new) and job.store.list("jobs/j1/chunks") == []


@pytest.mark.parametrize("harm", [Path.unlink, flip_a_bit])
def test_a_base_that_cannot_be_read_only_means_no_sharing(job, harm):
    first = job.save(1)
    harm(job.manifest(1))
    second = job.save(2, first)
    assert job.restores(second) and second.stored == second.size


def test_a_shared_chunk_that_vanishes_during_the_save_fails_it(job):
    class Thief(Memory):
        def read(self, offset, into):
            super().read(offset, into)
            if not offset:
                job.packs()[0].unlink()

    with fails_with("store_unavailable", FailureKind.TRANSIENT, "vanished"):
        job.save(2, job.save(1), Thief)


def test_an_order_that_comes_late_spares_what_newer_checkpoints_share(job):
    third = job.save(3, job.save(1))
    job.prune(4, 3)
    job.prune(2, 1)
    job.prune(2)
    assert job.restores(third)


def test_pruning_during_a_save_spares_its_base_and_what_it_has_written(job):
    class Interrupted(Memory):
        def read(self, offset, into):
            job.prune(3, 2)
            job.prune(5, 2, 4)
            super().read(offset, into)

    assert job.restores(job.save(4, job.save(2, job.save(1)), Interrupted))


def test_a_slow_prune_notices_a_checkpoint_that_took_over_from_the_one_it_saw(job, monkeypatch):
    second, later = job.save(2, job.save(1)), []

    def overtaken(key):
        monkeypatch.undo()
        monkeypatch.setattr(chunks, "SIZE", CHUNK)
        later.append(job.save(4, second))
        job.prune(5, 4)
        return job.store.get(key)

    monkeypatch.setattr(job.store, "get", overtaken)
    job.prune(3, 2)
    assert later[0].stored == CHUNK and job.restores(*later)


def test_no_chunk_is_deleted_while_a_surviving_manifest_cannot_be_read(job):
    job.save(2, job.save(1))
    before = job.packs()
    flip_a_bit(job.manifest(2))
    job.prune(3, 2)
    job.manifest(2).write_text('{"v": 99}')
    with fails_with("image_format", FailureKind.NODE):
        job.prune(3, 2)
    assert job.packs() == before
    job.prune(4)
    assert job.packs() == []


@settings(max_examples=8)
@given(st.lists(st.tuples(st.integers(1, 3), st.randoms(use_true_random=False)), max_size=6))
def test_whatever_order_the_prunes_come_in_kept_checkpoints_restore(tmp_path_factory, steps):
    job, kept, orders = Job(tmp_path_factory.mktemp("job")), [], []
    for step, (keep_last, draw) in enumerate(steps, start=1):
        kept = [*kept, job.save(2 * step, kept[-1] if kept else None)][-keep_last:]
        orders.append((2 * step + 1, *(each.checkpoint for each in kept)))
        for order in draw.choices(orders, k=2):
            job.prune(*order)
        assert job.restores(*kept)
    if orders:
        job.prune(*orders[-1])
        assert len(job.packs()) == 2 + len(kept)
