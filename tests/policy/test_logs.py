"""Whom the engine lets read a log, and which node it asks to send it."""

import pytest

from decamp.events.commands import Prepare
from decamp.events.logs import FEATURE, LogQuery
from decamp.events.model import Owner
from decamp.events.reports import Failure, FailureKind, Phase
from decamp.policy.engine.serving.log_routes import route
from support.core import Bench, rules

OWNER, OTHER = Owner(uid=1000, gid=1000), Owner(uid=2000, gid=2000)


@pytest.fixture
def bench():
    bench = Bench(rules())
    for name in "abc":
        bench.node(name, features={FEATURE})
    bench.run("job", log="/log", node="a")
    return bench


def ask(bench, sender="admin.all", user=OWNER, job="job", **fields):
    query = LogQuery(ticket="t", job=bench.job(job).uid, user=user, **fields)
    return route(bench.core.fleet, sender, query)


def test_a_readers_own_word_counts_only_where_the_server_says_nothing(bench):
    bench.ask("checkpoint", "job")
    found, command = ask(bench, "bob.2000.2000", OWNER)
    assert (found.refusal, command) == ("forbidden", None)
    for sender, user in [("ana.1000.1000", OTHER), ("admin.all", OTHER), ("cli", OWNER)]:
        _, command = ask(bench, sender, user, source=1)
        assert command.image and command.other_user is None
    _, command = ask(bench, "cli", OTHER, source=1)
    assert (command.image, command.other_user, command.owner) == (None, OTHER, OWNER)


def test_a_checkpoint_is_called_stale_only_if_the_job_has_run_since(bench):
    def is_stale():
        return ask(bench, source=1)[0].stale_checkpoint is not None

    bench.ask("checkpoint", "job")
    assert is_stale()
    bench.ask("suspend", "job")
    bench.ask_node("fence", "a")
    assert ask(bench)[0].error == "a is gone" and not is_stale()
    bench.ask("resume", "job")
    assert is_stale()
    bench.report("job", Phase.EXITED, exit_code=0)
    assert is_stale()


def test_a_node_where_a_restore_has_only_failed_is_not_asked(bench):
    failure = Failure(code="criu_failed", message="no", kind=FailureKind.NODE)
    bench.ask("suspend", "job")
    bench.ask_node("cordon", "a")
    bench.fail = lambda command: failure if isinstance(command, Prepare) else None
    bench.ask("resume", "job")
    assert bench.story("job", "start_failed") and ask(bench)[0].node == "a"
    bench.ask("cancel", "job")
    assert ask(bench)[0].node == "a"


def test_an_older_executor_is_not_waited_for(bench):
    bench.node("old")
    bench.run("elder", log="/log", node="old")
    found, command = ask(bench, job="elder")
    assert "needs an upgrade" in found.error and found.more and command is None
