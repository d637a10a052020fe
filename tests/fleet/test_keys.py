"""Encrypted, shared checkpoints in a real fleet."""

import shutil

from support.chain import Chain
from support.programs import need_criu


def test_a_wrong_key_loses_nothing_and_a_swapped_chunk_is_named(fleet, tmp_path):
    need_criu()
    fleet.start_engine(wait=False)
    for node in "ab":
        (tmp_path / f"{node}.key").touch(0o600)
        (tmp_path / f"{node}.key").write_text(node * 64)
        fleet.start_executor(node, "--key-file", f"{node}.key", wait=node == "b")
    fleet.wait_for_node("a", state="ready")
    chain = Chain(fleet).run("--node", "a", ballast=64 * 1024**2)
    fleet.decamp("checkpoint", "chain")
    fleet.decamp("suspend", "chain")
    first, second = (each["figures"] for each in fleet.story("chain") if each["event"] == "saved")
    assert second["stored"] < first["stored"] / 5

    fleet.spawn("resume", "resume", "chain", "--to", "b")
    fleet.wait_for_output("engine", "the image is encrypted with key")
    assert "b.key holds only" in fleet.output("engine")
    listed = fleet.decamp("checkpoints", "list", "--json").json()["checkpoints"]
    assert [each["fault"] for each in listed] == [None, None]
    shutil.copy(tmp_path / "a.key", tmp_path / "b.key")
    fleet.wait_for_job("chain", state="running")
    assert chain.is_unbroken()

    *_, one, other = sorted(fleet.store.glob("jobs/*/packs/*/*"), key=lambda it: it.stat().st_size)
    shutil.copy(other, one)
    ran = fleet.decamp("checkpoints", "verify", "chain", code=1)
    assert f"{one} is damaged: it was altered, or swapped for another chunk" in ran.text
