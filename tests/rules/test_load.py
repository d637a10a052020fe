import json
import os
from pathlib import Path

import pytest

from decamp.rules import RulesError, check_rules, fingerprint, json_schema, load_rules, parse_rules

EXAMPLE = Path(__file__).with_name("example.yaml")


def file_with(*names):
    rules = (f"{{name: {name}, on: custom.{name}, do: ignore}}" for name in names)
    return f"rules: [{', '.join(rules)}]\n"


def own_names(rules):
    return [rule.name for rule in rules.rules if not rule.name.startswith("default-")]


def test_the_example_loads_as_written():
    rules = load_rules(EXAMPLE)
    assert check_rules(EXAMPLE) == []
    assert rules.get("leave-scratch-jobs").on == ("spot.reclaim", "job.preempt")
    restore = rules.get("rescue-from-spot").restore
    assert (restore.wait, restore.otherwise, restore.has_preferences) == (3600, "cold_start", True)
    assert restore.require_text == "target.labels['zone'] == node.labels['zone']"
    assert rules.get("ahead-of-maintenance").before == 1800
    assert rules.get("across-drivers").method == "application"
    assert rules.get("silent-spot-node").for_ == 90
    assert rules.get("periodic").every == "auto"
    assert (rules.budgets.moves_at_once.of(50), rules.budgets.min_run_time) == (5, 300)
    assert (rules.retention.keep_last, rules.retention.max_age) == (3, 7 * 86400)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_the_example_loads_the_same_from_windows(tmp_path, encoding):
    text = EXAMPLE.read_text().replace(" on:", ' "on":').replace("version: 1", "version: '1'")
    (tmp_path / "a.yaml").write_text(f"--- # règles\n{text}...\n", encoding, newline="\r\n")
    assert load_rules(tmp_path) == load_rules(EXAMPLE)


def test_anchors_and_merge_keys_share_parts_of_rules():
    rules = parse_rules("""
rules:
  - &rescue {name: sauvé, on: spot.reclaim, do: migrate, restore: &near {wait: 5m}}
  - {<<: *rescue, name: b, on: node.drain}
  - {name: c, on: node.lost, do: recover, restore: {<<: *near, otherwise: fail}}
""")
    assert [(rule.name, rule.on, rule.do, rule.restore.wait) for rule in rules.rules[:3]] == [
        ("sauvé", ("spot.reclaim",), "migrate", 300),
        ("b", ("node.drain",), "migrate", 300),
        ("c", ("node.lost",), "recover", 300),
    ]


def test_settings_that_are_left_out_have_their_defaults():
    rules = load_rules()
    budgets, breaker = rules.budgets, rules.budgets.breaker
    assert (budgets.moves_at_once.of(100), budgets.min_run_time) == (25, 0)
    assert (breaker.moves.of(5), breaker.within, breaker.rest) == (100, 600, 1800)
    assert (rules.retention.keep_last, rules.retention.max_age) == (3, 7 * 86400)


@pytest.mark.parametrize(
    ("restore", "wait"),
    [("{}", 900), ("{wait: 0}", 0), ("{otherwise: fail}", 0), ("{otherwise: cold_start}", 0)],
)
def test_the_default_wait_depends_on_what_follows_it(restore, wait):
    rules = parse_rules(f"rules: [{{name: a, on: node.lost, do: recover, restore: {restore}}}]")
    assert rules.get("a").restore.wait == wait


@pytest.mark.parametrize(
    ("amount", "total", "allowed"),
    [("10%", 0, 1), ("10%", 29, 2), ("29%", 100, 29), ("0.5%", 1000, 5), (4, 1, 4), (0, 9, 0)],
)
def test_a_percentage_allows_at_least_one(amount, total, allowed):
    budgets = parse_rules(f"budgets: {{moves_at_once: {amount}}}").budgets
    assert budgets.moves_at_once.of(total) == allowed


def test_the_default_pack_follows_the_operators_rules_unless_turned_off():
    assert parse_rules(file_with("a")).rules[1:] == load_rules().rules
    assert [rule.name for rule in parse_rules(file_with("a") + "defaults: false").rules] == ["a"]


