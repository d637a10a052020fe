import copy
import dataclasses
import pickle
from pathlib import Path

import pytest

from decamp.events.kinds import KINDS
from decamp.rules import EventFacts, Facts, JobFacts, NodeFacts, load_rules, parse_rules
from decamp.rules.variables import VARIABLES

NOW = 1_799_143_200.0  # 2027-01-05T10:00:00Z
EXAMPLE = load_rules(Path(__file__).with_name("example.yaml"))


def facts(kind="spot.reclaim", job=None, node=None, **event):
    return Facts(
        NOW,
        JobFacts("train", **job or {}),
        NodeFacts("gpu-7", **node or {}),
        EventFacts(kind, **event) if kind else None,
    )


def when(condition):
    return parse_rules(f"rules:\n- name: a\n  on: spot.reclaim\n  do: ignore\n  when: {condition}")


def test_the_first_matching_rule_wins_and_says_which_were_passed_over():
    assert EXAMPLE.match(facts(job={"priority": 5})).rule.name == "leave-scratch-jobs"
    match = EXAMPLE.match(facts())
    assert match.rule.name == "rescue-from-spot"
    assert [(each.about, each.code, each.message) for each in match.passed] == [
        ("leave-scratch-jobs", "false", "`job.priority < 10` is false")
    ]


def test_every_rules_are_matched_apart_from_on_rules():
    assert EXAMPLE.match_periodic(facts(None)).rule.name == "periodic"
    assert EXAMPLE.match(facts("node.ready")).rule is None


def test_a_rule_set_can_be_copied_and_sent_to_another_process():
    for twin in (copy.deepcopy(EXAMPLE), pickle.loads(pickle.dumps(EXAMPLE))):
        assert twin == EXAMPLE
        assert twin.match(facts()) == EXAMPLE.match(facts())


def test_a_pattern_covers_the_custom_kinds_below_it():
    rules = parse_rules("""
rules:
  - {name: exact, on: custom.power.low, do: suspend}
  - {name: power, on: custom.power.*, do: checkpoint}
  - {name: any, on: [custom.*, node.ready, notice.cancel], do: ignore}
""")
    assert [rule.name for rule in rules.on("custom.power.low")] == ["exact", "power", "any"]
    assert rules.match(facts("custom.power.high")).rule.name == "power"
    for kind in ("custom.powerful", "custom.power", "node.ready", "notice.cancel"):
        assert rules.match(facts(kind)).rule.name == "any"


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (
            "job.labels['team'] == 'x'",
            "the job has no label 'team'; where it may be missing, "
            "write job.labels[?'team'].orValue('')",
        ),
        ("job.labels.size() > 9 || node.labels.zone == 'a'", "the node has no label 'zone'"),
        ("event.deadline > now", "the notice has no deadline; put `event.has_deadline &&`"),
        ("event.deadline <= now", "the notice has no deadline"),
        ("int(job.labels.tier) > 1", "cannot convert string to int"),
        ("job.priority / job.gpus > 1", "divide by zero"),
        (
            "job.name.split('').all(a, " * 7 + "true" + ")" * 7,
            "Iteration budget exceeded",
        ),
    ],
)
def test_a_condition_that_fails_says_why_and_the_next_rule_rescues_the_job(condition, cause):
    match = when(condition).match(facts(job={"labels": {"tier": "gold"}}))
    assert match.rule.name == "default-spot-reclaim"
    [reason] = match.passed
    assert (reason.about, reason.code) == ("a", "error")
    assert cause in reason.message


@pytest.mark.parametrize(
    "condition",
    [
        "job.labels[?'team'].orValue('') == 'x'",
        "has(job.labels.team) && job.labels.team == 'x'",
        "event.has_deadline && event.deadline - now < duration('5m')",
    ],
)
def test_a_guarded_condition_is_simply_false(condition):
    assert [reason.code for reason in when(condition).match(facts()).passed] == ["false"]


@pytest.mark.parametrize(
    ("condition", "given"),
    [
        ("now == timestamp('2027-01-05T10:00:00Z')", {}),
        ("now - event.since == duration('90s')", {"since": NOW - 90}),
        ("event.has_deadline && event.deadline - now == duration('2m')", {"deadline": NOW + 120}),
        ("event.deadline - now > duration('24h')", {"deadline": 2e11}),
        ("job.work_at_risk == duration('1.5s')", {"job": {"work_at_risk": 1.5}}),
        ("(job).size > 16 * 1024 * 1024 * 1024", {"job": {"size": 2**35}}),
        ("job.labels.exists(key, key.startsWith('é'))", {"job": {"labels": {"équipe": "a"}}}),
        ("int(node.driver.split('.')[0]) >= 580", {"node": {"driver": "580.65.06"}}),
    ],
)
def test_conditions_see_facts_as_cel_values(condition, given):
    assert when(condition).match(facts(**given)).rule.name == "a"


