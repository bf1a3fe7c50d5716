"""A supervised loss, stated apart from any trainer. It is a sum: the oracle does the dividing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gradoracle.cases import IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import PAD, ModelCase, SamplesCase


def model_inputs(tokens: IntArray, device: Any) -> dict[str, Tensor]:
    ids = torch.tensor(tokens, device=device)
    return {"input_ids": ids, "attention_mask": (ids != PAD).long()}


def supervised_batch(case: ModelCase, samples: Sequence[int], device: Any) -> dict[str, Tensor]:
    """Padded rows. Each of `labels` is at the position that predicts it."""
    batch = model_inputs(case.tokens[list(samples)], device)
    labels = case.targets[list(samples)]
    if case.task == "seq2seq":
        shifted = np.pad(np.maximum(labels[:, :-1], PAD), ((0, 0), (1, 0)), constant_values=PAD)
        batch["decoder_input_ids"] = torch.tensor(shifted, device=device)
    return batch | {"labels": torch.tensor(labels, device=device)}


def summed_loss(case: ModelCase, outputs: Any, labels: Tensor) -> Tensor:
    """Over the items, from a model's outputs as transformers names them."""
    if case.task == "span":
        logits = torch.stack([outputs.start_logits, outputs.end_logits], 1)
    else:
        logits = outputs.logits
    if case.task == "regression":
        return (logits - labels).square().sum()
    if case.task == "multilabel":
        wanted = labels.to(logits.dtype)
        return functional.binary_cross_entropy_with_logits(logits, wanted, reduction="sum")
    losses = functional.cross_entropy(
        logits.flatten(0, -2),
        labels.flatten(),
        ignore_index=IGNORED_LABEL,
        reduction="none",
        label_smoothing=case.label_smoothing,
    )
    return (losses * (-losses.detach()).exp() if case.weighted_by_probability else losses).sum()


def supervised_terms(case: ModelCase, model: Any, samples: Sequence[int]) -> dict[str, Tensor]:
    batch = supervised_batch(case, samples, next(model.parameters()).device)
    labels = batch.pop("labels")
    outputs = model(**batch)
    terms = {"items": summed_loss(case, outputs, labels)}
    return terms | ({"auxiliary": outputs.aux_loss} if case.auxiliary else {})


def auxiliary_with_padding(
    case: SamplesCase, model: Any, samples: Sequence[int], padding: int
) -> Any:
    """What the auxiliary loss would be if so many tokens of padding counted. It names a fault."""
    tokens = case.tokens[list(samples)]
    tokens = np.pad(tokens, ((0, 1), (0, max(padding - tokens.shape[1], 0))), constant_values=PAD)
    inputs = model_inputs(tokens, next(model.parameters()).device)
    inputs["attention_mask"][-1, :padding] = 1
    return model(**inputs).aux_loss
