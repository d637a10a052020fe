"""An empty mount point is never taken for a new store."""

import pytest

from decamp.executors.images import ImageError
from decamp.executors.images.store import open_store
from decamp.executors.linux import mount_table
from support.jobs import saver


def test_an_executor_that_restarts_without_its_store_makes_no_other(bench):
    node = bench.start("a")
    store, member = node.info.host.store, bench.member(node, bench.spec(*saver())).start()
    away = bench.store.rename(bench.folder / "away")
    bench.store.mkdir()
    node.restart()
    assert node.info.host.store == store
    assert member.save("application").failure.code == "store_unavailable"
    assert not list(bench.store.iterdir())
    away.rename(bench.store)
    assert member.save("application").image


def test_no_store_is_made_below_a_mount_point_of_fstab_that_is_empty(tmp_path, monkeypatch):
    monkeypatch.setattr(mount_table, "FSTAB", tmp_path / "fstab")
    mount_table.FSTAB.write_text(
        f"# server:/old {tmp_path}/local nfs\nUUID=1 / ext4 defaults\n\nswapfile none swap sw\n"
        f"server:/images {tmp_path}/shared\\040disk nfs nofail 0 0\n"
    )
    with pytest.raises(ImageError, match=r"has a file system at .*shared disk; mount it"):
        open_store(str(tmp_path / "shared disk/images"), create=True)
    assert not (tmp_path / "shared disk").exists()
    assert open_store(str(tmp_path / "local/images"), create=True).id


def test_a_file_system_that_is_mounted_below_an_empty_mount_point_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(mount_table, "FSTAB", tmp_path / "fstab")
    mount_table.FSTAB.write_text(f"server:/all {tmp_path} nfs\n")
    mounted = mount_table.parse(f"2 1 0:9 / {tmp_path}/images rw - nfs server:/images rw".encode())
    monkeypatch.setattr(mount_table, "read", lambda: mounted)
    assert open_store(str(tmp_path / "images/store"), create=True).id
