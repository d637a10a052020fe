"""docs/rules.md says what the code does."""

import re
from pathlib import Path

import pytest

from decamp.events.kinds import KINDS
from decamp.rules import check_rules, json_schema, load_rules
from decamp.rules.variables import VARIABLES

PAGE = (Path(__file__).parents[2] / "docs" / "rules.md").read_text()
BLOCKS = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)
EXAMPLES = [
    (text, following)
    for (language, text), (_, following) in zip(BLOCKS, [*BLOCKS[1:], ("", "")], strict=True)
    if language == "yaml"
]


@pytest.mark.parametrize(("text", "following"), EXAMPLES, ids=range(len(EXAMPLES)))
def test_each_example_loads_or_fails_as_shown(tmp_path, monkeypatch, text, following):
    monkeypatch.chdir(tmp_path)
    Path("rules.yaml").write_text(text)
    shown = re.findall(r"^rules\.yaml:\d.*", following, re.MULTILINE)
    assert [str(problem) for problem in check_rules(Path("rules.yaml"))] == shown


def test_every_key_kind_and_default_rule_is_described():
    schema = json_schema()
    keys = [key for part in (schema, *schema["$defs"].values()) for key in part["properties"]]
    names = [*keys, *KINDS, *(rule.name for rule in load_rules().rules)]
    assert [name for name in names if not re.search(rf"[`.]{name}[`.]", PAGE)] == []


def test_the_variables_are_listed_with_their_types():
    listed = dict(re.findall(r"^\| `(now|(?:event|job|node)\.\w+)` \| (\w+) \|", PAGE, re.M))
    assert listed == {
        name: variable.type for name, variable in VARIABLES.items() if "target." not in name
    }
