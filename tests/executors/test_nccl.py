"""Which NCCL jobs the driver may suspend. The fake driver records every call that would."""

import pytest

from decamp.events.model import JobSpec, Owner
from decamp.events.reports import Phase
from decamp.events.unsupported import warnings_for
from support.bench import until
from support.fake_driver import FakeDriver
from support.jobs import python
from support.nccl import RANKS
from support.programs import need_criu

DESTROY = ("sh", "-c", "touch destroy; until [ -e destroyed-0 -a -e destroyed-1 ]; do :; done")
DUMPABLE = {"profile": "dumpable"}


@pytest.fixture
def start(bench):
    need_criu()
    driver = FakeDriver(bench.folder / "driver")
    node = bench.start("a", env=driver.env, wrapper=driver.wrapper())

    def start(ranks, gpus, **fields):
        for each in ("ready-*", "destroy*", bench.log.name):
            for path in bench.folder.glob(each):
                path.unlink()
        spec = bench.spec(*python(RANKS), driver.library, *ranks.split(), gpus=gpus, **fields)
        member = bench.member(node, spec, driver.cards[:gpus]).start()
        until(lambda: len(list(bench.folder.glob("ready-*"))) == len(ranks.split()))
        return member

    start.driver = driver
    return start


def refusals(member):
    """What the next whole heartbeat says of a member."""
    beats, heard = member.bench.heartbeats, len(member.bench.heartbeats)
    (member_beat,) = until(lambda: beats[heard + 1 :])[0].members
    return member_beat.usage.refusals


def test_several_ranks_are_announced_and_left_untouched(bench, start):
    for ranks, gpus, fields, code in [
        ("0 1", 2, {}, "nccl_p2p"),
        ("0+1", 2, {}, "nccl_p2p"),
        ("0", 1, {"members": 2}, "nccl_p2p"),
        ("0", 1, {"env": {"WORLD_SIZE": "2"}}, "nccl_p2p"),
        ("0 1", 1, DUMPABLE, "nccl_shared_card"),
        ("0 1", 1, {"pre_stop": DESTROY}, "nccl_shared_card"),
        ("0 gloo 1", 2, DUMPABLE, "nccl_shared_card"),
    ]:
        member = start(ranks, gpus, **fields)
        (refusal,) = refusals(member)
        assert refusal.code == code and "(pid 2)" in refusal.message
        for final in (False, True):
            report = member.save(final=final)
            assert (report.phase, report.failure) == (Phase.RUNNING, refusal)
        bench.assert_counted()
        member.stop()
    assert start.driver.calls() == []


def test_a_hook_that_leaves_the_communicators_alive_does_not_expose_them(start):
    assert start("0 1", 2, pre_stop=("true",)).save().failure.code == "nccl_p2p"
    assert start.driver.calls() == []


def test_one_rank_gloo_ranks_and_ranks_that_opted_in_move(bench, start):
    for ranks, gpus, fields in [
        ("0+0", 1, {"env": {"WORLD_SIZE": "1"}}),
        ("gloo gloo", 1, {"env": {"WORLD_SIZE": "2"}}),
        ("0 1", 2, DUMPABLE),
        ("0 1", 2, {"pre_stop": DESTROY}),
    ]:
        member = start(ranks, gpus, **fields)
        assert refusals(member) == ()
        member = member.move(member.node)
        bench.assert_counted()
        member.stop()


def test_a_dumpable_job_is_kept_from_network_plugins_such_as_efa(bench):
    command = ("sh", "-c", "echo $NCCL_NET $NCCL_NET_PLUGIN")
    spec = bench.spec(*command, env={"NCCL_NET": "AWS Libfabric"}, **DUMPABLE)
    bench.member(bench.start("a"), spec).start()
    assert until(bench.lines) == ["Socket none"]


@pytest.mark.parametrize(
    ("command", "fields", "warning"),
    [
        ("torchrun --nproc-per-node 1 a.py", {"gpus": 1}, None),
        ("torchrun --nproc_per_node=2 a.py", {"gpus": 1, **DUMPABLE}, "share a GPU"),
        ("python a.py", {"gpus": 2}, "profile: dumpable"),
        ("python a.py", {"gpus": 1, "members": 2}, "profile: dumpable"),
        ("python a.py", {"gpus": 2, **DUMPABLE}, None),
        ("python a.py", {"gpus": 2, "method": "application"}, None),
    ],
)
def test_a_submission_is_told_how_its_ranks_could_be_saved(command, fields, warning):
    spec = JobSpec(name="job", command=command.split(), owner=Owner(uid=1, gid=1), **fields)
    assert [warning in each for each in warnings_for(spec)] == [True] * bool(warning)


_SAVES_ITSELF = """
import ctypes, os, signal, socket, sys, time
signal.signal(signal.SIGUSR1, lambda *_: open(os.environ["DECAMP_SAVED"], "w").close())
rank = int(not os.fork())
ctypes.CDLL(sys.argv[1]).fakeAllocate(ctypes.c_uint64(1))
print(rank, flush=True)
while not os.path.exists("connect"):
    time.sleep(0.01)
communicator = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
communicator.bind(f"\\0/tmp/nccl-socket-{rank}-{os.urandom(8).hex()}")
print(rank, flush=True)
while True:
    signal.pause()
"""


def test_ranks_that_connect_after_a_move_are_not_suspended_when_they_save_themselves(bench, start):
    driver = start.driver
    spec = bench.spec(*python(_SAVES_ITSELF), driver.library, gpus=1, signal="USR1")
    member = bench.member(bench.nodes["a"], spec, driver.cards[:1]).start()
    until(lambda: len(bench.lines()) == 2)
    member = member.move(member.node)
    (bench.folder / "connect").touch()
    until(lambda: len(bench.lines()) == 4)
    calls = driver.calls()
    assert member.save("application").image
    assert driver.calls() == calls