def test_every_fact_is_a_variable():
    records = {"event": EventFacts, "job": JobFacts, "node": NodeFacts, "target": NodeFacts}
    names = [f"{o}.{field.name}" for o in records for field in dataclasses.fields(records[o])]
    assert {*names, "now", "event.has_deadline", "event.xid_action"} == set(VARIABLES)
    condition = " && ".join(f"{name} == {name}" for name in VARIABLES)
    rules = parse_rules(
        f"rules: [{{name: a, on: node.lost, do: recover, restore: {{require: {condition}}}}}]"
    )
    assert rules.get("a").restore.refuse(facts(deadline=NOW), NodeFacts("gpu-8")) is None


def test_only_the_facts_that_a_condition_uses_are_read():
    class OnlyPriority:
        priority = 5

    given = Facts(NOW, OnlyPriority(), object(), EventFacts("spot.reclaim"))
    assert when("job.priority < 10").match(given).rule.name == "a"


def test_require_refuses_a_target_with_the_reason():
    restore = EXAMPLE.get("rescue-from-spot").restore
    given = facts(node={"labels": {"zone": "a"}})
    assert restore.refuse(given, NodeFacts("near", labels={"zone": "a"})) is None
    assert restore.refuse(given, NodeFacts("far", labels={"zone": "b"})).endswith("is false")
    assert "the target has no label 'zone'" in restore.refuse(given, NodeFacts("bare"))
    assert EXAMPLE.get("bad-memory").restore.refuse(given, NodeFacts("bare")) is None


def test_a_score_sums_the_preferences_that_are_true():
    rules = parse_rules("""
rules:
  - name: a
    on: spot.reclaim
    do: migrate
    restore:
      prefer:
        - {when: target.gpus > 4, weight: 10}
        - {when: "target.capacity == 'spot'", weight: -2.5}
        - {when: "target.labels.zone == 'a'"}
""")
    score = rules.get("a").restore.score
    assert score(facts(), NodeFacts("n")) == 0
    assert score(facts(), NodeFacts("n", gpus=8, capacity="spot")) == 7.5
    assert score(facts(), NodeFacts("n", gpus=8, labels={"zone": "a"})) == 11


@pytest.mark.parametrize(
    ("condition", "changes"),
    [
        ("now.getHours() < 8", True),
        ("job.run_time > duration('1h')", True),
        ("node.reclaimed", True),
        ("job.name == 'unknown' && job.priority < 10", False),
    ],
)
def test_rules_say_whether_time_alone_can_change_their_match(condition, changes):
    rules = when(condition)
    assert rules.changes_with_time("spot.reclaim") is changes
    assert not rules.changes_with_time("node.drain")
    assert not rules.changes_with_time(None)


@pytest.mark.parametrize(
    ("given", "action"),
    [
        *((facts(kind), "migrate") for kind in ("spot.reclaim", "job.preempt", "node.drain")),
        *((facts(kind), "migrate") for kind in ("node.maintenance", "driver.upgrade")),
        (facts("spot.rebalance"), "checkpoint"),
        *((facts("gpu.fault", xid=xid), "ignore") for xid in (13, 31, 43, 45, 68)),
        *((facts("gpu.fault", xid=xid), "checkpoint") for xid in (63, 92)),
        *((facts("gpu.fault", xid=xid), "recover") for xid in (0, 48, 79, 95)),
        (facts("node.lost"), "recover"),
        (facts("node.silent", node={"reclaimed": True}), "recover"),
        (facts("node.silent", node={"capacity": "spot"}), "ignore"),
        (facts("job.failed", reason="broken", job={"restarts": 2}), "recover"),
        (facts("job.failed", reason="broken", job={"restarts": 3}), "ignore"),
        (facts("job.failed", reason="exited", exit_code=1), "ignore"),
    ],
)
def test_the_default_pack_answers_each_notice(given, action):
    assert load_rules().match(given).rule.do == action


def test_the_default_pack_bides_its_time_where_haste_would_cost():
    rules = load_rules()
    assert rules.match(facts("node.maintenance")).rule.before == 1800
    upgrade = rules.match(facts("driver.upgrade", job={"saves_itself": True})).rule
    assert (upgrade.before, upgrade.method) == (1800, "application")
    assert rules.match(facts("node.silent", node={"reclaimed": True})).rule.for_ == 120
    assert rules.match_periodic(facts(None)).rule.every == "auto"


def test_the_default_pack_leaves_out_only_good_news():
    assert [kind for kind in KINDS if not load_rules().on(kind)] == ["node.ready", "notice.cancel"]
