"""Jobs of several members."""

import pytest

from decamp.events.api import Rescan
from decamp.events.commands import (
    Activate,
    ListImages,
    OfflineSaves,
    Prefetch,
    Prepare,
    Release,
    Save,
    Stop,
)
from decamp.events.model import Lease
from decamp.events.notices import Notice
from decamp.events.reports import (
    Failure,
    FailureKind,
    MemberDetails,
    MemberHeartbeat,
    MemberReport,
    Phase,
    Usage,
)
from decamp.policy.core import Core
from support.core import GB, Bench, is_save, rules

BAD = Failure(code="bad", message="no luck", kind=FailureKind.TRANSIENT)


def gang(nodes="abc", *lines, **fields):
    """Ranks 0 and 1 run on a and b, and have one checkpoint."""
    bench = Bench(rules(*lines))
    for name in nodes:
        bench.node(name, 1, address=f"{name}.net", **fields)
    bench.run("g", members=2, gpus=1, reconnects=True)
    bench.ask("checkpoint", "g")
    assert (bench.job("g").nodes, len(bench.checkpoints("g"))) == (("a", "b"), 1)
    return bench


def on(node, kind):
    return lambda command: command.node == node and isinstance(command, kind)


def restored(bench):
    """The checkpoint that each rank was last started from."""
    return [(each.image.checkpoint, each.image.rank) for each in bench.commands(Prepare)[-2:]]


def test_members_are_placed_all_or_none_and_run_only_when_all_are_prepared():
    bench = Bench(rules())
    bench.node("a", 1, address="a.net")
    bench.run("g", members=2, gpus=1, signal="USR1")
    assert "needs 2 nodes at once, and 1 would do" in bench.job("g").reason
    assert bench.query().nodes[0].gpus_free == 1

    bench.slow = on("b", Prepare)
    bench.node("b", 1, address="b.net")
    assert not bench.commands(Activate)
    bench.finish()
    assert bench.where("g") == ("running", "a")
    assert {each.peers for each in bench.commands(Prepare)} == {("a.net", "b.net")}
    assert [node.jobs for node in bench.query().nodes] == [("g",), ("g",)]


@pytest.mark.parametrize(
    ("fields", "method"),
    [
        ({"reconnects": True}, "criu"),
        ({"addresses": ["10.8.0.1/24", "10.8.0.2/24"], "signal": "USR1"}, "criu"),
        ({"signal": "USR1"}, "application"),
        ({"signal": "USR1", "method": "criu"}, None),
        ({}, None),
    ],
)
def test_criu_is_for_gangs_whose_connections_can_be_kept_or_remade(fields, method):
    bench = Bench(rules())
    for name in "ab":
        bench.node(name, features={"bridge"})
    outcome = bench.outcomes[bench.run("g", members=2, **fields)]
    assert outcome.ok == (method is not None)
    if method:
        bench.ask("checkpoint", "g")
        assert {each.method for each in bench.commands(Save)} == {method}
    else:
        assert "declare `reconnects`" in outcome.message


def test_a_notice_for_one_node_holds_all_and_moves_that_member():
    bench = gang(watches=True)
    plan = bench.query("plan", notice=Notice(kind="spot.reclaim", node="b"))
    assert plan.decisions[-1].message == "would go to a, c"

    bench.slow = on("a", Stop)
    ticket = bench.notify("spot.reclaim", 120, node="b")
    number = bench.serials("g")[-1]
    assert all(each.final and each.hold for each in bench.commands(Save)[-2:])
    assert len(bench.commands(Prepare)) == 2  # Its GPU on a is not free yet.
    bench.restart()
    bench.finish()
    assert (bench.job("g").nodes, restored(bench)) == (("a", "c"), [(number, 0), (number, 1)])
    assert bench.outcomes[ticket].ok
    hints = [(each.node, each.rank) for each in bench.sent if isinstance(each, Prefetch)]
    assert hints == [("c", 1)]
    assert not any(each.saves for each in bench.sent if isinstance(each, OfflineSaves))


@pytest.mark.parametrize(("nodes", "after"), [("abc", {"b", "c"}), ("abcd", {"c", "d"})])
def test_a_move_by_hand_leaves_as_many_nodes_as_it_can(nodes, after):
    bench = gang(nodes)
    assert bench.outcomes[bench.ask("move", "g")].ok
    assert set(bench.job("g").nodes) == after


