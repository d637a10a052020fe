"""How the engine scales, beside a bare JetStream relay on the same server in the same run.

    python benchmarks/engine.py [--nodes 10000] [--notices 100000] [--against COMMIT]

docs/scale.md has the method. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import math
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import anyio
from scale.population import JOBS_A_NODE
from scale.rig import Rig, rig

from decamp.events.api import Query
from decamp.events.notices import Notice

BURSTS = 3
WARM_UP = 3
NOTICES_AT_ONCE = 100


class Report:
    def __init__(self) -> None:
        self.missed = False
        self.lines: list[str] = []

    def __call__(self, what: str, figure: float, unit: str, most: float | None = None) -> None:
        met = most is None or figure <= most
        verdict = "" if most is None else f"at most {most:g}: {'met' if met else 'MISSED'}"
        self.lines.append(f"  {what:<56}{figure:>9.2f} {unit:<6}{verdict}".rstrip())
        print(self.lines[-1], flush=True)
        self.missed |= not met


async def rescue_latency(fleet: Rig, samples: int, report: Report) -> dict[str, float]:
    """The median seconds from a notice to its first dump command, by the kind of notice."""
    seconds: dict[str, list[float]] = {}
    for kind in ("spot.reclaim", "job.preempt"):
        for _ in range(WARM_UP + samples):
            (node,) = fleet.executors.typical(1)
            notice = {"kind": kind, "node": node.info.name}
            if kind == "job.preempt":
                notice["job"] = fleet.executors.names[next(iter(node.members)).job]
            for name, took in (
                ("bare", await fleet.time_relay([notice])),
                ("journalled", await fleet.time_relay([notice], journalled=True)),
                (kind, await fleet.time_engine([notice])),
            ):
                seconds.setdefault(name, []).append(took)
            await fleet.notify([{"kind": "node.ready", "node": node.info.name}])
    median = {name: statistics.median(each[WARM_UP:]) for name, each in seconds.items()}
    bare = median.pop("bare")
    report("bare publish, consume and publish", bare * 1e3, "ms")
    report("  with a journal append between", median.pop("journalled") * 1e3, "ms")
    for kind, jobs in (("job.preempt", "1 job"), ("spot.reclaim", f"{JOBS_A_NODE} jobs")):
        report(f"{kind} of {jobs} to the first dump command", median[kind] * 1e3, "ms")
        report("  against bare", median[kind] / bare, "times", 3)
    return median


async def heartbeats(fleet: Rig, interval: float, report: Report) -> None:
    """Twelve of them take in a renewal of offline saves. One node falls silent just after one."""
    await asyncio.sleep(2 * interval)
    node = list(fleet.executors.nodes.values())[-1]
    node.beat = b""
    while not node.beat:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    node.mute = True
    began, cpu, beats = time.monotonic(), fleet.engine.cpu_seconds(), fleet.executors.beats
    await asyncio.sleep(12 * interval)
    seconds, node.mute = time.monotonic() - began, False
    report("heartbeats", (fleet.executors.beats - beats) / seconds, "a sec")
    report("  the engine's processor", (fleet.engine.cpu_seconds() - cpu) / seconds, "cores", 0.25)
    report("silence noticed after", fleet.silent.pop(node.info.name, math.inf) - began, "s", 30)

    began, cpu = time.monotonic(), fleet.engine.cpu_seconds()
    with anyio.move_on_after(interval):
        await fleet.executors.watch()
    cores = (fleet.engine.cpu_seconds() - cpu) / (time.monotonic() - began)
    report("the processor, with a watcher's reports from each node", cores, "cores")


async def mass_reclaim(fleet: Rig, count: int, report: Report) -> None:
    rounds = []
    for _ in range(BURSTS):
        names = [node.info.name for node in fleet.executors.typical(count)]
        notices = [{"kind": "spot.reclaim", "node": name} for name in names]
        bare = statistics.median([await fleet.time_relay(notices) for _ in range(3)])
        began = time.monotonic()
        rounds.append((bare, await fleet.time_engine(notices), time.monotonic() - began))
        await fleet.notify([{"kind": "node.ready", "node": name} for name in names])
    bare, engine, moved = map(statistics.median, zip(*rounds, strict=True))
    report(f"{count} messages at once, bare", bare * 1e3, "ms")
    report(f"{count} nodes reclaimed, to the last dump command", engine * 1e3, "ms")
    report("  against bare", engine / bare, "times", 4)
    report("  until all their jobs run elsewhere", moved, "s")


async def questions(fleet: Rig, report: Report) -> None:
    """What a question about the whole fleet costs, and how long it keeps the engine from others."""
    notice = Notice(kind="spot.reclaim", node=fleet.executors.typical(1)[0].info.name)
    waits, mib = [0.0], [fleet.engine.mib("VmHWM")]

    async def keep_asking() -> None:
        while True:
            began = time.monotonic()
            await fleet.ask(Query(about="status", job="train-0"))
            waits.append(time.monotonic() - began)
            mib.append(fleet.engine.mib_with_children())
            await asyncio.sleep(0.05)

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(keep_asking)
        for query in (Query(about="status"), Query(about="plan", notice=notice)):
            began = time.monotonic()
            await fleet.ask(query)
            report(f"`{query.about}` answered in", time.monotonic() - began, "s")
        await asyncio.sleep(0.2)
        tasks.cancel_scope.cancel()
    report("  the longest wait of a small query meanwhile", max(waits) * 1e3, "ms")
    report("the engine's peak memory", fleet.engine.mib("VmHWM"), "MiB", 1024)
    report("  with what answers those queries", max(mib), "MiB", 1024)


async def takeover(fleet: Rig, report: Report) -> None:
    standby = fleet.start_engine("standby")
    await standby.at_rest()
    report("a standby's memory", standby.mib(), "MiB", 1024)
    notice = {"kind": "spot.reclaim", "node": fleet.executors.typical(1)[0].info.name}
    os.kill(fleet.engine.pid, signal.SIGKILL)
    fleet.engine = standby
    report(
        "from the leader's death to its first dump command",
        await fleet.time_engine([notice]),
        "s",
        5,
    )


async def endurance(fleet: Rig, notices: int, report: Report) -> None:
    """Of each hundred notices one moves a node's jobs; the rest are announced and withdrawn."""
    rounds, mib = max(notices // NOTICES_AT_ONCE, 4), []
    for number in range(rounds):
        reclaimed = fleet.executors.typical(1)[0].info.name
        await fleet.notify([{"kind": "spot.reclaim", "node": reclaimed}])
        jobs = list(fleet.executors.jobs())
        dates = [
            {"kind": "node.maintenance", "node": node, "job": job, "id": f"{number}/{job}"}
            for node, job in random.sample(jobs, NOTICES_AT_ONCE // 2 - 1)
        ]
        await fleet.notify([each | {"deadline": "2100-01-01T00:00:00Z"} for each in dates])
        withdrawn = [each | {"kind": "notice.cancel"} for each in dates]
        await fleet.notify([*withdrawn, {"kind": "node.ready", "node": reclaimed}])
        mib.append(fleet.engine.mib())
    quarters = [max(mib[rounds * at // 4 : rounds * (at + 1) // 4]) for at in range(4)]
    for at, peak in enumerate(quarters, start=1):
        report(f"memory, up to {rounds * NOTICES_AT_ONCE * at // 4} notices", peak, "MiB")
    report("  the last quarter against the second", quarters[3] / quarters[1], "times", 1.05)
    report("nats-server's memory by then", fleet.server.mib(), "MiB")


async def measure(options: argparse.Namespace, report: Report) -> None:
    small, large = options.few, options.nodes
    samples = max(small // 4, 1)
    print(f"{small} nodes, {small * JOBS_A_NODE} jobs")
    async with rig(small, options.heartbeat) as fleet:
        few = await rescue_latency(fleet, samples, report)
        if options.notices:
            await endurance(fleet, options.notices, report)

    print(f"{large} nodes, {large * JOBS_A_NODE} jobs")
    async with rig(large, options.heartbeat) as fleet:
        gc.freeze()  # Or this process's own collections would be timed.
        report("from the engine's start to its first answer", fleet.start_seconds, "s")
        await heartbeats(fleet, options.heartbeat, report)
        for kind, seconds in (await rescue_latency(fleet, samples, report)).items():
            report(f"{kind} against {small} nodes", seconds / few[kind], "times", 2)
        await mass_reclaim(fleet, large // 10, report)
        await questions(fleet, report)
        await takeover(fleet, report)
        report("nodes wrongly called silent", len(fleet.silent), "", 0)


def compare(options: argparse.Namespace, ours: list[str]) -> None:
    """Run another commit's own benchmark with the same sizes, and divide our figures by its."""
    with tempfile.TemporaryDirectory() as folder:
        tree, root = Path(folder), Path(__file__).parents[1]
        archive = subprocess.check_output(["git", "archive", options.against], cwd=root)
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        for part in ("events", "rules", "policy", "executors", "simulator"):
            (tree / part).rename(tree / "app" / part)
        (tree / "app").rename(tree / "decamp")
        sizes = (
            f"--{it}={getattr(options, it)}" for it in ("nodes", "few", "notices", "heartbeat")
        )
        command = [sys.executable, "benchmarks/engine.py", *sizes]
        env = os.environ | {"PYTHONPATH": folder}
        output = subprocess.run(
            command, cwd=tree, env=env, stdout=subprocess.PIPE, text=True
        ).stdout
    print(f"{options.against}, and today's figure against it")
    theirs = (line for line in output.splitlines() if line.startswith("  "))
    for our, their in zip(ours, theirs, strict=True):
        now, then = float(our[58:67]), float(their[58:67])
        print(f"{their[:74]:<74}{now / then if then else math.nan:6.2f} times")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=10_000, help="of the large fleet")
    parser.add_argument("--few", type=int, default=100, help="nodes of the small fleet")
    parser.add_argument("--notices", type=int, default=100_000, help="for the test of memory")
    parser.add_argument("--heartbeat", type=float, default=7.0, help="the executors' default")
    parser.add_argument("--against", metavar="COMMIT", help="measure it too, and give the ratios")
    options, report = parser.parse_args(), Report()
    asyncio.run(measure(options, report))
    if options.against:
        compare(options, report.lines)
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
