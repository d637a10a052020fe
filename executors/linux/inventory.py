"""What this machine has, from NVML, /proc and cgroups. It all blocks, so call it from a thread."""

import contextlib
import logging
import os
import platform
import re
import shutil
import subprocess
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from decamp.events.model import Gpu, Host
from decamp.executors.linux import cgroup, mount_table

log = logging.getLogger(__name__)

T = TypeVar("T")

OLDEST_CRIU = (4, 2)

_PROC = Path("/proc")
_CRIU_TIMEOUT = 20.0

# x86 lists instructions among hundreds of flags for bugs, power, virtualisation and the kernel,
# which differ between cloud machines that would run each other's processes perfectly well.
_X86_INSTRUCTIONS = re.compile(
    r"""
    (sse|avx|amx|apx).* | ssse3 | pni | mmx | fxsr | cmov | cx8 | cx16 | lahf_lm
    | popcnt | abm | bmi[12] | adx | tbm | movbe | f16c | fma4? | xop
    | v?aes | v?pclmulqdq | sha_ni | sha512 | sm[34] | gfni | rdrand | rdseed
    | xsave | xsavec | xsaveopt | xgetbv1 | fsgsbase | ospke | rdtscp | rdpid
    | rtm | clflushopt | clwb | movdiri | movdir64b | serialize | waitpkg | cmpccxadd
    """,
    re.VERBOSE,
)
# Arm lists only what processes may use, but these few are timers and mitigations.
_ARM_NOT_INSTRUCTIONS = frozenset({"evtstrm", "cpuid", "ssbs"})

# By file system: the files with the limit and the use, and the prefix of memory.stat's totals.
_MEMORY_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_CPU_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}


def boot_id() -> str:
    return (_PROC / "sys/kernel/random/boot_id").read_text().strip()


def read_host(store_id: str, criu: str | None, versions: dict[str, str]) -> Host:
    driver, gpus = read_gpus()
    return Host(
        arch=platform.machine(),
        cpu_features=_cpu_features(),
        criu=criu,
        driver=driver,
        gpus=gpus,
        store=store_id,
        versions=versions,
    )


def _cpu_features() -> frozenset[str]:
    """Return the CPU features that every core has, since a process may run on any."""
    cores = []
    for line in set((_PROC / "cpuinfo").read_text().splitlines()):
        name, _, flags = line.partition(":")
        if name.strip() == "flags":
            cores.append(frozenset(filter(_X86_INSTRUCTIONS.fullmatch, flags.split())))
        elif name.strip() == "Features":
            cores.append(frozenset(flags.split()) - _ARM_NOT_INSTRUCTIONS)
    return frozenset.intersection(*cores) if cores else frozenset()


def probe_criu() -> tuple[str | None, str]:
    """CRIU's version if it works here, or else None with the cause and the fix."""
    if os.geteuid() != 0:
        return None, "CRIU needs root; run the executor as root"
    get_it = "run `decamp setup`, or install CRIU {}.{} or later".format(*OLDEST_CRIU)
    if not (criu := shutil.which("criu")):
        return None, f"criu is not on PATH; {get_it}"
    try:
        status, said = _run(criu, "--version")
        found = re.search(r"Version: ((\d+)\.(\d+)\S*)", said)
        if status or not found:
            return None, f"{criu} does not give its version: {_complaint(status, said)}; {get_it}"
        if (int(found[2]), int(found[3])) < OLDEST_CRIU:
            return None, f"{criu} is version {found[1]}, which is too old; {get_it}"
        # CRIU logs errors that it then gets past, so only the exit status counts.
        status, said = _run(criu, "check", "--no-default-config")
    except OSError as error:
        return None, f"{criu} cannot be run: {error.strerror}; {get_it}"
    except subprocess.TimeoutExpired:
        return None, f"{criu} gave no answer in {_CRIU_TIMEOUT:g}s; see where `criu check` hangs"
    if status:
        fix = "it needs a kernel with checkpoint support and, in a container, full privileges"
        return None, f"`criu check` fails: {_complaint(status, said)}; {fix}"
    return found[1], ""


def _run(*command: str) -> tuple[int, str]:
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        timeout=_CRIU_TIMEOUT,
    )
    return done.returncode, done.stdout.decode(errors="replace")


def _complaint(status: int, said: str) -> str:
    lines = said.strip().splitlines()
    errors = [line for line in lines if "Error" in line]
    return " / ".join(errors[-2:] or lines[-1:])[:300] or f"exit status {status}"


def read_gpus() -> tuple[str | None, tuple[Gpu, ...]]:
    """The driver's version and its GPUs, in its order."""
    with _nvml():
        driver = _or_else(None, pynvml.nvmlSystemGetDriverVersion)
        return driver, tuple(_from_each_gpu(_describe))


def gpu_free() -> dict[str, int]:
    """Free bytes by UUID."""

    def free(handle: Any) -> tuple[str, int]:
        return pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetMemoryInfo(handle).free

    with _nvml():
        return dict(_from_each_gpu(free))


def gpu_bytes_by_pid() -> dict[int, int]:
    """Each process's memory on all GPUs together, by the id that the driver knows it by."""
    used: Counter[int] = Counter()
    with _nvml():
        for processes in _from_each_gpu(pynvml.nvmlDeviceGetComputeRunningProcesses):
            for process in processes:
                used[process.pid] += process.usedGpuMemory or 0
    return dict(used)


