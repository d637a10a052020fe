"""The inventory of this machine, and of others made from a fake NVML and a folder as /proc."""

import logging
import os
import platform
from types import SimpleNamespace

import pynvml
import pytest

from decamp.events.model import Gpu
from decamp.executors.linux import inventory
from support.programs import need_criu

GIB = 1024**3


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(str(text))


@pytest.fixture
def proc(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "_PROC", tmp_path / "proc")
    write(tmp_path, {"proc/meminfo": f"MemAvailable: {64 * GIB // 1024} kB\nHugePages_Free: 0\n"})
    return tmp_path / "proc"


def test_this_machine_describes_itself():
    host = inventory.read_host("store", "4.2", {"engine": "1"})
    assert (host.arch, host.store, host.criu) == (platform.machine(), "store", "4.2")
    assert host.cpu_features & {"sse2", "asimd"}
    assert len(inventory.boot_id()) == 36
    assert (
        0
        < inventory.host_free(os.getpid())
        < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )


@pytest.mark.parametrize(
    ("cpuinfo", "features"),
    [
        (
            "flags\t: sse2 avx2 avx512f amx_tile rtm hypervisor vmx ibrs md_clear hwp erms xsaves\n"
            "vmx flags\t: vnmi\nbugs\t: spectre_v1\n",
            {"sse2", "avx2", "avx512f", "amx_tile", "rtm"},
        ),
        ("flags\t: sse2 avx2 avx512f\nflags\t: sse2 avx2\n", {"sse2", "avx2"}),
        ("Features\t: fp asimd evtstrm sve2 ssbs\n", {"fp", "asimd", "sve2"}),
    ],
)
def test_cpu_features_are_the_instructions_that_every_core_offers(proc, cpuinfo, features):
    write(proc, {"cpuinfo": cpuinfo})
    assert inventory.read_host("store", None, {}).cpu_features == features


def test_the_tightest_cgroup_above_a_process_caps_its_memory(proc, tmp_path):
    write(proc, {"7/cgroup": "0::/jobs/user/step\n"})
    write(proc, {"self/mountinfo": f"1 0 0:1 / {tmp_path}/c\\040g rw shared:4 - cgroup2 none rw\n"})
    for group, limit in (("jobs", 32 * GIB), ("jobs/user", 8 * GIB), ("jobs/user/step", "max")):
        stat = f"anon 1\ninactive_file {GIB}\nshmem {GIB}\n"
        files = {"memory.max": limit, "memory.current": 6 * GIB, "memory.stat": stat}
        write(tmp_path / "c g" / group, files)
    assert inventory.host_free(7) == 3 * GIB
    assert inventory.host_free(8) == 64 * GIB


@pytest.mark.parametrize(("limit", "free"), [(8 * GIB, 3 * GIB), (2**63 - 4096, 64 * GIB), (1, 0)])
def test_a_version_1_limit_is_found_from_inside_a_container(proc, tmp_path, limit, free):
    write(proc, {"7/cgroup": "4:memory:/pod/one\n1:cpu,cpuacct:/\n0::/\n"})
    write(proc, {"self/mountinfo": f"1 0 0:1 /pod/one {tmp_path}/cg rw - cgroup none rw,memory\n"})
    files = {
        "memory.limit_in_bytes": limit,
        "memory.usage_in_bytes": 6 * GIB,
        "memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}\n",
    }
    write(tmp_path / "cg", files)
    assert inventory.host_free(7) == free


def test_the_real_criu_is_found_to_work():
    need_criu()
    version, why_not = inventory.probe_criu()
    assert why_not == ""
    assert tuple(map(int, version.split(".")[:2])) >= (4, 2)


