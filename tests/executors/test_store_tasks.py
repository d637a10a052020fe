import shutil

import pytest

from decamp.events.commands import Find, Prune, Verify
from decamp.events.reports import FailureKind
from decamp.executors.agent.store_tasks import run_store_command
from decamp.executors.images import ImageError, layout, transfer
from decamp.executors.images.directory import DirectoryStore
from decamp.executors.images.store import open_store
from support.images import flip_a_bit, save


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(root):
    return open_store(str(root), create=True)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    (tmp_path / "source/state").write_text("step 7")
    return tmp_path / "source"


@pytest.fixture
def run(root, store):
    def run(kind, **fields):
        address = {"node": "n", "incarnation": "i", "job": "j1", "serial": 99}
        report = run_store_command(str(root), kind(**address, expires=0, store=store.id, **fields))
        assert report.model_dump(include=set(address)) == address
        return report

    return run


def test_find_reports_each_durable_image_of_that_checkpoint_alone(run, store, source):
    images = tuple(save(store, source, rank=rank, final=True) for rank in (0, 2, 10))
    transfer.upload(store, "j1", 1, 1, source)
    store.put("jobs/j1/1/manifest-1.json.00.draft", b"{")
    save(store, source, checkpoint=10)
    save(store, source, job="j2")
    report = run(Find, checkpoint=1)
    assert (report.found, report.damaged, report.failure) == (images, {}, None)


def test_finding_nothing_is_an_answer(run):
    report = run(Find, checkpoint=1)
    assert (report.found, report.damaged, report.failure) == ((), {}, None)


def test_find_does_not_vouch_for_an_altered_or_misplaced_manifest(run, store, root, source):
    save(store, source)
    shutil.copytree(root / "jobs/j1/1", root / "jobs/j1/2")
    manifest = root / "jobs/j1/1/manifest-0.json"
    manifest.write_text(manifest.read_text().replace('"final":false', '"final":true'))
    for checkpoint in (1, 2):
        report = run(Find, checkpoint=checkpoint)
        assert (report.found, report.damaged[checkpoint].code) == ((), "image_damaged")


def test_verify_names_each_bad_checkpoint_and_no_good_one(run, store, root, source):
    images = [save(store, source, checkpoint=number) for number in (1, 2, 3)]
    flip_a_bit(next(root.glob("jobs/j1/packs/*-1-0/*")))
    shutil.rmtree(root / "jobs/j1/3")
    report = run(Verify, images=images)
    codes = {number: failure.code for number, failure in report.damaged.items()}
    assert (codes, report.failure) == ({1: "image_damaged", 3: "image_missing"}, None)


@pytest.mark.parametrize("replaced", [False, True])
def test_without_its_store_a_store_task_fails_and_condemns_nothing(
    run, store, root, source, replaced
):
    image = save(store, source)
    shutil.rmtree(root)
    if replaced:
        save(open_store(str(root), create=True), source)
    for report in (
        run(Find, checkpoint=1),
        run(Verify, images=[image]),
        run(Prune, through=1, keep=[]),
    ):
        assert (report.failure.code, report.failure.kind) == (
            "store_unavailable",
            FailureKind.TRANSIENT,
        )
        assert (report.found, report.damaged) == ((), {})
    assert (root / "jobs/j1/1/manifest-0.json").exists() == replaced


def test_prune_removes_old_and_unfinished_checkpoints_but_no_others(run, store, root, source):
    images = {number: save(store, source, checkpoint=number) for number in (1, 2, 5, 10)}
    transfer.upload(store, "j1", 3, 0, source)
    store.put("jobs/j1/4/chunk.00.draft", b"half")
    other = save(store, source, job="j10")
    for _ in range(2):
        assert run(Prune, through=5, keep=[2]).failure is None
        assert {layout.checkpoint_of(key) for key in store.list("jobs/j1")} == {2, 10}
    assert run(Verify, images=[images[2], images[10], other]).damaged == {}
    run(Prune, through=10, keep=[])
    assert not (root / "jobs/j1").exists()


@pytest.mark.parametrize("allowed", range(4))
def test_a_prune_cut_short_leaves_no_manifest_without_its_chunks(
    run, store, source, monkeypatch, allowed
):
    for rank in (0, 1):
        save(store, source, rank=rank)
    deletes = [DirectoryStore.delete] * allowed

    def delete(self, doomed):
        for key in doomed:
            if not deletes:
                raise ImageError("store_unavailable", "gone")
            deletes.pop()(self, [key])

    monkeypatch.setattr(DirectoryStore, "delete", delete)
    assert run(Prune, through=1, keep=[]).failure.code == "store_unavailable"
    assert run(Verify, images=run(Find, checkpoint=1).found).damaged == {}


def test_an_executor_says_that_it_prunes_packs(bench):
    assert "packs" in bench.start("a").info.features
