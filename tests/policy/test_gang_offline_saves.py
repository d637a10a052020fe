"""A gang's offline save: the core and the executors' protocol, in simulated time."""

import pytest

from decamp.events.api import JobRequest
from decamp.events.commands import Find, OfflineSaves, Release, Save
from decamp.events.model import Lease
from decamp.events.notices import Notice
from decamp.events.reports import Failure, Phase
from decamp.events.values import as_datetime
from decamp.executors.protocol import member
from decamp.rules import parse_rules
from decamp.simulator.faults.safety import SafetyChecker, Violation
from decamp.simulator.world import InjectedFailure, Workload, World, job_spec, node_info
from decamp.simulator.world.doubles import Engine
from support.core import rules

DUMP = 10
BAD = InjectedFailure(Failure(code="bad", message="no luck"))


class Gang:
    """Rank 0 runs on a and rank 1 on b, which alone watches for reclaims. Node c is free."""

    def __init__(self, *lines, method="application", checked=True, **node_a):
        self.world = world = World(parse_rules(rules(*lines)))
        self.sent, self.story = [], []
        self.safety = SafetyChecker(world)
        world.watchers += [self._note, *[self.safety.check_turn] * checked]
        world.join(node_info("a", heartbeat=5, **node_a))
        world.join(node_info("b", heartbeat=5, watches=True))
        spec = job_spec("g", members=2, method=method, reconnects=True)
        self.uid = world.submit(spec, Workload(dump=DUMP))
        world.run(1)
        self.a, self.b = world.machines["a"], world.machines["b"]
        world.join(node_info("c", heartbeat=5))
        self.checkpoint()
        self.wait(100)
        assert self.job.run.nodes == ["a", "b"]

    def _note(self, output):
        self.sent += output.commands
        self.story += [each.message for each in output.decisions]

    @property
    def job(self):
        return self.world.core.fleet.jobs[self.uid]

    @property
    def phases(self):
        return {it.node.name: it.phase for it in self.world.copies(self.uid)}

    @property
    def lost(self):
        return sum(self.world.accounts()[self.uid].lost.values())

    def wait(self, seconds):
        self.world.run(self.world.elapsed + seconds)

    def checkpoint(self):
        self.world.request(JobRequest, verb="checkpoint", job="g")

    def reclaim(self):
        deadline = as_datetime(self.world.clock.now + 30)
        self.b.see(Notice(kind="spot.reclaim", node="b", id="r", deadline=deadline))

    def withdraw(self):
        self.b.see(Notice(kind="notice.cancel", node="b", id="r"))

    def fail_on(self, node):
        self.world.context.injected = lambda command: (
            BAD if isinstance(command, Save) and command.node == node else None
        )

    def lose_engine(self):
        for machine in self.world.machines.values():
            machine.disconnect()

    def regain_engine(self):
        for machine in self.world.machines.values():
            machine.connect()

    def assert_runs(self, epoch, *nodes):
        assert (self.job.epoch, self.phases) == (epoch, dict.fromkeys(nodes, Phase.RUNNING))
        self.safety.check_world()
        store = self.world.store
        assert store.images[self.uid].keys() == {each.serial for each in self.job.checkpoints}


def test_every_member_gets_the_same_number_and_only_a_watching_node_may_ask():
    gang = Gang()
    lists = {each.node: each.saves for each in gang.sent if isinstance(each, OfflineSaves)}
    (of_a,), (of_b,) = lists["a"], lists["b"]
    assert (of_a.checkpoint, of_a.only_joins, of_b.only_joins) == (of_b.checkpoint, True, False)
    assert "c" not in lists


@pytest.mark.parametrize(
    ("lines", "fields"),
    [
        ((), {"features": frozenset({Lease.FEATURE})}),
        ((), {"method": "criu"}),
        (("name: stay, on: spot.reclaim, do: ignore",), {}),
    ],
)
def test_there_is_none_with_an_older_executor_with_criu_or_against_the_rules(lines, fields):
    gang = Gang(*lines, **fields)
    assert not any(each.saves for each in gang.sent if isinstance(each, OfflineSaves))


@pytest.mark.parametrize("gone", ["", "b", "ab"])
def test_an_engine_that_comes_back_restores_the_gang_from_its_offline_save(gone):
    gang = Gang()
    gang.lose_engine()
    gang.reclaim()
    gang.wait(30)
    assert gang.phases == {"a": Phase.HELD, "b": Phase.HELD}
    for name in gone:
        gang.world.vanish(name)
    gang.wait(1000)
    gang.regain_engine()
    if "a" in gone:
        gang.world.join(node_info("d", heartbeat=5))
    gang.wait(70)
    gang.assert_runs(2, "d" if "a" in gone else "a", "c")
    assert gang.lost == 0


def test_the_rule_says_what_follows():
    gang = Gang("name: park, on: spot.reclaim, do: suspend")
    gang.reclaim()
    gang.wait(30)
    assert (gang.job.state, gang.phases, gang.lost) == ("suspended", {}, 0)


