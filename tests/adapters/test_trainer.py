"""The adapter for Hugging Face's Trainer, and with it the rules that all adapters share."""

import functools
import shutil

import pytest

from decamp.executors.isolation.adapters import FILES_AS_SAVED

both_releases = pytest.mark.parametrize("releases", ["oldest", "newest"])
ALL_STEPS = list(range(1, 13))


@pytest.fixture
def new_job(new_job):
    return functools.partial(new_job, "toy_trainer")


@pytest.fixture
def saved_job(new_job):
    job = new_job()
    job.start("train({6: ask})")
    return job


@pytest.mark.parametrize(
    ("releases", "nodes", "ranks", "settings"),
    [
        ("oldest", 1, 1, "pretrained=True, save_only_model=True"),
        ("newest", 1, 1, "kind=Seq2SeqTrainer, save_only_model=True, dataloader_num_workers=1"),
        ("oldest", 2, 1, ""),
        ("newest", 2, 1, "pretrained=True"),
        ("newest", 2, 1, "sharded=True, eval_strategy='steps', eval_steps=2"),
    ],
)
def test_saves_within_and_between_epochs_leave_the_weights_exact(
    new_job, releases, nodes, ranks, settings
):
    job = new_job(releases, nodes=nodes, ranks=ranks)
    alone = job.start(f"train({settings})")
    runs = [job.start(f"train({{4: ask, 6: ask, 11: ask}}, {settings})") for _ in range(4)]
    assert [run.told("step") for run in runs] == [[1, 2, 3, 4], [5, 6], [7, 8, 9, 10, 11], [12]]
    assert runs[-1].told("weights") == alone.told("weights")


@both_releases
def test_a_save_changes_nothing_of_a_job_that_runs_on(new_job, releases):
    script = """
        trainer = train({}, save_strategy="steps", save_steps=4, save_total_limit=2,
            eval_strategy="steps", eval_steps=4, load_best_model_at_end=True, pretrained=True)
        state = trainer.state
        tell("state", [state.best_model_checkpoint, state.best_metric, state.total_flos])
        tell("files", sorted(map(str, Path("output").rglob("*"))))
        tell("callbacks", len(trainer.callback_handler.callbacks))
    """
    alone, job = new_job(releases).start(script), new_job(releases)
    asked = job.start(script.replace("{}", "{5: ask, 9: ask}"), move=False)
    for name in ("weights", "state", "files", "on_save", "callbacks"):
        assert asked.told(name) == alone.told(name) != []
    kept = [each.name for each in job.homes[0].glob("state/*/checkpoint-*")]
    assert kept == ["checkpoint-9"]


def test_it_reports_only_while_it_trains(new_job):
    run = new_job().start("train({1: tell_report, 12: ask}); tell_report()")
    assert [(each["saves"], each["warning"]) for each in run.told("report")] == [
        (True, ""),
        (False, ""),
    ]
    assert run.told("report")[0]["name"].startswith("Trainer 5.")


@pytest.mark.parametrize(("nodes", "ranks"), [(1, 2), (2, 1)])
def test_a_failed_save_in_one_rank_leaves_the_job_running_and_able_to_save(new_job, nodes, ranks):
    job = new_job(nodes=nodes, ranks=ranks)
    script = """
        import time
        save = torch.save
        def fill_disk():
            if rank() == 0:
                torch.save = lambda what, to: save(what, to) if hasattr(to, "write") else fail()
            ask()
        def free_disk():
            torch.save = save
            tell_report()
            tell("left", os.listdir(os.environ["DECAMP_SAVE_DIR"]))
            while os.path.exists(os.environ["DECAMP_ASKED"]):
                time.sleep(0.01)
        train({2: fill_disk, 4: free_disk, 7: ask})
    """
    run = job.start(script)
    assert "No space left" in run.told("report")[0]["warning"]
    assert run.told("left") == [[]]
    assert job.start("train()").told("step")[0] == 8


def test_the_scripts_checkpoint_is_used_only_if_it_is_further_along(new_job):
    job, own = new_job(), "save_strategy='steps', save_steps=4"
    job.start(f"train({{6: ask}}, {own})")
    assert job.start(f"train(resume=True, {own})").told("step")[0] == 7
    assert job.start("train(resume='output/checkpoint-8')").told("step")[0] == 9
    assert job.start("train(resume='stayed-on-the-last-node')").told("step")[0] == 7
    first_start = new_job().start(f"train(resume='{job.cwd}/output/checkpoint-4')")
    assert first_start.told("step")[0] == 5


def test_a_later_training_neither_resumes_nor_saves(saved_job):
    run = saved_job.start("train(); train({2: tell_report, 3: ask})")
    assert run.told("step") == ALL_STEPS[6:] + ALL_STEPS
    [report] = run.told("report")
    assert not report["saves"] and "not the job's first training" in report["warning"]
    assert saved_job.also("train({3: ask})").told("step") == ALL_STEPS


