"""What happens at the start of every Python process of a job."""

import ast
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from decamp.executors.isolation import adapters

APP = Path(__file__).parents[2] / "app"


@pytest.fixture
def run(tmp_path):
    (tmp_path / "own").mkdir()
    given = {"PYTHONPATH": str(tmp_path / "own"), "DECAMP_ASKED": str(tmp_path / "asked")}
    env = os.environ | adapters.install(SimpleNamespace(handshake=tmp_path), given, tmp_path)

    def run(code, files, without=None):
        for name, text in files.items():
            (tmp_path / "own" / name).parent.mkdir(exist_ok=True)
            (tmp_path / "own" / name).write_text(text)
        kept = {name: value for name, value in env.items() if name != without}
        command = [sys.executable, "-Pc", code]
        return subprocess.run(command, env=kept, capture_output=True, text=True, check=True)

    return run


def transformers(trainer):
    return {"transformers/__init__.py": "__version__ = '5.0.0'", "transformers/trainer.py": trainer}


def test_the_jobs_own_sitecustomize_still_runs_and_is_the_one_imported(run):
    ran = run(
        "import sitecustomize as s; print(s.mine)", {"sitecustomize.py": "mine = 1; print(0)"}
    )
    assert (ran.stdout.split(), ran.stderr) == (["0", "1"], "")


def test_it_imports_no_adapter_by_itself_and_hides_no_installed_decamp(run):
    ran = run("import sys, decamp; print('_decamp' in sys.modules, decamp.__file__)", {})
    assert ran.stdout.split() == ["False", str(APP / "__init__.py")]


@pytest.mark.parametrize(
    ("source", "complaint"),
    [("", "no adapter for transformers.trainer"), ("class Trainer: train = 1", "_save_checkpoint")],
)
def test_a_framework_that_cannot_be_patched_is_named_once_and_still_imported(
    run, source, complaint
):
    ran = run("import transformers.trainer as t; print(t.x)", transformers(f"x = 7\n{source}"))
    assert (ran.stdout, ran.stderr.count(complaint)) == ("7\n", 1)


def test_outside_decamp_nothing_is_patched(run):
    code = "import sys, transformers.trainer; print('_decamp' in sys.modules)"
    ran = run(code, transformers(""), without="DECAMP_ASKED")
    assert (ran.stdout, ran.stderr) == ("False\n", "")


def test_what_a_job_is_given_has_the_syntax_of_its_oldest_python():
    for file in (APP / "handshake.py", *(APP / "adapters").glob("*.py")):
        oldest = (3, 4) if file.name == "sitecustomize.py" else (3, 9)
        tree = ast.parse(file.read_text(), feature_version=oldest)
        imports = [each for each in ast.walk(tree) if isinstance(each, ast.ImportFrom)]
        assert not any((each.module or "").startswith("decamp") for each in imports), file
