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


@pytest.mark.parametrize("padding", [0, 2**21])
def test_each_rank_gets_its_own_state_back(new_job, padding):
    script = f"""
        torch.distributed.init_process_group("gloo")
        class Cursor:
            at = 1000 * rank()
            def state_dict(self):
                return dict(at=self.at, padding=" " * {padding})
            def load_state_dict(self, state):
                self.at = state["at"]
        cursor = Cursor()
        for step in resumable(range(6), cursor):
            cursor.at += 1
            at_step(step, {{2: ask}})
        assert cursor.at == 1000 * rank() + 6
    """
    job = new_job(nodes=2)
    job.start(script)
    assert job.start(script).told("step") == [3, 4, 5]
    job.homes.reverse()  # A large state stays on its node.
    assert job.start(script, move=False).told("step")[0] == (0 if padding else 3)


def test_gradients_that_a_second_optimizer_accumulates_are_saved(new_job):
    script = """
        model = layers()
        optimizers = [torch.optim.SGD(model[at].parameters(), 0.1) for at in (0, 2)]
        for step in resumable(range(6), model, *optimizers):
            model(torch.ones(4)).square().mean().backward()
            for optimizer in optimizers[: 1 + step % 2]:
                optimizer.step()
                optimizer.zero_grad()
            at_step(step, {2: ask})
        tell_weights(model)
    """
    job = new_job()
    first, resumed = job.start(script, move=False), job.start(script)
    assert resumed.told("step") == [3, 4, 5]
    assert resumed.told("weights") == first.told("weights")


def test_a_ranks_own_tensors_go_back_to_its_device(new_job):
    # PyTorch takes a tensor's device from this tag, and "meta" stands in for the rank's new GPU.
    script = """
        from decamp.adapters import saves
        held, on_cpu, tag = torch.ones(2), torch.ones(2), torch.serialization.location_tag
        is_held = lambda storage: storage.data_ptr() == held.data_ptr()
        torch.serialization.location_tag = lambda it: "cuda:1" if is_held(it) else tag(it)
        save = saves.Save(Path(), 1, False, {}, saves.Origin.new(".", {}))
        saves.describe(save, [saves.pack({"ema": [held, on_cpu]}, "cuda:1", Path())])
        tell("devices", [each.device.type for each in save.own_state(0, "meta")["ema"]])
    """
    assert new_job().start(script).told("devices") == [["meta", "cpu"]]
