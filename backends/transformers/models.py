"""`Trainer` and `Seq2SeqTrainer` on the library's model classes, with every parameter judged."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import transformers
from packaging.version import Version
from torch.utils.data import IterableDataset
from transformers import TrainingArguments

from gradoracle.backends import Context
from gradoracle.backends.accelerate.loader import require_deepspeed
from gradoracle.backends.kit.autocast import under_autocast
from gradoracle.backends.kit.model_training import ModelTraining
from gradoracle.backends.kit.objectives import supervised_batch
from gradoracle.backends.kit.releases import limit_without
from gradoracle.backends.transformers import losses
from gradoracle.backends.transformers.architectures import RELEASE, build_model, model_options
from gradoracle.backends.transformers.arguments import averaging
from gradoracle.backends.transformers.session import (
    MODEL_OPTIONS,
    checkpointing,
    has_field,
    train,
)
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.model_steps import FIRST_NAME, PAD, ModelCase

SEPARATES_PACKED = Version("4.54") <= RELEASE
"""From then on, attention without a mask tells joined samples apart by their positions."""
_STRATEGY = "train_sampling_strategy"
_REBALANCES = hasattr(transformers.trainer_pt_utils, "BatchRebalanceSampler")


def model_steps(case: ModelCase, context: Context) -> Observation:
    return train_supervised(case, context, _trainer)


def train_supervised(case: ModelCase, context: Context, trainer: Callable[..., Any]) -> Observation:
    """`trainer` gets the case, the context, the run and the usual settings."""
    new_model = partial(build_model, case, context)
    run = ModelTraining(case, context, new_model())
    return train(case, context, run, new_model, partial(trainer, case, context, run))


def rows_of(case: ModelCase) -> list[dict[str, list[int]]]:
    """Without padding."""
    rows = zip(case.tokens.tolist(), case.labels.tolist(), (case.tokens != PAD).sum(1), strict=True)
    return [{"input_ids": tokens[:n], "labels": labels[:n]} for tokens, labels, n in rows]


def _trainer(case: ModelCase, context: Context, run: ModelTraining, usual: dict[str, Any]) -> Any:
    settings = usual | averaging(case.average_across_ranks, context) | _loading(case)
    settings["label_smoothing_factor"] = case.label_smoothing * (case.loss == "built-in")
    if case.options.get("small_buckets"):
        settings["ddp_bucket_cap_mb"] = 0
    if context.zero_stage is not None:
        # With `use_cpu`, the config would be ignored.
        settings |= {"deepspeed": _deepspeed_config(), "use_cpu": False}
    if case.loss != "built-in":
        settings["label_names"] = ["labels"]
    if losses.is_wrapped(case):
        # The Trainer can switch checkpointing on only for its own classes.
        settings = {name: v for name, v in settings.items() if "_checkpointing" not in name}
        if keywords := checkpointing(case):
            run.model.gradient_checkpointing_enable(keywords)
    prefix = "Seq2Seq" if case.task == "seq2seq" or case.options.get("seq2seq_trainer") else ""
    base, rows = getattr(transformers, f"{prefix}Trainer"), rows_of(case)
    flattened = case.batching == "flattened"
    return losses.with_loss(
        case,
        base if context.zero_stage is None else _creating(base, run),
        run.model,
        args=getattr(transformers, f"{prefix}TrainingArguments")(**settings),
        data_collator=transformers.DataCollatorWithFlattening()
        if flattened
        else partial(_pad, case),
        train_dataset=_Stream(rows) if "max_steps" in settings else rows,
        eval_dataset=rows[:1] * context.world_size,
        optimizers=(run.optimizer, run.scheduler) if context.zero_stage is None else (None, None),
    )


def _deepspeed_config() -> dict[str, Any]:
    """The Trainer fills in each `auto`. Stage 0 leaves whole gradients for the hooks to read."""
    names = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    return dict.fromkeys(names, "auto") | {"zero_optimization": {"stage": 0}}


def _creating(base: Any, run: ModelTraining) -> Any:
    """Under DeepSpeed, the Trainer takes an optimizer and a scheduler only from these methods."""

    class Creating(base):  # type: ignore[misc]
        def create_optimizer(self, *arguments: Any, **named: Any) -> Any:
            self.optimizer = run.optimizer
            return run.optimizer

        def create_scheduler(self, *arguments: Any, **named: Any) -> Any:
            self.lr_scheduler = run.scheduler
            return run.scheduler

    return Creating


def _loading(case: ModelCase) -> dict[str, Any]:
    """How samples reach the ranks. The last three ways cut batches, so they need padded rows."""
    accelerator: dict[str, Any] = {}
    if case.options.get("sync_each_batch"):
        accelerator["gradient_accumulation_kwargs"] = {"sync_each_batch": True}
    settings: dict[str, Any] = {"accelerator_config": accelerator}
    way = case.options.get("loading", "random")
    if case.batching == "rebalanced":
        settings[_STRATEGY] = "batch_rebalance"
    elif way in ("sequential", "group_by_length") and has_field(TrainingArguments, _STRATEGY):
        settings[_STRATEGY] = way
    elif way == "group_by_length":
        settings[way] = True
    elif way == "split_batches":
        accelerator[way] = True
        settings["per_device_train_batch_size"] = case.batch_size * case.world_size
        settings["per_device_eval_batch_size"] = case.world_size
    elif way == "dispatch_batches" and case.batching == "padded":
        accelerator[way] = True
    elif way == "streamed":
        accelerator["dispatch_batches"] = case.batching == "padded"
        settings["max_steps"] = len(case.window_lengths) * case.epochs
    return settings


class _Stream(IterableDataset[Any]):
    def __init__(self, rows: list[Any]) -> None:
        self._rows = rows

    def __iter__(self) -> Iterator[Any]:
        return iter(self._rows)


def _pad(case: ModelCase, rows: list[Any]) -> dict[str, Any]:
    """A batch with the labels as its model, or the user's loss, expects them."""
    samples = [max(row["input_ids"]) - FIRST_NAME for row in rows]
    batch = supervised_batch(case, samples, "cpu")
    if case.task == "causal" and not losses.is_wrapped(case):
        batch["labels"] = batch["labels"].new_tensor(case.labels[samples])
    if case.task in ("regression", "multilabel"):
        batch["labels"] = batch["labels"].float()
    if case.loss != "built-in":
        return batch
    if case.task == "span":
        batch["start_positions"], batch["end_positions"] = batch.pop("labels").T.contiguous()
    elif case.task in ("classification", "regression"):
        batch["labels"] = batch["labels"][:, 0]
    elif case.task == "seq2seq" and not case.label_smoothing:
        # The model makes them from the labels, unless the Trainer takes those away.
        del batch["decoder_input_ids"]
    return batch


