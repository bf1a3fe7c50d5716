"""One case on a `Trainer`, or on a subclass of it: its arguments, interruptions and callbacks."""

import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers.trainer
from transformers import PrinterCallback, TrainerCallback, TrainingArguments

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import confirm_distributed, forget_state
from gradoracle.backends.kit.autocast import confirming_products
from gradoracle.backends.kit.model_training import ModelTraining
from gradoracle.backends.transformers.architectures import HAS_PEFT, RELEASE
from gradoracle.backends.transformers.arguments import quiet_settings
from gradoracle.cases import Observation, Scalar
from gradoracle.cases.model_steps import SamplesCase
from gradoracle.errors import Unsupported

TrainerFactory = Callable[[dict[str, Any]], Any]
"""From the settings of `TrainingArguments` to a trainer of the run's model and optimizer."""

MODEL_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "tied": (False, True),
    "eager_attention": (False, False, True),
    "lora": (False, False, False, True) if HAS_PEFT else (False,),
    "checkpointing": (False, False, False, "non-reentrant", "reentrant"),
}


def has_field(config: Any, name: str) -> bool:
    return any(each.name == name for each in fields(config))


def _has_idle_weights(case: SamplesCase) -> bool:
    """Before release 5, an expert that no token chose. From 5 on, an untied head's spare bias."""
    if RELEASE.major < 5:
        return case.auxiliary > 0
    return case.kind == "masked" and not case.options.get("tied")


def checkpointing(case: SamplesCase) -> dict[str, bool] | None:
    """The keywords of activation checkpointing, if the case has it."""
    style = case.options.get("checkpointing")
    # DDP cannot look for unused parameters under reentrant checkpointing, as torch documents.
    reentrant = style == "reentrant" and not _has_idle_weights(case)
    return {"use_reentrant": reentrant} if style else None


def _finds_unused(case: SamplesCase) -> bool | None:
    """None leaves it to the Trainer, which notices checkpointing only in its own classes."""
    return _has_idle_weights(case) or (False if checkpointing(case) else None)


def train(
    case: SamplesCase,
    context: Context,
    run: ModelTraining,
    new_model: Callable[[], Any],
    new_trainer: TrainerFactory,
) -> Observation:
    if checkpointing(case) and not getattr(run.model, "supports_gradient_checkpointing", True):
        raise Unsupported("this architecture has no activation checkpointing")
    with _shared_folder(context) as folder:
        settings = _settings(case, context, folder)
        if case.interruption != "resume":
            _train_once(case, context, run, new_trainer, settings)
            return run.observation()
        saving = {"save_strategy": "steps", "save_steps": 1, "save_on_each_node": True}
        _train_once(case, context, run, new_trainer, settings | saving, stop=True)
        checkpoint = Path(folder, "checkpoint-1")
        barrier(context)
        if not run.updates:
            # Then nothing was saved, and the missing update is the finding.
            return run.observation()
        # Earlier releases cannot load their own random state under today's torch.
        if not hasattr(transformers.trainer, "safe_globals"):
            for state in checkpoint.glob("rng*"):
                state.unlink(missing_ok=True)
        barrier(context)
        run.restart(new_model())
        _train_once(case, context, run, new_trainer, settings, resume=str(checkpoint))
    return run.observation()


def _train_once(
    case: SamplesCase,
    context: Context,
    run: ModelTraining,
    new_trainer: TrainerFactory,
    settings: dict[str, Any],
    *,
    stop: bool = False,
    resume: str | None = None,
) -> None:
    forget_state()
    if RELEASE.major < 5 and case.options.get("lora") and checkpointing(case):
        run.model.enable_input_require_grads()
    trainer = new_trainer(settings)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(_Watcher(case, run, trainer, stop))
    _freeze_imports(len(sys.modules))
    with confirming_products(run.model, case):
        trainer.train(resume_from_checkpoint=resume)
    if context.zero_stage is None:
        confirm_distributed(trainer.model_wrapped, context)
    elif (wrapper := type(trainer.model_wrapped).__name__) != "DeepSpeedEngine":
        raise RuntimeError(f"the Trainer prepared a {wrapper}, not a DeepSpeed engine")


@cache
def _freeze_imports(modules: int) -> None:
    """Every `train` collects garbage, and would walk all that was imported since the fork."""
    gc.freeze()


def _settings(case: SamplesCase, context: Context, folder: str) -> dict[str, Any]:
    name = "activation_checkpointing"
    name = name if has_field(TrainingArguments, name) else "gradient_checkpointing"
    return quiet_settings(context, folder) | {
        "per_device_train_batch_size": case.batch_size,
        "per_device_eval_batch_size": 1,  # A larger batch would be short, and might be dropped.
        "gradient_accumulation_steps": case.microbatches,
        "num_train_epochs": case.epochs,
        "dataloader_drop_last": case.drop_last,
        "max_grad_norm": case.limit,
        "bf16": case.autocast,
        name: checkpointing(case) is not None,
        f"{name}_kwargs": checkpointing(case),
        "ddp_find_unused_parameters": _finds_unused(case),
        "logging_strategy": "steps",
        "logging_steps": 1,
        "prediction_loss_only": True,
        "seed": case.seed,
    }


class _Watcher(TrainerCallback):  # type: ignore[misc]
    def __init__(self, case: SamplesCase, run: ModelTraining, trainer: Any, stop: bool) -> None:
        self._case, self._run, self._trainer, self._stop = case, run, trainer, stop
        self._epochs = 0

    def on_substep_end(self, *arguments: Any, **named: Any) -> None:
        if self._case.interruption == "evaluation":
            self._trainer.evaluate()

    def on_step_end(self, arguments: Any, state: Any, control: Any, **named: Any) -> None:
        control.should_training_stop |= self._stop

    def on_epoch_end(self, arguments: Any, state: Any, control: Any, **named: Any) -> None:
        # A trainer that misses an update would go over a stream for ever, to reach `max_steps`.
        self._epochs += 1
        control.should_training_stop |= (
            arguments.max_steps > 0 and self._epochs >= self._case.epochs
        )

    def on_log(self, arguments: Any, state: Any, *others: Any, logs: Any, **named: Any) -> None:
        if logs.get("grad_norm") is not None:
            self._run.record("norm", logs["grad_norm"], state.global_step - 1)


@contextmanager
def _shared_folder(context: Context) -> Iterator[str]:
    """One for all ranks of a node, since they read the checkpoint that its first rank writes."""
    with tempfile.TemporaryDirectory(prefix="gradoracle-") as own:
        names = [own] * context.world_size
        if context.world_size > 1:
            dist.all_gather_object(names, own)
        yield next(name for name in names if Path(name).is_dir())
        barrier(context)


def barrier(context: Context) -> None:
    if context.world_size > 1:
        dist.barrier()
