"""The workloads of everyday.py: how each is started, and how the files that it writes are read."""

import csv
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

Rows = list[tuple[int, str]]
"""Steps, counted from 0, with their losses."""

_PRINT_EVENTS = """
import sys
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
for event in LegacyEventFileLoader(sys.argv[1]).Load():
    for value in event.summary.value:
        if value.tag == "train/loss":
            print("step", event.step - 1, value.simple_value)
"""


def rows_in(text: str) -> Rows:
    lines = (line.split() for line in text.split("\n")[:-1] if line.startswith("step "))
    return [(int(step), loss) for _, step, loss in lines]


def _read_log(file: Path, _python: str) -> Rows:
    text = file.read_text()
    assert "\0" not in text, f"{file.name} has a hole in it"
    return rows_in(text)


def _read_csv(file: Path, _python: str) -> Rows:
    return [(int(row["step"]), row["loss"]) for row in csv.DictReader(file.read_text().split())]


def _read_events(file: Path, python: str) -> Rows:
    reading = [python, "-c", _PRINT_EVENTS, file]
    return rows_in(subprocess.check_output(reading, text=True, stderr=subprocess.DEVNULL))


@dataclass(frozen=True)
class Workload:
    script: str
    """For the shell, in which $0 is the Python."""
    files: Mapping[str, Callable[[Path, str], Rows]]
    """A reader for each pattern of file names."""
    env: Mapping[str, str] = field(default_factory=dict)
    movable: bool = True

    def command(self, python: str) -> list[str]:
        return ["bash", "-o", "pipefail", "-c", self.script, python]

    def read(self, pattern: str, files: list[Path], python: str) -> Rows:
        return [row for file in sorted(files) for row in self.files[pattern](file, python)]


_TORCHRUN = '"$0" -m torch.distributed.run --standalone --nproc-per-node={} with_torchrun.py'

WORKLOADS = {
    "workers": Workload(
        '"$0" with_workers.py 2> train.log', {"train.log": _read_log, "metrics.csv": _read_csv}
    ),
    "trainer": Workload('"$0" with_trainer.py', {"output/**/events.out.*": _read_events}),
    "lightning": Workload('"$0" with_lightning.py', {"lightning_logs/*/metrics.csv": _read_csv}),
    "compile": Workload(
        '"$0" with_compile.py',
        {"train.log": _read_log},
        # By default it has a worker for each core, and tries out each of the CPU's vector units.
        {"TORCHINDUCTOR_COMPILE_THREADS": "4", "TORCHINDUCTOR_VEC_ISA_OK": "1"},
    ),
    "torchrun": Workload(f"{_TORCHRUN.format(1)} | tee train.log", {"train.log": _read_log}),
    "jax": Workload(
        '"$0" with_jax.py',
        {"/tmp/train.log": _read_log},
        # By default JAX takes 75% of the GPU, and chooses kernels by their timings.
        {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.01", "XLA_FLAGS": "--xla_gpu_autotune_level=0"},
    ),
    "two-ranks": Workload(_TORCHRUN.format(2), {}, movable=False),
}
