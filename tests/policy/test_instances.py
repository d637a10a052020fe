"""Names are reused. A cloud's instance id says which machine is meant."""

import pytest

from decamp.events.reports import Register
from support.core import Bench, rules

WEEK = 7 * 86400


@pytest.mark.parametrize(
    ("was", "now", "inherits"),
    [("i-1", "i-2", False), ("i-1", "i-1", True), ("i-1", None, True), (None, "i-2", True)],
)
def test_only_another_machine_under_the_name_starts_with_no_notice_or_cordon(was, now, inherits):
    bench = Bench(rules())
    bench.node("a", instance_id=was)
    bench.notify("node.drain", node="a")
    bench.notify("node.maintenance", 2 * WEEK, node="a")
    bench.ask_node("cordon", "a")
    bench.run("train")
    bench.node("a", instance_id=now, boot_id="next", state_id="next")
    [node] = bench.query().nodes
    assert len(node.notices) == (2 if inherits else 0)
    assert bench.job("train").node == (None if inherits else "a")


def test_an_instance_id_is_matched_before_a_name():
    bench = Bench(rules())
    bench.node("a", instance_id="vm-1")
    bench.node("b", instance_id="vm-2")
    bench.node("vm-1")
    bench.notify("node.drain", node="b", instance="vm-1")
    assert [node.name for node in bench.query().nodes if node.notices] == ["a"]


def test_a_name_decides_where_the_instance_id_cannot():
    bench = Bench(rules())
    bench.node("first", instance_id="i-1")
    bench.node("second", instance_id="i-1")
    bench.node("undeclared")
    bench.notify("node.drain", node="first", instance="i-1")
    bench.notify("node.drain", node="undeclared", instance="i-9")
    assert [node.name for node in bench.query().nodes if node.notices] == ["first", "undeclared"]


def test_a_notice_about_the_last_owner_of_a_name_is_refused_even_in_the_heirs_own_batch():
    bench = Bench(rules())
    bench.node("a", instance_id="i-1")
    heir = bench.infos["a"].model_copy(update={"instance_id": "i-2", "boot_id": "next"})
    late = bench.noticed("node.lost", node="a", instance="i-1")
    bench.give(Register(info=heir, at=bench.now), late)
    assert bench.outcomes[late.ticket].message == "a is now the instance i-2, and not i-1"
    assert bench.node_state("a") == "ready"
