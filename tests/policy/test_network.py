"""Ports and addresses."""

from decamp.events.commands import Activate, Prepare, Stop
from decamp.events.model import Server
from decamp.events.reports import Phase
from support.core import GB, Bench, rules

WEB = Server(port=8000)


def test_executors_on_one_machine_share_its_ports():
    bench = Bench(rules())
    bench.node("a", address="one")
    bench.node("b", address="one")
    bench.run("web", server=WEB, node="a")
    bench.run("twin", server=WEB)
    bench.run("other", server=Server(port=8001))
    assert bench.refusals("twin") == {"a": "port_busy", "b": "port_busy"}
    assert [bench.job(name).endpoint for name in ("web", "twin", "other")] == [
        "one:8000",
        None,
        "one:8001",
    ]

    bench.ask("move", "web")  # The port that it leaves is kept for it.
    assert (bench.where("web"), bench.where("twin")[0]) == (("running", "b"), "pending")
    bench.ask("cancel", "web")
    assert bench.where("twin")[0] == "running"


def test_a_port_is_not_free_until_the_old_copy_is_gone():
    bench = Bench(rules())
    bench.node("a", address="one")
    bench.node("b", address="one")
    bench.run("web", server=WEB, node="a")
    bench.slow = lambda command: isinstance(command, Stop)
    bench.ask_node("fence", "a")
    assert bench.refusals("web")["b"] == "port_busy"
    bench.finish()
    assert bench.where("web") == ("running", "b")


def test_an_address_belongs_to_one_job_and_frees_the_port():
    bench = Bench(rules())
    bench.node("a", features={"bridge"})
    bench.run("web", server=WEB, addresses=["10.8.0.2/24"])
    bench.run("twin", server=WEB, addresses=["10.8.0.3/24"])
    assert bench.job("twin").endpoint == "10.8.0.3:8000"
    assert bench.commands(Prepare)[-1].peers == ("10.8.0.3",)
    refused = bench.outcomes[bench.run("thief", addresses=["10.8.0.2/16"])]
    assert "10.8.0.2 belongs to web" in refused.message

    bench.report("web", Phase.EXITED, exit_code=1)
    assert bench.outcomes[bench.run("heir", addresses=["10.8.0.2/24"])].ok
    assert "belongs to heir" in bench.outcomes[bench.ask("resume", "web", cold=True)].message


def test_status_says_whether_a_save_fits_the_notice():
    bench = Bench(rules())
    for name, notice in (("calm", None), ("long", 60), ("short", 5)):
        bench.node(name, notice=notice)
        bench.run(name, size=10 * GB, node=name)
    assert [job.save_fits for job in bench.query().jobs] == [None, True, False]


def test_a_server_that_is_not_ready_says_what_it_waits_for():
    bench = Bench(rules())
    bench.node("a")
    bench.slow = lambda command: isinstance(command, Activate)
    bench.run("web", server=Server(ready="http://127.0.0.1:8000/", patience=90))
    assert bench.where("web")[0] == "pending"
    assert bench.job("web").reason == "starting on a; its readiness URL has 1m30s to answer 2xx"
    bench.finish()
    assert (bench.where("web")[0], bench.job("web").reason) == ("running", "")


def test_of_two_jobs_that_ask_for_one_address_in_one_turn_the_second_is_refused():
    bench = Bench(rules())
    bench.node("a", features={"bridge"})
    first, second = (bench.submission(name, addresses=["10.8.0.2/24"]) for name in ("web", "twin"))
    bench.give(first, second)
    assert bench.outcomes[first.ticket].ok
    assert "10.8.0.2 belongs to web" in bench.outcomes[second.ticket].message
