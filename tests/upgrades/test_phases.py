"""Journals that a release wrote in every phase of a move open whole, and their work goes on."""

import copy

import pytest

from decamp.events.api import Query
from decamp.events.commands import MemberCommand
from decamp.policy.core import Core
from decamp.policy.core.queries import answers
from decamp.policy.core.state import invariants, records
from decamp.rules import parse_rules
from support.releases import JOURNALS


def reopen(snapshot):
    rows = {(table, key): row for table, key, row in copy.deepcopy(snapshot["records"])}
    return Core(parse_rules(snapshot["rules"]), records.rebuild(rows, 3))


@pytest.fixture(params=range(len(JOURNALS)))
def snapshot(request):
    return JOURNALS[request.param]


def test_the_journals_have_every_phase_of_a_single_job_and_of_a_gang():
    jobs = [row for it in JOURNALS for table, _, row in it["records"] if table == "jobs"]
    runs = [job["run"] for job in jobs if job["run"]]
    phases = {"preparing", "activating", "running", "saving", "stopping"}
    assert {run["step"] for run in runs if len(run["members"]) == 1} == phases
    assert {run["step"] for run in runs if len(run["members"]) > 1} == {*phases, "releasing"}
    for field in ("berth", "strays", "parked", "order", "doubt", "litter", "found", "seed"):
        assert any(job[field] for job in jobs), field


def test_every_job_and_checkpoint_is_as_the_release_had_it(snapshot):
    core = reopen(snapshot)
    jobs = {
        uid: {"state": job.state, "reason": job.reason, "nodes": job.run.nodes if job.run else []}
        for uid, job in core.fleet.jobs.items()
    }
    assert jobs == snapshot["jobs"]
    listed = answers.answer(core, snapshot["now"], Query(about="checkpoints")).checkpoints
    for now, then in zip(listed, snapshot["checkpoints"], strict=True):
        assert then.items() <= now.model_dump(mode="json").items()


def test_later_checkpoints_count_on_from_above_all_that_the_release_had(snapshot):
    fleet = reopen(snapshot).fleet
    for job in fleet.jobs.values():
        sources = filter(None, (job.run and job.run.source, job.warm_source))
        assert all(each.number == each.serial for each in (*job.checkpoints, *sources))
        assert job.last_number == (job.serial if job.checkpoints else 0)


def test_the_commands_that_were_under_way_are_sent_again(snapshot):
    core = reopen(snapshot)
    out = core.handle(snapshot["now"])
    commands = (it for it in out.commands if isinstance(it, MemberCommand))
    sent = [[it.type, it.node, str(it.member), it.serial] for it in commands]
    serials = {key: row["serial"] for table, key, row in snapshot["records"] if table == "jobs"}
    under_way = [it for it in snapshot["commands"] if it[3] <= serials[it[2].split("-")[0]]]
    assert [each for each in under_way if each not in sent] == []
    assert list(invariants.violations(core.fleet)) == []
