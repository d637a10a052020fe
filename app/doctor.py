"""What this machine can and cannot do, and the fix."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import anyio

from decamp import client, programs
from decamp.events.api import SourceStatus
from decamp.events.bus import Address, BusError
from decamp.events.sources.health import SourceError
from decamp.events.sources.publisher import Watcher
from decamp.events.values import format_size
from decamp.executors.isolation import gpu_library, sandbox
from decamp.executors.linux import inventory
from decamp.executors.runtimes import runc

_CHECKPOINT_DRIVER = 570
_REMAP_DRIVER = 580
_SOURCE_TIMEOUT = 15.0
_HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@dataclass(frozen=True)
class Finding:
    about: str
    verdict: Literal["ok", "limit", "fault"]
    """With a limit, decamp is still useful on this machine. With a fault, it is not."""
    message: str


def examine_server(*, needed: bool) -> Finding:
    """Check for a usable nats-server. `needed` is false if the fleet's server runs elsewhere."""
    found = programs.find(programs.NATS_SERVER)
    if found is None:
        words = "missing, and `up` and `demo` need it; run `decamp setup`"
        return Finding("nats-server", "fault" if needed else "limit", words)
    if not found.current:
        words = f"{found.version} may lose messages in a power cut; run `decamp setup`"
        return Finding("nats-server", "limit", words)
    return Finding("nats-server", "ok", f"{found.version} at {found.path}")


def examine_criu() -> Finding:
    version, why_not = inventory.probe_criu()
    if version:
        return Finding("criu", "ok", f"{version} works, so jobs can be moved without their help")
    return Finding("criu", "limit", f"only jobs that save themselves can be moved: {why_not}")


def examine_runc() -> Finding:
    if why_not := runc.obstacle() or sandbox.obstacle():
        return Finding("runc", "limit", f"no job can run in a container here: {why_not}")
    return Finding("runc", "ok", f"{runc.version()} is here, so jobs can run in OCI bundles")


def examine_gpus(host_free: int) -> Iterator[Finding]:
    driver, gpus = inventory.read_gpus()
    if not (driver and gpus):
        yield Finding("gpu", "limit", "NVML shows no NVIDIA GPU, so only CPU jobs can run here")
        return
    for gpu in gpus:
        described = f"{gpu.chip}, {format_size(gpu.memory)}, {gpu.uuid}"
        if gpu.mig:
            words = (
                f"{described}: MIG is on, so jobs on it must save themselves (--method application)"
            )
            yield Finding("gpu", "limit", words)
        else:
            yield Finding("gpu", "ok", described)
    yield _examine_driver(driver)
    if gpu_library.FILE.exists():
        yield Finding("library", "ok", "it is built, and executors use it if its test move works")
    else:
        yield Finding("library", "limit", f"moves are slower: {gpu_library.MISSING}")
    needed = max(gpu.memory for gpu in gpus)
    memory = f"{format_size(host_free)} free, and the driver's copy of a full GPU needs"
    memory += f" {format_size(needed)}"
    if host_free < needed:
        words = f"{memory}; larger jobs need the library, or must save themselves"
        yield Finding("memory", "limit", words)
    else:
        yield Finding("memory", "ok", memory)
    with contextlib.suppress(OSError):
        if "[never]" in _HUGE_PAGES.read_text():  # A move uses huge pages wherever they help.
            words = f"they are off, which slows a move; write `madvise` to {_HUGE_PAGES}"
            yield Finding("huge pages", "limit", words)


def _examine_driver(driver: str) -> Finding:
    major = int(driver.partition(".")[0])
    if major < _CHECKPOINT_DRIVER:
        words = f"GPU jobs must save themselves; {_CHECKPOINT_DRIVER} or newer can freeze them"
    elif major < _REMAP_DRIVER:
        words = f"a frozen job can return only to the same GPUs; {_REMAP_DRIVER} lifts that"
    else:
        return Finding("driver", "ok", f"{driver} can freeze a job and restore it on other GPUs")
    return Finding("driver", "limit", f"{driver}: {words}")


async def examine_fleet(address: Address) -> list[Finding]:
    try:
        async with client.connect(address) as connection:
            answer = await connection.status()
    except BusError as error:
        return [Finding("fleet", "fault", str(error))]
    count = f"{len(answer.nodes)} node{'s' * (len(answer.nodes) != 1)}"
    words = f"the engine of {address.fleet!r} at {address} knows {count}"
    return [Finding("fleet", "ok", words), *_examine_watchers(answer.sources)]


def _examine_watchers(watchers: Sequence[SourceStatus]) -> Iterator[Finding]:
    for name in sorted({each.source for each in watchers}):
        ours = [each for each in watchers if each.source == name]
        if unwell := [each for each in ours if each.state != "listening"]:
            first = unwell[0]
            more = f" (and {len(unwell) - 1} more; see `decamp status`)" * (len(unwell) > 1)
            words = f"{first.state} on {first.sender}: {first.reason}{more}"
            yield Finding(f"{name} watchers", "fault", words)
        else:
            yield Finding(f"{name} watchers", "ok", f"{len(ours)} listening in the fleet")


async def examine_source(watcher: Watcher) -> Finding:
    try:
        with anyio.fail_after(_SOURCE_TIMEOUT):
            return Finding(watcher.name, "ok", await watcher.check())
    except (SourceError, TimeoutError) as error:
        return Finding(watcher.name, "fault", str(error) or f"no answer in {_SOURCE_TIMEOUT:g}s")
