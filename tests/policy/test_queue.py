"""CPUs and memory, and a queue in which no job is starved."""

import pytest

from decamp.events.commands import Save, Stop
from decamp.events.model import Server
from decamp.events.reports import Phase
from support.core import GB, Bench, is_save, rules


@pytest.fixture
def bench():
    return Bench(rules())


def finish(bench, name):
    bench.report(name, Phase.EXITED, exit_code=0)


def running(bench):
    return {job.name for job in bench.query().jobs if job.state == "running"}


@pytest.mark.parametrize(
    ("offered", "asked", "code"),
    [
        ({"cpus": 0.3}, {"cpus": 0.1}, "cpus_busy"),
        ({"memory": 3 * GB}, {"memory": GB}, "memory_busy"),
    ],
)
def test_a_node_takes_what_it_offers_and_no_more(bench, offered, asked, code):
    bench.node("a", **offered)
    for name in "wxyz":
        bench.run(name, **asked)
    assert running(bench) == set("wxy")
    assert bench.refusals("z") == {"a": code}
    finish(bench, "x")
    assert running(bench) == set("wyz")


def test_status_says_what_is_free_and_what_is_needed(bench):
    bench.node("a", cpus=8, memory=10 * GB, price=2.5)
    bench.run("small", cpus=2, memory=4 * GB)
    bench.run("large", cpus=16, memory=GB)
    answer = bench.query()
    (node,), (need,) = answer.nodes, answer.needs
    assert (node.cpus_free, node.memory_free, node.price) == (6, 6 * GB, 2.5)
    assert (need.jobs, need.cpus, need.memory) == (("large",), 16, GB)
    assert bench.refusals("large") == {"a": "too_few_cpus"}


def test_a_job_has_the_memory_that_it_uses_if_it_asked_for_less(bench):
    bench.node("a", memory=10 * GB)
    bench.run("greedy", memory=GB)
    bench.uses("greedy", memory=8 * GB)
    bench.run("next", memory=4 * GB)
    assert bench.job("next").state == "pending"
    bench.uses("greedy", memory=5 * GB)
    assert bench.job("next").state == "running"


def test_restores_count_the_memory_of_their_images(bench):
    bench.node("doomed", parallel_saves=4)
    for name in "wxyz":
        bench.run(name, memory_used=6 * GB)
    bench.node("b", memory=13 * GB)
    bench.node("tiny", memory=GB)
    bench.notify("spot.reclaim", 120, node="doomed")
    assert sorted(job.node or "" for job in bench.query().jobs) == ["", "", "b", "b"]
    assert bench.query().needs[0].memory == 6 * GB


def test_an_older_and_smaller_checkpoint_is_not_restored_for_want_of_memory(bench):
    bench.node("a")
    uid = bench.run("train", memory_used=GB)
    bench.ask("checkpoint", "train")
    bench.memory[uid] = 50 * GB
    bench.node("b", memory=10 * GB)
    bench.notify("spot.reclaim", 120, node="a")
    bench.wait(7200)
    assert bench.job("train").state == "waiting"


@pytest.mark.parametrize("priority", [50, 1000])
def test_later_and_smaller_jobs_do_not_pass_a_large_one(bench, priority):
    bench.node("a", 2)
    bench.run("first", gpus=1)
    bench.run("second", gpus=1)
    bench.wait(1)
    bench.run("large", gpus=2, priority=priority)
    bench.wait(1)
    bench.run("later", gpus=1)
    finish(bench, "first")
    bench.restart()
    bench.run("latest", gpus=1)
    assert running(bench) == {"second"}
    assert bench.job("latest").waits_for == "job_ahead"
    assert "kept for large" in bench.job("latest").reason
    finish(bench, "second")
    assert running(bench) == {"large"}


def test_a_gang_is_not_passed_by_single_jobs(bench):
    for name in "ab":
        bench.node(name, 1)
        bench.run(f"on-{name}", gpus=1)
    bench.run("gang", gpus=1, members=2, method="application", priority=1000)
    bench.run("later", gpus=1, priority=1)
    finish(bench, "on-a")
    assert running(bench) == {"on-b"}
    finish(bench, "on-b")
    assert running(bench) == {"gang"}


def test_what_a_waiting_job_does_not_need_is_used(bench):
    for name in "ab":
        bench.node(name, 2, cpus=8)
        bench.run(f"on-{name}", gpus=1, node=name)
    bench.run("large", gpus=2, cpus=4, priority=90)
    bench.run("beside", cpus=4)
    bench.run("elsewhere", gpus=1)
    bench.run("urgent", gpus=1, priority=99)
    assert running(bench) == {"on-a", "on-b", "beside", "elsewhere", "urgent"}


