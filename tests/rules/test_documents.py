import codecs
import json
import tracemalloc
from pathlib import Path
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, ConfigDict

from decamp.rules import DocumentError, parse_rules
from decamp.rules.documents import parse_document, read_document
from decamp.rules.source import MAX_BYTES
from decamp.rules.tree import MAX_DEPTH


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Mount(Strict):
    source: Path
    mode: Literal["ro", "rw"] = "ro"


class Job(Strict):
    name: str
    command: list[str] | str = "true"
    env: dict[str, str] = {}
    gpus: int = 0
    share: float = 1.0
    mounts: dict[str, Mount] | None = None


CLEAN = """\
name: café
command: [python, train.py]
env:
  on: "no"
  NOTE: |
    two
    lines
gpus: 2
"""
EXPECTED = Job(
    name="café", command=["python", "train.py"], env={"on": "no", "NOTE": "two\nlines\n"}, gpus=2
)
AS_SAVED = {
    "clean": CLEAN.encode(),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "cr": CLEAN.replace("\n", "\r").encode(),
    "mark": CLEAN.encode("utf-8-sig"),
    "utf-16-le": CLEAN.encode("utf-16-le"),
    "utf-16-be": CLEAN.encode("utf-16-be"),
    "utf-16-le-mark-crlf": codecs.BOM_UTF16_LE + CLEAN.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be-mark": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n".encode(),
    "empty-documents": f"---\n# from a template\n---\n{CLEAN}---\n".encode(),
    "quoted-keys": CLEAN.replace("name:", '"name":').replace("on:", "'on':").encode(),
    "merge-key": CLEAN.replace("gpus: 2", "<<: [{gpus: 2}, {gpus: 3, name: other}]").encode(),
    "no-last-newline": CLEAN.rstrip().encode(),
    "json": json.dumps(EXPECTED.model_dump(exclude_unset=True)).encode(),
}


def problems(text, model=Job):
    with pytest.raises(DocumentError) as caught:
        parse_document(text, model, "job.yaml")
    return str(caught.value).splitlines()


@pytest.mark.parametrize("form", AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, form):
    (tmp_path / "job.yaml").write_bytes(AS_SAVED[form])
    assert read_document(tmp_path / "job.yaml", Job) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_positions_count_characters_however_the_file_was_saved(tmp_path, encoding, newline):
    (tmp_path / "job.yaml").write_bytes(f"{{gpu: 1,{newline}name: é🚀, gpus: x}}".encode(encoding))
    with pytest.raises(DocumentError) as caught:
        read_document(tmp_path / "job.yaml", Job)
    assert [(each.line, each.column) for each in caught.value.problems] == [(1, 2), (2, 17)]


def test_all_mistakes_are_reported_at_once_in_order():
    text = """\
nmae: train
gpus: two
gpus: 2
env: {DRIVER: 580.10, HOME: !home }
mounts:
  data: {sorce: /data, mode: r}
  logs: {}
"""
    assert problems(text) == [
        "job.yaml:1:1: unknown key 'nmae'; did you mean 'name'?",
        "job.yaml:2:7: 'gpus' must be a whole number, not 'two'",
        "job.yaml:3:1: repeated key 'gpus', first on line 2",
        'job.yaml:4:15: YAML reads 580.10 as the number 580.1; quote it: "580.10"',
        "job.yaml:4:29: YAML reads '!home' as a tag; "
        "put it all in double quotes, or on the lines below a >-",
        "job.yaml:6:10: unknown key 'sorce'; did you mean 'source'?",
        "job.yaml:6:30: 'mode' must be 'ro' or 'rw', not 'r'; did you mean 'rw'?",
        "job.yaml:7:9: 'source' is missing",
    ]


def test_plain_numbers_and_booleans_are_their_own_text_where_text_is_wanted():
    job = parse_document(
        "{name: 7, command: [sleep, 100, 0.5, -1, no, 2027-01-05], env: {A: true, B: True, 1: 2}}",
        Job,
    )
    assert job.name == "7"
    assert job.command == ["sleep", "100", "0.5", "-1", "no", "2027-01-05"]
    assert job.env == {"A": "true", "B": "True", "1": "2"}


@pytest.mark.parametrize("number", ["580.10", "007", "1e-4", "0x1F", "+1", "1."])
def test_a_number_that_reading_would_change_must_be_quoted(number):
    [problem] = problems(f"name: a\ncommand: [run, {number}]")
    assert problem.startswith("job.yaml:2:16: ")
    assert problem.endswith(f'quote it: "{number}"')
    assert parse_document(f"name: '{number}'", Job).name == number


def test_such_a_number_is_fine_where_a_number_is_wanted():
    assert parse_document("{name: a, share: 0.50}", Job).share == 0.5


def test_an_anchored_number_can_serve_as_text_and_as_a_number():
    job = parse_document("{name: a, gpus: &n 4, env: {WORLD_SIZE: *n}}", Job)
    assert (job.gpus, job.env) == (4, {"WORLD_SIZE": "4"})


def test_a_lenient_model_cannot_misread_in_silence():
    class Lenient(Job):
        model_config = ConfigDict(coerce_numbers_to_str=True)

    assert problems("name: 580.10\ngpus: true", Lenient) == [
        'job.yaml:1:7: YAML reads 580.10 as the number 580.1; quote it: "580.10"',
        "job.yaml:2:7: 'gpus' must be a number, not true",
    ]


def test_a_union_gives_one_message_for_one_mistake():
    assert problems("name: a\ncommand: [run, [x]]") == [
        "job.yaml:2:16: an entry of 'command' must be text, not a list"
    ]


