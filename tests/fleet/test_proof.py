"""A new job is proven, and a move is checked, with real NATS and CRIU."""

import os

from support.chain import Chain
from support.fleet import Fleet
from support.programs import need_criu, program

CRIU_THAT_CANNOT_RESTORE = """#!/bin/sh
if [ "$1" = swrk ] && [ -e "{folder}/broken" ]; then echo "Error: out of order" >&2; exit 1; fi
exec "{criu}" "$@"
"""


def test_a_job_is_proven_unasked_and_is_not_moved_to_a_node_that_cannot_restore_it(tmp_path):
    need_criu()
    criu = tmp_path / "data/decamp/tools/bin/criu"
    criu.parent.mkdir(parents=True)
    criu.write_text(CRIU_THAT_CANNOT_RESTORE.format(criu=program("criu"), folder=tmp_path))
    criu.chmod(0o755)
    with Fleet(tmp_path, XDG_DATA_HOME=os.fspath(tmp_path / "data")) as fleet:
        fleet.start("a", "b")
        chain = Chain(fleet).run("--node", "a")
        assert fleet.job("chain")["proof"] == "unproven"
        fleet.wait_for_job("chain", proof="proven")
        assert "restored on b" in fleet.decamp("status", "chain").out

        (tmp_path / "broken").touch()
        assert "stays on a" in fleet.decamp("move", "chain", code=1).text
        job = fleet.job("chain")
        assert (job["node"], job["epoch"], job["proof"]) == ("a", 1, "unsavable")
        assert "did not restore on b" in fleet.decamp("checkpoints", "list").out

        (tmp_path / "broken").unlink()
        fleet.decamp("node", "drain", "a", "--wait")
        job = fleet.job("chain")
        assert (job["node"], job["proof"]) == ("b", "proven") and chain.is_unbroken()
