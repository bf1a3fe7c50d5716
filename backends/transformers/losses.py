"""The ways in which a user hands a loss of their own to the `Trainer`, each as its docs say."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer

from gradoracle.backends.kit.objectives import summed_loss
from gradoracle.backends.kit.releases import require
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.model_steps import ModelCase

_SOURCE = inspect.getsource(inspect.getmodule(Trainer))  # type: ignore[arg-type]
COUNTS_ITEMS = "num_items_in_batch" in _SOURCE

LOSS_OPTIONS = {
    "own_mean_in": ("module", "declining-module", "compute_loss"),
    "counted_in": ("module", "compute_loss_func", "compute_loss"),
}


def handover(case: ModelCase) -> str:
    """Where the user's loss is, or nothing if the model's own is used."""
    option = {"own-mean": "own_mean_in", "counted": "counted_in"}.get(case.loss)
    return str(case.options.get(option, "module")) if option else ""


def is_wrapped(case: ModelCase) -> bool:
    """A module of the user's gets labels that are already shifted, so all of them are targets."""
    return handover(case).endswith("module")


def with_loss(case: ModelCase, base: Any, model: Any, **parts: Any) -> Any:
    """A trainer of class `base`, or of a subclass, with the case's loss."""
    match case.loss, handover(case):
        case "own-mean", "module":
            model = _OwnMean(case, model)
        case "own-mean", "declining-module":
            require("accepts_loss_kwargs" in _SOURCE or not COUNTS_ITEMS, "accepts_loss_kwargs")
            model = _Declining(case, model)
        case "counted", "module":
            model = _Counted(case, model)
        case "counted", "compute_loss_func":
            parts["compute_loss_func"] = partial(shifting_loss, case)
        case _, "compute_loss":
            return _overriding(case, base, model=model, **parts)
    return base(model=model, **parts)


def shifting_loss(
    case: ModelCase, outputs: Any, labels: Tensor, num_items_in_batch: Any = None
) -> Tensor:
    if case.task == "causal":
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL)
    return _mean(case, outputs, labels, num_items_in_batch)


def _mean(case: ModelCase, outputs: Any, labels: Tensor, count: Any = None) -> Tensor:
    count = (labels != IGNORED_LABEL).sum() if count is None else count
    return summed_loss(case, outputs, labels) / torch.as_tensor(count).clamp(min=1)


class _OwnMean(nn.Module):
    """It takes no `**kwargs`, so the Trainer gives it no count."""

    def __init__(self, case: ModelCase, inner: nn.Module) -> None:
        super().__init__()
        self.inner, self._case = inner, case

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        labels: Tensor,
        decoder_input_ids: Any = None,
    ) -> Any:
        return self._loss(input_ids, attention_mask, labels, decoder_input_ids, None)

    def state_dict(self, *arguments: Any, **named: Any) -> Any:
        """The Trainer saves a plain module with safetensors, which refuses tied weights."""
        return {name: each.clone() for name, each in super().state_dict().items()}

    def _loss(self, tokens: Tensor, mask: Tensor, labels: Tensor, decoded: Any, count: Any) -> Any:
        decoder = {} if decoded is None else {"decoder_input_ids": decoded}
        outputs = self.inner(input_ids=tokens, attention_mask=mask, **decoder)
        return {"loss": _mean(self._case, outputs, labels, count)}


class _Counted(_OwnMean):
    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor, **named: Any
    ) -> Any:
        decoded, count = named.get("decoder_input_ids"), named.get("num_items_in_batch")
        return self._loss(input_ids, attention_mask, labels, decoded, count)


class _Declining(_Counted):
    accepts_loss_kwargs = False


def _overriding(case: ModelCase, base: Any, **parts: Any) -> Any:
    counted = case.loss == "counted"

    class Overriding(base):  # type: ignore[misc]
        loss_is_scaled_for_ga = counted

        def compute_loss(
            self,
            model: Any,
            inputs: Any,
            return_outputs: bool = False,
            num_items_in_batch: Any = None,
        ) -> Any:
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = shifting_loss(case, outputs, labels, num_items_in_batch if counted else None)
            # The Trainer's own `compute_loss` undoes the average over ranks in this way.
            if counted and getattr(self.args, "average_tokens_across_devices", False):
                loss = loss * self.accelerator.num_processes
            return (loss, outputs) if return_outputs else loss

    trainer = Overriding(**parts)
    # This asks for the count. Before `loss_is_scaled_for_ga`, it also declined it.
    if counted or not hasattr(base, "loss_is_scaled_for_ga"):
        trainer.model_accepts_loss_kwargs = counted
    return trainer
