"""Jobs that do to their files what a test tells them, one Python statement at a time."""

import contextlib
import subprocess
import time

from decamp.events.reports import Phase
from support.bench import until
from support.owners import python_for_all
from support.programs import program
from support.records import await_record, segments

_OBEDIENT = """
import mmap, os, shutil, signal, sys, time, traceback
from pathlib import Path
orders, done = sys.argv[1], 0
while True:
    numbers = [number for number in map(int, os.listdir(orders)) if number > done]
    for done in sorted(numbers)[-1:]:
        try:
            exec(Path(orders, str(done)).read_text())
            print(done, "done", flush=True)
        except Exception:
            print(done, traceback.format_exc().replace("\\n", " | "), flush=True)
    time.sleep(0.005)
"""


class Obedient:
    def __init__(self, node, name="j1", **fields):
        self.bench = bench = node.bench
        self.name, self._number = name, 0
        self._orders = bench.folder / f"orders-{name}"
        self._orders.mkdir()
        self.log = bench.folder / f"{name}.log"
        command = (python_for_all(), "-BSc", _OBEDIENT, self._orders)
        self.spec = bench.spec(*command, **{"log": str(self.log)} | fields)
        self.member = bench.member(node, self.spec, job=name).start()

    def do(self, statement):
        """It must not raise. A restored job does not repeat those of the run that was lost."""
        self._number += 1
        (draft := self.bench.folder / f"order-{self.name}").write_text(statement)
        order = draft.rename(self._orders / str(self._number))
        answer = until(self._answer, statement)
        order.unlink()
        assert answer == "done", answer

    def save(self, **options):
        report = self.member.save(**options)
        assert report.image, report.failure
        return report.image

    def move(self, node):
        """Return what the restore remarked about files."""
        return self.restore(node, self.save(final=True))

    def prepare(self, node, image):
        self.member = self.bench.member(node, self.spec, job=self.name)
        return self.member.prepare(image)

    def restore(self, node, image):
        prepared = self.prepare(node, image)
        assert prepared.phase is Phase.PREPARED, prepared.failure
        assert self.member.activate().phase is Phase.RUNNING
        return "; ".join(it for it in prepared.remark.split("; ") if "CPU time" not in it)

    def crash(self):
        """Lose its node, once the store has heard of all that it did."""
        time.sleep(1)  # The shim's next look then follows renames and mappings too.
        last = f"/var/tmp/last-of-{self.member.id}"
        self.do(f"Path('{last}').touch()")
        await_record(self, last)
        until(lambda: not any(each.get("unrecorded") for each in segments(self)))
        self.member.node.crash()

    def _answer(self):
        lines = self.log.read_text().split("\n")[:-1]
        mine = (line.partition(" ") for line in lines)
        return next((said for number, _, said in mine if number == str(self._number)), None)


@contextlib.contextmanager
def network_folder(folder):
    """A FUSE mount stands in for NFS: it too has no file handles, and renames deleted files."""
    (exported := folder / "exported").mkdir()
    exported.chmod(0o1777)
    (point := folder / "network").mkdir()
    server = subprocess.Popen([program("bindfs"), "-f", exported, point])
    try:
        until(point.is_mount)
        yield point
    finally:
        subprocess.run(["umount", "--lazy", point], check=True)
        server.kill()
        server.wait()


def contents(folder):
    """Each file's text by its relative path, without what a restore has set aside."""
    paths = (each.relative_to(folder) for each in sorted(folder.rglob("*")) if each.is_file())
    return {str(it): (folder / it).read_text() for it in paths if ".decamp-" not in str(it)}


def set_aside(folder):
    return {
        str(path.relative_to(aside)): path.read_text()
        for aside in folder.glob(".decamp-replaced-*")
        for path in aside.rglob("*")
        if path.is_file()
    }
