"""The adapter for Lightning, under either of its package names.

It saves at the two points at which Lightning itself stops on SIGTERM: after a batch and its
validation, and after an epoch. Only classes are patched, since a trainer may be pickled.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import best, gradients, saves, shards
from .origin import Origin, describe_data, numbers_in
from .patching import is_patchable, is_usable, replaced, wrap
from .ranks import Ranks
from .saves import Save
from .training import Training, is_gang
from .versions import Framework

_CHECKPOINT = "lightning.ckpt"
_REPLICATED, _SHARDED = "Strategy", "ModelParallelStrategy"
_NEED_ONE_FOLDER = ("FSDPStrategy", "DeepSpeedStrategy")
_DEFAULT_FOLDER = "_decamp_has_default_folder"

_fitting: dict[int, _Adapter] = {}
"""By the `id` of the trainer."""


def patch(module: Any) -> None:
    package = sys.modules[module.__name__.removesuffix(".trainer.trainer")]
    loops, connector = sys.modules[f"{package.__name__}.loops"], module._CheckpointConnector
    callbacks = sys.modules[f"{package.__name__}.callbacks"]
    framework = Framework("Lightning", package.__version__)
    needs = {
        module.Trainer: ("_run",),
        connector: ("_restore_modules_and_callbacks", "_get_loops_state_dict", "dump_checkpoint"),
        loops._TrainingEpochLoop: ("on_advance_end", "_is_training_done", "_should_accumulate"),
        loops._FitLoop: ("advance", "on_advance_end", "_can_stop_early"),
        loops._EvaluationLoop: ("run",),
        callbacks.ModelCheckpoint: ("setup",),
    }
    if is_patchable(framework, needs):
        wrap(module.Trainer, "_run", functools.partial(_run, framework))
        wrap(connector, "_restore_modules_and_callbacks", _restore)
        wrap(loops._TrainingEpochLoop, "on_advance_end", _then(_Adapter.after_batch))
        wrap(loops._FitLoop, "on_advance_end", _then(_Adapter.after_epoch))
        wrap(loops._FitLoop, "advance", _advance)
        wrap(loops._EvaluationLoop, "run", _then(_Adapter.after_validation))
        wrap(callbacks.ModelCheckpoint, "setup", _note_default_folder)


def _run(
    framework: Framework, run: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not is_usable(framework):
        return run(trainer, *args, **kwargs)
    is_tuner = any(getattr(each, "_early_exit", False) for each in trainer.callbacks)
    if trainer.state.fn != "fit" or is_tuner or trainer.fast_dev_run:
        return run(trainer, *args, **kwargs)
    adapter = _fitting[id(trainer)] = _Adapter(framework, trainer)
    finished = False
    try:
        result = run(trainer, *args, **kwargs)
        finished = True
    finally:
        _fitting.pop(id(trainer), None)
        adapter.training.end(finished)
    return result


def _restore(
    restore: Callable[..., None], connector: Any, path: Any = None, /, *args: Any, **kwargs: Any
) -> None:
    """By now the ranks are connected, and `path` is resolved, to Slurm's `hpc_ckpt` if need be."""
    adapter = _fitting.get(id(connector.trainer))
    resumed = adapter.begin(path, args) if adapter else None
    if not (adapter and resumed):
        return restore(connector, path, *args, **kwargs)
    save, own_state = resumed

    def resume_start(*args: Any, **kwargs: Any) -> None:
        type(connector).resume_start(connector, *args, **kwargs)
        adapter.amend(connector._loaded_checkpoint, own_state)
        adapter.put_back_best(connector._loaded_checkpoint, save, own_state)

    with contextlib.ExitStack() as stack:
        if adapter.kind not in _NEED_ONE_FOLDER:
            checkpoint, strategy = adapter.load(save), connector.trainer.strategy
            stack.enter_context(replaced(strategy, load_checkpoint=lambda *_, **__: checkpoint))
        stack.enter_context(replaced(connector, resume_start=resume_start))
        return restore(connector, str(save.folder / _CHECKPOINT), *args, **kwargs)


