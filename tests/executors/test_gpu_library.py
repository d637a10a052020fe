"""The library alone, built with sanitizers, in programs that use the fake driver."""

import contextlib
import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from decamp.executors.cuda import library
from decamp.executors.cuda.library import Block, Library
from decamp.executors.isolation import gpu_library
from decamp.executors.protocol.failures import Failed
from support.fake_driver import CUDA_CALLS, OS_CALL_FAILED, FakeDriver
from support.programs import missing, program

MIB = 2**20
SOURCES = sorted(Path(library.__file__).with_name("preload").glob("*.c"))
SANITIZERS = {"asan": "address,undefined", "tsan": "thread"}
# The fake driver keeps a page where AddressSanitizer has a gap, as the real driver does.
OPTIONS = {
    "ASAN_OPTIONS": "detect_leaks=0:protect_shadow_gap=0",
    "TSAN_OPTIONS": "halt_on_error=1:die_after_fork=0:atexit_sleep_ms=0",
    "CUDA_VISIBLE_DEVICES": "0",
}

# It runs each line that it is sent, and answers with what that evaluates to.
PROGRAM = f"""
{CUDA_CALLS}
import os, signal, sys, threading, time
start()
for line in sys.stdin:
    try:
        print(repr(eval(line)), flush=True)
    except CudaError as error:
        print(repr(f"error {{error}}"), flush=True)
"""


