"""The figures that the core keeps of its own work."""

from dataclasses import asdict

from support.core import Bench, is_save, rules


def test_each_second_of_an_interrupted_run_is_saved_or_lost_once():
    bench = Bench(rules())
    for name in "abcd":
        bench.node(name, 2)
    bench.run("train", gpus=2)
    for seconds in (100, 50):
        bench.wait(seconds)
        bench.notify("spot.reclaim", 120, node=bench.job("train").node)
    bench.wait(30)
    bench.slow = is_save
    bench.notify("spot.reclaim", 120, node="c")
    bench.notify("spot.reclaim", 60, node="c")
    bench.notify("node.lost", node="c")
    assert asdict(bench.core.fleet.state.stats) | {"since": 0} == {
        "dropped_calls": {},
        "since": 0,
        "saved": 2 * 150,
        "lost": 2 * 30,
        "moves": 3,
        "missed": 1,
        "fired": {"default-spot-reclaim": 3},
    }
