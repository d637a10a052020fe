import inspect
import re
from collections import Counter

import pytest
from click.testing import CliRunner

from decamp.events.api import JobRequest
from decamp.events.commands import Save
from decamp.executors.protocol.lease_term import Term
from decamp.policy.core.checkpoints import retention
from decamp.policy.core.inputs import member_reports
from decamp.policy.core.intents import blocking, budgets, move_checks
from decamp.policy.core.nodes import conditions, leases, liveness
from decamp.policy.core.outputs import outbox
from decamp.policy.core.recovery import adoption, rescan
from decamp.policy.core.runs import endings, members, queued, transitions
from decamp.policy.core.scheduler import fallback, nominations, ports, room, scheduling, victims
from decamp.policy.core.state import lease_records
from decamp.policy.core.state.intent import Intent
from decamp.rules import load_rules, parse_rules
from decamp.simulator.faults import run_seed
from decamp.simulator.faults.__main__ import main
from decamp.simulator.faults.exemptions import Exemption
from decamp.simulator.faults.flapping import FlappingChecker
from decamp.simulator.faults.rng import Rng
from decamp.simulator.faults.safety import SafetyChecker, Violation, demand
from decamp.simulator.faults.yields import YieldChecker
from decamp.simulator.world import Workload, World, job_spec, node_info
from decamp.simulator.world.lease_folder import LeaseFolder

FAULTS = {
    *("message lost", "message repeated", "message delayed", "engine crash", "bus down"),
    *("executor frozen", "executor killed", "partition", "clock skew", "store down"),
    *("save fails", "start fails", "image damaged", "node vanishes", "node reboots", "job exits"),
    *("drill fails", "drill hangs", "times a check refused a move"),
    *("reclaim unheard", "fleet split", "rescan", "times adopted", "times found"),
    *("journal rewritten", "journal lost", "journal's end lost"),
    *("cut off the store", "isolated", "name reused", "state folder lost", "shutdown's signal"),
    *("times a node was found dead", "times a gang began an offline save"),
    *("job is idle", "client connects", "receiver down", "times a job came back from a yield"),
    *("times a rule moved or resumed a job", "times a job was parked", "times a client woke a job"),
    "times a rule called for a job's end",
}
A_SECOND_COPY = "several live copies|is running, and is stopped with no reason|computes in several"
BY_AGE_ALONE = "{each.serial for each in job.checkpoints if fleet.now < each.at + max_age}"


def plant(monkeypatch, module, name, sound, faulty):
    """Replace one function of the core by itself with a line changed."""
    source = inspect.getsource(getattr(module, name))
    assert source.count(sound) == 1
    scope = dict(vars(module))
    exec(source.replace(sound, faulty), scope)
    monkeypatch.setattr(module, name, scope[name])


def first_failure(likely=0, *, impatient=False):
    """Some bugs show in one seed of a hundred, and any change to the core deals the seeds anew.

    `likely` is the seed that last caught this one, which saves the search while it still does.
    """
    seeds = (seed for seed in (likely, *range(1500)) if not Rng(seed).busy)
    chosen = (seed for seed in seeds if not impatient or Rng(seed).impatient)
    return next(filter(None, (run_seed(seed).broken for seed in chosen)), "not caught")


def is_caught(complaint, likely, *, calm=True):
    """Whether a busy seed catches the bug by one particular check. It may trip others too."""
    seeds = (seed for seed in (likely, *range(1000)) if Rng(seed).busy)
    chosen = (seed for seed in seeds if Rng(seed).calm == calm)
    return any(complaint in (run_seed(seed).broken or "") for seed in chosen)


def test_a_hundred_seeds_meet_every_fault_and_keep_every_promise():
    tally, exemptions = Counter(), Counter()
    for seed in (*range(100), 125):  # In none of the hundred does a client wake a job.
        trial = run_seed(seed)
        assert trial.broken is None, f"python -m decamp.simulator.faults --first {seed} --seeds 1"
        tally += trial.tally
        exemptions += trial.exemptions
    assert tally.keys() >= FAULTS
    assert min(tally["times saved"], tally["times running"]) > 300
    assert exemptions.total() < 60, exemptions