def test_a_rule_with_a_default_rules_name_replaces_it():
    rules = parse_rules("rules: [{name: default-drain, on: node.drain, do: suspend}]")
    named = [rule for rule in rules.on("node.drain") if rule.name == "default-drain"]
    assert [rule.do for rule in named] == ["suspend"]


def test_a_folder_is_read_in_name_order_without_what_editors_leave(tmp_path):
    (tmp_path / "20.yml").write_text(file_with("c"))
    (tmp_path / "10.yaml").write_text(file_with("b", "a"))
    (tmp_path / "old.yaml").mkdir()
    (tmp_path / ".#10.yaml").symlink_to("nowhere")
    for name in ("10.yaml~", ".10.yaml.swp", "README.md", "old.yaml/00.yaml"):
        (tmp_path / name).write_text("{")
    assert own_names(load_rules(tmp_path)) == ["b", "a", "c"]
    assert own_names(load_rules(tmp_path / "20.yml", tmp_path)) == ["c", "b", "a"]


def test_mistakes_in_all_files_are_reported_together(tmp_path):
    a, b, c = (tmp_path / f"{name}.yaml" for name in "abc")
    a.write_text(file_with("one") + "retention: {keep_last: 5}\ndefaults: false")
    b.write_text("")
    c.write_text(file_with("one") + "retention: {keep_last: 6}\ndefaults: false")
    with pytest.raises(RulesError) as caught:
        load_rules(tmp_path)
    assert str(caught.value).splitlines() == [
        f"{b}:1:1: the file is empty",
        f"{c}:1:16: repeated name 'one', first at {a}:1",
        f"{c}:2:1: 'retention' is set differently at {a}:2; keep it in one file",
    ]
    assert check_rules(tmp_path) == list(caught.value.problems)


def test_nothing_to_read_is_an_error_and_not_an_absence_of_rules(tmp_path):
    with pytest.raises(RulesError, match="cannot be read: no such file"):
        load_rules(tmp_path / "missing.yaml")
    with pytest.raises(RulesError, match=r"the folder has no \.yaml or \.yml file"):
        load_rules(tmp_path)
    (tmp_path / "a.yaml").write_text("rules: []")
    assert load_rules(tmp_path) == load_rules()
    (tmp_path / "b.yaml").symlink_to("gone")
    with pytest.raises(RulesError, match=r"b\.yaml:1:1: cannot be read"):
        load_rules(tmp_path)


def test_a_configmaps_link_swap_changes_the_fingerprint_and_the_rules(tmp_path):
    def publish(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "rules.yaml").write_text(text)
        (tmp_path / "..new").symlink_to(folder)
        (tmp_path / "..new").rename(tmp_path / "..data")

    (tmp_path / "rules.yaml").symlink_to("..data/rules.yaml")
    publish("..1", file_with("a"))
    first = fingerprint(tmp_path)
    publish("..2", file_with("a"))
    assert fingerprint(tmp_path) == first
    publish("..3", file_with("b"))
    assert fingerprint(tmp_path) != first
    assert own_names(load_rules(tmp_path)) == ["b"]


def test_the_fingerprint_follows_each_change_and_never_raises(tmp_path):
    folder = tmp_path / "rules"
    changes = [
        lambda: None,
        folder.mkdir,
        (folder / "a.yaml").touch,
        lambda: (folder / "a.yaml").write_text("rules: []"),
        lambda: (folder / "a.yaml").rename(folder / "b.yaml"),
        lambda: (folder / "loop.yaml").symlink_to("loop.yaml"),
        lambda: os.mkfifo(folder / "pipe.yaml"),
    ]
    seen = set()
    for change in changes:
        change()
        seen.add(fingerprint(folder))
    assert len(seen) == len(changes)


def test_the_json_schema_has_the_keys_as_people_write_them():
    schema = json.loads(json.dumps(json_schema()))
    rule, budgets = schema["$defs"]["RuleSpec"], schema["$defs"]["Budgets"]
    keys = "name on while every when before for do call method restore"
    assert " ".join(rule["properties"]) == keys
    assert rule["required"] == ["name"]
    assert budgets["properties"]["moves_at_once"]["default"] == "25%"
    for section in (schema, *schema["$defs"].values()):
        assert section["additionalProperties"] is False
        assert all(key["description"] for key in section["properties"].values())
