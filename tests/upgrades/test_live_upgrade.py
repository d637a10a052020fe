"""The last release's own engine, executors and shims run jobs, and today's take them over."""

import signal
import subprocess
from pathlib import Path

from support.chain import Chain
from support.fleet import Fleet, wait_for
from support.programs import need_criu

RELEASE = Path(__file__).with_name("fixtures") / "releases/3837a70.tar.xz"


def test_a_fleet_that_is_upgraded_in_mid_move_loses_no_step(tmp_path):
    need_criu()
    (release := tmp_path / "release").mkdir()
    subprocess.run(["tar", "-C", release, "-xf", RELEASE], check=True)
    old = {"PYTHONPATH": str(release)}
    with Fleet(tmp_path) as fleet:
        fleet.start_engine(env=old)
        for node in "ab":
            fleet.start_executor(node, env=old)
        running, suspended, moving = (
            Chain(fleet, name).run("--node", "a") for name in ("running", "suspended", "moving")
        )
        fleet.decamp("suspend", "suspended")

        # The target's executor is frozen, so the move stops between the save and the restore.
        fleet.processes["b"].send_signal(signal.SIGSTOP)
        fleet.spawn("move", "move", "moving", "--to", "b")
        fleet.wait_for_job("moving", state="restoring")
        manifests = [path.read_text() for path in fleet.store.glob("jobs/*/*/manifest-0.json")]
        assert manifests and all(text.startswith('{"v":2,') for text in manifests)

        fleet.start_engine()
        for node in "ab":
            fleet.start_executor(node)
        wait_for(lambda: fleet.job("moving")["state"] == "running", "the move to end")
        fleet.decamp("resume", "suspended", "--to", "b")
        assert fleet.job("running")["epoch"] == 1
        fleet.decamp("move", "running", "--to", "b")
        fleet.decamp("move", "running", "--to", "a")
        assert all(chain.is_unbroken() for chain in (running, suspended, moving))