@pytest.mark.parametrize("seed", [1406, 3099, 9431])
def test_a_seed_that_meets_a_rare_race_keeps_every_promise(seed):
    """A forgotten start on shared GPUs, a listed set that is torn, and a late offline part."""
    assert run_seed(seed).broken is None


def test_a_seed_tells_the_same_history_however_closely_it_is_watched():
    story = run_seed(7).history
    assert run_seed(7).history == story
    watched = iter(run_seed(7, verbose=True).history)
    assert all(line in watched for line in story)


def test_a_core_with_no_epoch_check_is_caught(monkeypatch):
    plant(monkeypatch, member_reports, "observe", " or run.epoch != report.member.epoch", "")
    assert re.search(A_SECOND_COPY, first_failure(14))


def test_a_core_that_never_releases_a_reservation_is_caught(monkeypatch):
    plant(monkeypatch, member_reports, "observe", "job.terminating.remove(old)", "pass")
    assert "still has GPUs reserved" in first_failure(1)


def test_retention_that_takes_the_last_good_image_is_caught(monkeypatch):
    plant(monkeypatch, retention, "apply", "_worth_keeping(fleet, job)", BY_AGE_ALONE)
    assert re.search("(has lost (its newest good|the)|yet has no) checkpoint", first_failure(24))


def test_a_prune_that_takes_an_image_made_offline_is_caught(monkeypatch):
    plant(monkeypatch, retention, "prune", "for each in searches for", "for each in () for")
    assert re.search("has been pruned|deleted from the store", first_failure(27))


def test_a_core_that_does_not_look_for_an_image_made_alone_is_caught(monkeypatch):
    plant(monkeypatch, endings, "cut_short", ":= run.unanswered", ":= ()")
    assert "is started without a look at checkpoint" in first_failure(39)


def test_a_core_that_does_not_outwait_a_lease_is_caught(monkeypatch):
    plant(monkeypatch, liveness, "lease_outlasted", "job.spec.lease * _CLOCK_DRIFT", "0")
    assert "computes in several places" in first_failure(104)


def test_a_core_that_takes_a_lease_for_expired_too_early_is_caught(monkeypatch):
    plant(monkeypatch, leases, "outlasts", "seconds * _CLOCK_DRIFT", "0")
    assert "computes in several places" in first_failure(2)


def test_a_fence_that_does_not_wait_for_its_revocation_to_be_seen_is_caught(monkeypatch):
    plant(monkeypatch, leases, "_quiet_needed", "lease.interval + max", "0 * max")
    assert "computes in several places" in first_failure(49)


def test_a_copy_that_does_not_freeze_without_its_lease_is_caught(monkeypatch):
    monkeypatch.setattr(Term, "holds", lambda term, now: term.ends > 0)
    assert "computes in several places" in first_failure(38)


def test_a_start_that_ignores_another_copys_lease_is_caught(monkeypatch):
    monkeypatch.setattr(LeaseFolder, "_of_rank", lambda folder, lease: [])
    assert re.search(f"{A_SECOND_COPY}|from zero unasked", first_failure(108))


def test_a_core_that_starts_cold_unasked_is_caught(monkeypatch):
    plant(monkeypatch, scheduling, "_without_checkpoint", "elif plan.may_start_cold:", "elif True:")
    assert "from zero unasked" in first_failure(8)


def test_a_core_that_takes_a_shutdowns_exit_for_a_success_is_caught(monkeypatch):
    monkeypatch.setattr(endings, "as_interruption", lambda fleet, node, report: report)
    assert "is said to have succeeded, but its work is not done" in first_failure(184)


def test_a_core_that_leaves_a_dead_nodes_job_waiting_is_caught(monkeypatch):
    monkeypatch.setattr(lease_records, "has_expired", lambda fleet, job, node: False)
    assert "which is dead" in first_failure(31)


def test_a_partition_guard_that_lets_the_first_node_of_a_partition_through_is_caught(monkeypatch):
    plant(monkeypatch, liveness, "why_held", "_near_onsets(fleet)", "[]")
    assert "fell silent at once" in first_failure(584, impatient=True)


