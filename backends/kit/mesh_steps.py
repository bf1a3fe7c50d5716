"""Training steps on a mesh: a rank's data, and the loop that records them."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradoracle.backends.kit.mesh_network import Stage, reduced_loss
from gradoracle.backends.kit.tensors import snapshot, to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Observation, Variant
from gradoracle.cases.mesh_steps import MeshStepsCase

Named = Mapping[str, Any]
"""Tensors by the case's names for the parameters."""


class MeshLoop:
    """As it stands it trains on one rank. An adapter overrides what its library does otherwise."""

    def __init__(self, case: MeshStepsCase, context: Context) -> None:
        self.case, self.context = case, context
        self.place = case.mesh.place(context.rank)
        self.replica = case.mesh.replica_of(context.rank)
        self.step_index = 0
        self.notes: tuple[str, ...] = ()
        self.witnesses: dict[str, Any] = {}
        self.stages: list[Any] = []
        self.optimizer: Any = None
        self.build()

    @classmethod
    def variant(cls, name: str, **facts: Any) -> Variant:
        def run(case: MeshStepsCase, context: Context) -> Observation:
            return cls(case, context).run()

        usual: dict[str, Any] = {"max_ranks": None, "cost": "heavy"}
        return Variant(name=name, operation="mesh_steps", run=run, **usual | facts)

    def build(self) -> None:
        """Set `stages` and `optimizer`."""
        self.stages = self.plain_stages()
        self.optimizer = self.sgd(self.parameters())

    def plain_stages(self) -> list[Stage]:
        return [Stage(self.case, self.context, i) for i in self.case.stages_of(self.context.rank)]

    def groups(self, parameters: Named) -> list[dict[str, Any]]:
        """The optimizer's parameter groups, without empty ones."""
        by_rate: dict[float, list[Any]] = {}
        for name, parameter in parameters.items():
            by_rate.setdefault(self.case.rate_of(name), []).append(parameter)
        return [{"params": members, "lr": rate} for rate, members in by_rate.items()]

    def sgd(self, parameters: Named, **settings: Any) -> Any:
        return torch.optim.SGD(self.groups(parameters) or [{"params": []}], **settings)

    def batches(self) -> list[tuple[Tensor, Tensor]]:
        """The inputs and labels of this step's microbatches, with this rank's tokens of each."""
        case, context = self.case, self.context
        own = np.s_[self.step_index, self.replica, :, :, case.tokens_of(context.rank)]
        inputs: Any = case.token_ids if case.network.embedding else case.inputs
        dtype = "int64" if case.network.embedding else case.dtype
        pairs = zip(inputs[own], case.labels[own], strict=True)
        return [(to_tensor(x, dtype, context), to_tensor(y, "int64", context)) for x, y in pairs]

    def loss(self, logits: Tensor, labels: Tensor, microbatch: int = 0) -> Tensor:
        """A pass's loss, or along `sequence` this rank's share, which alone needs `microbatch`.

        The step's objective is their sum ÷ `case.passes_averaged`, averaged over replicas.
        """
        case = self.case
        if case.reduction == "mean" and case.mesh.sequence == 1:
            return reduced_loss(case, logits, labels, "mean") * case.loss_weight
        divisor = float(case.divisors[self.step_index, self.replica, microbatch])
        return reduced_loss(case, logits, labels, "sum") * (case.loss_weight / divisor)

    def plant_overflow(self, parameters: Named) -> None:
        """Call it once, with the tensors whose gradients autograd computes."""

        def spoil(name: str, gradient: Tensor) -> Tensor:
            # Every rank must do the same to a DTensor, or they would not meet in its collectives.
            gradient = gradient.clone()
            if self.case.overflows(self.step_index, self.context.rank, name):
                getattr(gradient, "_local_tensor", gradient).fill_(math.inf)
            return gradient

        if (overflow := self.case.overflow) and overflow.parameter in parameters:
            parameters[overflow.parameter].register_hook(partial(spoil, overflow.parameter))

    def parameters(self) -> Named:
        return {name: each for stage in self.stages for name, each in stage.trained().items()}

    def trainable(self) -> list[Any]:
        """What a user hands to a function that clips."""
        return [each for group in self.optimizer.param_groups for each in group["params"]]

    def passes(self) -> Any:
        """Run a step's passes and all reductions. It returns the losses, if this rank has them."""
        losses = []
        for index, (inputs, labels) in enumerate(self.batches()):
            losses.append(self.loss(self.stages[0](inputs), labels, index))
            torch.autograd.backward(losses[-1] / self.case.passes_averaged)
        return losses

    def gradients(self) -> Named:
        """Whole, or as DTensors. Nothing if the library does not show them."""
        return {name: each.grad for name, each in self.parameters().items()}

    def clip_by_norm(self) -> Any:
        return nn.utils.clip_grad_norm_(self.trainable(), self.case.limit, self.case.norm_type)

    def clip_by_value(self) -> None:
        nn.utils.clip_grad_value_(self.trainable(), self.case.limit)

    def update(self) -> bool:
        """Step and clear the gradients, and say whether the step was skipped."""
        skipped = self.step_optimizer()
        self.optimizer.zero_grad(set_to_none=not self.case.options.get("zero_in_place"))
        return skipped

    def step_optimizer(self) -> bool:
        self.optimizer.step()
        return False

    def weights(self) -> Named:
        """Whole, or as DTensors. They may be the float32 masters."""
        return self.parameters()

    def routing(self) -> Mapping[str, Sequence[Tensor]]:
        """By names such as `block0`, the chosen experts of each pass since the last call."""
        found = {}
        for stage in self.stages:
            for name in stage.units:
                if passes := getattr(stage.get_submodule(name).body, "routing", None):
                    found[name] = passes.copy()
                    passes.clear()
        return found

    def take_step(self) -> dict[str, Any]:
        """Outputs but for the update, by quantity. Override it if one call does it all."""
        seen = {"loss": self.passes(), "gradient": _copies(self.gradients())}
        if self.case.clip == "norm":
            seen["norm"] = self.clip_by_norm()
        elif self.case.clip == "value":
            self.clip_by_value()
        if self.case.clip != "none":
            seen["clipped"] = _copies(self.gradients())
        return seen | {"skipped": self.update()}

    def run(self) -> Observation:
        case, witnesses = self.case, self.witnesses
        outputs: dict[str, Any] = {}
        before = {name: case.trained[name] for name in case.held_by(self.context.rank)}
        for self.step_index in range(case.steps):
            seen, at = self.take_step(), f"step{self.step_index}"
            after = {n: np.asarray(w, np.float64) for n, w in _copies(self.weights()).items()}
            seen["update"] = {name: before[name] - after[name] for name in before}
            before = after
            if not case.overflow:
                seen.pop("skipped", None)
            for quantity, value in seen.items():
                if isinstance(value, Mapping):
                    outputs |= {f"{quantity}/{at}/{name}": each for name, each in value.items()}
                elif isinstance(value, list):
                    outputs[f"{quantity}/{at}"] = np.array([snapshot(each) for each in value])
                else:
                    outputs[f"{quantity}/{at}"] = snapshot(value)
            for name, passes in self.routing().items():
                witnesses[f"routing/{at}/{name}"] = torch.stack(list(passes))
        return Observation(outputs, witnesses, self.notes)


def _copies(tensors: Named) -> dict[str, Any]:
    return {name: snapshot(tensor) for name, tensor in tensors.items()}
