"""What a follower prints of a log that changes under it, and without the engine's help."""

from types import SimpleNamespace

import pytest

from decamp import logs
from decamp.events.bus import BusError
from decamp.events.logs import PIECE, LogPiece, LogRoute
from decamp.events.model import JobState

pytestmark = pytest.mark.anyio


def lines(first, last, word=b"step"):
    return b"".join(b"%b %d %b\n" % (word, step, b"\xff" * 990) for step in range(first, last))


class Node:
    """Stands in for the client. The log is the next of its versions at each look at the job."""

    def __init__(self, versions, path):
        self._versions, self._path = list(versions), path
        self.sent = 0

    async def job(self, _=None):
        self.log = self._versions.pop(0)
        state = JobState.RUNNING if self._versions else JobState.SUCCEEDED
        return SimpleNamespace(name="train", uid="u", epoch=1, state=state, log=self._path)

    async def log_piece(self, uid, rank, offset, source):
        if self.log is None:
            raise BusError
        self.sent += len(data := self.log[offset : offset + PIECE])
        return LogRoute(), LogPiece(data=data, size=len(self.log))


@pytest.fixture
def follow(monkeypatch, tmp_path):
    monkeypatch.setattr(logs, "_POLL", 0)

    async def printed(*versions, tail=None):
        node, warnings = Node(versions, tmp_path / "log"), []
        pieces = logs.read_log(node, await node.job(), follow=True, tail=tail, warn=warnings.append)
        return b"".join([piece async for piece in pieces]), warnings

    return printed


@pytest.mark.parametrize("before", [3, 3000, 12000])
async def test_a_recovery_that_prints_the_same_again_repeats_nothing(follow, before):
    versions = (lines(0, before + more) for more in (20, 0, 10, 40))
    assert await follow(*versions) == (lines(0, before + 40), [])


@pytest.mark.parametrize("before", [0, 3000, 12000])
@pytest.mark.parametrize("again", [5, 50])
async def test_a_recovery_that_prints_something_else_loses_nothing(follow, before, again):
    lost, anew = lines(0, before + 20), lines(before, before + again, b"stop")
    anew = anew.replace(b"\xff\n", b"!\n")
    printed, [warning] = await follow(lost, lines(0, before) + anew)
    assert printed == lost + anew and "no longer holds" in warning


@pytest.mark.parametrize("before", [1, 12000])
async def test_a_rotated_log_is_printed_from_its_start(follow, before):
    printed, [_] = await follow(lines(0, before), b"", b"next\n", b"next\nlast")
    assert printed == lines(0, before) + b"next\nlast"


@pytest.mark.parametrize("local", [lines(0, 2), lines(0, 7), lines(0, 9, b"else")])
async def test_a_local_file_can_only_add_to_what_a_node_has_sent(follow, tmp_path, local):
    (tmp_path / "log").write_bytes(local)
    printed, [warning] = await follow(lines(0, 5), None, None, lines(0, 9))
    assert printed == lines(0, 9) and "may be incomplete" in warning


async def test_an_outage_is_waited_out_unless_it_hides_the_logs_start_or_end(follow):
    printed, [warning] = await follow(b"one", None, None, b"one two")
    assert printed == b"one two" and "Still trying" in warning
    for versions in [(None, b"one"), (b"one", None)]:
        with pytest.raises(logs.Unavailable, match="the engine is away"):
            await follow(*versions)


@pytest.mark.parametrize("tail", [0, 1, 2, 1500, 10**20])
@pytest.mark.parametrize(
    "log",
    [b"", b"\n", b"a\n\nb", b"a\n" + b"b" * PIECE + b"\n", lines(0, 3000)],
    ids=["empty", "blank", "unfinished", "long line", "several pieces"],
)
async def test_a_tail_is_the_last_lines_and_what_follows(follow, log, tail):
    last = b"".join(log.splitlines(keepends=True)[-tail:]) if tail else b""
    assert await follow(log, log + b"more\n", tail=tail) == (last + b"more\n", [])


async def test_a_tail_fetches_only_the_end_of_a_large_log():
    node = Node([lines(0, 12000)], "/log")
    pieces = logs.read_log(node, await node.job(), follow=False, tail=2, warn=pytest.fail)
    assert b"".join([piece async for piece in pieces]) == lines(11998, 12000)
    assert node.sent < 2 * PIECE


async def test_a_tail_that_is_cut_off_begins_again_without_the_whole_of_a_large_log(follow):
    printed, [_] = await follow(lines(0, 4000), lines(0, 3000), lines(0, 3001), tail=1)
    assert printed == lines(3999, 4000) + lines(2999, 3001)
    printed, [_] = await follow(lines(0, 4000), b"one\ntwo\n", tail=1)
    assert printed == lines(3999, 4000) + b"one\ntwo\n"
