"""A move to a node whose root has fewer capabilities, as a container's often has."""

from decamp.executors.linux import processes
from support.jobs import python
from support.programs import need_criu

_TWO_THREADS = """
import itertools, threading, time
threading.Thread(target=threading.Event().wait, daemon=True).start()
for step in itertools.count():
    print(step)
    time.sleep(0.01)
"""
_LACKING = {"lease": 28, "block_suspend": 36}


def test_a_root_job_comes_back_with_the_capabilities_that_its_new_node_has(bench):
    need_criu()
    a = bench.start("a")
    b = bench.start("b", wrapper=["setpriv", "--bounding-set=-" + ",-".join(_LACKING)])
    member = bench.member(a, bench.spec(*python(_TWO_THREADS))).start()
    bench.await_progress()
    had = int(processes.status(member.pids()[1])["CapEff"], 16)
    member = member.move(b)
    bench.await_progress()
    bench.assert_counted()
    has = int(processes.status(member.pids()[1])["CapEff"], 16)
    assert had ^ has == sum(1 << number for number in _LACKING.values())
