"""A wrapper's temporary files."""

import contextlib
import os
import tempfile

from decamp.allocation.workspace import Workspace


def test_a_shim_that_starts_late_leaves_no_folder_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    workspace, rmdir = Workspace(f"test-{os.getpid()}", ()), os.rmdir
    workspace.state_dir.mkdir()

    def after_a_late_write(*args, **options):
        with contextlib.suppress(FileNotFoundError):
            (workspace.state_dir / "lock").touch()
        rmdir(*args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", after_a_late_write)
        workspace.close()
    assert not list(tmp_path.iterdir())
