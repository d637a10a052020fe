"""A job whose log proves its own continuity.

Each line holds a hash of the line before, seeded at random in memory. A start from nothing breaks
the chain, a rewind repeats a step, and a second live copy writes every step twice. A line
ends with the time of day, which all hosts share.
"""

import contextlib
import hashlib
import itertools
import sys
from pathlib import Path

from support.fleet import wait_for

_SOURCE = """
import hashlib, itertools, os, time
ballast = os.urandom(int(os.environ.get("BALLAST", 0)))
link = os.urandom(8).hex()
for step in itertools.count():
    os.write(1, f"{step} {link} {time.time():.3f}\\n".encode())
    link = hashlib.sha256(link.encode()).hexdigest()[:16]
    if os.path.exists("finish"):
        raise SystemExit(7)
    time.sleep(0.01)
"""


class Chain:
    def __init__(self, fleet, name="chain"):
        self.fleet = fleet
        self.name = name
        self.log = fleet.folder / f"{name}.log"

    def run(self, *flags, ballast=0):
        """`ballast` is how many bytes of noise it holds, to make its saves last."""
        command = (sys.executable, "-Sc", _SOURCE)
        arguments = ("run", "--name", self.name, "--log", self.log, *flags, "--", *command)
        self.fleet.decamp(*arguments, env={"BALLAST": str(ballast)})
        self.progresses()
        return self

    def lines(self):
        return [(int(step), link) for step, link, _ in self._fields()]

    def times(self):
        """When each line was written."""
        return [float(time) for _, _, time in self._fields()]

    def progresses(self):
        before = len(self.lines())
        wait_for(lambda: len(self.lines()) >= before + 5, f"{self.name} to make progress")

    def copies(self):
        """The pids of its processes on this machine, frozen ones included."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                ours = _SOURCE.encode() in (process / "cmdline").read_bytes()
                if ours and (process / "fd/1").samefile(self.log):
                    found.append(int(process.name))
        return found

    def is_unbroken(self):
        """It still runs, and no step was lost or repeated."""
        self.progresses()
        assert self.rewinds() == 0
        return True

    def rewinds(self):
        """How often it went back to a step that it had done. Any other break fails the test."""
        return len(self.breaks())

    def breaks(self):
        """The index of each line whose step is not the next. All must be of the one chain."""
        lines = self.lines()
        links, found = dict(lines[:1]), []
        for at, ((before, link), (step, next_link)) in enumerate(itertools.pairwise(lines), 1):
            links[before + 1] = hashlib.sha256(link.encode()).hexdigest()[:16]
            assert links.get(step) == next_link, f"step {step} does not follow from those before"
            if step != before + 1:
                found.append(at)
        assert lines[0][0] == 0
        return found

    def _fields(self):
        """A line that is still being written is left out."""
        return map(str.split, self.log.read_text().split("\n")[:-1])
