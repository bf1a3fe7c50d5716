"""The training loop that users write by hand. An adapter overrides the calls that it wraps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from gradoracle.backends.kit.autocast import casting
from gradoracle.backends.kit.probe import (
    Probe,
    inputs_of,
    observed,
    probe_for,
    scheduler_for,
    sgd_or_several,
)
from gradoracle.backends.kit.tensors import snapshot
from gradoracle.backends.kit.window import evaluating, other_inputs, shared_folder, wait_for_ranks
from gradoracle.backends.protocol import Context
from gradoracle.cases import Case, Only, Scalar, Variant
from gradoracle.cases.accumulation import AccumulationCase
from gradoracle.cases.clipping import ClippedStepsCase
from gradoracle.cases.network_steps import AnyStepsCase, NetworkStepsCase
from gradoracle.cases.window import WORK, Work

NO_SCALER = {"loss_scale": Only((1.0,), "no loss scaler is in use")}
NO_SKIPPING = {"non_finite": Only((None,), "only a loss scaler skips steps")}
OWN_ACCUMULATION = {
    "accumulation_dtype": Only((None,), "gradients accumulate in the parameter's dtype"),
    "sum_over_ranks": Only((False,), "gradients are always averaged"),
}
OWN_PRECISION = {"narrow_communication": Only((False,), "gradients travel in the weights' dtype")}
LOOP_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "zero_in_place": (False, True),
    "frozen_parameter": (False, False, True),
}
ZEROING_OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "zero_grad": ("optimizer", "optimizer", "model", "after-forward")
}
CALL_OPTIONS: dict[str, tuple[Scalar, ...]] = ZEROING_OPTIONS | {
    "several_optimizers": (False, False, True),
    "backward_argument": (None, None, "gradient", "inputs"),
}
OTHER_WORK = (*WORK, "count_change", "physical_batches")
"""The extras of `accumulate` that any loop can offer once it has `save` and `load`."""


def scaler_settings(case: AnyStepsCase) -> dict[str, Any]:
    """The arguments of a `GradScaler`."""
    is_network = isinstance(case, NetworkStepsCase)
    grows = getattr(case, "growing_scale", case.options.get("growing_scale"))
    return {
        "init_scale": case.loss_scale,
        "growth_interval": 1 if grows else 2000,
        "enabled": case.loss_scale != 1 or not is_network,
    }


def skipping_together(case: AnyStepsCase) -> AnyStepsCase:
    """With one optimizer if a step overflows. Several would each skip for themselves."""
    one = {**case.options, "several_optimizers": False}
    return replace(case, options=one) if "non-finite" in case.traits else case


def foreach(case: Case) -> Any:
    return case.options.get("foreach")


class Loop:
    sees_local = True
    """Whether a gradient can be read before it is synced."""
    has_updated = True
    """False if the library saw no end of the window. A script would not resume from there."""

    def __init__(self, case: AnyStepsCase, context: Context, probe: Probe | None = None) -> None:
        self.case = case
        self.context = context
        self.probe: Any = probe or probe_for(case, context)
        self.model: Any = self.probe
        self.optimizer: Any = sgd_or_several(self.probe, case)
        self.microbatches = case.microbatches
        self._zeroing = case.options.get("zero_grad", "optimizer")
        self.scheduler = scheduler_for(self.optimizer, getattr(case, "scheduled", False))

    @classmethod
    def variant(cls, name: str, operation: str, **facts: Any) -> Variant:
        """This loop as `accumulate`, `clipped_steps` or `network_steps`."""

        def run(case: AnyStepsCase, context: Context) -> Any:
            return getattr(cls(case, context), operation)(case)

        usual: dict[str, Any] = {"max_ranks": None, "cost": "medium"}
        return Variant(name=name, operation=operation, run=run, **usual | facts)

    def syncing(self, sync: bool) -> AbstractContextManager[object]:
        """The context for one microbatch's forward and backward."""
        return nullcontext()

    def backward(self, loss: torch.Tensor, **arguments: Any) -> None:
        (loss / self.microbatches).backward(**arguments)

    def backward_of_share(self, loss: torch.Tensor, share: float, *, retain_graph: bool) -> None:
        arguments: dict[str, Any] = {"retain_graph": True} if retain_graph else {}
        match self.case.options.get("backward_argument"):
            case "gradient":
                # Twice the gradient of half the loss, so that it shows if the argument is lost.
                share, arguments["gradient"] = share / 2, torch.full_like(loss, 2.0)
            case "inputs":
                arguments["inputs"] = [p for p in self.model.parameters() if p.requires_grad]
        self.backward(loss if share == 1 else loss * share, **arguments)

    def set_microbatches(self, count: int) -> None:
        self.microbatches = count

    def begin_window(self, inputs: Sequence[Any]) -> None:
        self._inputs = inputs

    def run_microbatch(self, position: int, sync: bool) -> None:
        shares = getattr(self.case, "shares", (1.0,))
        one_forward, loss = getattr(self.case, "one_forward", False), None
        for part, share in enumerate(shares, 1):
            last = part == len(shares)
            with self.syncing(sync and last):
                if loss is None or not one_forward:
                    loss = self.forward(self._inputs[position])
                if (position, part) == (0, 1) and self._zeroing == "after-forward":
                    self._zero_grad(self.optimizer)
                self.backward_of_share(loss, share, retain_graph=one_forward and not last)

    def forward(self, inputs: Any) -> Any:
        with self.casting():
            return self.model(inputs)

    def forward_alone(self, inputs: Any) -> None:
        self.forward(inputs)
        # FSDP2 leaves gathered weights in the module until a backward, and documents this call.
        for module in self.probe.modules():
            if hasattr(module, "reshard"):
                module.reshard()

    def end_microbatch(self, last: bool) -> None:
        if last:
            self.step()
            self.scheduler.step()
            self._clear()

    def casting(self) -> Any:
        """The context for one forward."""
        return casting(self.case, self.context)

    def loss_scale(self) -> float:
        return 1.0

    def unscale(self) -> None:
        pass

    def clip_by_norm(self, limit: float, norm_type: float) -> Any:
        return nn.utils.clip_grad_norm_(
            self.model.parameters(), limit, norm_type, foreach=foreach(self.case)
        )

    def clip_by_value(self, limit: float) -> None:
        nn.utils.clip_grad_value_(self.model.parameters(), limit, foreach=foreach(self.case))

    def step(self) -> bool:
        """Update the weights, and say whether the update was skipped."""
        self.optimizer.step()
        return False

    def weights(self) -> list[Any]:
        return list(self.probe.weights)

    def gradients(self) -> list[Any]:
        return [weight.grad for weight in self.probe.weights]

    def log_gradients(self) -> None:
        """Read what a logger would."""
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                snapshot(parameter.grad.norm())

    def save(self, folder: Path) -> None:
        """Write a checkpoint. A loop that offers `saving` or `resuming` has this."""
        raise TypeError(f"{type(self).__name__} cannot save")

    def load(self, folder: Path) -> None:
        raise TypeError(f"{type(self).__name__} cannot load")

    def loaded(self, folder: Path) -> "Loop":
        loop = self.fresh()
        loop.load(folder)
        return loop

    def fresh(self) -> "Loop":
        """The same loop of new objects, as a restarted script would build it."""
        return type(self)(self.case, self.context)

    def clipped_steps(self, case: ClippedStepsCase) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        for step, window in enumerate(case.windows):
            self.begin_window([inputs_of(microbatch, case, self.context) for microbatch in window])
            for position in range(len(window)):
                self.run_microbatch(position, position == len(window) - 1)
            self.unscale()
            if case.inspect:
                outputs |= self._gradients(f"gradient/step{step}")
            outputs |= self._clip(case, step)
            outputs |= self._gradients(f"grad/step{step}")
            outputs[f"skipped/step{step}"] = self.step()
            self._clear()
            outputs |= observed(f"weight/step{step}", self.weights())
        return outputs

    def accumulate(self, case: AccumulationCase) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        loop = self  # Resuming puts another in its place.
        for step, window in enumerate(case.windows):
            if loop.microbatches != case.microbatches_in(step):
                loop.set_microbatches(case.microbatches_in(step))
            loop.begin_window([inputs_of(microbatch, case, self.context) for microbatch in window])
            for position in range(len(window)):
                place = f"step{step}/micro{position}"
                sync = case.syncs(position, len(window))
                loop.run_microbatch(position, sync)
                loop._after(case.work_at((step, position), before_update=True), case)
                if case.inspect and (sync or self.sees_local):
                    outputs |= loop._gradients(f"{'synced' if sync else 'local'}/{place}")
                loop.end_microbatch(position == len(window) - 1)
                loop = loop._after(case.work_at((step, position), before_update=False), case)
                outputs |= observed(f"weight/{place}", loop.weights())
                outputs[f"lr/{place}"] = loop.optimizer.param_groups[0]["lr"]
        return outputs

    def network_steps(self, case: NetworkStepsCase) -> dict[str, Any]:
        outputs: dict[str, Any] = {}
        for step in range(case.steps):
            self.begin_window(self.probe.batches(step))
            for position in range(case.microbatches):
                self.run_microbatch(position, position == case.microbatches - 1)
            # Otherwise it is left to the step, as most users leave it.
            if case.inspect or case.clip != "none":
                self.unscale()
            if case.inspect and (gradients := self.gradients()):
                outputs |= self.probe.named("gradient", step, gradients)
            outputs |= self._clip(case, step)
            skipped = self.step()
            self._clear()
            outputs |= self.probe.after_step(step, self.weights(), skipped, self.loss_scale())
        return outputs

    def _after(self, work: Sequence[Work], case: AccumulationCase) -> "Loop":
        """Do other work, and return the loop that trains on."""
        loop = self
        for kind in work:
            inputs = other_inputs(case.shapes, case.dtype, self.context)
            if kind == "evaluation":
                with evaluating(loop.model):
                    loop.forward_alone(inputs)
            elif kind == "idle_forward":
                with loop.syncing(False):
                    loop.forward_alone(inputs)
            elif kind == "logging":
                loop.log_gradients()
            else:
                with shared_folder(self.context) as folder:
                    loop.save(folder)
                    wait_for_ranks(self.context)
                    if kind == "resuming" and loop.has_updated:
                        loop = loop.loaded(folder)
        return loop

    def _clip(self, case: ClippedStepsCase | NetworkStepsCase, step: int) -> dict[str, Any]:
        if case.clip == "norm":
            return {f"norm/step{step}": snapshot(self.clip_by_norm(case.limit, case.norm_type))}
        if case.clip == "value":
            self.clip_by_value(case.limit)
        return {}

    def _clear(self) -> None:
        if self._zeroing != "after-forward":
            self._zero_grad(self.model if self._zeroing == "model" else self.optimizer)

    def _zero_grad(self, owner: Any) -> None:
        owner.zero_grad(set_to_none=not self.case.options.get("zero_in_place"))

    def _gradients(self, prefix: str) -> dict[str, Any]:
        return observed(prefix, self.gradients())