def test_a_rescan_that_starts_what_it_finds_is_caught(monkeypatch):
    def resume(fleet, job):
        adoption.confirm(fleet, job)
        transitions.follow(fleet, job, None, Intent("recover", "manual"), fleet.now)

    monkeypatch.setattr(rescan, "resume", resume, raising=False)
    plant(monkeypatch, rescan, "_recover", "fleet.update(job)", "resume(fleet, job)")
    assert re.search(A_SECOND_COPY, first_failure(1051))


def test_a_rebuild_that_prunes_before_it_has_read_the_store_is_caught(monkeypatch):
    plant(monkeypatch, retention, "_records_incomplete", " or job.is_listing", "")
    assert re.search("has been pruned|deleted from the store", first_failure(112))


def test_a_move_that_ignores_its_failed_drill_is_caught(monkeypatch):
    plant(monkeypatch, move_checks, "_failures", "failures[node] = failure", "pass")
    assert "where its drill has just failed" in first_failure(96)


@pytest.mark.parametrize(
    ("module", "name", "sound", "faulty", "complaint", "likely"),
    [
        (room, "refuse_busy", "if lack.millicpus:", "if False:", "more of the CPUs", 25),
        (room, "refuse_busy", "if lack.memory:", "if False:", "more of the memory", 75),
        (ports, "users", "if other is not job and", "if False and", "more of the ports", 85),
        (nominations, "choose", "chosen[name] = need", "pass", "overtakes", 55),
        (queued, "_plan_room", "if crashing or", "if True or", "room could be made", 245),
        (budgets, "_why_resting", "until <= fleet.now", "True", "flaps: rules have", 5),
        (blocking, "would_leave", '"migrate" if', '"recover" if', "and it is not saved", 55),
        (
            fallback,
            "candidates",
            "checkpoints if only_those",
            "checkpoints[:: -1 if plan.intent.voluntary else 1] if only_those",
            "it does not go on from checkpoint",
            15,
        ),
        (
            move_checks,
            "advance",
            "if intent.needs_target and not f",
            "if False and f",
            "no target",
            5,
        ),
        (budgets, "why_held", "_room(fleet) <= 0", "False", "moves_at_once budget is spent", 55),
        (outbox, "attempted", "if error:", "if False:", "neither delivered nor reported", 45),
    ],
    ids=lambda value: value if isinstance(value, str) and " " not in value else "",
)
def test_a_bug_in_a_busy_fleet_is_caught(
    monkeypatch, module, name, sound, faulty, complaint, likely
):
    plant(monkeypatch, module, name, sound, faulty)
    assert is_caught(complaint, likely)


def test_a_job_that_yields_to_one_of_no_higher_priority_is_caught(monkeypatch):
    plant(monkeypatch, blocking, "would_leave", ">= waiting", "> 1000 + waiting")
    monkeypatch.setattr(victims, "outranks_some", lambda fleet, job: True)
    assert is_caught("no job of higher priority", 25)


def test_an_outbox_that_is_not_journalled_is_caught(monkeypatch):
    plant(monkeypatch, outbox, "add", 'fleet.journal("calls", call.id)', "pass")
    assert is_caught("neither delivered nor reported", 10, calm=False)


def test_a_notice_that_moves_its_job_again_and_again_is_caught(monkeypatch):
    plant(monkeypatch, conditions, "concerns", ".get(job.uid) == run.epoch", ".get(job.uid, 0) > 0")
    monkeypatch.setattr(conditions, "release", lambda *arguments: None)
    assert is_caught("it is started more often than", 40, calm=False)


