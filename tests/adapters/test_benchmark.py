"""`benchmarks/frameworks.py` over gloo: real fleets, and jobs whose Python has no decamp."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.hosts import can_differ
from support.programs import missing, program

BENCHMARK = Path(__file__).parents[2] / "benchmarks/frameworks.py"


@pytest.mark.timeout(700)
@pytest.mark.parametrize(
    ("scenario", "releases"),
    [
        ("trainer", "oldest"),
        ("trainer-gang", "newest"),
        ("lightning", "newest"),
        ("lightning-gang", "oldest"),
        ("fsdp-gang", "newest"),
    ],
)
def test_a_script_survives_a_reclaim_an_upgrade_and_a_lost_node(
    scenario, releases, pythons, tmp_path
):
    program("nats-server")
    if not can_differ():
        missing("nodes that differ need root")
    python = pythons(releases).path
    assert subprocess.run([python, "-Pc", "import decamp"], capture_output=True).returncode
    options = ["--device=cpu", "--timeout=600", f"--out={tmp_path}", f"--python={python}"]
    code = subprocess.call([sys.executable, BENCHMARK, scenario, *options])
    assert code == 0, (tmp_path / f"{scenario}.txt").read_text()