def test_one_failed_save_releases_all_without_waiting_for_the_others():
    bench = gang()
    before = bench.checkpoints("g")
    bench.slow = on("a", Save)
    bench.fail = lambda command: BAD if is_save(command) else None
    outcome = bench.outcomes[bench.ask("move", "g")]
    assert (outcome.ok, bench.checkpoints("g")) == (False, before)
    assert "runs on: rank 1 on b: no luck" in outcome.message
    assert [each.node for each in bench.commands(Release)[2:]] == ["a", "b"]
    assert bench.query().nodes[2].gpus_free == 1


def test_images_are_no_checkpoint_if_a_member_went_on_before_its_release():
    bench = gang()
    before = bench.serials("g")
    bench.fail = lambda command: BAD if on("a", Release)(command) else None
    assert not bench.outcomes[bench.ask("checkpoint", "g")].ok
    assert bench.serials("g") == before == [number for _, number in bench.stored]


def test_a_member_that_is_lost_after_its_final_image_costs_no_work():
    bench = gang()
    bench.slow = on("a", Save)
    bench.notify("spot.reclaim", 120, node="b")
    bench.notify("node.lost", node="b")
    bench.finish(5)
    assert bench.job("g").nodes == ("a", "c")
    assert restored(bench)[0][0] == bench.commands(Save)[-1].serial


@pytest.mark.parametrize("written", [True, False])
def test_only_a_whole_set_of_final_images_shows_that_a_silent_gang_is_over(written):
    bench = gang()
    bench.slow = lambda command: command.node == "b"
    bench.notify("spot.reclaim", 120, node="b")
    if written:
        bench.write(bench.unanswered[-1])
    bench.notify("node.silent", node="b")
    assert bench.job("g").nodes == (("a", "c") if written else ("a", "b"))
    assert len(bench.commands(Release)) == 2  # Those of its first checkpoint.


@pytest.mark.parametrize("news", ["lost", "broken", "was silent"])
def test_a_survivor_that_exits_first_is_not_blamed(news):
    bench = gang()
    (number,) = bench.serials("g")
    bench.slow = on("b", Stop)
    bench.report("g", Phase.EXITED, exit_code=1)
    assert bench.job("g").state == "running"
    if news == "lost":
        bench.notify("node.lost", node="b")
    elif news == "broken":
        bench.report("g", Phase.BROKEN, rank=1, failure=BAD)
    else:
        bench.notify("node.silent", node="b")
        bench.wait(600)
        assert bench.job("g").epoch == 1  # Rank 1 may still be running.
        bench.slow = lambda command: False
        bench.beat("b")
    bench.wait(5)
    assert (bench.job("g").state, restored(bench)) == ("running", [(number, 0), (number, 1)])


def test_a_member_that_fails_among_healthy_peers_fails_the_gang():
    bench = gang()
    bench.report("g", Phase.EXITED, rank=1, exit_code=3)
    job = bench.job("g")
    assert (job.state, job.exit_code) == ("failed", 3)
    assert job.reason == "rank 1 on b: exited with code 3"
    assert [each.node for each in bench.commands(Stop)] == ["a"]


def test_a_gang_succeeds_with_its_last_member_and_cannot_be_saved_after_its_first():
    bench = gang()
    bench.report("g", Phase.EXITED, exit_code=0)
    assert "rank 0 has ended" in bench.outcomes[bench.ask("checkpoint", "g")].message
    assert [node.gpus_free for node in bench.query().nodes] == [1, 0, 1]
    bench.notify("node.lost", node="a")
    assert (bench.job("g").state, bench.job("g").epoch) == ("running", 1)
    bench.report("g", Phase.EXITED, rank=1, exit_code=0)
    assert (bench.job("g").state, bench.job("g").exit_code) == ("succeeded", 0)


def test_a_failed_restore_bars_only_the_node_that_it_failed_on():
    bench = gang("abcd")
    bench.fail = lambda c: Failure(code="bad", message="no") if on("c", Prepare)(c) else None
    bench.notify("spot.reclaim", 120, node="b")
    assert (bench.job("g").nodes, bench.refusals("g")["c"]) == (("a", "d"), "bad")


def test_ranks_change_places_when_only_that_fits_their_images():
    bench = Bench(rules())
    bench.node("a", host={"cpu_features": {"sse"}})
    bench.node("b", host={"cpu_features": {"sse", "avx"}})
    bench.run("g", members=2, reconnects=True)
    bench.node("c", host={"cpu_features": {"sse", "avx"}})
    bench.node("d", host={"cpu_features": {"sse"}})
    bench.ask_node("cordon", "b")
    bench.ask("move", "g")
    assert bench.job("g").nodes == ("d", "c")


def test_all_members_use_one_store():
    bench = Bench(rules())
    for name, store in zip("abc", "stt", strict=True):
        bench.node(name, host={"store": store})
    bench.run("g", members=2, reconnects=True)
    assert bench.job("g").nodes == ("b", "c")


