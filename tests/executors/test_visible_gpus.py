"""Which GPUs a job sees, with real CRIU and a fake driver that has device files."""

import os
import subprocess

import pytest

from decamp.executors.linux import processes
from support.bench import until
from support.bundles import install, make_bundle
from support.fake_driver import FakeDriver
from support.jobs import python
from support.programs import need_criu, program

OPENABLE = "for each in /dev/nvidia?*; do true 2>/dev/null <$each && printf ' %s' $each; done"
SAY = ("sh", "-c", f'echo "[$CUDA_VISIBLE_DEVICES]$({OPENABLE})"')

# Two processes compute from the start, and two more once there is a file named `go`.
STEPS = """
import ctypes, os, sys, time
index = next((index for index in (1, 2, 3) if not os.fork()), 0)
while index > 1 and not os.path.exists("go"):
    time.sleep(0.01)
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index % 2]
assert not ctypes.CDLL(sys.argv[1]).fakeAllocate(ctypes.c_uint64(1))
os.write(1, b"started\\n")
time.sleep(600)
"""

IN_A_CONTAINER = r"""
#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>
int main(void) {
    void *cuda = dlopen("libcuda.so.1", RTLD_NOW);
    ((int (*)(long))dlsym(cuda, "fakeAllocate"))(1);
    if (!fork()) pause();
    for (int step = 0, was = -1, opens;; step++, usleep(10000)) {
        int card = ((int (*)(void))dlsym(cuda, "fakeCompute"))();
        /* Only on a new card, since a save that finds the device open is refused. */
        if (card != was) was = card, opens = !close(open("/dev/nvidia3", O_RDWR));
        dprintf(1, "%d %d %d\n", step, card, opens);
    }
}
"""


@pytest.fixture
def driver(bench):
    need_criu()
    return FakeDriver(bench.folder / "driver", cards=4)


def start(bench, driver, name, cards=None, env=None):
    return bench.start(name, env=driver.env | (env or {}), wrapper=driver.wrapper(cards))


def test_a_job_and_its_hooks_get_integers_and_can_open_only_its_own_gpus(bench, driver):
    a = start(bench, driver, "a")
    spec = bench.spec("sh", "-c", f"{SAY[2]}; exec sleep 600", gpus=2, post_ready=SAY)
    member = bench.member(a, spec, driver.cards[1:3]).start()
    assert until(lambda: bench.lines()[1:]) and set(bench.lines()) == {
        "[0,1] /dev/nvidia1 /dev/nvidia2 /dev/nvidiactl"
    }
    member.move(a, gpus=driver.cards[::3])
    assert bench.lines()[2:] == ["[0,1] /dev/nvidia0 /dev/nvidia3 /dev/nvidiactl"]
    bench.member(a, bench.spec(*SAY), job="j2").start()
    assert until(lambda: bench.lines()[3:]) == ["[]"]


def test_a_process_that_starts_cuda_after_a_move_gets_the_present_gpus(bench, driver):
    """The first node has lost a GPU, which no longer matters to the second."""
    a, b = start(bench, driver, "a", driver.cards[:3]), start(bench, driver, "b")
    spec = bench.spec(*python(STEPS), driver.library, gpus=2)
    member = bench.member(a, spec, driver.cards[:2]).start()
    until(lambda: len(bench.lines()) == 2)
    image = member.save(final=True).image
    member = bench.member(b, spec, [driver.cards[3], driver.cards[1]]).start(image)
    (bench.folder / "go").touch()
    until(lambda: bench.lines() == ["started"] * 4, bench.lines)
    cards = [driver.card_of(pid) for pid in sorted(member.pids()[1:], key=processes.inner_pid)]
    assert cards == [driver.cards[1], driver.cards[3]] * 2
    assert member.save().image.origin.own_gpus_only


def test_the_manifest_decides_when_an_old_engine_drops_the_field(bench, driver):
    a = start(bench, driver, "a")
    member = bench.member(a, bench.spec(*driver.job(), gpus=1), driver.cards[:1]).start()
    bench.await_progress()
    image = member.save(final=True).image
    origin = image.origin.model_copy(update={"own_gpus_only": False})
    member = bench.member(a, member.spec, driver.cards[2:3])
    member.start(image.model_copy(update={"origin": origin}))
    bench.assert_counted()
    assert bench.lines()[-1].split()[1] == "2" and member.save().image.origin.own_gpus_only


def test_a_job_that_saw_every_gpu_goes_on_seeing_them_through_later_saves(bench, driver):
    as_released = bench.patched("isolation.visible_gpus", "it.restrict = lambda *_: None")
    old, new = start(bench, driver, "a", env=as_released), start(bench, driver, "b")
    member = bench.member(old, bench.spec(*driver.job(), gpus=1), driver.cards[:1]).start()
    for card in (2, 3):
        bench.await_progress()
        member = member.move(new, gpus=[driver.cards[card]])
        bench.assert_counted()
        assert bench.lines()[-1].split()[1] == str(card)
    assert not member.save().image.origin.own_gpus_only


@pytest.mark.parametrize(("own", "given"), [(None, "-opencl"), ("-gl", "-gl,-opencl")])
def test_hwloc_is_kept_from_opening_the_gpus(bench, driver, own, given):
    env = {"PATH": os.defpath} | ({"HWLOC_COMPONENTS": own} if own else {})
    spec = bench.spec("printenv", "HWLOC_COMPONENTS", gpus=1, env=env)
    bench.member(start(bench, driver, "a"), spec, driver.cards[:1]).start()
    assert until(bench.lines) == [given]


def test_without_a_sandbox_a_job_gets_the_nodes_own_numbers(bench, driver):
    no_sandbox = bench.patched("isolation.sandbox", "it.obstacle = lambda: 'no namespaces'")
    spec = bench.spec("sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER", gpus=2)
    bench.member(start(bench, driver, "a", env=no_sandbox), spec, driver.cards[:1:-1]).start()
    assert until(bench.lines) == ["3,2 PCI_BUS_ID"]


def test_a_container_with_a_worker_moves_and_loses_its_old_gpu(bench, driver):
    program("runc")
    bundle = make_bundle(bench.folder / "bundle")
    compiler = [program("gcc"), "-xc", "-", "-o", bench.folder / "compute", "-ldl"]
    subprocess.run(compiler, input=IN_A_CONTAINER, text=True, check=True)
    install(bundle / "rootfs", bench.folder / "compute")
    a = start(bench, driver, "a")
    spec = bench.spec("compute", bundle=str(bundle), gpus=1)
    member = bench.member(a, spec, driver.cards[:1]).start()
    bench.await_progress()
    member.move(a, gpus=driver.cards[1:2])
    bench.assert_counted()
    assert (bench.lines()[0], bench.lines()[-1].split()[1:]) == ("0 0 1", ["1", "0"])
