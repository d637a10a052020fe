"""The syntax of rules on state, of calls and of packs."""

from typing import get_args

import pytest

from decamp.events.notices import MalformedNotice, read_notice
from decamp.rules import RulesError, check_rules, parse_rules
from decamp.rules.schema import Pack

URL = "call: {url: 'https://a.example/hook'}"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("on: spot.reclaim, do: yield", "yield is only for job.blocking"),
        ("while: 'true', do: yield", "yield is only for job.blocking"),
        ("on: job.blocking, do: checkpoint", "checkpoint does not make room"),
        ("on: job.blockng, do: suspend", "did you mean 'job.blocking'?"),
        ("on: node.ready, do: resume", "resume needs 'while'"),
        ("on: job.waiting, do: suspend", "write 'call' in place of 'do'"),
        (f"on: job.ended, for: 1m, {URL}", "job.ended is over at once"),
        (f"on: job.waiting, before: 1m, {URL}", "job.waiting has no deadline"),
        (f"on: job.waiting, method: criu, {URL}", "'method' needs a 'do'"),
        (f"every: 1h, do: checkpoint, {URL}", "'call' does not go with 'every'"),
        ("while: 'true', when: 'true', do: suspend", "join the two conditions with &&"),
        ("while: 'true', on: node.drain, do: suspend", "does not go with 'while'"),
        ("while: event.xid > 0, do: suspend", "only a rule with 'on' has an `event`"),
        ("while: \"job.state == 'suspend'\", do: resume", "did you mean 'suspended'?"),
        ("while: node.price > 2, do: migrate", "as in 2.0"),
        ("while: job.idle_time > 30, do: suspend", "a duration is written duration('90s')"),
        ("on: job.ended, call: {format: slack}", "needs either 'url' or 'url_file'"),
        ("on: job.ended, call: {url_file: hook}", "must be an absolute path"),
    ],
)
def test_a_rule_that_could_not_do_what_it_says_is_refused(rule, message):
    with pytest.raises(RulesError) as caught:
        parse_rules(f"rules:\n- {{name: a, {rule}}}")
    (problem,) = caught.value.problems
    assert message in problem.message


@pytest.mark.parametrize(
    "url",
    [
        "a.example/SECRET",
        "ftp://a/SECRET",
        "https://me:SECRET@a/",
        "https://a:x/SECRET",
        "http://[SECRET",
    ],
)
def test_a_wrong_address_is_not_repeated(url):
    with pytest.raises(RulesError) as caught:
        parse_rules(f"rules:\n- name: a\n  on: job.ended\n  call:\n    url: '{url}'")
    assert "SECRET" not in str(caught.value.problems)


def test_packs_come_between_own_rules_and_the_defaults_and_can_be_replaced():
    own = "rules: [{name: make-room, on: job.blocking, do: suspend}]"
    rules = parse_rules(f"packs: [{', '.join(get_args(Pack))}, park-idle]\n{own}")
    names = [rule.name for rule in rules.rules]
    assert names[:3] == ["make-room", "park-idle", "back-to-spot"]
    assert len(names) == len(set(names))
    assert [rule.do for rule in rules.on("job.blocking")] == ["suspend"]


def test_a_misspelt_pack_is_refused():
    with pytest.raises(RulesError) as caught:
        parse_rules("packs: [make_room]")
    assert "make-room" in caught.value.problems[0].message


def test_a_rule_that_only_calls_hides_no_other(tmp_path):
    file = tmp_path / "rules.yaml"
    call, move = f"{{name: a, on: node.drain, {URL}}}", "{name: b, on: node.drain, do: migrate}"
    file.write_text(f"rules: [{call}, {move}, {call.replace('name: a', 'name: c')}]")
    assert check_rules(file) == []


@pytest.mark.parametrize(
    ("condition", "seconds"),
    [
        ("node.capacity == 'spot'", None),
        ("now.getHours() > 18", 60),
        ("job.idle_time > duration('5m')", 30),
        ("job.idle_time > duration('3s')", 1),
    ],
)
def test_a_condition_is_tested_as_often_as_it_needs(condition, seconds):
    rules = parse_rules(f'rules: [{{name: a, while: "{condition}", do: suspend}}]')
    assert rules.state_poll == seconds


def test_no_notice_can_report_what_only_the_engine_sees():
    with pytest.raises(MalformedNotice, match="only the engine can see"):
        read_notice(b'{"kind": "job.blocking", "job": "train"}')
