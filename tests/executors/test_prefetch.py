"""A target that fetches while the source still writes. A folder stands in for a network's store."""

import os
import random
import threading
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest

from decamp.events.commands import Prefetch
from decamp.events.model import Host
from decamp.events.reports import FailureKind
from decamp.executors.agent import prefetch
from decamp.executors.images import chunks, layout, prefetch_cache, transfer
from decamp.executors.images.store import Access, open_store
from decamp.executors.linux import mount_table
from decamp.executors.state.member_dir import NodeConfig
from support.fleet import wait_for
from support.images import Memory, fails_with, flip_a_bit, manifest_of, recall, save

CHUNK = 4096
NOISE = random.Random(0).randbytes(6 * CHUNK)


@pytest.fixture
def node(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "SIZE", CHUNK)
    monkeypatch.setattr(mount_table, "kind_of", lambda _: "nfs4")
    monkeypatch.setattr(prefetch_cache, "_LEFT_FREE", 0)
    where, access = str(tmp_path / "store"), Access(cache=tmp_path / "shelf")
    store = open_store(where, access, create=True)
    store.threads = 1  # So that chunks fill the packs in order.
    host = Host(store=store.id)
    node_config = NodeConfig(
        store=where, access=access, host=host, criu=None, sandboxed=False, hidden=()
    )
    (tmp_path / "empty").mkdir()
    return SimpleNamespace(
        store=store,
        node_config=node_config,
        empty=tmp_path / "empty",
        shelved=lambda: sorted(tmp_path.glob("shelf/*")),
        held=lambda: b"".join(path.read_bytes() for path in tmp_path.glob("shelf/*")),
        stored=lambda: sorted(tmp_path.glob("store/jobs/j1/packs/*/*")),
    )


def hint(base=None):
    return Prefetch(node="b", incarnation="", expires=0, job="j1", checkpoint=2, base=base)


def has_it_all(node):
    held = node.held()
    return all(NOISE[at : at + CHUNK] in held for at in range(0, len(NOISE), CHUNK))


def overlapped(node, base=None):
    """An image whose chunks were all fetched before it had a manifest."""
    fetcher = threading.Thread(target=prefetch.Fetcher(hint(base)).run, args=(node.node_config,))
    fetcher.start()
    streams = transfer.upload(node.store, "j1", 2, 0, node.empty, [Memory(NOISE)], base)
    wait_for(lambda: has_it_all(node), "the chunks to be fetched")
    image = transfer.commit(node.store, manifest_of(streams, checkpoint=2))
    fetcher.join()
    return image


def test_a_restore_takes_what_was_fetched_ahead_and_what_the_base_lends(node):
    base = save(node.store, node.empty, sources=[Memory(NOISE[: 2 * CHUNK] + b"stale")])
    image = overlapped(node, base)
    for path in node.stored():
        path.unlink()
    with fails_with("image_missing", FailureKind.IMAGE):  # Only the store itself can be verified.
        transfer.verify(node.store, transfer.read_manifest(node.store, image))
    assert recall(node.store, image) == NOISE
    assert node.held().strip(b"\0") in (b"stale", b"")  # What the restore took is freed.


@pytest.mark.parametrize("harm", [flip_a_bit, lambda path: os.truncate(path, 100), Path.unlink])
def test_a_chunk_that_was_fetched_wrong_is_fetched_again(node, harm):
    image = overlapped(node)
    for path in node.shelved():
        harm(path)
    assert recall(node.store, image) == NOISE


def test_neither_a_draft_nor_a_chunk_that_has_gone_stops_the_fetching(node):
    base = save(node.store, node.empty, sources=[Memory(b"gone")])
    [gone] = node.stored()
    gone.unlink()
    node.store.put(f"{layout.pack_folder('j1', 2, 0)}/0123.draft", b"half")
    assert recall(node.store, overlapped(node, base)) == NOISE
    assert len(node.shelved()) == 2


def test_a_save_that_never_ends_leaves_nothing_on_the_target(node, monkeypatch):
    transfer.upload(node.store, "j1", 2, 0, node.empty, [Memory(NOISE)])
    threading.Thread(target=anyio.run, args=(prefetch.prefetch, node.node_config, hint())).start()
    wait_for(lambda: has_it_all(node), "the chunks to be fetched")
    monkeypatch.setattr(prefetch, "TIMEOUT", 0)
    wait_for(lambda: not node.shelved(), "the shelf to be emptied")


@pytest.mark.anyio
async def test_a_crowd_of_hints_leaves_the_executor_its_threads(node, monkeypatch):
    begun = []
    monkeypatch.setattr(
        prefetch.Fetcher, "run", lambda self, _: begun.append(self) or self.over.wait()
    )
    with anyio.fail_after(60):
        async with anyio.create_task_group() as tasks:
            for _ in range(100):
                tasks.start_soon(prefetch.prefetch, node.node_config, hint())
            await anyio.wait_all_tasks_blocked()
            await anyio.to_thread.run_sync(wait_for, lambda: len(begun) >= prefetch.AT_ONCE)
            tasks.cancel_scope.cancel()
    assert len(begun) == prefetch.AT_ONCE


def test_no_failure_to_fetch_reaches_the_executor(node, monkeypatch, caplog):
    def exhausted(*_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(prefetch.threads, "run_detached", exhausted)
    with caplog.at_level("INFO"):
        anyio.run(prefetch.prefetch, node.node_config, hint())
    assert "has stopped: can't start new thread" in caplog.text


def test_a_nearly_full_disk_is_left_alone(node, monkeypatch):
    monkeypatch.setattr(prefetch_cache, "_LEFT_FREE", 1)
    transfer.upload(node.store, "j1", 2, 0, node.empty, [Memory(NOISE[:CHUNK])])
    fetcher = prefetch.Fetcher(hint())
    fetcher.run(node.node_config)
    assert fetcher.over.is_set() and node.shelved() == []


@pytest.mark.parametrize("kind", ["ext4", "fuse.s3fs"])
def test_nothing_is_fetched_ahead_from_a_local_disk_or_a_cache(node, monkeypatch, kind):
    monkeypatch.setattr(mount_table, "kind_of", lambda _: kind)
    transfer.upload(node.store, "j1", 2, 0, node.empty, [Memory(NOISE)])
    prefetch.Fetcher(hint()).run(node.node_config)
    assert node.shelved() == []