class Program:
    def __init__(self, env, more=""):
        source = PROGRAM.replace("start()\nfor line", f"start()\n{more}\nfor line")
        # ThreadSanitizer cannot cope with all the address randomisation of newer kernels.
        command = ["setarch", "-R", "env", *map("=".join, env.items()), sys.executable, "-Sc"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([*command, source], text=True, **pipes)

    def __call__(self, expression):
        print(expression, file=self.process.stdin, flush=True)
        return eval(self.process.stdout.readline() or pytest.fail("the program has crashed"))

    @property
    def library(self):
        return Library.find(self.process.pid)

    @property
    def tracked(self):
        return self.library.tracked_bytes // MIB if self.library else 0

    def detach(self):
        assert self.library.rest(30)
        self.library.detach(blocks := [])
        return blocks

    def attach(self, blocks):
        self.library.resume(blocks)
        for block in blocks:
            block.close()

    def close(self):
        self.process.communicate()
        assert self.process.returncode == 0


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if platform.machine() != "x86_64":
        missing("the library is only for x86-64")
    return FakeDriver(tmp_path_factory.mktemp("library") / "driver")


@pytest.fixture(scope="module", params=SANITIZERS)
def preload(request, driver):
    gcc, built = program("gcc"), driver.folder / f"libdecamp-{request.param}.so"
    checks = [f"-fsanitize={SANITIZERS[request.param]}", "-fno-sanitize-recover=all", "-g"]
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-Wall", "-Wextra", "-Werror"]
    subprocess.run([gcc, *checks, *flags, "-Wl,-Bsymbolic", "-o", built, *SOURCES], check=True)
    runtime = subprocess.check_output([gcc, f"-print-file-name=lib{request.param}.so"], text=True)
    return f"{runtime.strip()} {built}"


@pytest.fixture
def run(driver, preload):
    with contextlib.ExitStack() as stack:

        def run(more="", **env):
            env = driver.env | OPTIONS | {"LD_PRELOAD": preload} | env
            return stack.enter_context(contextlib.closing(Program(env, more)))

        yield run


def test_large_allocations_are_tracked_until_they_are_freed_or_their_context_ends(run):
    job = run()
    small = job("allocate(7 * MIB)")
    assert job.library is None
    first = job("allocate(8 * MIB + 1)")
    job("driver.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), 8 * MIB)")  # Found by dlsym.
    assert job.tracked == 10 + 8
    assert job(f"call('cuMemFree', {first + 8})") == "error 1"
    assert job(f"call('cuMemFree', {first}), call('cuMemFree', {small})") == (None, None)
    job("call('cuMemFreeAsync', allocate(8 * MIB), 0)")
    assert job.tracked == 8
    job("call('cuDevicePrimaryCtxReset', 0)")
    assert job.tracked == 0


def test_what_cannot_be_a_block_gets_the_drivers_own_answer(run, driver):
    job = run()
    assert job("allocate(2**60)") == "error 2"
    for call in ("Create", "Reserve", "Map", "SetAccess"):
        driver.fail(call, OS_CALL_FAILED)
        assert job("write(at := allocate(8 * MIB), b'kept'), read(at, 4)")[1] == b"kept"
        assert job.tracked == 0
    job("call('cuCtxSetCurrent', 0)")
    assert job("allocate(8 * MIB)") == "error 201"

    with_several_gpus = run(CUDA_VISIBLE_DEVICES="0,1")
    with_several_gpus("allocate(8 * MIB), map_segment(8 * MIB)")
    assert with_several_gpus.library is None


def test_a_jobs_own_handles_and_mappings_outlast_a_move(run):
    job = run()
    at, (first, second) = job("map_segment(8 * MIB, 10 * MIB)")
    job(f"write({at + 8 * MIB - 2}, b'both'), call('cuMemRelease', {first})")
    for _ in range(2):
        job.attach(job.detach())
    assert (job.tracked, job.library.imported_bytes) == (18, 18 * MIB)
    assert job(f"read({at + 8 * MIB - 2}, 4)") == b"both"
    assert job(f"get('cuMemRetainAllocationHandle', {at + 9 * MIB})") == second
    asking = f"call('cuMemGetAllocationPropertiesFromHandle', it := bytes(32), {second}), it"
    assert job(asking)[1] == job("PLAIN")
    job(f"call('cuMemUnmap', {at}, 18 * MIB), call('cuMemRelease', {second})")
    assert job.tracked == 10
    job(f"call('cuMemRelease', {second})")
    assert (job.tracked, job.library.imported_bytes) == (0, 0)


def test_blocks_that_cannot_be_handed_over_are_left_to_the_driver(run):
    exporting, limited = run(), run("import resource")
    _, (shared, _) = exporting("map_segment(8 * MIB, 10 * MIB)")
    exporting(f"get('cuMemExportToShareableHandle', {shared}, 1, 0)")
    limited("allocate(8 * MIB), resource.setrlimit(resource.RLIMIT_NOFILE, (1025, 1025))")
    for job in (exporting, limited):
        assert job.detach() == []
        job.attach([])


def test_cuda_ipc_works_as_with_the_drivers_own_memory_also_after_a_move(run):
    owner, other = run(), run()
    at = owner("allocate(8 * MIB)")
    owner.attach(owner.detach())
    handle = owner(f"share({at})")
    opened, again = other(f"open_shared({handle!r}), open_shared({handle!r})")
    other(f"call('cuIpcCloseMemHandle', {again}), write({opened}, b'shared')")
    assert opened == again and owner(f"read({at}, 6)") == b"shared"
    assert owner(f"open_shared({handle!r})") == "error 201"
    assert owner(f"get('cuMemRetainAllocationHandle', {at})") == "error 1"
    with pytest.raises(Failed, match="shares it between processes"):
        owner.detach()
    owner.attach([])
    assert other(f"call('cuIpcCloseMemHandle', {opened})") is None
    owner.attach(blocks := owner.detach())
    assert len(blocks) == 1
    owner(f"call('cuMemFree', {at})")
    assert other(f"open_shared({handle!r})") == "error 400"


def test_a_job_stays_at_rest_until_it_has_every_block(run, driver):
    job = run()
    at, _ = job("allocate(8 * MIB), allocate(10 * MIB)")
    job(f"write({at}, b'kept')")
    blocks = job.detach()
    with pytest.raises(Failed, match="could not return to"):
        job.library.resume(blocks[:1])
    with pytest.raises(Failed, match="could not map"):
        job.library.resume([Block(blocks[1].id, blocks[1].size + 1, blocks[1].descriptor)])
    job.attach(blocks)
    for call in ("Import", "Map", "SetAccess"):
        blocks = job.detach()
        driver.fail(call, OS_CALL_FAILED)
        job.attach(blocks)
    assert job(f"read({at}, 4)") == b"kept"


def test_code_that_is_linked_to_the_driver_waits_while_the_job_is_at_rest(run):
    job = run("linked, into = ctypes.CDLL(None), ctypes.create_string_buffer(4)")
    at = job("allocate(8 * MIB)")
    job(f"write({at}, b'kept')")
    blocks = job.detach()
    copy = f"threading.Thread(target=linked.cuMemcpyDtoH_v2, args=(into, ctypes.c_uint64({at}), 4))"
    assert job(f"(it := {copy}).start(), it.join(0.1), it.is_alive()")[2]
    job.attach(blocks)
    assert job("it.join(), into.raw")[1] == b"kept"


BUSY = """
def work(number):
    start()
    while not done:
        write(at := allocate(8 * MIB), data := os.urandom(64))
        turns.append(read(at, 64) == data)
        call("cuMemFree", at)
done, turns = [], []
threads = [threading.Thread(target=work, args=(number,)) for number in range(3)]
for thread in threads:
    thread.start()
def await_turns():
    goal = len(turns) + 3
    while len(turns) < goal:
        time.sleep(0.001)
"""


def test_threads_that_allocate_copy_and_free_all_along_come_to_rest(run):
    job = run(BUSY)
    for _ in range(20):
        job("await_turns()")
        job.attach(job.detach())
    assert job("done.append(1), [each.join() for each in threads], all(turns)")[2]
    assert job.tracked == 0


FORKING = """
def held_by_child():
    if not (child := os.fork()):
        links = (os.path.realpath(f"/proc/self/fd/{it}") for it in os.listdir("/proc/self/fd"))
        os._exit(sum("fake-gpu" in it or "socket" in it for it in links))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
"""


def test_a_child_gets_nothing_of_the_librarys_and_its_thread_takes_no_signal(run):
    job = run(FORKING)
    without = job("held_by_child()")
    job("allocate(8 * MIB)")
    job.attach(job.detach())
    assert job("held_by_child()") == without + 1  # The fake driver's own handle.
    job("signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]) and None")
    assert job("os.kill(os.getpid(), 15), int(signal.sigwait([signal.SIGTERM]))")[1] == 15


WRAPPER = """
#define _GNU_SOURCE
#include <dlfcn.h>
int getpagesize(void) { return 1 + ((int (*)(void))dlsym(RTLD_NEXT, "getpagesize"))(); }
"""


def test_the_built_library_leaves_other_lookups_and_programs_without_cuda_alone(tmp_path, driver):
    (tmp_path / "wrapper.c").write_text(WRAPPER)
    build = [program("gcc"), "-shared", "-fPIC", "-o", "wrapper.so", "wrapper.c"]
    subprocess.run(build, cwd=tmp_path, check=True)
    script = "import ctypes; libc = ctypes.CDLL(None); print(libc.getpagesize()); libc.cuMissing"
    env = os.environ | {"LD_PRELOAD": f"{gpu_library.FILE} {tmp_path}/wrapper.so"}
    done = subprocess.run([sys.executable, "-Sc", script], env=env, capture_output=True, text=True)
    assert done.stdout == "4097\n" and done.stderr.endswith("undefined symbol: cuMissing\n")
