"""`resumable`, for plain PyTorch and for accelerate."""

import functools
import itertools

import pytest

from decamp.adapters import resumable


@pytest.fixture
def new_job(new_job):
    return functools.partial(new_job, "toy_loops")


@pytest.mark.parametrize(
    ("releases", "nodes", "ranks", "call"),
    [
        ("newest", 1, 1, "plain(ACTIONS)"),
        ("newest", 2, 1, "plain(ACTIONS, 'ddp')"),
        ("newest", 2, 1, "plain(ACTIONS, 'fsdp')"),
        ("newest", 1, 2, "plain(ACTIONS, 'fsdp')"),
        ("newest", 1, 1, "accelerated(ACTIONS)"),
        ("newest", 2, 1, "accelerated(ACTIONS)"),
        ("oldest", 1, 2, "accelerated(ACTIONS)"),
    ],
)
def test_saves_wait_for_the_optimizer_and_leave_the_weights_exact(
    new_job, releases, nodes, ranks, call
):
    job = new_job(releases, nodes=nodes, ranks=ranks)
    alone = job.start(call.replace("ACTIONS", "{}"))
    runs = [job.start(call.replace("ACTIONS", "{4: ask, 5.5: ask, 12: ask}")) for _ in range(3)]
    assert [run.told("step")[-1] for run in runs] == [4, 6, 12]
    assert runs[-1].told("weights") == alone.told("weights") != []


COUNT = """
    for step in resumable(range(9), layers()):
        at_step(step, ACTIONS)
        if step == 7:
            break
"""


def test_a_loop_that_crashed_is_resumed_by_a_launcher_but_one_that_broke_off_is_over(new_job):
    job = new_job()
    job.start(COUNT.replace("ACTIONS", "{2: ask, 4: fail}"), move=False, fails=True)
    assert job.also(COUNT.replace("ACTIONS", "{}")).told("step") == [3, 4, 5, 6, 7]
    assert job.also(COUNT.replace("ACTIONS", "{}")).told("step")[0] == 0


def test_ranks_of_different_speeds_vote_seldom_and_save_at_one_step(new_job):
    script = """
        import types
        torch.distributed.init_process_group("gloo")
        training.VOTE_EVERY, now, votes = 1, [0], []
        training.time = types.SimpleNamespace(monotonic=lambda: now[0])
        vote = torch.distributed.all_reduce
        torch.distributed.all_reduce = lambda *args: (votes.append(step), vote(*args))
        for step in resumable(range(100)):
            now[0] += 1 / 64 if rank() else 1 / 16
            at_step(step, {40: lambda: (tell("votes", votes), ask())})
    """
    job = new_job(nodes=2)
    [votes] = job.start(script).told("votes")
    assert [after - before for before, after in itertools.pairwise(votes)] == [2, 4, 8, 16]
    assert job.start(script).told("step")[0] == 47


def test_a_rank_with_no_process_group_does_not_save_alone(new_job):
    run = new_job(ranks=2).start(COUNT.replace("ACTIONS", "{1: tell_report}"))
    [report] = run.told("report")
    assert not report["saves"] and "outside its process group" in report["warning"]


def test_outside_decamp_it_only_iterates():
    class Loader(list):
        def set_epoch(self, epoch):
            self[:] = [epoch * 10, epoch * 10 + 1]

    assert list(resumable(range(3))) == [0, 1, 2]
    assert list(resumable(Loader(), epochs=2)) == [(0, 0), (0, 1), (1, 10), (1, 11)]
    with pytest.raises(TypeError, match="cannot save a dict"):
        resumable(range(3), {})
