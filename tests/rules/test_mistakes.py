"""Each mistake a rule's author can make. In these files, ▶ marks where it must be reported."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from decamp.rules import RulesError, check_rules, parse_rules

RULE = "rules:\n- name: a\n  on: spot.reclaim\n  do: migrate\n"
PERIODIC = "rules:\n- name: a\n  every: 5m\n  do: checkpoint\n"


def assert_reported(marked, *messages):
    places = [
        (number, column - line[:column].count("▶") + 1)
        for number, line in enumerate(marked.split("\n"), start=1)
        for column, character in enumerate(line)
        if character == "▶"
    ]
    with pytest.raises(RulesError) as caught:
        parse_rules(marked.replace("▶", ""))
    assert [(each.line, each.column) for each in caught.value.problems] == places
    for problem, message in zip(caught.value.problems, messages, strict=True):
        assert message in problem.message


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        (RULE + "  ▶wehn: true", "unknown key 'wehn'; did you mean 'when'?"),
        (RULE + "  restore: {▶requires: true}", "did you mean 'require'?"),
        (RULE + "▶budget: {}", "did you mean 'budgets'?"),
        (RULE.replace("on:", "▶On:"), "did you mean 'on'?"),
        (RULE.replace("spot.reclaim", "▶spot.reclam"), "did you mean 'spot.reclaim'?"),
        (RULE.replace("spot.reclaim", "[node.lost, ▶node.drian]"), "did you mean 'node.drain'?"),
        (RULE.replace("spot.reclaim", "▶spot.*"), "only custom kinds take a *"),
        (RULE.replace("spot.reclaim", "▶node.lost, node.drain"), "several kinds go in brackets"),
        (RULE.replace("spot.reclaim", "▶[]"), "at least one kind"),
        (RULE.replace("migrate", "▶migarte"), "did you mean 'migrate'?"),
        (RULE.replace("name: a", "name: ▶580.10"), 'quote it: "580.10"'),
        (RULE.replace("name: a", "name: ▶''"), "'name' must not be empty"),
        (RULE + "  ▶do: ignore", "repeated key 'do', first on line 4"),
        (RULE + "- {name: ▶a, on: node.lost, do: ignore}", "repeated name 'a', first at <rules>:2"),
        (RULE + "- ▶{name: b, do: ignore}", "needs 'on'"),
        (
            RULE + "- ▶{name: b, on: node.lost}",
            "a rule needs 'do' (an action), 'call' (a webhook) or both",
        ),
        (RULE + "  ▶when: # job.priority < 10", "'when' has no value"),
        (RULE + "  when: ▶[a]", "'when' must be text, not a list"),
        (RULE + "  before: ▶5 min", "'5 min' is not a duration"),
        (RULE + "  for: ▶-5", "not a duration between zero"),
        (RULE + "▶\tfor: 5m", "a tab"),
        (RULE + "  restore: {prefer: [{when: true, weight: ▶high}]}", "must be a number"),
        (RULE + "  restore: {prefer: [{when: true, weight: ▶true}]}", "must be a number"),
        (RULE + "  restore: {otherwise: ▶cold-start}", "did you mean 'cold_start'?"),
        (RULE.replace("migrate", "checkpoint") + "  ▶restore: {}", "restores nothing"),
        (RULE.replace("migrate", "recover") + "  ▶method: criu", "saves nothing"),
        (PERIODIC + "  ▶on: node.lost", "does not go with 'every'"),
        (PERIODIC + "  ▶before: 5m", "does not go with 'every'"),
        (PERIODIC + "  ▶for: 5m", "does not go with 'every'"),
        (PERIODIC + "  when: ▶event.xid > 0", "only a rule with 'on' has an `event`"),
        (PERIODIC.replace("5m", "▶0s"), "'every' must be longer than zero"),
        (PERIODIC.replace("5m", "▶hourly"), "or write auto"),
        ("rules: [{name: a, ▶every: 5m, do: migrate}]", "it is for checkpoint, ignore"),
        ("rules: ▶{name: a}", "'rules' must be a list"),
        ("▶rules:", "'rules' has no value"),
        ("defaults: ▶maybe", "must be true or false"),
        ("budgets: {moves_at_once: ▶0.1}", "must be a count, such as 4, or a percentage"),
        ("budgets: {moves_at_once: ▶101%}", "up to 100%"),
        ("budgets: {breaker: {within: ▶0}}", "longer than zero"),
        ("retention: {keep_last: ▶0}", "greater than or equal to 1"),
        ("retention: {keep_last: ▶1.5}", "must be a whole number"),
        ("version: ▶2\nnew_key: 1", "version 2 is newer than this decamp reads (1)"),
        ("version: ▶'2'", "version 2 is newer"),
    ],
)
def test_a_mistake_in_a_file_is_reported_in_its_place(marked, message):
    assert_reported(marked, message)


@pytest.mark.parametrize(
    ("marked", "message"),
    [
        ("▶job.priorty < 10", "unknown variable 'job.priorty'; did you mean 'job.priority'?"),
        ("▶priority < 10", "did you mean 'job.priority'?"),
        ("▶node.zone == 'a'", "node has name, capacity, pool, labels"),
        ("node.capacity == ▶spot", "if it is text, write 'spot'"),
        ("job.name.▶startswith('a')", "did you mean 'startsWith'?"),
        ("▶job.priority", "must be true or false, but this gives int"),
        ("▶5", "must be true or false"),
        ("job.priority ▶== '80'", "== cannot be applied to (int, string)"),
        ("node.driver ▶== 580.10", "versions are text in quotes"),
        ("job.run_time ▶> 300", "duration('90s')"),
        ("job.run_time > ▶5m", "duration('90s')"),
        ("job.labels[?'a'] ▶== 'b'", "orValue"),
        ("▶!job.saves_itself", "YAML reads '!job.saves_itself' as a tag"),
        ("▶!job.saves_itself && job.gpus > 0", "YAML reads '!job.saves_itself' as a tag"),
        ("'team' ▶in job.labels", "put it all in double quotes"),
        ("job.gpus > 0 && ▶target.gpus > 0", "`target` exists only under 'restore'"),
        ("job.run_time > duration(▶'1d')", "'1d' is not a duration in CEL; write '24h'"),
        ("job.run_time > duration(▶'soon')", "write it like '90s'"),
        ("now > timestamp(▶'2027-01-05')", "is not a timestamp"),
        ("now.getHours(▶'Paris') > 8", "is not a time zone"),
        ("job.name.matches(▶'(')", "invalid regular expression: missing )"),
        ("matches(job.name.lowerAscii(), ▶r'(?=a)')", "invalid regular expression"),
        ("▶has(job.priority)", "job.priority always has a value"),
        ("▶has(event.deadline)", "write event.has_deadline"),
        ("▶event.deadline != null", "write event.has_deadline"),
        ("node.capacity == ▶'ondemand'", "did you mean 'on-demand'?"),
        ("event.kind in ['node.lost', ▶'spot.reclam']", "did you mean 'spot.reclaim'?"),
        ("▶job.labels.gpu-type == 'a'", "job.labels['gpu-type']"),
        ("job.gpus ▶= 1", "write == in place of ="),
        ("job.gpus > 1 ▶and true", "write && in place of and"),
        ("▶not job.saves_itself", "write ! in place of not"),
        ("job.gpus ▶>", "ends too soon"),
        pytest.param("▶" + "(" * 40 + "true" + ")" * 40, "limit of 32 levels", id="deep"),
        pytest.param("▶true" + " && true" * 600, "limit of 4,096 characters", id="long"),
    ],
)
def test_a_mistake_in_a_condition_is_reported_in_its_place(marked, message):
    assert_reported(f"{RULE}  when: {marked}\n", message)


@pytest.mark.parametrize(
    "marked",
    [
        "job.name == 'é🚀' && ▶job.gpu > 1  # a comment",
        "job.name == 'a' &&\n    ▶job.gpu > 1",
        '"job.name == \\"\\u00e9\\" &&\\n ▶job.gpu > size(\\"\\u00e9\\")"',
        "'job.name == ''a'' && ▶job.gpu > size(''b'')'",
        ">-  # job.gpu\n    job.name == 'a'\n\n    && ▶job.gpu > 1\n  # more\n  for: 5m",
        "|\n    job.name == 'a' // the first\n      && ▶job.gpu > 1\n    && true\n",
        "&busy ▶job.gpu > 1\n- {name: b, on: node.lost, do: ignore, when: *busy}",
    ],
)
def test_the_position_holds_in_every_way_of_writing_a_value(marked):
    assert_reported(f"{RULE}  when: {marked}\n", "did you mean 'job.gpus'?")


@pytest.mark.parametrize(
    "condition",
    [
        "job.name == \"target.name has(job.gpus) duration('1d')\"",
        "true // target.gpus > duration('1d')",
        "job.labels.target.startsWith('a')",
        "job.run_time > duration('1' + 'h')",
        "node.capacity == 'on-' + 'demand'",
        "job.name.matches(r'^\\d+$') && now.getHours('+01:00') < 8",
    ],
)
def test_what_only_looks_like_a_mistake_is_accepted(condition):
    assert parse_rules(f"{RULE}  when: |\n    {condition}\n").get("a").when is not None


def test_one_mistake_hides_no_other():
    assert_reported(
        """\
