"""`SFTTrainer`, which gets its samples in each of the forms that it takes."""

from functools import partial
from itertools import groupby
from typing import Any

from datasets import Dataset
from transformers import DataCollatorForSeq2Seq

from gradoracle.backends import Context
from gradoracle.backends.kit.model_training import ModelTraining
from gradoracle.backends.kit.releases import require
from gradoracle.backends.transformers.architectures import model_options
from gradoracle.backends.transformers.arguments import averaging
from gradoracle.backends.transformers.losses import shifting_loss
from gradoracle.backends.transformers.models import SEPARATES_PACKED, rows_of, train_supervised
from gradoracle.backends.transformers.session import MODEL_OPTIONS
from gradoracle.backends.trl.configs import config_for, has, mentions, part
from gradoracle.backends.trl.text import tokenizer_for, words
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import FIRST_WORD, ModelCase

_TRAINER = part("sft", "Trainer")
_READS_LABELS = has("sft", "completion_only_loss")
_FORMS = ("labels",) + ("completion_mask", "text") * _READS_LABELS
_FORMS += ("messages",) * has("sft", "assistant_only_loss")


def model_steps(case: ModelCase, context: Context) -> Observation:
    return train_supervised(case, context, _trainer)


def _trainer(case: ModelCase, context: Context, run: ModelTraining, usual: dict[str, Any]) -> Any:
    rows, settings = _samples(case)
    settings |= usual | averaging(case.average_across_ranks, context) | _batching(case)
    tokenizer, parts = tokenizer_for(case), dict[str, Any]()
    if case.loss == "counted":
        require(mentions("sft", "compute_loss_func"), "compute_loss_func")
        parts["compute_loss_func"] = partial(shifting_loss, case)
    elif case.weighted_by_probability:
        settings["loss_type"] = "dft"
    else:
        settings["label_smoothing_factor"] = case.label_smoothing
    if not _READS_LABELS:
        # The release's own collator would put the tokens in place of the labels.
        parts["data_collator"] = DataCollatorForSeq2Seq(tokenizer)
        # Some of these releases expect all that a tokenizer returns.
        rows = [row | {"attention_mask": [1] * len(row["input_ids"])} for row in rows]
    evaluated = rows[:1] * context.world_size if case.interruption == "evaluation" else None
    return _TRAINER(
        model=run.model,
        args=config_for("sft", settings, pad_to_multiple_of=case.options.get("pad_to_multiple_of")),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=evaluated and Dataset.from_list(evaluated),
        processing_class=tokenizer,
        optimizers=(run.optimizer, run.scheduler),
        **parts,
    )


def _batching(case: ModelCase) -> dict[str, Any]:
    longest = case.tokens.shape[1]
    if case.batching == "packed":
        strategy = case.options.get("packing_strategy", "bfd")
        return {"packing": True, "packing_strategy": strategy, "max_length": 2 * longest}
    settings: dict[str, Any] = {"padding_free": True} if case.batching == "flattened" else {}
    if has("sft", "max_length"):
        # Without padding, TRL refuses to truncate.
        settings["max_length"] = None if settings else longest
    return settings


def _samples(case: ModelCase) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """The dataset's rows, and the settings that say which tokens are targets."""
    rows: list[dict[str, Any]] = list(rows_of(case))
    for row in rows if case.batching == "padded" and _READS_LABELS else ():
        if len(row["input_ids"]) == case.tokens.shape[1] and case.options.get("truncated"):
            row |= {name: [*values, FIRST_WORD] for name, values in row.items()}
    tokens = [row["input_ids"] for row in rows]
    masks = [[label != IGNORED_LABEL for label in row["labels"]] for row in rows]
    form = case.options.get("samples_as", "labels")
    if form == "messages":
        conversations = map(_conversation, tokens, masks)
        return [{"messages": each} for each in conversations], {"assistant_only_loss": True}
    if form == "text" and all(map(all, masks)):
        return [{"text": words(each, with_end=True)} for each in tokens], {}
    if form == "text" and all(mask == sorted(mask) and not mask[0] for mask in masks):
        turns = map(_conversation, tokens, masks)
        return [{"prompt": a["content"], "completion": b["content"]} for a, b in turns], {}
    if form == "labels":
        return rows, {}
    pairs = zip(tokens, masks, strict=True)
    masked = [{"input_ids": ids, "completion_mask": list(map(int, mask))} for ids, mask in pairs]
    return masked, {"completion_only_loss": True}


def _conversation(tokens: list[int], mask: list[bool]) -> list[dict[str, str]]:
    turns = groupby(zip(tokens, mask, strict=True), key=lambda pair: pair[1])
    return [
        {
            "role": "assistant" if counted else "user",
            "content": words((token for token, _ in turn), with_end=True),
        }
        for counted, turn in turns
    ]


_PACKS = SEPARATES_PACKED and mentions("sft", '"bfd"')
SFT = Variant(
    name="sft",
    operation="model_steps",
    run=model_steps,
    max_ranks=None,
    limits={
        "task": Only(("causal",), "SFTTrainer trains causal language models"),
        "loss": Only(("built-in", "counted"), "an overridden loss is the Trainer's own matter"),
        "unlabelled_sample": Only((False,), "SFTTrainer drops such samples"),
    },
    offers=("flattened", "packed") * _PACKS
    + ("weighted_by_probability",) * mentions("sft", '"dft"'),
    options={
        **model_options("packing", "experts", most=2),
        # TRL's own head must repeat what the last three do to their logits.
        "causal-model": ("llama", "gpt2", "gemma2", "granite", "cohere"),
        **MODEL_OPTIONS,
        "samples_as": _FORMS,
        "truncated": (False, False, True),
        "pad_to_multiple_of": (None, None, 8),
        "packing_strategy": ("bfd",) + ("bfd_split",) * mentions("sft", '"bfd_split"'),
    },
    cost="heavy",
)