@pytest.mark.parametrize("asked", [{"gpus": 4}, {"gpus": 2, "members": 2, "method": "application"}])
def test_a_job_that_could_never_start_has_no_nomination(bench, asked):
    bench.node("a", 2)
    bench.run("impossible", priority=1000, **asked)
    bench.run("small", gpus=1)
    assert running(bench) == {"small"}


def test_a_nomination_ends_with_its_job(bench):
    bench.node("a", 2)
    bench.run("first", gpus=1)
    bench.run("large", gpus=2, priority=90)
    bench.run("small", gpus=1)
    bench.ask("cancel", "large")
    assert running(bench) == {"first", "small"}


def test_one_endless_job_does_not_starve_it_while_other_nodes_turn_over(bench):
    bench.node("a", 2)
    bench.node("b", 2)
    bench.run("endless", gpus=1, node="a")
    on_b = ["b1", "b2"]
    for name in on_b:
        bench.run(name, gpus=1, node="b")
    bench.wait(1)
    bench.run("large", gpus=2)
    bench.wait(1)
    for number in range(10):
        bench.run(f"later{number}", gpus=1)
    for _ in range(4):
        bench.wait(1)
        finish(bench, min(running(bench) - {"endless"}, key=lambda it: bench.job(it).since))
        if "large" in running(bench):
            break
    assert bench.where("large") == ("running", "b")
    assert any(bench.job(name).node == "a" for name in running(bench) - {"endless"})


def test_executors_that_share_gpus_share_their_nominations(bench):
    for name in "ab":
        bench.node(name, cards=["GPU-0", "GPU-1"])
    bench.run("first", gpus=1)
    bench.run("large", gpus=2, priority=90)
    bench.run("small", gpus=1)
    assert running(bench) == {"first"}


def test_a_job_that_is_moved_keeps_its_place_in_the_queue(bench):
    bench.node("a", 1)
    bench.run("old", gpus=1)
    bench.wait(1)
    bench.run("new", gpus=1)
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="a")
    bench.finish(5)
    bench.node("b", 1)
    assert running(bench) == {"old"}
    assert len(bench.commands(Save)) == 1


def test_jobs_that_take_its_gpus_and_its_cpus_by_turns_do_not_starve_it(bench):
    bench.node("a", 1, cpus=4)
    bench.run("gpu0", gpus=1)
    bench.run("cpus0", cpus=4)
    bench.wait(1)
    bench.run("both", gpus=1, cpus=4)
    bench.wait(1)
    for number in (1, 2):
        bench.run(f"gpu{number}", gpus=1)
        bench.run(f"cpus{number}", cpus=4)
        bench.wait(1)
    for name in ("gpu0", "cpus0", "gpu1"):
        finish(bench, name)
    assert running(bench) == {"both"}


def test_a_port_is_kept_like_any_other_resource(bench):
    web = {"server": Server(port=80)}
    bench.node("a", 2)
    bench.run("first", gpus=1)
    bench.run("large", gpus=2, priority=90, **web)
    bench.run("later", **web)
    assert bench.refusals("later") == {"a": "nominated"}
    finish(bench, "first")
    assert running(bench) == {"large"}


def test_a_node_that_opens_again_is_nominated_again(bench):
    bench.node("a", 2)
    bench.run("first", gpus=1)
    bench.run("large", gpus=2, priority=90)
    bench.run("small", gpus=1)
    for verb in ("cordon", "uncordon"):
        bench.ask_node(verb, "a")
    assert running(bench) == {"first"}


def test_a_job_that_is_bound_for_a_node_has_overtaken_it_there(bench):
    bench.node("a", 2)
    bench.node("doomed", 2)
    bench.run("endless", gpus=1, node="a")
    bench.run("moving", gpus=1, node="doomed")
    bench.node("b", 2)
    bench.ask_node("cordon", "a")
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="doomed")
    bench.ask_node("uncordon", "a")
    bench.wait(1)
    bench.run("large", gpus=2, priority=90)
    bench.run("small", gpus=1)
    assert bench.where("small") == ("running", "a")


def test_shared_gpus_are_kept_once_for_a_job(bench):
    for name in "ab":
        bench.node(name, cards=["GPU-0", "GPU-1"], cpus=4)
    bench.run("first", cpus=4, node="a")
    bench.run("second", cpus=4, node="b")
    bench.slow = lambda command: isinstance(command, Stop)
    for name in ("first", "second"):
        bench.ask("cancel", name)
    bench.run("large", gpus=1, cpus=4, priority=90)
    bench.run("small", gpus=1)
    assert bench.job("small").state == "running"