@pytest.mark.parametrize(
    ("calm", "complaint"),
    [(True, "web was stopped in vain"), (False, "web flaps: it yields again")],
)
def test_a_job_that_takes_back_the_room_that_it_made_is_caught(monkeypatch, calm, complaint):
    def make_room():
        world = World(parse_rules("packs: make-room\nbudgets: {moves_at_once: 2}"))
        loss = SafetyChecker(world).data_loss
        checkers = YieldChecker(world, loss, calm=calm), FlappingChecker(world, loss, Counter())
        world.watchers += [lambda out, it=it: demand(it.check_turn(out)) for it in checkers]
        world.join(node_info("a", gpus=1, parallel_saves=2))
        world.submit(job_spec("web", priority=1, port=80, method="application"), Workload(dump=1))
        world.submit(job_spec("slow", priority=1, gpus=1, method="application"), Workload(dump=60))
        world.run(100)
        world.submit(job_spec("urgent", priority=90, gpus=1, port=80), Workload())
        world.run(300)

    make_room()
    monkeypatch.setattr(room, "nominees_with_port", lambda fleet, job, node: [])
    with pytest.raises(Violation, match=complaint):
        make_room()


def watched_gang():
    world = World(parse_rules("proof: false"))
    world.watchers.append(SafetyChecker(world).check_turn)
    for name in "abc":
        world.join(node_info(name))
    uid = world.submit(job_spec("g", members=2, reconnects=True), Workload(dump=10, patience=1))
    world.run(100)
    return world, uid


def test_a_gang_that_is_committed_although_a_hold_ran_out_is_caught(monkeypatch):
    def save_one_member_late():
        world, uid = watched_gang()
        world.network.carry = lambda message, arrive: world.clock.after(
            200 if isinstance(message, Save) and message.node == "b" else 0, arrive
        )
        world.request(JobRequest, verb="checkpoint", job="g")
        world.run(400)
        return world.core.fleet.jobs[uid]

    assert "rank 0 on a: a member had already gone on" in save_one_member_late().reason
    plant(monkeypatch, members, "_flaw", "(*unsaved, *early)", "unsaved")
    with pytest.raises(Violation, match="at one instant"):
        save_one_member_late()


def test_a_gang_that_is_blamed_for_its_first_exit_is_caught(monkeypatch):
    def lose_a_node_quietly():
        world, uid = watched_gang()
        world.vanish("b")
        world.at(130, lambda: world.notify("node.lost", node="b"))
        world.run(200)
        return world.core.fleet.jobs[uid].run.nodes, world.accounts()[uid].lost

    assert lose_a_node_quietly() == (["a", "c"], {"node lost": 100})
    plant(monkeypatch, members, "_note_loss", "_remoteness(loss) > _remoteness(run.loss)", "False")
    with pytest.raises(Violation, match="is blamed for an exit"):
        lose_a_node_quietly()


@pytest.mark.parametrize(("heard", "epoch"), [(True, 1), (False, 2)])
def test_a_finished_members_reboot_stops_its_gang_only_if_its_exit_was_unheard(heard, epoch):
    world = World(load_rules())
    world.watchers.append(SafetyChecker(world).check_turn)
    for name in "ab":
        world.join(node_info(name))
    uid = world.submit(job_spec("g", members=2, reconnects=True), Workload())
    world.run(100)
    if not heard:
        world.machines["b"].disconnect()
    world.machines["b"].live[0].exit(0)
    world.reboot("b", down=1)
    world.run(200)
    assert world.core.fleet.jobs[uid].epoch == epoch


@pytest.mark.parametrize("planted", ["pass", "raise KeyError('oops')"])
def test_a_failure_prints_its_history_and_a_command_that_replays_it(monkeypatch, planted):
    plant(monkeypatch, member_reports, "observe", "job.terminating.remove(old)", planted)
    result = CliRunner().invoke(main, ["--seeds", "100"])
    *story, verdict, replay = result.output.splitlines()
    assert result.exit_code == 1
    assert any("> placed" in line for line in story)
    again = CliRunner().invoke(main, replay.partition("simulator.faults")[2].split())
    assert again.output.splitlines()[-2] == verdict


def test_the_command_says_how_many_seeds_passed():
    result = CliRunner().invoke(main, ["--seeds", "3", "--first", "500"])
    assert result.exit_code == 0
    assert all(f"  {each}\n" in result.output for each in Exemption)
    assert result.output.endswith("3 of 3 seeds passed, from seed 500\n")
