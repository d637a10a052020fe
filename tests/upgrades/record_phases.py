"""Record journals in every phase of a move, from the fault simulation of the release of format 3.

    PYTHONPATH=FOLDER python tests/upgrades/record_phases.py

FOLDER holds that release's `decamp` package, as `fixtures/releases/` has it. A journal is kept if
it has a field, or a job in a phase, that no earlier one had.
"""

import json
import lzma
from pathlib import Path

from decamp.events.api import Query
from decamp.events.commands import MemberCommand
from decamp.events.model import Image
from decamp.policy.core import Core, queries, records
from decamp.simulator.faults import rulebooks, trial
from decamp.simulator.faults.chance import Chance
from decamp.simulator.world import copy

SEEDS = 150
_KEYED_BY_NAME = ("conditions", "sources", "runs", "rulings", "chores", "found", "crashes", "fired")


def fields(value, path):
    """The path of every field that is set."""
    if isinstance(value, list):
        for each in value:
            yield from fields(each, path)
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from fields(each, path if path[-1] in _KEYED_BY_NAME else (*path, key))
    if value:
        yield (*path[:4], value if path[-1] == "kind" and path[1] == "chores" else None)


def phases(state):
    for job in state.jobs.values():
        run = job.run
        answered = run and any(member.report for member in run.members)
        yield job.state, run and run.step, job.is_gang, answered, bool(job.doubt), job.unvouched


def snapshot(core, rules, rows):
    now = core.fleet.now
    successor = Core(core.fleet.rules, records.rebuild({(it[0], it[1]): it[2] for it in rows}))
    commands = [it for it in successor.handle(now).commands if isinstance(it, MemberCommand)]
    jobs = {
        uid: {"state": job.state, "reason": job.reason, "nodes": job.run.nodes if job.run else []}
        for uid, job in core.fleet.jobs.items()
    }
    checkpoints = queries.answer(core, now, Query(about="checkpoints")).checkpoints
    return {
        "now": now,
        "rules": rules,
        "records": rows,
        "jobs": jobs,
        "checkpoints": [it.model_dump(mode="json") for it in checkpoints],
        "commands": [[it.type, it.node, str(it.member), it.serial] for it in commands],
    }


def record(seed, seen, snapshots):
    run, rules = trial._Run(seed, False), rulebooks.draw(Chance(seed))[0]
    world, first_rules = run._world, run._world.core.fleet.rules

    def watch(output):
        state = world.core.fleet.state
        changed = {key: json.loads(records.encode(state, key)) for key in output.records}
        found = {it for key, row in changed.items() for it in fields(row, key[:1])}
        found = {it for it in found if it[0] in ("jobs", "tickets", "brakes")} | set(phases(state))
        if found - seen and world.core.fleet.rules is first_rules:
            seen.update(found)
            rows = [[*key, json.loads(records.encode(state, key))] for key in records.keys(state)]
            snapshots.append(snapshot(world.core, rules, rows))

    world.watchers.append(watch)
    run.suffer()


if __name__ == "__main__":
    # The release's executors always said how much they had stored, and its simulator never did.
    copy.Image = lambda **fields: Image(**fields, stored=fields["size"])
    seen, snapshots = set(), []
    for seed in range(SEEDS):
        record(seed, seen, snapshots)
    target = Path(__file__).with_name("fixtures") / f"phases-{records.FORMAT}.json.xz"
    with lzma.open(target, "xt") as file:
        json.dump(snapshots, file)