_LOADING = ("random", "sequential", "group_by_length", "split_batches", "dispatch_batches")
_WIDE = Variant(
    name="trainer",
    operation="model_steps",
    run=model_steps,
    max_ranks=None,
    dtypes=("float32",),
    limits=limit_without(losses.COUNTS_ITEMS, "count of items", loss=("built-in", "own-mean")),
    offers=("flattened",) * SEPARATES_PACKED + ("rebalanced",) * _REBALANCES,
    options={
        **model_options(),
        **MODEL_OPTIONS,
        **losses.LOSS_OPTIONS,
        "loading": (*_LOADING, "streamed"),
        "seq2seq_trainer": (False, False, True),
        "sync_each_batch": (False, False, True),
        "small_buckets": (False, False, True),
    },
    cost="heavy",
)
# The classes differ in their denominators, which float32 shows best.
_NARROW = replace(
    _WIDE, dtypes=("bfloat16",), options={**model_options(most=1), "lora": MODEL_OPTIONS["lora"]}
)
_ON_DEEPSPEED = replace(
    _WIDE,
    name="trainer-deepspeed",
    zero_stage=0,
    # On a CPU, Accelerate counts one process unless `use_cpu` is set.
    max_ranks=1,
    unobserved={"norm": "DeepSpeed keeps no norm at stage 0 in float32"},
    prepare=require_deepspeed,
    limits={
        **_WIDE.limits,
        "task": Only(("causal",), "the other tasks reach DeepSpeed by the same code"),
        "interruption": Only(("none", "evaluation"), "DeepSpeed writes its own checkpoints"),
    },
    offers=(),
    options=model_options("causal", "experts", most=1),
)

VARIANTS = (_WIDE, _NARROW, _ON_DEEPSPEED, under_autocast(_NARROW, cost="heavy"))