@pytest.mark.parametrize(
    ("version", "check", "expected"),
    [
        ("Version: 4.10", "echo 'Error (criu/util.c:1): harmless' >&2", ("4.10", "")),
        ("Version: 3.17.1", "", (None, "3.17.1, which is too old; run `decamp setup`")),
        ("Version: 4.2", "echo 'Error: no vDSO' >&2; echo bye; exit 1", (None, "Error: no vDSO")),
        ("libnet.so: not found", "", (None, "libnet.so: not found")),
        (None, "", (None, "not on PATH; run `decamp setup`")),
    ],
)
def test_criu_is_judged_by_version_and_exit_status(tmp_path, monkeypatch, version, check, expected):
    if version:
        script = f"#!/bin/sh\n[ $1 = --version ] && echo '{version}' && exit\n{check}\nexit 0\n"
        write(tmp_path, {"criu": script})
        (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    found, why_not = inventory.probe_criu()
    assert found == expected[0]
    assert expected[1] in why_not


def test_criu_needs_root(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert inventory.probe_criu() == (None, "CRIU needs root; run the executor as root")


def failing(code):
    def fail(*_):
        raise pynvml.NVMLError(code)

    return fail


@pytest.mark.parametrize(
    "code", [pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED]
)
def test_a_machine_without_a_driver_has_no_gpus_and_says_nothing(monkeypatch, caplog, code):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(pynvml, "nvmlInit", failing(code))
    assert inventory.read_gpus() == (None, ())
    assert inventory.gpu_free() == inventory.gpu_bytes_by_pid() == {}
    assert not caplog.records


def test_gpus_are_read_past_one_that_is_lost_and_the_driver_is_let_go(monkeypatch):
    lost, unsupported = map(
        failing, (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NOT_SUPPORTED)
    )
    holds = []
    calls = {
        "Init": lambda: holds.append(True),
        "Shutdown": holds.pop,
        "SystemGetDriverVersion": lambda: "580.178.04",
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": lambda index: lost() if index == 1 else index,
        "DeviceGetUUID": lambda card: f"GPU-{card}",
        "DeviceGetName": lambda _: "H100",
        "DeviceGetMemoryInfo": lambda card: SimpleNamespace(total=80, free=70 + card),
        "DeviceGetMigMode": lambda card: [1, 0] if card else unsupported(),
        "DeviceGetComputeRunningProcesses": lambda _: [
            SimpleNamespace(pid=7, usedGpuMemory=5),
            SimpleNamespace(pid=8, usedGpuMemory=None),
        ],
    }
    for name, call in calls.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", call)
    plain = Gpu(uuid="GPU-0", chip="H100", memory=80)
    split = Gpu(uuid="GPU-2", chip="H100", memory=80, mig=True)
    assert inventory.read_gpus() == ("580.178.04", (plain, split))
    assert inventory.gpu_free() == {"GPU-0": 70, "GPU-2": 72}
    assert inventory.gpu_bytes_by_pid() == {7: 10, 8: 0}
    assert not holds


def test_a_node_offers_what_its_cgroups_allow_but_its_unit_binds_no_job(
    proc, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8))
    monkeypatch.setattr(inventory.cgroup, "plan", lambda name: [tmp_path / "cg/slice" / name])
    write(proc, {"meminfo": f"MemTotal: {64 * GIB // 1024} kB\n"})
    write(proc, {f"{os.getpid()}/cgroup": "0::/slice/decamp.service\n"})
    write(proc, {"self/mountinfo": f"1 0 0:1 / {tmp_path}/cg rw - cgroup2 none rw\n"})
    write(tmp_path / "cg/slice/decamp.service", {"cpu.max": "1000 100000", "memory.max": GIB})
    write(tmp_path / "cg/slice", {"cpu.max": "max 100000", "memory.max": "max"})
    assert (inventory.cpus_for_jobs(), inventory.memory_for_jobs()) == (8, 64 * GIB)
    write(tmp_path / "cg/slice", {"cpu.max": "250000 100000", "memory.max": 16 * GIB})
    assert (inventory.cpus_for_jobs(), inventory.memory_for_jobs()) == (2.5, 16 * GIB)
