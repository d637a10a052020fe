"""The examples of docs/frameworks.md, and the releases that it names."""

import re
import textwrap
from pathlib import Path

import pytest

from decamp.adapters.versions import TESTED

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/frameworks.md").read_text()

SCRIPT = """
    import builtins, itertools, runpy
    from decamp.adapters import training
    training.VOTE_EVERY, lines, real_print = 0, itertools.count(1), print
    def ask_at_the_fourth_step(*words, **options):
        real_print(*words, **options)
        if words and str(words[0]).startswith("step") and next(lines) == ASK_AT:
            ask()
    builtins.print = ask_at_the_fourth_step
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("name", "option", "ranks"),
    [
        ("trainer", "--steps=8", 1),
        ("lightning", "--epochs=1", 1),
        ("accelerate", "--epochs=1", 1),
        ("fsdp", "--steps=8", 2),
    ],
)
def test_an_example_is_saved_and_takes_each_step_once(new_job, name, option, ranks):
    example = f"examples/frameworks/with_{name}.py"
    assert example in GUIDE
    script = f"sys.argv = {[str(ROOT / example), option]}{textwrap.dedent(SCRIPT)}"
    job = new_job("toy_everything", ranks=ranks)
    alone, *runs = (
        re.findall(r"^(?:step|weights) .*", job.start(script.replace("ASK_AT", at)), re.MULTILINE)
        for at in "040"
    )
    # Only the first rank prints, so another may have looked for the request just before.
    assert len(runs[0]) in (4, 5)
    assert runs[0] + runs[1] == alone


def test_the_guide_quotes_the_examples():
    examples = "".join(each.read_text() for each in (ROOT / "examples/frameworks").glob("*.py"))
    quoted = "".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)).splitlines()
    assert quoted and [line for line in quoted if line not in examples and "..." not in line] == []


@pytest.mark.parametrize(
    ("name", "package"),
    [("Trainer", "transformers"), ("Lightning", "lightning"), ("accelerate", "accelerate")],
)
def test_the_releases_that_are_claimed_are_those_that_ci_installs(name, package):
    installed = re.findall(rf"{package}==(\d+)\.(\d+)", (ROOT / ".ci/run").read_text())
    assert tuple(sorted((int(major), int(minor)) for major, minor in installed)) == TESTED[name]
    assert " to ".join(f"{major}.{minor}" for major, minor in TESTED[name]) in GUIDE
