"""A disk that holds up the writing of packs, for executors started with `env`."""

import contextlib

_SITE = """
import os, time
def fsync(descriptor, fsync=os.fsync):
    while os.path.exists({closed!r}) and "/packs/" in os.readlink(f"/proc/self/fd/{{descriptor}}"):
        open({waiting!r}, "w").close()
        time.sleep(0.01)
    fsync(descriptor)
os.fsync = fsync
"""


class SlowDisk:
    def __init__(self, folder):
        folder.mkdir()
        self._closed, self.waiting = folder / "closed", folder / "waiting"
        patch = _SITE.format(closed=str(self._closed), waiting=str(self.waiting))
        (folder / "sitecustomize.py").write_text(patch)
        self.env = {"PYTHONPATH": str(folder)}

    @contextlib.contextmanager
    def held(self):
        self._closed.touch()
        try:
            yield
        finally:
            self._closed.unlink()
