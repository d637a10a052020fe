from decamp.events.commands import Save
from decamp.events.reports import Failure, FailureKind, StoreReport
from support.core import Bench, is_save, rules


def running(**options):
    bench = Bench(rules(**options))
    bench.node("a")
    bench.run("job", signal="USR1")
    return bench


def base_of_next(bench, method="criu"):
    bench.ask("checkpoint", "job", method=method)
    base = bench.commands(Save)[-1].base
    return base and base.checkpoint


def test_a_save_builds_on_the_newest_checkpoint_of_its_method():
    bench = running()
    assert base_of_next(bench) is None
    (first,) = bench.serials("job")
    assert base_of_next(bench, "application") is None
    assert base_of_next(bench) == first


def test_nothing_is_shared_after_damage_which_may_lie_in_a_shared_chunk():
    bench = running()
    base_of_next(bench)
    base_of_next(bench)
    bench.slow = lambda command: command.type == "verify"
    bench.ask("verify", "job")
    command = bench.unanswered[-1]
    damage = Failure(code="image_damaged", message="bad chunk", kind=FailureKind.IMAGE)
    address = command.model_dump(include={"node", "incarnation", "job", "serial"})
    bench.give(StoreReport(**address, damaged={max(bench.serials("job")): damage}))
    assert base_of_next(bench) is None
    assert base_of_next(bench) is not None


def test_a_base_outlasts_its_age_limit_until_the_save_ends():
    bench = running(rest="retention: {max_age: 1m}\n")
    base_of_next(bench)
    base_of_next(bench, "application")
    bench.slow = is_save
    base = base_of_next(bench)
    bench.restart()
    bench.wait(90)
    assert base in bench.serials("job")
    bench.finish()
    assert base not in bench.serials("job")


def test_the_history_tells_what_a_checkpoint_added_to_the_store():
    bench = running()
    write = bench.write
    bench.write = lambda save: write(save).model_copy(update={"stored": 5 * 2**20})
    base_of_next(bench)
    (saved,) = bench.story("job", "saved")
    assert "(5.0 MiB stored)" in saved.message and saved.figures["stored"] == 5 * 2**20
