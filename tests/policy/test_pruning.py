"""Which node prunes, in a fleet where older executors would leave packs behind."""

import pytest

from decamp.events.commands import Prune
from decamp.events.model import PACKS
from support.core import Bench


@pytest.mark.parametrize(("newer", "pruners"), [("b", "b"), ("bc", "bc"), ("", "abc")])
def test_a_node_that_knows_packs_prunes_if_there_is_one(newer, pruners):
    bench = Bench()
    for name in "abc":
        bench.node(name, features={PACKS} if name in newer else set())
    bench.run("job", node="a")
    for _ in range(8):
        bench.ask("checkpoint", "job")
    assert {each.node for each in bench.commands(Prune)} == set(pruners)
