"""A wrapper's temporary files."""

import os
import tempfile

from decamp.allocation.workspace import Workspace


def test_a_shim_that_starts_late_leaves_no_folder_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    workspace, rmdir = Workspace(f"test-{os.getpid()}", ()), os.rmdir
    workspace.state_dir.mkdir()

    unwritten = ["lock", "log"]  # A standby creates each of these once.

    def after_a_late_write(path, **options):
        if unwritten and os.fspath(path).endswith("state"):
            (workspace.state_dir / unwritten.pop()).touch()
        rmdir(path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", after_a_late_write)
        workspace.close()
    assert not unwritten and not list(tmp_path.iterdir())