def test_a_call_that_fails_before_its_first_step_is_not_the_first_training(new_job):
    script = """
        os.makedirs("output", exist_ok=True)
        try:
            train({6: ask}, resume=True)
        except ValueError:
            train({6: ask})
    """
    job = new_job()
    assert job.start(script).told("step") + job.start(script).told("step") == ALL_STEPS


def test_a_launchers_restart_resumes_but_another_program_does_not(new_job):
    job = new_job()
    job.start("train({3: ask, 5: fail})", move=False, fails=True)
    assert job.also("os.chdir('..'); train()").told("step")[0] == 1
    assert job.also("train()").told("step")[0] == 4


def test_a_training_that_has_not_ended_resumes_under_any_folder_name(new_job):
    job = new_job()
    job.start("train({6: ask, 9: fail}, output_dir='run-1')", move=False, fails=True)
    shutil.rmtree(job.folder / "cache")  # The nodes share only the output folder.
    assert job.start("train({8: ask}, output_dir='run-2')").told("step") == [7, 8]
    shutil.rmtree(job.cwd)  # They share only the home folder.
    job.cwd.mkdir()
    assert job.start("train({10: ask}, output_dir='run-3')").told("step") == [9, 10]
    job.lose_files()
    assert job.start("train(output_dir='misty-lake')").told("step") == [11, 12]


def test_a_save_is_not_loaded_when_the_script_skips_to_another_stage(new_job):
    def first_step(folder, settings="", before=""):
        run = job.start(f"{before}train({{1: ask, 7: ask}}, output_dir='{folder}', {settings})")
        shutil.rmtree(kept)
        shutil.copytree(job.folder / "save", kept)
        assert ("another training's" in run) == (run.told("step") == [1])
        return run.told("step")[0]

    job = new_job()
    job.start("train({6: ask}, output_dir='cola-1_2027-01-02_10-00')", move=False)
    kept = job.homes[0].with_suffix(".kept")
    shutil.copytree(kept, job.folder / "save")
    assert not list(job.cwd.glob(".decamp*"))
    assert first_step("mrpc") == 1
    assert first_step("cola-1_2027-01-03_09-30", "seed=2") == 1
    job.lose_files()
    assert first_step("cola-2_2027-01-02_10-00") == 1
    assert first_step("mrpc", before=f"os.environ['{FILES_AS_SAVED}'] = '1'; ") == 7


@pytest.mark.parametrize(
    ("stage", "first_step"),
    [
        ("train(pretrained=True)", 7),
        ("train(pretrained=True, seed=2)", 1),
        ("train(pretrained=True, max_grad_norm=0.5)", 1),
        ("train(pretrained=True, kind=Seq2SeqTrainer)", 1),
        ("it = make(pretrained=True); it.model.config.attn_pdrop = 0.3; it.train()", 1),
        ("it = make(pretrained=True); it.model.transformer.h.requires_grad_(False); it.train()", 1),
    ],
)
def test_a_later_stage_in_the_same_folder_does_not_get_the_save(new_job, stage, first_step):
    job = new_job()
    job.start("train({6: ask}, pretrained=True)", move=False)
    assert job.start(stage).told("step")[0] == first_step


def test_a_new_seed_is_no_obstacle_in_the_same_folder_on_a_new_disk(new_job):
    job = new_job()
    job.start("train({6: ask}, seed=1)")
    job.lose_files()
    assert job.start("train(seed=2)").told("step")[0] == 7


def test_ranks_with_seeds_of_their_own_resume_in_a_new_folder(new_job):
    job, seed = new_job(ranks=2), "seed=int(os.environ['RANK'])"
    job.start(f"train({{6: ask}}, output_dir='misty-lake', {seed})")
    assert job.start(f"train(output_dir='sunny-dawn', {seed})").told("step")[0] == 7


def test_a_training_that_has_ended_resumes_if_only_the_time_in_its_folder_differs(new_job):
    job = new_job()
    job.start("train({10: ask}, output_dir='run_2027-01-02_10-00')", move=False)
    assert job.start("train(output_dir='run_2027-01-03_09-30')").told("step") == [11, 12]


def test_early_stopping_keeps_its_patience(new_job):
    script = """
        train(ACTIONS, callbacks=[transformers.EarlyStoppingCallback(3, 100)], eval_steps=2,
            eval_strategy="steps", save_strategy="steps", save_steps=2, load_best_model_at_end=True)
    """
    alone, job = new_job().start(script.replace("ACTIONS", "{}")), new_job()
    runs = [job.start(script.replace("ACTIONS", "{5: ask}")) for _ in range(2)]
    assert runs[0].told("step") + runs[1].told("step") == alone.told("step") == ALL_STEPS[:8]


@pytest.mark.parametrize("when", ["before", "within"])
def test_it_stands_down_for_a_script_with_its_own_handshake(new_job, when):
    script = f"""
        from decamp.handshake import Handshake
        if {when == "before"}:
            Handshake()
        train({{1: Handshake, 2: tell_report, 3: ask}})
    """
    run = new_job().start(script)
    assert run.told("step") == ALL_STEPS
    assert [(each["saves"], each["warning"]) for each in run.told("report")] == [(False, "")]