def test_json_escapes_for_one_character_are_joined():
    assert parse_document(json.dumps({"name": "🚀"}), Job).name == "🚀"


def test_a_tab_inside_a_value_is_kept():
    assert parse_document("name: a\ncommand: |\n  all:\n  \tcc\n", Job).command == "all:\n\tcc\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "1:1: the file is empty"),
        ("# soon\n---\n", "1:1: the file is empty"),
        ("- a", "1:1: the file must be keys with values, not a list"),
        ("name:\ngpus: 1", "1:1: 'name' has no value"),
        ("name: a\nenv:\n\tA: b", "3:1: a tab"),
        ("name:\ta", "1:6: a tab"),
        ("name:\xa0a\ngpus: 1", "1:6: a no-break space (U+00A0)"),
        ("```yaml\nname: a\n```", "1:1: a Markdown fence"),
        ("%YAML 1.1\n---\nname: a", "1:1: %YAML 1.1 is not supported"),
        ("name: a\n---\nname: b", "2:1: a second document"),
        ("name: !!python/name:os.system", "1:7: YAML reads '!!python/name:os.system' as a tag"),
        ("name: &first a\ncommand: *frist", "2:10: no anchor named 'frist' comes before; did you"),
        ("name: a\ncommand: &loop [*loop]", "2:17: no anchor named 'loop'"),
        ("name: a\n<<: 3", "2:5: << merges only mappings"),
        ("name: a\nenv: {{ env }}", "2:7: a key must be text"),
        ("name: 'a\ngpus: 1", "1:7: not valid YAML: this quote is never closed"),
        ("command: [a\nname: a\n", "1:10: not valid YAML: this bracket is never closed"),
        ("name: a\n  gpus: 1", "2:7: not valid YAML: this line does not fit"),
        ("name: a\ngpus:1\nshare: 1", "2:1: not valid YAML: expected `key: value`"),
        ("gpus: 1\nname: a\x07", "2:8: a control character (U+0007)"),
        ('name: "\\ud800"', "1:7: this escape stands for no Unicode character"),
        ('name: "\\UFFFFFFFF"', "1:8: this escape stands for no Unicode character"),
    ],
)
def test_a_mistake_gets_one_message_in_its_place(text, expected):
    [problem] = problems(text)
    assert problem.startswith(f"job.yaml:{expected}")


def test_every_line_indented_with_a_tab_is_reported():
    assert [problem[:12] for problem in problems("env:\n\tA: b\n\tC: d")] == [
        "job.yaml:2:1",
        "job.yaml:3:1",
    ]


def test_another_encoding_is_refused_and_not_guessed(tmp_path):
    (tmp_path / "job.yaml").write_bytes("gpus: 1\nname: café\n".encode("latin-1"))
    with pytest.raises(DocumentError, match=r":2:10: this is not UTF-8 text; save the file as"):
        read_document(tmp_path / "job.yaml", Job)


def doubling(first, entry, levels):
    lines = [f"a{n + 1}: &a{n + 1} {entry.format(f'*a{n}')}" for n in range(levels)]
    return "\n".join([f"a0: &a0 {first}", *lines])


PAST_A_LIMIT = {
    "brackets": ("a: " + "[" * 100_000, "32 levels"),
    "dashes": ("- " * 100_000, "32 levels"),
    "depth-by-aliases": (doubling("[x]", "[{0}]", 40), "32 levels"),
    "laughs": (doubling("[x]", "[{0}, {0}, {0}, {0}]", 25), "20,000 keys and values"),
    "merges": (doubling("{x: 1}", "{{<<: [{0}, {0}, {0}, {0}]}}", 14), "20,000 keys and values"),
    "long-alias": (f"a: &a {'x' * 20_000}\nb: [{'*a, ' * 5000}]", "1,000,000 characters"),
}


@pytest.fixture
def peak_memory():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


@pytest.mark.parametrize("form", PAST_A_LIMIT)
def test_a_file_past_a_limit_is_refused_in_little_memory(peak_memory, form):
    text, limit = PAST_A_LIMIT[form]
    [problem] = problems(text)
    assert f"limit of {limit}" in problem
    assert peak_memory() < 4 * 2**20


def test_a_huge_file_is_refused_without_being_read(tmp_path, peak_memory):
    with (tmp_path / "job.yaml").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(DocumentError, match="larger than the limit of 256 KiB"):
        read_document(tmp_path / "job.yaml", Job)
    assert peak_memory() < 2**20


def test_a_file_at_the_limits_is_read():
    class Anything(Strict):
        a: list

    text = "a: " + "[" * (MAX_DEPTH - 1) + "]" * (MAX_DEPTH - 1) + "\n#"
    assert len(parse_document(text.ljust(MAX_BYTES), Anything).a) == 1


PIECES = [*"\n\t :-[]{},'\"\\&*!|>?#%@aé1\x85\u2028", "\n  ", "name: ", "<<: ", "---\n", "%YAML "]


@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_gives_a_value_or_problems_of_one_line_each(text):
    try:
        assert isinstance(parse_document(text, Job), Job)
    except DocumentError as error:
        assert len(str(error).splitlines()) == len(error.problems) > 0
        assert all(1 <= each.line <= text.count("\n") + 1 for each in error.problems)


def test_a_rules_name_may_hold_a_joined_emoji():
    name = "\U0001f469\u200d\U0001f52c"
    rules = parse_rules(f"rules: [{{name: {name}, on: job.failed, do: ignore}}]")
    assert name in [each.name for each in rules.rules]
