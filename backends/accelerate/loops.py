"""Hand-written loops through an Accelerator."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import (
    PRECISIONS,
    confirm_distributed,
    install_scaler,
    new_accelerator,
)
from gradoracle.backends.kit.loop import Loop
from gradoracle.backends.kit.probe import Inputs
from gradoracle.cases.network_steps import AnyStepsCase


class AcceleratedLoop(Loop):
    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(case, context)
        self.accelerator = new_accelerator(
            context,
            find_unused="unused-parameter" in case.traits,
            gradient_accumulation_steps=case.microbatches,
            mixed_precision=PRECISIONS[case.dtype] if case.autocast else None,
        )
        scales = case.autocast and case.dtype == "float16"
        self.notes = [install_scaler(self.accelerator, case)] if scales else []
        self.model, self.optimizer, self.scheduler = self.accelerator.prepare(
            self.model, self.optimizer, self.scheduler
        )
        confirm_distributed(self.model, context)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        return nullcontext() if sync else self.accelerator.no_sync(self.model)

    def casting(self) -> Any:
        """A prepared model casts by itself."""
        return nullcontext()

    def loss_scale(self) -> float:
        return float(self.accelerator.scaler.get_scale()) if self.accelerator.scaler else 1.0

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        self.accelerator.backward(loss, **arguments)

    def clip_by_norm(self, limit: float, norm_type: float) -> Any:
        return self.accelerator.clip_grad_norm_(self.model.parameters(), limit, norm_type)

    def clip_by_value(self, limit: float) -> None:
        self.accelerator.clip_grad_value_(self.model.parameters(), limit)

    def step(self) -> bool:
        self.optimizer.step()
        return bool(self.accelerator.optimizer_step_was_skipped)


class ForwardsFirstLoop(AcceleratedLoop):
    """All of a window's forwards, and then its backwards."""

    def begin_window(self, inputs: Sequence[Inputs]) -> None:
        with self.syncing(False):
            self._losses = [self.model(each) for each in inputs]

    def run_microbatch(self, position: int, sync: bool) -> None:
        with self.accelerator.trigger_sync_in_backward(self.model) if sync else nullcontext():
            self.backward(self._losses[position])