def _advance(advance: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    if adapter := _fitting.get(id(loop.trainer)):
        adapter.before_epoch()
    return advance(loop, *args, **kwargs)


def _note_default_folder(
    setup: Callable[..., Any], callback: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if getattr(callback, "dirpath", "") is None:
        setattr(callback, _DEFAULT_FOLDER, True)
    return setup(callback, *args, **kwargs)


def _then(after: Callable[[_Adapter], None]) -> Callable[..., Any]:
    def around(method: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(loop, *args, **kwargs)
        if adapter := _fitting.get(id(loop.trainer)):
            after(adapter)
        return result

    return around


class _Adapter:
    def __init__(self, framework: Framework, trainer: Any) -> None:
        self._trainer = trainer
        self._step: int | None = None
        self._offered_in_epoch = self._has_validated = self._last_step_validated = False
        self._to_restore: dict[str, Any] | None = None
        self.training = Training(framework, self)

    @property
    def kind(self) -> str:
        """The class whose way of saving the trainer's strategy has."""
        classes = type(self._trainer.strategy).__mro__
        return next(each.__name__ for each in classes if "save_checkpoint" in vars(each))

    def begin(self, scripts_checkpoint: Any, options: tuple[Any, ...]) -> tuple[Save, Any] | None:
        self._scripts_checkpoint = scripts_checkpoint
        self._load_options = dict(zip(["weights_only"], options))
        return self.training.begin()

    def before_epoch(self) -> None:
        """Restore what Lightning would have cleared at any earlier point."""
        if saved := self._to_restore:
            gradients.restore(self._trainer.optimizers, saved.pop("gradients"))
            # A scheduler that monitors a metric raises an error if it steps without it.
            self._trainer._logger_connector._callback_metrics.update(saved.pop("metrics"))
            self._to_restore = None

    def after_validation(self) -> None:
        self._has_validated = not self._trainer.sanity_checking

    def after_batch(self) -> None:
        trainer, loop = self._trainer, self._trainer.fit_loop.epoch_loop
        before, self._step = self._step, trainer.global_step
        if trainer.lightning_module.automatic_optimization:
            accumulates = loop._should_accumulate()
        else:
            accumulates = before in (None, self._step)
        validated, self._has_validated = self._has_validated, False
        if accumulates:
            return
        # A resume repeats the end of a batch that validated, so wait unless every step validates.
        waits = validated and not self._last_step_validated
        self._last_step_validated = validated
        if not loop._is_training_done:
            self._offered_in_epoch |= not waits
            self.training.offer(trainer.global_step, ready=not (waits or self._stops_early()))

    def after_epoch(self) -> None:
        trainer = self._trainer
        # With `max_steps`, Lightning miscounts an epoch that it resumes at the end of.
        can_wait = trainer.max_steps != -1 and self._offered_in_epoch
        is_last = trainer.current_epoch == trainer.max_epochs
        is_last = is_last or 0 <= trainer.max_steps <= trainer.global_step
        self._offered_in_epoch = False
        self.training.offer(trainer.global_step, not (can_wait or is_last or self._stops_early()))

    def _stops_early(self) -> bool:
        """A checkpoint does not record that, so a resume would train on."""
        return bool(self._trainer.should_stop and self._trainer.fit_loop._can_stop_early)

    def device(self) -> Any:
        return self._trainer.strategy.root_device

    def obstacle(self, ranks: Ranks) -> str:
        trainer = self._trainer
        if self.kind not in (_REPLICATED, _SHARDED, *_NEED_ONE_FOLDER):
            return f"{self.kind} has its own kind of checkpoint"
        if trainer.world_size != ranks.size:
            return "its ranks are not those of torch.distributed"
        if self.kind in _NEED_ONE_FOLDER and is_gang():
            return f"{self.kind} needs one folder for all nodes, which {_SHARDED} does not"
        if self.kind == _REPLICATED and shards.is_sharded(trainer.lightning_module):
            return f"its model is sharded, but not by {_SHARDED}"
        if self.kind in _NEED_ONE_FOLDER and not trainer.lightning_module.automatic_optimization:
            return f"with manual optimization, {self.kind} may hold gradients that it does not save"
        if any(hasattr(each, "_early_exit") for each in trainer.callbacks):
            return "a callback that finds the batch size or learning rate would undo a resume"
        return ""

    def identity(self) -> Mapping[str, str]:
        trainer = self._trainer
        settings = {
            "module": type(trainer.lightning_module).__name__,
            "max_epochs": trainer.max_epochs,
            "max_steps": trainer.max_steps,
        }
        return saves.identify([trainer.lightning_module], settings)

    def origin(self) -> Origin:
        trainer = self._trainer
        parts = (trainer.lightning_module, trainer.datamodule)
        loader = trainer.fit_loop._data_source.instance
        details = {
            "seed": os.environ.get("PL_GLOBAL_SEED"),
            "dataset": describe_data(getattr(loader, "dataset", None)),
            "hparams": [numbers_in(getattr(each, "hparams", {})) for each in parts],
        }
        return Origin.new(trainer.default_root_dir, details)

    def best_checkpoints(self) -> list[best.Checkpoint]:
        trainer = self._trainer
        if writer := getattr(trainer.strategy.checkpoint_io, "_executor", None):
            writer.submit(bool).result()  # It writes in the background, one file at a time.
        return [
            best.Checkpoint(path, may_be_rewritten="{step" not in (each.filename or "{step"))
            for each in trainer.checkpoint_callbacks
            if hasattr(each, "best_k_models") and not self._is_replaced_each_epoch(each)
            for path in _best_paths(each.state_dict(), each.save_top_k)
        ]

    def _is_replaced_each_epoch(self, callback: Any) -> bool:
        """The default callback's best is its latest, and would double the size of every save."""
        periods = (callback.every_n_epochs, self._trainer.check_val_every_n_epoch)
        return callback.monitor is None and periods == (1, 1)

    def scripts_step(self) -> int:
        if not (path := self._scripts_checkpoint):
            return 0
        if Path(path).is_dir():  # It is sharded, by PyTorch or by DeepSpeed.
            path = min([*Path(path).glob("meta.pt"), *Path(path).glob("*/*model_states.pt")])
        reader = self._trainer.strategy.checkpoint_io
        return int(reader.load_checkpoint(path, **self._load_options)["global_step"])

    def is_sharded(self) -> bool:
        return self.kind == _SHARDED

    def own_state(self) -> Mapping[str, object]:
        """The loops' state includes that of a resumable loader."""
        trainer = self._trainer
        is_manual = not trainer.lightning_module.automatic_optimization
        keeps_gradients = is_manual and self.kind not in _NEED_ONE_FOLDER
        return {
            "loops": trainer._checkpoint_connector._get_loops_state_dict(),
            "datamodule": None if trainer.datamodule is None else trainer.datamodule.state_dict(),
            "metrics": dict(trainer._logger_connector._callback_metrics),
            "gradients": gradients.capture(trainer.optimizers if keeps_gradients else ()),
        }

    def write(self, folder: Path, rank: int, leads: bool) -> None:
        trainer = self._trainer
        dump = functools.partial(trainer._checkpoint_connector.dump_checkpoint, weights_only=False)
        if self.kind in _NEED_ONE_FOLDER:
            trainer.save_checkpoint(folder / _CHECKPOINT, weights_only=False)
        elif self.kind == _SHARDED:
            with replaced(
                trainer.strategy,
                lightning_module_state_dict=lambda: shards.state_of(trainer.lightning_module),
                optimizer_state=shards.state_of,
            ):
                saves.dump(dump(), shards.file_in(folder, rank))
        else:
            # The strategy would write on the first node only, and perhaps in the background.
            checkpoint = dump()
            if not all(checkpoint["optimizer_states"]) and is_gang():
                raise RuntimeError("only the first node has the state of a sharded optimizer")
            if leads:
                saves.dump(checkpoint, folder / _CHECKPOINT)

    def load(self, save: Save) -> dict[str, Any]:
        """Do what the strategy's `load_checkpoint` would."""
        trainer = self._trainer
        if not save.sharded:
            return dict(saves.load(save.folder / _CHECKPOINT))
        checkpoint = saves.load(shards.file_in(save.folder, self.training.ranks.rank))
        shards.load_into(trainer.lightning_module, checkpoint.pop("state_dict"))
        for optimizer, state in zip(trainer.optimizers, checkpoint["optimizer_states"]):
            shards.load_into(optimizer, state)
        return dict(checkpoint)

    def amend(self, checkpoint: dict[str, Any], own_state: dict[str, Any]) -> None:
        """Put this rank's state in the checkpoint that Lightning has read and will now apply."""
        trainer = self._trainer
        self._to_restore = own_state
        checkpoint["loops"] = own_state.pop("loops")
        if state := own_state.pop("datamodule"):
            checkpoint[type(trainer.datamodule).__qualname__] = state

    def put_back_best(self, checkpoint: dict[str, Any], save: Save, own_state: Any) -> None:
        """Move each callback's saved state to its folder, or Lightning would drop its scores."""
        states, places = [], {}
        for callback in self._trainer.checkpoint_callbacks:
            saved = checkpoint.get("callbacks", {}).get(callback.state_key, {})
            if not (hasattr(callback, "best_k_models") and saved.get("dirpath")):
                continue
            # The default folder has the logger's new version. The first rank writes there.
            old = str(saved["dirpath"])
            is_here = hasattr(callback, _DEFAULT_FOLDER) and os.access(old, os.W_OK)
            if self.training.ranks.everyone(is_here or not self._trainer.is_global_zero):
                callback.dirpath = saved["dirpath"]
            saved["dirpath"] = callback.dirpath
            states.append(saved)
            for path in _best_paths(saved, callback.save_top_k):
                places[path] = best.moved(path, old, str(callback.dirpath))
        places = self.training.put_back_best(save, own_state, places)
        for saved in states:
            for name in ("best_model_path", "kth_best_model_path"):
                saved[name] = places.get(saved[name], saved[name])
            scores = saved["best_k_models"].items()
            saved["best_k_models"] = {places.get(path, path): score for path, score in scores}


def _best_paths(state: Mapping[str, Any], top_k: int) -> list[str]:
    """Of a callback that keeps every checkpoint, only the very best counts."""
    paths = {state["best_model_path"], *(state["best_k_models"] if top_k > 0 else ())}
    return sorted(path for path in paths if path and "://" not in path)