@pytest.mark.parametrize("heard", [True, False])
def test_the_others_finish_their_parts_although_the_reclaimed_node_is_lost_first(heard):
    gang = Gang()
    gang.b.disconnect()
    if not heard:
        gang.a.disconnect()
    gang.reclaim()
    gang.wait(3 + DUMP + 0.5)
    assert gang.phases == {"a": Phase.SAVING, "b": Phase.HELD}
    gang.world.vanish("b")
    gang.world.notify("node.lost", node="b")
    gang.wait(0.5)
    gang.a.connect()
    gang.wait(0.5)
    assert gang.phases == {"a": Phase.SAVING}
    gang.wait(70)
    gang.assert_runs(2, "a", "c")
    assert gang.lost == 0


def test_the_others_are_stopped_at_once_if_the_lost_member_has_no_image():
    gang = Gang()
    gang.b.disconnect()
    gang.reclaim()
    gang.wait(DUMP)
    gang.world.vanish("b")
    gang.world.notify("node.lost", node="b")
    gang.wait(1)
    assert Phase.SAVING not in gang.phases.values()
    gang.wait(70)
    gang.assert_runs(2, "a", "c")
    assert gang.lost > 0


@pytest.mark.parametrize("verb", ["checkpoint", "move"])
def test_a_member_that_is_held_for_the_engines_save_joins_with_that_image(verb):
    gang = Gang()
    gang.b.disconnect()
    gang.world.request(JobRequest, verb=verb, job="g")
    gang.wait(DUMP + 1)
    assert gang.phases == {"a": Phase.HELD, "b": Phase.RUNNING}
    gang.reclaim()
    gang.wait(6)
    assert gang.phases == {"a": Phase.HELD, "b": Phase.SAVING}
    gang.wait(DUMP)
    gang.world.vanish("b")
    gang.wait(70)
    gang.assert_runs(2, "a", "c")
    assert gang.lost == 0


def test_after_one_part_fails_all_run_on_and_the_next_reclaim_gets_a_new_number():
    gang = Gang()
    first = gang.job.run.offline_checkpoint
    gang.fail_on("a")
    gang.lose_engine()
    gang.reclaim()
    gang.wait(20)
    gang.fail_on(None)
    gang.withdraw()
    gang.wait(600)
    assert gang.phases == {"a": Phase.RUNNING, "b": Phase.HELD}
    gang.regain_engine()
    gang.wait(10)
    gang.assert_runs(1, "a", "b")
    assert any("rank 0 on a: no luck" in each for each in gang.story)

    gang.reclaim()
    gang.wait(70)
    gang.assert_runs(2, "a", "c")
    assert gang.lost == 0 and gang.job.restored > first


def test_a_held_member_runs_to_its_end_if_another_has_finished():
    gang = Gang()
    gang.lose_engine()
    gang.a.live[0].exit(0)
    gang.reclaim()
    gang.wait(20)
    gang.regain_engine()
    gang.wait(10)
    gang.assert_runs(1, "b")


def test_a_member_that_never_joins_holds_the_gang_up_only_for_a_while():
    gang = Gang()
    gang.world.store.cut_off.add(gang.a.info.incarnation)
    gang.reclaim()
    gang.wait(600)
    assert gang.phases == {"a": Phase.RUNNING, "b": Phase.HELD}
    gang.world.join(node_info("d", heartbeat=5))
    gang.wait(200)
    assert any("has waited too long for a" in each for each in gang.story)
    assert gang.job.epoch > 1 and set(gang.phases.values()) == {Phase.RUNNING}
    assert not any(each.offline for each in gang.sent if isinstance(each, Release))


def test_a_release_that_was_sent_before_the_offline_save_does_not_end_its_hold(monkeypatch):
    def release_late():
        gang = Gang()
        gang.world.network.carry = lambda message, arrive: gang.world.clock.after(
            5 if isinstance(message, Release) and message.node == "b" else 0, arrive
        )
        gang.checkpoint()
        gang.wait(DUMP + 0.5)
        gang.reclaim()
        gang.wait(3.5)
        gang.world.network.carry = lambda message, arrive: None
        gang.wait(20)
        gang.safety.check_world()
        return gang.phases

    assert release_late() == {"a": Phase.HELD, "b": Phase.HELD}
    monkeypatch.setattr(member, "is_barred", lambda status, command: False)
    with pytest.raises(Violation, match="runs on after its gang's final checkpoint"):
        release_late()


@pytest.mark.parametrize("gone", [False, True])
def test_the_save_is_used_although_the_journal_is_lost(gone):
    gang = Gang(checked=False)
    gang.lose_engine()
    gang.reclaim()
    gang.wait(30)
    gang.world.engine = Engine(gang.world.core.fleet.rules)
    if gone:
        gang.world.vanish("b")
    gang.regain_engine()
    gang.wait(60)
    if gone:
        assert (gang.job.state, gang.phases) == ("suspended", {"a": Phase.HELD})
        gang.world.request(JobRequest, verb="resume", job="g")
    gang.wait(300)
    assert gang.phases == {"a": Phase.RUNNING, "c": Phase.RUNNING}
    assert gang.lost == 0


def test_the_store_is_not_searched_while_nothing_is_wrong():
    gang = Gang()
    gang.checkpoint()
    gang.wait(100)
    assert not any(isinstance(each, Find) for each in gang.sent)