def test_small_gangs_do_not_starve_a_large_one_unless_it_could_never_run():
    bench = gang("abcd")
    bench.run("hopeless", members=5, gpus=1, reconnects=True)
    bench.run("large", members=4, gpus=1, reconnects=True)
    bench.run("small", members=2, gpus=1, reconnects=True)
    assert "its room is kept for large, which is ahead" in bench.job("small").reason
    for done, running in (("g", "large"), ("large", "small")):
        bench.ask("cancel", done)
        assert [job.name for job in bench.query().jobs if job.state == "running"] == [running]


@pytest.mark.parametrize(("bandwidth", "seconds"), [(None, 10), (GB, 20)])
def test_members_save_side_by_side_unless_the_store_is_the_limit(bandwidth, seconds):
    bench = Bench(rules())
    for name in "ab":
        bench.node(name, store_bandwidth=bandwidth)
    bench.run("g", size=10 * GB, members=2, reconnects=True)
    assert bench.job("g").save_estimate == seconds


def forget_all(bench):
    bench.core, bench.journal = Core(bench.rules), {}
    for name in list(bench.infos):
        bench.node(name, 1, heartbeat=1e7)


def claim(bench, prepare, phase, serial):
    known = prepare.model_dump(include={"node", "incarnation", "member", "spec", "gpus"})
    bench.give(MemberDetails(phase=phase, serial=serial, **known))


def test_a_gang_is_adopted_once_all_its_ranks_are_found_and_none_stays_held():
    bench = gang()
    first, second = bench.commands(Prepare)
    forget_all(bench)
    claim(bench, first, Phase.RUNNING, 10)
    assert "1 of its 2 members were found" in bench.job("g").reason
    assert [node.gpus_free for node in bench.query().nodes] == [0, 1, 1]
    claim(bench, second, Phase.HELD, 9)
    assert (bench.job("g").state, bench.job("g").nodes) == ("running", ("a", "b"))
    assert (len(bench.commands(Release)), bench.commands(Stop)) == (4, [])


def test_a_final_save_that_was_adopted_is_looked_for_when_its_gang_is_given_up():
    bench = gang()
    first, second = bench.commands(Prepare)
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="b")
    saves = bench.commands(Save)[-2:]
    number = saves[0].serial
    forget_all(bench)
    for prepare in (first, second):
        claim(bench, prepare, Phase.HELD, number)
    for save in saves:
        bench.write(save)
    bench.notify("node.lost", node="b")
    assert restored(bench)[0][0] == number


@pytest.mark.parametrize("last", ["incomplete", "perhaps of two instants"])
def test_a_rescan_passes_over_a_set_of_images_that_proves_nothing(last):
    bench = gang()
    before = bench.checkpoints("g")
    bench.slow = is_save
    bench.ask("checkpoint", "g")
    for save in bench.unanswered[last == "incomplete" :]:
        bench.write(save)
    forget_all(bench)
    bench.request(Rescan)
    assert bench.checkpoints("g") == before


def test_status_warns_of_what_would_block_any_members_dump():
    bench = gang()
    usage = Usage(host_bytes=GB, refusal_codes=("io_uring",))
    bench.beat(
        "b", members=[MemberHeartbeat(member=bench.commands(Activate)[1].member, usage=usage)]
    )
    assert "it cannot be saved: rank 1 on b: the job uses io_uring" in bench.job("g").warnings[0]


def test_what_a_node_remarks_is_told_once():
    bench = gang()
    bench.slow = lambda command: isinstance(command, Prepare)
    bench.ask("move", "g")
    last = bench.unanswered[-1]
    known = last.model_dump(include={"node", "incarnation", "member"})
    report = MemberReport(phase=Phase.PREPARED, answered=last.serial, remark="news", **known)
    bench.give(report, report)
    assert [each.message for each in bench.story("g", "remark")] == [f"rank 1 on {last.node}: news"]


def test_a_save_that_was_never_committed_is_not_recalled_although_it_has_every_rank():
    bench = Bench(rules())
    for name in "abc":
        bench.node(name, 1, address=f"{name}.net", features={Lease.FEATURE})
    bench.run("g", members=2, gpus=1, reconnects=True)
    bench.slow = on("b", Save)
    bench.ask("checkpoint", "g")
    bench.write(bench.unanswered[-1])  # Perhaps long after the other member has gone on.
    bench.restart()
    bench.notify("node.lost", node="b")
    assert bench.commands(ListImages)
    assert not bench.checkpoints("g")
