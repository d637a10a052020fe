"""Warm starts from another job's checkpoint, and drills of a job's own."""

import pytest

from decamp.events.api import Pin
from decamp.events.commands import Drill, Prepare, Save
from decamp.events.model import Owner, Server
from decamp.events.reports import Failure, FailureKind, Phase
from support.core import Bench, rules

V1 = {"gpus": 1, "versions": {"model": "1"}}


@pytest.fixture
def bench():
    bench = Bench(rules(rest="retention: {keep_last: 1}\n"))
    bench.node("a", 1, host={"versions": {"vllm": "0.9"}})
    bench.run("web", **V1)
    bench.ask("checkpoint", "web")
    bench.request(Pin, job="web")
    return bench


def spare(bench, name="b", vllm="0.9", **fields):
    bench.node(name, 1, host={"versions": {"vllm": vllm}}, **fields)


def test_a_seed_outlives_its_pin_until_the_replica_has_a_checkpoint_of_its_own(bench):
    (seed,) = bench.checkpoints("web")
    ticket = bench.run("twin", warm_from="web", **V1)
    bench.request(Pin, job="web", pinned=False)
    bench.ask("checkpoint", "web")
    bench.restart()
    spare(bench)
    assert f"warm from checkpoint {seed} of web" in bench.outcomes[ticket].message
    bench.report("twin", Phase.BROKEN)
    images = [each.image for each in bench.commands(Prepare, "twin")]
    assert [(each.job, each.number) for each in images] == [(bench.job("web").uid, seed)] * 2

    bench.ask("checkpoint", "twin")
    assert bench.commands(Save, "twin")[0].base is None
    assert seed not in bench.checkpoints("web")


@pytest.mark.parametrize(
    ("model", "vllm", "why"),
    [("2", "0.9", "made with model 1, and the job's is 2"), ("1", "1.0", "declares vllm 1.0")],
)
def test_a_changed_version_starts_cold_and_says_why(bench, model, vllm, why):
    spare(bench, vllm=vllm)
    bench.ask_node("cordon", "a")
    outcome = bench.outcomes[bench.run("twin", warm_from="web", gpus=1, versions={"model": model})]
    assert outcome.ok and why in outcome.message
    assert bench.commands(Prepare, "twin")[0].image is None
    assert bench.story("twin", "cold_start")[0].reasons[0].code == "invalid"


def test_a_damaged_seed_is_marked_and_the_replica_starts_cold(bench):
    spare(bench)
    damage = Failure(code="image_damaged", message="a bad chunk", kind=FailureKind.IMAGE)
    bench.fail = lambda command: damage if getattr(command, "image", None) else None
    assert "a bad chunk" in bench.outcomes[bench.run("twin", warm_from="web", **V1)].message
    assert bench.query("checkpoints", job="web").checkpoints[0].fault == "a bad chunk"


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"gpus": 2}, "the same count of GPUs: 1, and not 2"),
        ({"members": 2, "reconnects": True}, "the same count of members"),
        ({"server": Server(port=80)}, "the same port: none, and not 80"),
        ({"owner": Owner(uid=7, gid=7)}, "belongs to user 1000"),
        ({"warm_from": "wbe"}, "no job named 'wbe'"),
    ],
)
def test_a_replica_that_the_image_does_not_fit_is_refused(bench, fields, why):
    outcome = bench.outcomes[bench.run("twin", **V1 | {"warm_from": "web"} | fields)]
    assert not outcome.ok and why in outcome.message


def test_a_replica_needs_a_pinned_checkpoint(bench):
    bench.request(Pin, job="web", pinned=False)
    assert "checkpoints pin web" in bench.outcomes[bench.run("twin", warm_from="web", **V1)].message


@pytest.mark.parametrize("blame", [None, FailureKind.CHANGED, FailureKind.IMAGE])
def test_a_drill_condemns_a_checkpoint_only_for_damage(bench, blame):
    (number,) = bench.serials("web")
    failure = blame and Failure(code="x", message="the cause", kind=blame)
    bench.damage = lambda command: {number: failure} if failure else {}
    outcome = bench.outcomes[bench.ask("drill", "web")]
    assert (outcome.ok, "the cause" in outcome.message) == (not blame, bool(blame))
    assert bool(bench.query("checkpoints").checkpoints[0].fault) == (blame is FailureKind.IMAGE)


def test_a_drill_goes_to_a_compatible_node_that_is_not_under_notice(bench):
    bench.ask_node("cordon", "a")
    spare(bench, chip="A100")
    assert "no node can restore" in bench.outcomes[bench.ask("drill", "web")].message
    spare(bench, "c", heartbeat=5)
    bench.slow = lambda command: isinstance(command, Drill)
    ticket = bench.ask("drill", "web")
    bench.ask("verify", "web")
    assert ([each.node for each in bench.unanswered], ticket in bench.outcomes) == (["c"], False)
    bench.wait(30)
    assert "c is out of touch" in bench.outcomes[ticket].message


def test_a_job_does_not_start_cold_while_a_node_with_its_versions_is_merely_busy(bench):
    bench.ask("suspend", "web")
    bench.run("other", gpus=1)
    spare(bench, vllm="1.0")
    bench.ask("resume", "web")
    bench.wait(3600)
    assert bench.where("web") == ("waiting", None)
    bench.ask("cancel", "other")
    assert bench.commands(Prepare, "web")[-1].image


def test_a_replica_starts_warm_from_a_checkpoint_that_is_unpinned_in_the_same_turn(bench):
    spare(bench)
    for _ in range(2):
        bench.ask("checkpoint", "web")
    twin = bench.submission("twin", warm_from="web", **V1)
    bench.give(twin, Pin(ticket="unpin", job="web", pinned=False))
    assert "warm from" in bench.outcomes[twin.ticket].message
