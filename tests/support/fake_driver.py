"""A fake NVIDIA driver, found by an unchanged executor through the library search path.

driver = FakeDriver(tmp_path / "driver")
... start executors with `driver.env` in their environment ...
... run `driver.job()` with one GPU: it logs "STEP CARD" lines, and stalls while locked ...
driver.fail("Lock", NOT_READY)

An executor that is started through `driver.wrapper()` also has the cards' device files.
"""

import subprocess
import sys
from pathlib import Path

from support.programs import program

OUT_OF_MEMORY = 2
OS_CALL_FAILED = 304
NOT_READY = 600
CARD_MEMORY = 2**50
CUDA_CALLS = Path(__file__).with_name("cuda_calls.py").read_text()
"""To begin a job's program with."""

_JOB = """
import ctypes, itertools, os, sys, time
cuda = ctypes.CDLL(sys.argv[1])
rank = next((rank for rank in range(1, int(sys.argv[3])) if not os.fork()), 0)
cards = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
os.environ["CUDA_VISIBLE_DEVICES"] = cards[rank % len(cards)]
cuda.fakeAllocate(ctypes.c_uint64(int(sys.argv[2])))
for step in itertools.count():
    card = cuda.fakeCompute()
    if rank == 0:
        os.write(1, b"%d %d\\n" % (step, card))
    time.sleep(0.01)
"""

# The devices are /dev/zero under other names, in a /dev that only the executor and its jobs see.
_WITH_DEVICES = """
mkdir -p "$0"; mount -t tmpfs dev "$0"; cp -ax /dev/. "$0"; rm -rf "$0"/nvidia*
for each in pts shm; do mount --bind /dev/$each "$0/$each"; done
for each in ctl $1; do mknod -m 666 "$0/nvidia$each" c 1 5; done
mount --move "$0" /dev; shift; exec "$@"
"""


class FakeDriver:
    def __init__(self, folder, cards=2, seen_at=None):
        """`seen_at` is where the library's users have the folder, if that is somewhere else."""
        folder.mkdir(parents=True)
        self.folder = folder
        self.library = folder / "libcuda.so.1"
        self.env = {"LD_LIBRARY_PATH": str(folder)}
        self.cards = [f"GPU-00000000-0000-0000-0000-{index:012d}" for index in range(cards)]
        options = [
            "-shared",
            "-fPIC",
            "-pthread",
            f'-DFOLDER="{seen_at or folder}"',
            f"-DCARDS={cards}",
        ]
        options += ["-Wl,-soname,libcuda.so.1,-Bsymbolic"]
        source = Path(__file__).with_suffix(".c")
        subprocess.run([program("gcc"), *options, "-o", self.library, source], check=True)
        (folder / "libnvidia-ml.so.1").symlink_to(self.library)

    def job(self, gpu_bytes=2**20, processes=1):
        """The command of a job that claims this much GPU memory in each of its processes.

        They take the job's GPUs in turn.
        """
        return (sys.executable, "-Sc", _JOB, *map(str, (self.library, gpu_bytes, processes)))

    def wrapper(self, cards=None):
        """The words that give the command after them the devices of these GPUs, or of all."""
        minors = (len(self.cards) - 1 - self.cards.index(card) for card in cards or self.cards)
        script = (_WITH_DEVICES, str(self.folder / "dev"), " ".join(map(str, minors)))
        return ("unshare", "--mount", "sh", "-ec", *script)

    def fail(self, call, code, *, kills=False, after=0):
        """Make a call of this name fail, `after` so many more, and perhaps kill its target."""
        (self.folder / f"fail-{call}").write_text(f"{code} {int(kills)} {after}")

    def set_free(self, free_bytes):
        (self.folder / "free").write_text(str(free_bytes))

    def stage_in_host_memory(self):
        """Have a suspended job really hold as much host memory as it claims on its GPU."""
        (self.folder / "stages").touch()

    def grow_before_lock(self, size):
        """Have a job claim this much more at the last moment before each lock."""
        (self.folder / "growth").write_text(str(size))

    def hide_processes(self):
        """Have NVML list no job, as where the node itself is in a PID namespace."""
        (self.folder / "unlisted").touch()

    def set_cards(self, count):
        """Make the others fall off the bus."""
        (self.folder / "cards").write_text(str(count))

    def serve_through_mps(self, pid):
        (self.folder / "mps").write_text(str(pid))

    def card_of(self, pid):
        with Path(f"/proc/{pid}/mem").open("rb", buffering=0) as memory:
            memory.seek(0x7A0000000 + 20)
            return self.cards[int.from_bytes(memory.read(4), sys.byteorder)]

    def calls(self):
        """The names of the calls that have succeeded so far."""
        log = self.folder / "calls"
        lines = log.read_text().splitlines() if log.exists() else []
        return [call for call, code in map(str.split, lines) if code == "0"]
