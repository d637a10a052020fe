"""The adapter for Lightning: `lightning` in its newest release, and `pytorch_lightning` before."""

import functools

import pytest

both_releases = pytest.mark.parametrize("releases", ["oldest", "newest"])
ALL_STEPS = list(range(1, 13))


@pytest.fixture
def new_job(new_job):
    return functools.partial(new_job, "toy_lightning")


@both_releases
@pytest.mark.parametrize(("nodes", "step"), [(1, 4), (1, 6), (2, 6)])
def test_a_resume_is_lightnings_own(new_job, releases, nodes, step):
    own = new_job(releases, nodes=nodes).start(f"stop_and_resume({step})")
    job = new_job(releases, nodes=nodes)
    runs = [job.start(f"fit({{{step}: ask}})") for _ in range(2)]
    assert [run.told("step") for run in runs] == [ALL_STEPS[:step], ALL_STEPS[step:]]
    assert runs[1].told("weights") == own.told("weights")


@both_releases
def test_with_max_steps_a_save_waits_for_the_next_epochs_first_step(new_job, releases):
    job = new_job(releases)
    runs = [job.start("fit({4: ask, 12: ask}, max_steps=12)") for _ in range(2)]
    assert [run.told("step") for run in runs] == [ALL_STEPS[:5], ALL_STEPS[5:]]
    assert runs[1].told("weights")


def test_each_node_of_a_gang_keeps_its_own_shards(new_job):
    # Lightning restores neither the generators nor the loader, so this has no use for either.
    script = "torch.nn.Dropout.forward = lambda _, x: x; fit(ACTIONS, sharded=True)"
    job = new_job(nodes=2)
    alone = job.start(script.replace("ACTIONS", "{}"))
    runs = [job.start(script.replace("ACTIONS", "{4: ask}")) for _ in range(2)]
    assert runs[1].told("step") == ALL_STEPS[4:]
    assert runs[1].told("weights") == alone.told("weights")
    files = [[each.name for each in home.glob("state/*/shards-*")] for home in job.homes]
    assert files == [["shards-0.pt"], ["shards-1.pt"]]


@both_releases
def test_a_save_changes_nothing_of_a_job_that_runs_on(new_job, releases):
    script = """
        own = pl.callbacks.ModelCheckpoint("own", save_weights_only=True, save_last=True)
        fit({}, callbacks=[own])
        tell("files", sorted(map(str, Path().rglob("*"))))
    """
    alone, job = new_job(releases).start(script), new_job(releases)
    asked = job.start(script.replace("{}", "{4: ask, 6: ask}"), move=False)
    for name in ("weights", "files"):
        assert asked.told(name) == alone.told(name)
    assert job.start(script).told("step") == ALL_STEPS[6:]


@both_releases
def test_slurms_checkpoint_is_used_only_if_it_is_further_along(new_job, releases):
    script = """
        os.environ.update(SLURM_NTASKS="1", SLURM_JOB_NAME="job", SLURM_JOB_ID="1")
        os.environ.update(SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
        own = pl.callbacks.ModelCheckpoint("own", "{step}", save_top_k=-1)
        fit(ACTIONS, callbacks=[own])
    """
    job = new_job(releases)
    job.start(script.replace("ACTIONS", "{6: ask}"), move=False)
    for step, first in ((4, 7), (8, 9)):
        (job.cwd / f"own/step={step}.ckpt").replace(job.cwd / "hpc_ckpt_1.ckpt")
        assert job.start(script.replace("ACTIONS", "{}")).told("step")[0] == first


def test_no_save_is_made_amid_accumulation_after_the_scripts_own_resume(new_job):
    job = new_job()
    job.start("fit(max_epochs=1).save_checkpoint('own.ckpt')")
    script = "Model.on_train_start = lambda _: ask(); fit(resume='own.ckpt')"
    assert job.start(script).told("step") == [5]


def test_the_tuner_and_a_test_run_are_not_the_first_training(new_job):
    script = """
        pl.tuner.Tuner(make()).lr_find(Model(), loader(), num_training=2, update_attr=False)
        make(fast_dev_run=True).fit(Model(), loader())
        make().validate(Model(), loader())
        tell("step", "fit")
        fit({6: ask})
        fit({1: tell_report, 2: ask})
    """
    job = new_job()
    job.start(script)
    run = job.start(script)
    steps = run.told("step")
    assert steps[steps.index("fit") + 1 :] == ALL_STEPS[6:] + ALL_STEPS
    assert "not the job's first training" in run.told("report")[0]["warning"]