rules:
  - name: a
    on: ▶spot.reclam
    when: ▶job.priorty < 10 && job.run_time > duration(▶'1d')
    do: checkpoint
    ▶restore:
      require: ▶target.gpu > 1
      prefer: [{when: ▶job.gpus, ▶wieght: 1}]
  - {name: ▶a, on: node.lost, do: ▶recovr}
retention: {max_age: ▶1y}
""",
        *("spot.reclaim", "job.priority", "24h", "restores nothing", "target.gpus"),
        *("true or false", "weight", "repeated name", "recover", "not a duration"),
    )


@pytest.mark.parametrize(
    ("earlier", "later", "shadowed"),
    [
        (["on: node.lost"], "on: node.lost, when: job.gpus > 1", True),
        (["on: node.lost, when: job.gpus > 1"], "on: node.lost, when: job.gpus  >  1", True),
        (["on: node.lost, when: job.gpus > 1"], "on: node.lost", False),
        (["on: node.lost"], "on: [node.lost, node.drain]", False),
        (["on: node.lost", "on: node.drain"], "on: [node.lost, node.drain]", True),
        (["on: custom.*"], "on: [custom.a, custom.b.*]", True),
        (["on: custom.a.*"], "on: custom.*", False),
        (["every: 5m"], "every: auto", True),
        (["every: 5m"], "on: node.lost", False),
        (["on: node.lost"], "every: 5m", False),
    ],
)
def test_a_rule_that_can_never_apply_gets_a_warning(tmp_path, earlier, later, shadowed):
    rules = [f"- {{name: r{n}, {keys}, do: ignore}}\n" for n, keys in enumerate([*earlier, later])]
    path = tmp_path / "rules.yaml"
    path.write_text("rules:\n" + "".join(rules))
    warnings = check_rules(path)
    assert [each.severity for each in warnings] == ["warning"] * shadowed
    for warning in warnings:
        assert str(warning).startswith(
            f"{path}:{len(rules) + 1}:10: warning: 'r{len(earlier)}' never applies: 'r0' ({path}:2)"
        )
    assert parse_rules(path.read_text()).get("r0") is not None


PIECES = [*"()[]{}.,?!'\"\\ \n=<&é1", "job.labels", "duration(", "has(", "//", "event.kind", "r'"]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_any_condition_loads_or_is_refused_within_its_own_lines(condition):
    text = f"{RULE}  when: |\n    " + f"({condition})".replace("\n", "\n    ")
    try:
        assert parse_rules(text).get("a").when is not None
    except RulesError as error:
        assert len(str(error).splitlines()) == len(error.problems)
        assert all(6 <= each.line <= 6 + condition.count("\n") for each in error.problems)