@pytest.mark.parametrize(
    ("version", "saves"), [("5.99.0", True), ("6.0.0", False), ("4.30", False)]
)
def test_an_untested_release_is_said_and_breaks_nothing(new_job, version, saves):
    script = f"sys.modules['transformers'].__version__ = '{version}'; train({{1: tell_report}})"
    run = new_job().start(script)
    [report] = run.told("report")
    assert (report["saves"], run.told("step")) == (saves, ALL_STEPS)
    assert f"{version} is untested" in report["warning"]
    assert run.count(f"decamp: Trainer {version} is untested") == 1


def test_a_rank_without_the_adapter_does_not_hang_the_others(new_job):
    script = """
        training._TIME_TO_STEP = 0
        if rank():
            Trainer.train = Trainer.train.__wrapped__
        train({} if rank() else {2: tell_report})
    """
    run = new_job(ranks=2).start(script)
    assert run.told("step") == ALL_STEPS
    assert "have no adapter" in run.told("report")[0]["warning"]


def test_ranks_resume_together_or_not_at_all(new_job):
    job = new_job(nodes=2)
    job.start("train({6: ask})")
    job.homes.reverse()  # As when a launcher numbers the nodes anew.
    assert job.start("train()").told("step")[0] == 7
    (job.homes[1].with_suffix(".kept") / "training/decamp.json").unlink()
    assert job.start("train()").told("step") == ALL_STEPS


@both_releases
def test_a_dataset_with_no_length_is_saved_only_in_its_first_pass(new_job, releases):
    script = """
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return ({"labels": each} for each in samples(16))
        trainer = make(ACTIONS, max_steps=12)
        trainer.train_dataset = Stream()
        trainer.train()
        tell_weights(trainer.model)
    """
    job = new_job(releases)
    first = job.start(script.replace("ACTIONS", "{2: ask, 5: tell_report, 6: ask}"), move=False)
    [report] = first.told("report")
    assert not report["saves"] and "only in its first pass" in report["warning"]
    resumed = job.start(script.replace("ACTIONS", "{}"))
    assert resumed.told("step") == ALL_STEPS[2:]
    assert resumed.told("weights") == first.told("weights")


@both_releases
def test_tied_weights_and_the_gradient_scaler_are_saved(new_job, releases):
    script = """
        trainer = make({6: ask})
        trainer.model.tied = trainer.model.layers[0]
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", 1.0, growth_interval=4)
        trainer.train()
        tell_weights(trainer.model)
        tell("scale", trainer.accelerator.scaler.get_scale())
    """
    job = new_job(releases)
    first, resumed = job.start(script, move=False), job.start(script)
    assert (resumed.told("step"), resumed.told("scale")) == (ALL_STEPS[6:], [8])
    assert resumed.told("weights") == first.told("weights")


# The highest loss counts as the best, so that no later checkpoint replaces the first.
KEEPS_BEST = """
    os.makedirs(f"disk-{rank()}", exist_ok=True)
    os.chdir(f"disk-{rank()}")
    trainer = train(ACTIONS, eval_strategy="epoch", save_strategy="epoch", save_total_limit=2,
        load_best_model_at_end=True, metric_for_best_model="loss", greater_is_better=True,
        output_dir="FOLDER")
    tell("best", trainer.state.best_model_checkpoint)
"""


def keeps_best(actions="{}", folder="output"):
    return KEEPS_BEST.replace("ACTIONS", actions).replace("FOLDER", folder)


@both_releases
def test_the_best_model_is_loaded_at_the_end_on_a_node_that_never_had_it(new_job, releases):
    job = new_job(releases)
    alone = job.start(keeps_best("{5: ask}"), move=False)
    assert alone.told("best") == ["output/checkpoint-4"]
    job.lose_files()
    job.start(keeps_best("{9: ask}", "sunny-dawn"))
    job.lose_files()
    others = job.cwd / "disk-0/misty-lake/checkpoint-4/model.safetensors"
    others.parent.mkdir(parents=True)
    others.write_text("of another attempt")
    run = job.start(keeps_best(folder="misty-lake").replace("limit=2", "limit=None"))
    assert (run.told("step"), run.told("weights")) == ([10, 11, 12], alone.told("weights"))
    assert run.told("best") == ["misty-lake/decamp-best-1/checkpoint-4"]
    assert others.read_text() == "of another attempt"
    shutil.rmtree(job.homes[0].with_suffix(".kept") / "training/best")
    run = job.start(keeps_best(folder="misty-lake"), fails=True)
    assert "cannot put back the best checkpoint" in run and not run.told("step")


def test_the_best_model_reaches_the_first_rank_of_a_gang_that_is_numbered_anew(new_job):
    job = new_job(nodes=2)
    alone = job.start(keeps_best("{5: ask}"), move=False)
    job.lose_files()
    job.homes.reverse()
    run = job.start(keeps_best())
    assert run.told("best") == alone.told("best") == ["output/checkpoint-4"]
    assert (run.told("step"), run.told("weights")) == (ALL_STEPS[5:], alone.told("weights"))