def test_a_strategy_with_its_own_checkpoints_is_declined(new_job):
    script = """
        class Other(pl.strategies.SingleDeviceStrategy):
            save_checkpoint = fail
        fit({1: tell_report, 2: ask}, strategy=Other())
    """
    run = new_job().start(script)
    [report] = run.told("report")
    assert (report["saves"], run.told("step")) == (False, ALL_STEPS)
    assert "Other has its own kind of checkpoint" in report["warning"]


def test_ranks_that_lightning_forks_save_and_resume(new_job):
    script = "fit({6: ask}, devices=2, strategy='ddp_fork', limit_train_batches=4, max_epochs=4)"
    job = new_job()
    job.start(script, move=False)
    assert job.start(script).told("step")[0] == 7


@both_releases
@pytest.mark.parametrize("folder", ["None", "f'{root}/own', 'best'"])
def test_the_best_checkpoint_outlasts_a_new_folder_and_a_new_node(new_job, releases, folder):
    script = f"""
        Model.validation_step = lambda self, _: self.log("loss", float(self.global_step))
        root = "ROOT"
        own = pl.callbacks.ModelCheckpoint({folder}, monitor="loss")
        logger = pl.loggers.CSVLogger(root)
        trainer = fit(ACTIONS, callbacks=[own], logger=logger, default_root_dir=root)
        trainer.validate(dataloaders=loader(), ckpt_path="best", verbose=False)
        tell_weights(trainer.lightning_module)
        tell("score", float(own.best_model_score))
    """

    def start(root, actions, **options):
        return job.start(script.replace("ROOT", root).replace("ACTIONS", actions), **options)

    job = new_job(releases)
    alone = start("sunny-dawn", "{6: ask}", move=False)
    assert start("sunny-dawn", "{7: ask}").told("step") == [7]
    assert start("misty-lake", "{9: ask}").told("step") == [8, 9]
    job.lose_files()
    run = start("calm-sea", "{}")
    assert (run.told("step"), run.told("score")) == ([10, 11, 12], [4])
    assert run.told("weights")[1] == alone.told("weights")[1] != run.told("weights")[0]


@both_releases
@pytest.mark.parametrize(("batches", "first"), [(4, 8), (2, 7)])
def test_a_save_waits_for_a_step_that_did_not_validate_if_any(new_job, releases, batches, first):
    script = f"""
        def configure(self):
            optimizer = torch.optim.Adam(self.parameters())
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
            config = dict(scheduler=plateau, monitor="loss", interval="step", frequency={batches})
            return dict(optimizer=optimizer, lr_scheduler=config)
        Model.configure_optimizers = configure
        Model.validation_step = lambda self, _: self.log("loss", 1.0)
        fit({{6: ask}}, val_check_interval={batches})
    """
    job = new_job(releases)
    job.start(script)
    assert job.start(script).told("step") == ALL_STEPS[first - 1 :]


def test_a_training_within_a_hook_leaves_the_outer_ones_report(new_job):
    script = "fit({2: lambda: fit(max_epochs=1), 3: tell_report})"
    [report] = new_job().start(script).told("report")
    assert (report["saves"], report["warning"]) == (True, "")


def test_each_rank_keeps_its_datamodule_and_its_pending_gradients(new_job):
    script = """
        class Data(pl.LightningDataModule):
            train_dataloader = lambda _: loader()
            state_dict = lambda _: {"rank": rank()}
            def load_state_dict(self, state):
                assert state == self.state_dict()
        class Manual(Model):
            automatic_optimization, validation_step = False, None
            def training_step(self, batch, index):
                self.manual_backward(self.layers.eval()(torch.ones(4)).square().mean())
                for optimizer in self.optimizers()[: 1 + index % 2]:
                    optimizer.step()
                    optimizer.zero_grad()
            def on_train_batch_end(self, outputs, batch, index):
                at_step(index, {2: ask})
            def configure_optimizers(self):
                return [torch.optim.SGD(self.layers[at].parameters(), 0.1) for at in (0, 2)]
        model = Manual()
        make(max_epochs=1, accumulate_grad_batches=1).fit(model, Data())
        tell_weights(model)
    """
    job = new_job(nodes=2)
    first, resumed = job.start(script, move=False), job.start(script)
    assert resumed.told("step") == [3, 4, 5, 6, 7]
    assert resumed.told("weights") == first.told("weights")
