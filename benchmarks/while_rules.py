"""What five `while` rules cost a rescue in a large fleet, and how quickly a narrow `status` comes.

    python benchmarks/while_rules.py [--nodes 10000]

docs/scale.md has the method. Exits 1 if a target is missed.
"""

import argparse
import asyncio
import gc
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio
from engine import WARM_UP, Report
from scale.rig import Rig, rig

from decamp.events.api import Answer, Query

NONE = "rules: []\n"
FIVE = """
packs: [park-idle, back-to-spot]
rules:
  - name: nights
    while: >-
      job.state == 'suspended' && job.labels[?'shift'].orValue('') == 'night' &&
      now.getHours('Europe/Paris') >= 19
    do: resume
  - name: days
    while: job.labels[?'shift'].orValue('') == 'night' && now.getHours('Europe/Paris') < 19
    do: suspend
  - name: hung
    while: job.gpus > 0 && job.gpu_utilization < 5 && job.labels.project.endsWith('7')
    for: 6h
    do: recover
"""
ROUNDS = 2
KINDS = ("job.preempt", "spot.reclaim")


async def use_rules(fleet: Rig, file: Path, text: str) -> None:
    """Change the rules, and wait until the engine has looked at every job once."""
    await anyio.Path(file).write_text(text)
    os.kill(fleet.engine.pid, signal.SIGHUP)
    await asyncio.sleep(1)
    while await cores_over(fleet, 2) > 0.6:
        pass


async def cores_over(fleet: Rig, seconds: float) -> float:
    before = fleet.engine.cpu_seconds()
    await asyncio.sleep(seconds)
    return (fleet.engine.cpu_seconds() - before) / seconds


async def rescues(fleet: Rig, kind: str, samples: int) -> list[float]:
    seconds = []
    for _ in range(WARM_UP + samples):
        (node,) = fleet.executors.typical(1)
        notice = {"kind": kind, "node": node.info.name}
        if kind == "job.preempt":
            notice["job"] = fleet.executors.names[next(iter(node.members)).job]
        seconds.append(await fleet.time_engine([notice]))
        await fleet.notify([{"kind": "node.ready", "node": node.info.name}])
    return seconds[WARM_UP:]


async def narrow_queries(fleet: Rig, report: Report) -> None:
    """Time each from the question to the parsed answer, while the whole `status` is being made."""
    queries = {
        "one job": Query(about="status", job="train-0"),
        "one label": Query(about="status", labels={"project": "project-0"}),
    }
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(fleet.ask, Query(about="status"))
        for what, query in queries.items():
            seconds = []
            for _ in range(5):
                began = time.monotonic()
                jobs = Answer.model_validate_json(await fleet.ask(query)).jobs
                seconds.append(time.monotonic() - began)
            report(f"`status` of {what} ({len(jobs)} rows), the slowest of 5", max(seconds), "s", 1)


async def measure(options: argparse.Namespace, file: Path, report: Report) -> None:
    seconds: dict[tuple[str, str], list[float]] = {}
    await anyio.Path(file).write_text(NONE)
    async with rig(options.nodes, options.heartbeat, "--rules", str(file)) as fleet:
        gc.freeze()  # Or this process's own collections would be timed.
        for text in (NONE, FIVE) * ROUNDS:
            await use_rules(fleet, file, text)
            for kind in KINDS:
                seconds.setdefault((text, kind), []).extend(
                    await rescues(fleet, kind, options.samples)
                )
            name = "five rules" if text == FIVE else "no rule"
            report(f"the engine's processor with {name}", await cores_over(fleet, 5), "cores")
        for kind in KINDS:
            none, five = (statistics.median(seconds[text, kind]) for text in (NONE, FIVE))
            report(f"{kind} to the first dump command, with no rule", none * 1e3, "ms")
            report("  with five rules, against that", five / none, "times", 1.25)
        await narrow_queries(fleet, report)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--nodes", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=25, help="of each kind in each round")
    parser.add_argument("--heartbeat", type=float, default=7.0, help="the executors' default")
    options, report = parser.parse_args(), Report()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(options, Path(folder, "rules.yaml"), report))
    return int(report.missed)


if __name__ == "__main__":
    sys.exit(main())
