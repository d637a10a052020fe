"""Phases change in one module, as its tables allow, and as the manual draws them."""

import ast
import re

import pytest

from decamp.policy.core.runs import transitions
from decamp.policy.core.state.job import Suspended
from decamp.policy.core.state.run import Activating
from support.core import Bench
from support.manual import ROOT


def test_only_the_state_machine_assigns_a_phase():
    files = [*(ROOT / "policy").rglob("*.py"), *(ROOT / "app").rglob("*.py")]
    assigning = {
        str(file.relative_to(ROOT))
        for file in files
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Attribute)
        and node.attr == "phase"
        and isinstance(node.ctx, ast.Store)
    }
    assert assigning == {"policy/core/runs/transitions.py"}


def test_a_transition_that_is_not_in_the_tables_is_refused():
    bench = Bench()
    bench.node("a")
    fleet, uid = bench.core.fleet, bench.run("train")
    job = fleet.jobs[uid]
    with pytest.raises(transitions.IllegalTransition, match="is running, and cannot be activating"):
        transitions.step(fleet, job, job.run, Activating())
    with pytest.raises(transitions.IllegalTransition, match="is placed, and cannot be suspended"):
        transitions.enter(fleet, job, Suspended())
    assert bench.where("train") == ("running", "a")


def test_the_manual_draws_every_transition_and_no_other():
    tables = transitions.JOB_TRANSITIONS | transitions.RUN_TRANSITIONS
    allowed = {(a.__name__, b.__name__) for a, after in tables.items() for b in after if a is not b}
    drawn = re.findall(r"^ +(\w+) --> (\w+)", (ROOT / "docs/concepts.md").read_text(), re.M)
    assert set(drawn) == allowed
