"""The adapter for Hugging Face's `Trainer`.

It saves as a step begins. The last step's logging, evaluation and checkpoint are then done, no
gradient is pending, and there is always a step left to resume with.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from . import best, randomness, saves, shards
from .origin import Origin, describe_data, numbers_in
from .patching import is_patchable, is_usable, replaced, wrap
from .ranks import Ranks
from .saves import Save
from .training import Training, is_gang
from .versions import Framework

_NEEDS = (
    "train",
    "_save_checkpoint",
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_rng_state",
    "_load_best_model",
)
_IDENTIFYING = (
    *("learning_rate", "max_steps", "num_train_epochs", "weight_decay", "warmup_steps"),
    *("per_device_train_batch_size", "gradient_accumulation_steps"),
)
_DETAILS = (
    *("optim", "lr_scheduler_type", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm"),
    *("label_smoothing_factor", "neftune_noise_alpha"),
)
"""These are compared only if the script may have skipped to its next stage."""
_NOT_THE_MODEL = ("optimizer", "scheduler", "scaler", "rng_state")
_STATE = "trainer_state.json"
_REPEATED_DATASET = (
    "Trainer can resume a dataset with no length only in its first pass; "
    "give it a length, or make it repeat itself"
)


def patch(module: Any) -> None:
    if is_patchable(_framework(), {module.Trainer: _NEEDS}):
        wrap(module.Trainer, "train", _train)


def _framework() -> Framework:
    return Framework("Trainer", sys.modules["transformers"].__version__)


def _train(train: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_usable(_framework()):
        return train(trainer, *args, **kwargs)
    # Another library may have wrapped `train` too, so its arguments are not taken from a signature.
    given = {**dict(zip(("resume_from_checkpoint", "trial"), args)), **kwargs}
    adapter = _Adapter(trainer, given.get("resume_from_checkpoint"), given.get("trial"))
    finished = False
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: adapter.training.end(finished))
        if resumed := adapter.training.begin():
            checkpoint = adapter.prepare_to_resume(*resumed, stack)
            if args:
                args = (checkpoint, *args[1:])
            else:
                kwargs["resume_from_checkpoint"] = checkpoint
        # As the first callback, it saves before any other has acted on the new step.
        callback = _callback_for(adapter)
        trainer.callback_handler.callbacks.insert(0, callback)
        stack.callback(trainer.callback_handler.pop_callback, callback)
        result = train(trainer, *args, **kwargs)
        finished = True
    return result


def _callback_for(adapter: _Adapter) -> Any:
    def calling(method: Callable[[], None]) -> Callable[..., None]:
        return lambda *_, **__: method()

    events = ("on_epoch_begin", "on_step_begin", "on_substep_end", "on_step_end", "on_train_end")
    methods = {event: calling(getattr(adapter, event)) for event in events}
    base = sys.modules["transformers.trainer_callback"].TrainerCallback
    return type("DecampCallback", (base,), methods)()


class _Adapter:
    def __init__(self, trainer: Any, scripts_checkpoint: Any, trial: Any) -> None:
        self._trainer, self._scripts_checkpoint, self._trial = trainer, scripts_checkpoint, trial
        self._to_restore: dict[str, Any] | None = None
        self._at_epoch_start: dict[str, Any] = {}
        self._step_has_ended = False
        self._best_at_resume: tuple[object, str] | None = None
        self.training = Training(_framework(), self)

    def on_epoch_begin(self) -> None:
        is_later_pass = self._at_epoch_start and self._trainer.state.global_step
        if is_later_pass and self._would_skip_all_passes():
            self.training.stop_saving(_REPEATED_DATASET)
        if self._to_restore:
            randomness.restore(self._to_restore["epoch"])  # It seeds the loader's workers.
        self._at_epoch_start = randomness.capture()

    def _would_skip_all_passes(self) -> bool:
        """Without a length, Trainer skips as many batches of one pass as it has taken in all."""
        has_length = sys.modules["transformers.trainer_utils"].has_length
        loader = self._trainer.callback_handler.train_dataloader
        return not (has_length(loader) or self._trainer.args.ignore_data_skip)

    def on_step_begin(self) -> None:
        self._point_to_best()
        if self._to_restore:
            randomness.restore(self._to_restore["step"])
            self._restore_callbacks()
            if self._to_restore["scaler"] and (scaler := self._trainer.accelerator.scaler):
                scaler.load_state_dict(self._to_restore["scaler"])
            self._to_restore = None
        if self._step_has_ended:
            self._step_has_ended = False
            self.training.offer(self._trainer.state.global_step)

    def on_substep_end(self) -> None:
        self._step_has_ended = False

    def on_step_end(self) -> None:
        self._step_has_ended = True

    def on_train_end(self) -> None:
        self._point_to_best()

    def _point_to_best(self) -> None:
        """Trainer derives the path anew at each checkpoint, whoever wrote the folder there."""
        state = self._trainer.state
        if self._best_at_resume and self._best_at_resume[0] == state.best_metric:
            state.best_model_checkpoint = self._best_at_resume[1]

    def device(self) -> Any:
        return self._trainer.args.device

    def obstacle(self, ranks: Ranks) -> str:
        trainer = self._trainer
        if self._trial is not None:
            return "it is one trial of a hyperparameter search"
        if trainer.args.world_size != ranks.size or self.device().type == "xla":
            return "its ranks are not those of torch.distributed"
        plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
        is_fsdp1 = trainer.is_fsdp_enabled and getattr(plugin, "fsdp_version", 1) == 1
        if is_gang() and (is_fsdp1 or trainer.is_deepspeed_enabled):
            return "DeepSpeed and FSDP1 need one folder for all nodes, which FSDP2 does not"
        return ""

    def identity(self) -> Mapping[str, str]:
        args = self._trainer.args
        settings = {name: getattr(args, name) for name in _IDENTIFYING}
        settings["trainer"] = type(self._trainer).__name__
        return saves.identify([self._trainer.model], settings)

    def origin(self) -> Origin:
        trainer, args = self._trainer, self._trainer.args
        details = {
            "seed": (args.seed, args.data_seed),
            "dataset": describe_data(trainer.train_dataset),
            "pretrained model": getattr(trainer.model, "name_or_path", None),
            **numbers_in(getattr(getattr(trainer.model, "config", None), "__dict__", {})),
            **{name: getattr(args, name, None) for name in _DETAILS},
        }
        return Origin.new(args.output_dir, details)

    def best_checkpoints(self) -> list[best.Checkpoint]:
        path = self._trainer.state.best_model_checkpoint
        return [best.Checkpoint(path, needless=_NOT_THE_MODEL)] if path else []

    def scripts_step(self) -> int:
        checkpoint = self._scripts_checkpoint
        if checkpoint is True:
            utilities = sys.modules["transformers.trainer_utils"]
            checkpoint = utilities.get_last_checkpoint(self._trainer.args.output_dir)
        if not checkpoint:
            return 0
        return int(json.loads(Path(checkpoint, _STATE).read_text())["global_step"])

    def is_sharded(self) -> bool:
        return shards.is_sharded(self._trainer.model)

    def own_state(self) -> Mapping[str, object]:
        scaler = self._trainer.accelerator.scaler  # Older releases leave it out of a checkpoint.
        state = self._trainer.state  # Nodes that share no disk differ in its best checkpoint.
        return {
            "best": (state.best_metric, state.best_model_checkpoint),
            "output_dir": str(self._trainer.args.output_dir),
            "epoch": self._at_epoch_start,
            "step": randomness.capture(),
            "scaler": scaler.state_dict() if scaler else None,
        }

    def write(self, folder: Path, rank: int, leads: bool) -> None:
        trainer = self._trainer
        with contextlib.ExitStack() as stack:
            if self.is_sharded():
                stack.enter_context(
                    replaced(trainer, save_model=_skip, _save_optimizer_and_scheduler=_skip)
                )
            for module in trainer.model.modules():
                stack.enter_context(replaced(module, **_changes_for_saving(module, leads)))
            if writer := sys.modules.get("safetensors.torch"):
                save_file = functools.partial(_save_tied_weights_too, writer.save_file)
                stack.enter_context(replaced(writer, save_file=save_file))
            # Trainer's own method serves PEFT and subclasses. It works on copies, since it counts
            # operations into its state, and rotates and pushes checkpoints by its arguments.
            args, state = self._arguments_for(folder, leads), copy.deepcopy(trainer.state)
            flos = trainer.current_flos
            stack.enter_context(replaced(trainer, args=args, state=state, current_flos=flos))
            _checkpoint_in(folder, state.global_step).mkdir(exist_ok=True)
            trainer._save_checkpoint(trainer.model_wrapped, None)
        if self.is_sharded():
            states = [shards.state_of(each) for each in self._sharded_parts()]
            saves.dump(states, shards.file_in(folder, rank))
        elif leads and not any(folder.rglob("*model*")):
            raise RuntimeError("Trainer wrote no weights on this node")

    def _arguments_for(self, folder: Path, leads: bool) -> Any:
        args = copy.copy(self._trainer.args)
        args.output_dir, args.save_strategy = str(folder), type(args.save_strategy)("no")
        args.save_total_limit, args.push_to_hub, args.save_only_model = None, False, False
        args.save_on_each_node = True
        if args.distributed_state is not None:
            args.distributed_state = copy.copy(args.distributed_state)
            args.distributed_state.local_process_index = 0 if leads else 1
        return args

    def _sharded_parts(self) -> list[Any]:
        return [self._trainer.model, self._trainer.optimizer, self._trainer.lr_scheduler]

    def prepare_to_resume(self, save: Save, own_state: Any, stack: contextlib.ExitStack) -> str:
        """Return the checkpoint for `train`."""

        def load_shards(_: str) -> None:
            states = saves.load(shards.file_in(save.folder, self.training.ranks.rank))
            for part, state in zip(self._sharded_parts(), states):
                shards.load_into(part, state)

        if str(self.device()) == "cpu:0":
            _let_torch_load_to_cpu_0()
        self._to_restore = own_state
        methods: dict[str, Any] = {"_load_rng_state": _skip}
        if save.sharded:
            methods.update(_load_from_checkpoint=_skip, _load_optimizer_and_scheduler=load_shards)
        stack.enter_context(replaced(self._trainer, **methods))
        module = sys.modules["transformers.trainer"]
        if skip := getattr(module, "skip_first_batches", None):
            skip_in_epoch = functools.partial(_skip_in_same_epoch, skip)
            stack.enter_context(replaced(module, skip_first_batches=skip_in_epoch))
        self._put_back_best(save, own_state, stack)
        return str(_checkpoint_in(save.folder, save.step))

    def _put_back_best(self, save: Save, own_state: Any, stack: contextlib.ExitStack) -> None:
        trainer, (metric, path) = self._trainer, own_state.get("best", (None, None))
        folder = str(trainer.args.output_dir)
        places = {path: best.moved(path, own_state["output_dir"], folder)} if path else {}
        places = self.training.put_back_best(save, own_state, places)
        self._best_at_resume = (metric, places[path]) if path else None
        load = trainer._load_best_model

        def load_best_model() -> None:
            self._point_to_best()
            load()

        stack.enter_context(replaced(trainer, _load_best_model=load_best_model))

    def _restore_callbacks(self) -> None:
        """By default Trainer forgets their state, such as the patience left to early stopping."""
        saved = self._trainer.state.stateful_callbacks
        for callback in self._trainer.callback_handler.callbacks:
            state = saved.get(type(callback).__name__)
            if isinstance(state, dict) and inspect.ismethod(getattr(callback, "state", None)):
                vars(callback).update(state.get("attributes", {}))


def _changes_for_saving(model: Any, leads: bool) -> dict[str, Any]:
    """Undo two defaults of `save_pretrained` in transformers 5 that suit a model to be published.

    It writes on the first node only, and renames weights that Trainer then loads by name.
    """
    changes: dict[str, Any] = {}
    if hasattr(type(model), "should_save_on_this_rank"):
        changes["should_save_on_this_rank"] = lambda *_, **__: leads
    save = getattr(type(model), "save_pretrained", None)
    if save and "save_original_format" in inspect.signature(save).parameters:
        changes["save_pretrained"] = functools.partial(
            model.save_pretrained, save_original_format=False
        )
    return changes


def _save_tied_weights_too(
    save_file: Callable[..., None], tensors: Any, filename: Any, *args: Any, **kwargs: Any
) -> None:
    """safetensors refuses shared or non-contiguous tensors. Trainer reads either kind of file."""
    try:
        save_file(tensors, filename, *args, **kwargs)
    except (RuntimeError, ValueError):
        if Path(filename).name != "model.safetensors":
            raise
        Path(filename).unlink(missing_ok=True)
        saves.dump(tensors, Path(filename).with_name("pytorch_model.bin"))


def _skip_in_same_epoch(skip: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    """Some releases of accelerate would shuffle the rest of any epoch as they did the first."""
    rest = skip(loader, *args, **kwargs)
    if hasattr(loader, "iteration") and hasattr(rest, "iteration"):
        rest.iteration = loader.iteration
    return rest


def _let_torch_load_to_cpu_0() -> None:
    """transformers 4 asks for that when several ranks train on CPUs, and PyTorch would refuse."""
    import torch

    def keep(storage: Any, location: str) -> Any:
        return storage if location == "cpu:0" else None

    torch.serialization.register_package(1000, _skip, keep)


def _checkpoint_in(folder: Path, step: int) -> Path:
    return folder / f"checkpoint-{step}"


def _skip(*_: object, **__: object) -> None:
    pass
