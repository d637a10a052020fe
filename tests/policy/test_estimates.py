import pytest

from decamp.events.commands import Save
from decamp.events.reports import Phase
from support.core import GB, Bench, is_save, rules


def estimate_after(stored=100 * GB, blocks=(0, 0), **timing):
    """What the engine expects of a save of 100 GB, after one like this.

    `blocks` is how much of each goes around the driver.
    """
    bench = Bench(rules())
    bench.node("a", save_rate=GB)
    bench.run("job", size=100 * GB)
    bench.uses("job", block_bytes=blocks[0])
    bench.slow = is_save
    bench.ask("checkpoint", "job")
    save = bench.commands(Save)[-1]
    image = bench.write(save).model_copy(update={"stored": stored})
    bench.report("job", Phase.RUNNING, answered=save.serial, image=image, **timing)
    bench.uses("job", block_bytes=blocks[1])
    bench.ask("checkpoint", "job")
    return bench.story("job", "save")[-1].figures["estimate"]


def test_the_steps_that_a_final_save_lacks_do_not_slow_the_learnt_rate():
    behind = estimate_after(seconds=50, laps={"copy": 10, "resume": 20, "behind": 20})
    assert behind == pytest.approx(estimate_after(seconds=20))
    assert behind < 25


@pytest.mark.parametrize(
    ("blocks", "seconds"),
    [((0, 0), 50), ((0, 100 * GB), 30), ((100 * GB, 0), 70), ((100 * GB, 100 * GB), 50)],
)
def test_an_estimate_follows_the_path_that_gpu_memory_takes(blocks, seconds):
    assert estimate_after(blocks=blocks, seconds=50) == pytest.approx(seconds, rel=0.05)


def test_a_save_that_was_mostly_shared_promises_no_speed():
    assert estimate_after(stored=GB, seconds=2) == pytest.approx(100)


@pytest.mark.parametrize(("directories", "seconds"), [((), 1), (("/data",), 100)])
def test_the_files_that_travel_count_once_an_image_has_shown_their_size(directories, seconds):
    bench = Bench(rules())
    bench.node("a", save_rate=GB)
    bench.run("job", size=GB, directories=directories)
    bench.slow = is_save
    bench.ask("checkpoint", "job")
    save = bench.commands(Save)[-1]
    image = bench.write(save).model_copy(update={"size": 100 * GB, "stored": GB})
    bench.report("job", Phase.RUNNING, answered=save.serial, image=image)
    bench.ask("checkpoint", "job")
    assert bench.story("job", "save")[-1].figures["estimate"] == pytest.approx(seconds)
