"""An urgent job takes the place of a small one."""

from support.chain import Chain
from support.programs import need_criu

URGENT = ("sh", "-c", "until [ -e done ]; do sleep 0.05; done")


def test_a_small_job_yields_to_an_urgent_one_and_returns_unbroken(fleet):
    need_criu()
    (fleet.folder / "rules.yaml").write_text("packs: [make-room]")
    fleet.start_engine("--rules=rules.yaml", wait=False)
    fleet.start_executor("a", "--cpus=2")
    small = Chain(fleet, "small").run("--cpus=2", "--priority=1")

    fleet.decamp("run", "--name=urgent", "--cpus=2", "--priority=100", "--", *URGENT)
    yielded = fleet.job("small")
    assert (yielded["state"], yielded["proof"], small.copies()) == ("waiting", "proven", [])

    (fleet.folder / "done").touch()
    fleet.decamp("wait", "urgent")
    fleet.wait_for_job("small", state="running", epoch=2)
    assert small.is_unbroken()