def gpus_by_pid() -> dict[int, set[str]]:
    """The UUIDs of the GPUs on which each process has a context."""

    def users(handle: Any) -> tuple[str, Any]:
        return pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetComputeRunningProcesses(handle)

    uuids: dict[int, set[str]] = {}
    with _nvml():
        for uuid, processes in _from_each_gpu(users):
            for process in processes:
                uuids.setdefault(process.pid, set()).add(uuid)
    return uuids


def gpu_utilization(since: float) -> dict[str, list[int]]:
    """Each GPU's samples since a time of day, in percent. One that cannot say is left out."""

    def read(handle: Any) -> tuple[str, list[int]]:
        # The present figure covers a second at most, and so would miss a short burst.
        start, kind = int(since * 1e6), pynvml.NVML_GPU_UTILIZATION_SAMPLES
        _, samples = _or_else((None, []), pynvml.nvmlDeviceGetSamples, handle, kind, start)
        earlier = [each.sampleValue.uiVal for each in samples if each.timeStamp > start]
        present = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
        return pynvml.nvmlDeviceGetUUID(handle), [min(100, each) for each in (*earlier, present)]

    with _nvml():
        return dict(_from_each_gpu(read))


def mps_clients() -> set[int]:
    """The processes that reach a GPU through the MPS server."""
    with _nvml():
        by_gpu = _from_each_gpu(pynvml.nvmlDeviceGetMPSComputeRunningProcesses)
        return {process.pid for processes in by_gpu for process in processes}


def _describe(handle: Any) -> Gpu:
    memory = _or_else(None, pynvml.nvmlDeviceGetMemoryInfo, handle)
    mig = _or_else(None, pynvml.nvmlDeviceGetMigMode, handle)
    minor = _or_else(None, pynvml.nvmlDeviceGetMinorNumber, handle)
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        chip=pynvml.nvmlDeviceGetName(handle),
        memory=memory.total if memory else 0,
        mig=bool(mig) and mig[0] == pynvml.NVML_DEVICE_MIG_ENABLE,
        minor=minor if Path(f"/dev/nvidia{minor}").is_char_device() else None,
    )


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    """Initialise NVML for one query. Held open, it would keep the driver from being upgraded.

    Where it cannot start, every call inside fails, which reads as a machine without GPUs.
    """
    with contextlib.ExitStack() as stack:
        try:
            pynvml.nvmlInit()
            stack.callback(_or_else, None, pynvml.nvmlShutdown)
        except pynvml.NVMLError as error:
            log.debug("no NVML: %s", error)
        yield


def _from_each_gpu(read: Callable[[Any], T]) -> Iterator[T]:
    """Yield `read` of each GPU, skipping any that fails, as one that has fallen off the bus."""
    for index in range(_or_else(0, pynvml.nvmlDeviceGetCount)):
        try:
            yield read(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            log.debug("GPU %d does not answer: %s", index, error)


def _or_else(default: object, ask: Callable[..., Any], *arguments: object) -> Any:
    try:
        return ask(*arguments)
    except pynvml.NVMLError:
        return default


def cpus_for_jobs() -> float:
    """The CPUs that this process's jobs may use, by its affinity and its cgroups' quotas."""
    cpus = float(len(os.sched_getaffinity(0)))
    for kind, folder in _cgroups_of_jobs("cpu"):
        with contextlib.suppress(OSError, ValueError):  # No controller here, or a quota of `max`.
            words = " ".join((folder / name).read_text() for name in _CPU_FILES[kind])
            quota, period = map(int, words.split())
            if quota > 0:
                cpus = min(cpus, quota / period)
    return cpus


def memory_for_jobs() -> int:
    """The bytes that this process's jobs may hold: the machine's, within its cgroups' limits."""
    memory = _figures(_PROC / "meminfo")["MemTotal:"] * 1024
    for kind, folder in _cgroups_of_jobs("memory"):
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int((folder / _MEMORY_FILES[kind][0]).read_text()))
    return memory


def _cgroups_of_jobs(controller: str) -> Iterator[tuple[str, Path]]:
    """Leave out the executor's own systemd unit, since jobs run beside it."""
    parents = [each.parent for each in cgroup.plan("job")]
    for kind, folder in _cgroups(os.getpid(), controller):
        if folder.parent not in parents:
            yield kind, folder


def host_free(pid: int) -> int:
    """The bytes that this process could still take, from the machine and within its cgroups."""
    free = _figures(_PROC / "meminfo")["MemAvailable:"] * 1024
    for kind, folder in _cgroups(pid, "memory"):
        limit_file, use_file, total = _MEMORY_FILES[kind]
        with contextlib.suppress(OSError, ValueError):  # No controller here, or a limit of `max`.
            limit, use = (int((folder / name).read_text()) for name in (limit_file, use_file))
            # The page cache counts as used, but can be reclaimed.
            stat = _figures(folder / "memory.stat")
            cache = stat.get(f"{total}active_file", 0) + stat.get(f"{total}inactive_file", 0)
            free = min(free, max(0, limit - use + cache))
    return free


def _cgroups(pid: int, controller: str) -> Iterator[tuple[str, Path]]:
    """The process's cgroup and all above it that can be seen: any of them may set the limit."""
    try:
        memberships = os.fsdecode((_PROC / str(pid) / "cgroup").read_bytes()).splitlines()
    except OSError:
        return
    groups = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if not controllers or controller in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = Path(path)
    for mount in mount_table.read(_PROC / "self/mountinfo"):
        if mount.kind in groups and groups[mount.kind].is_relative_to(mount.root):
            group = groups[mount.kind].relative_to(mount.root)
            yield from ((mount.kind, mount.point / each) for each in (group, *group.parents))


def _figures(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
