"""Two members on two nodes, which exchange numbered messages over one TCP connection."""

import itertools
import json

import pytest

from support.core import rules
from support.fleet import wait_for
from support.jobs import python
from support.lan import SUBNET, lan_fleet

TALKER = """
import itertools, json, os, socket, time
from decamp.handshake import Handshake

rank, first = int(os.environ["DECAMP_RANK"]), (os.environ["DECAMP_PEERS"].split(",")[0], 7000)
if rank == 0:
    wire = socket.create_server(first).accept()[0]
while rank:
    try:
        wire = socket.create_connection(first)
        break
    except OSError:
        time.sleep(0.02)
heard, numbers = wire.makefile(), itertools.count()

def exchange(mine):
    wire.sendall(json.dumps([number := next(numbers), mine]).encode() + b"\\n")
    echo, theirs = json.loads(heard.readline())
    assert echo == number
    return theirs

handshake = Handshake(lambda mine: exchange(mine) and mine)
step, life, corked = 0, os.urandom(4).hex(), None
if handshake.restored:
    step, life = json.loads((handshake.restored / "state").read_text())
while True:
    assert exchange(step) == step
    os.write(1, f"rank {rank} {life} {step}\\n".encode())
    step += 1
    handshake.offer(lambda folder: (folder / "state").write_text(json.dumps([step, life])))
    if not os.path.exists("undumpable"):
        corked = None
    elif rank and not corked:  # CRIU refuses half of a datagram.
        corked = socket.socket(type=socket.SOCK_DGRAM)
        corked.setsockopt(socket.SOL_UDP, 1, 1)
        corked.sendto(b"x", ("127.0.0.1", 9))
        open("corked", "w").close()
    time.sleep(0.005)
"""
JOBS = {
    "criu": {"addresses": [f"{SUBNET}.100/24", f"{SUBNET}.101/24"]},
    "application": {"pre_stop": '[ "$DECAMP_RANK" = 0 ] || [ ! -e undumpable ]'},
}


class Talk:
    def __init__(self, log):
        self.log = log

    def said(self, rank):
        lines = self.log.read_text().split("\n")[:-1]
        return [line.split()[2:] for line in lines if line.startswith(f"rank {rank} ")]

    def rewinds(self):
        """Once both have gone on: for each rank, the steps at which it did not simply do so."""
        goals = [len(self.said(rank)) + 5 for rank in (0, 1)]
        wait_for(
            lambda: all(len(self.said(rank)) >= goal for rank, goal in enumerate(goals)),
            lambda: f"more talk after\n{self.log.read_text()[-2000:]}",
        )
        found = []
        for rank in (0, 1):
            lives, steps = zip(*self.said(rank), strict=True)
            assert len(set(lives)) == 1, "it has started from nothing"
            found.append([b for a, b in itertools.pairwise(map(int, steps)) if b != a + 1])
        return found


@pytest.mark.parametrize("method", JOBS)
def test_a_gang_moves_saves_and_recovers_as_one(tmp_path, method):
    with lan_fleet(tmp_path, "abc", rules()) as fleet:
        talk = Talk(tmp_path / "talk.log")
        job = {"name": "gang", "members": 2, "method": method, "command": python(TALKER)}
        (tmp_path / "job.yaml").write_text(json.dumps(job | JOBS[method]))
        fleet.decamp("run", "-f", "job.yaml", "--log", talk.log)
        assert talk.rewinds() == [[], []]

        for rank in (0, 1):
            leaving = fleet.job("gang")["nodes"][rank]
            fleet.decamp("node", "drain", leaving, "--wait")
            assert talk.rewinds() == [[], []]
            assert leaving not in fleet.job("gang")["nodes"]
            fleet.decamp("node", "uncordon", leaving)

        fleet.decamp("checkpoint", "gang")
        assert talk.rewinds() == [[], []]
        saved_by = len(talk.said(0))

        (tmp_path / "undumpable").touch()
        wait_for((tmp_path / "corked").exists)
        assert "rank 1" in fleet.decamp("move", "gang", code=1).text
        (tmp_path / "undumpable").unlink()
        assert talk.rewinds() == [[], []]

        lost = fleet.job("gang")["nodes"][1]
        fleet.kill(lost)
        fleet.stop_jobs(lost)
        fleet.decamp("node", "fence", lost)
        wait_for(
            lambda: (job := fleet.job("gang"))["state"] == "running" and lost not in job["nodes"]
        )
        (first,), (second,) = talk.rewinds()
        assert abs(first - second) <= 1  # One may have been stopped before it wrote its line.
        assert 0 < first <= saved_by
