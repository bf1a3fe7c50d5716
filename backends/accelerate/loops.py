"""Hand-written loops through an Accelerator."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import DDPCommunicationHookType

from gradoracle.backends import Context
from gradoracle.backends.accelerate.accelerator import (
    PRECISIONS,
    confirm_distributed,
    install_scaler,
    new_accelerator,
)
from gradoracle.backends.kit.loop import Loop, skipping_together
from gradoracle.backends.kit.probe import Inputs
from gradoracle.backends.kit.window import as_one, members
from gradoracle.cases.network_steps import AnyStepsCase

_HOOKS = {None: DDPCommunicationHookType.NO, "float16": DDPCommunicationHookType.FP16}


class AcceleratedLoop(Loop):
    def __init__(self, case: AnyStepsCase, context: Context) -> None:
        super().__init__(skipping_together(case), context)
        # On one rank nothing travels, and no_sync would not keep a hook from rounding.
        sent_as = getattr(case, "communication_dtype", None) if context.world_size > 1 else None
        self.accelerator = new_accelerator(
            context,
            ddp={
                "find_unused_parameters": "unused-parameter" in case.traits,
                "gradient_as_bucket_view": bool(case.options.get("gradient_as_bucket_view")),
                "comm_hook": _HOOKS[sent_as],
            },
            gradient_accumulation_steps=case.microbatches,
            mixed_precision=PRECISIONS[case.dtype] if case.autocast else None,
        )
        scales = case.autocast and case.dtype == "float16"
        self.notes = [install_scaler(self.accelerator, case)] if scales else []
        self.prepare()
        confirm_distributed(self.model, context)

    def prepare(self) -> None:
        optimizers, schedulers = members(self.optimizer), members(self.scheduler)
        self.model, *others = self.accelerator.prepare(self.model, *optimizers, *schedulers)
        self.optimizer = as_one(others[: len(optimizers)])
        self.scheduler = as_one(others[len(optimizers) :])

    def set_microbatches(self, count: int) -> None:
        super().set_microbatches(count)
        self.accelerator.gradient_accumulation_steps = count

    def save(self, folder: Path) -> None:
        self.accelerator.save_state(str(folder))

    def load(self, folder: Path) -> None:
        self.accelerator.load_state(str(folder))

    def unscale(self) -> None:
        # Its functions that clip unscale by themselves, and a second time is an error.
        if getattr(self.case, "clip", None) == "none":
            self.accelerator.unscale_gradients()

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
        *earlier, last = self.case.shares  # type: ignore[union-attr]
        for share in earlier:
            self.backward_of_share(self._losses[position], share, retain_graph=True)
        with self.accelerator.trigger_sync_in_backward(self.model) if sync else nullcontext():
            self.backward_of_share(self._losses[position], last, retain_graph=False)
