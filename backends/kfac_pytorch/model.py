"""The model of a program of steps, and its forward and backward passes."""

from typing import Any

import torch
import torch.distributed as dist
from kfac.layers import register
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradoracle.backends import Context
from gradoracle.backends.kit.layers import build_module
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.cases.kfac_steps import KfacStepsCase, Pass, Step


class SideBySide(nn.Module):
    def __init__(self, case: KfacStepsCase, context: Context) -> None:
        super().__init__()
        self._case = case
        self._context = context
        self.layers: list[Any] = [build_module(one, case.dtype, context) for one in case.layers]
        self.names = []
        for i, layer in enumerate(self.layers):
            nested = bool(case.options.get("nested"))
            holder = nn.Sequential(nn.Identity(), nn.Sequential(layer)) if nested else layer
            self.add_module(f"branch{i}", holder)
            self.names.append(f"branch{i}.1.0" if nested else f"branch{i}")
        if case.options.get("skip_by") == "class":
            for layer in (self.layers[i] for i in case.skipped):
                layer.__class__ = type("LeftAlone", (type(layer),), {})

    @property
    def skip_patterns(self) -> list[str]:
        by_class = self._case.options.get("skip_by") == "class"
        if not hasattr(register, "any_match"):  # Before 0.4.2 they were whole names.
            return ["leftalone"] if by_class else [self.names[i] for i in self._case.skipped]
        if by_class:
            return ["Left.lone"]
        # A pattern may match anywhere in a name.
        return [f"anch[{i}]" for i in self._case.skipped]

    def forward(self, upstreams: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        branches = zip(self.children(), inputs, upstreams, strict=True)
        return torch.stack([(branch(x) * upstream).sum() for branch, x, upstream in branches]).sum()

    def run(self, one: Pass, step: Step) -> None:
        case, context = self._case, self._context
        rows = slice(*one.examples[context.rank])
        reentrant = step.checkpointed and bool(case.options.get("reentrant"))
        tracked = reentrant or bool(case.options.get("inputs_need_grad"))
        inputs = [
            to_tensor(layer.inputs[rows], case.dtype, context, layer.layout).requires_grad_(tracked)
            for layer in case.layers
        ]
        upstreams = [
            to_tensor(layer.upstream[rows], case.dtype, context) * step.loss_scale
            for layer in case.layers
        ]
        self.train(one.action != "eval")
        if one.action == "train" and step.checkpointed:
            checkpoint(self, upstreams, *inputs, use_reentrant=reentrant).backward()
        elif one.action == "train":
            self(upstreams, *inputs).backward()
        elif one.action == "eval":
            wanted = [*self.parameters(), *(inputs if tracked else ())]
            torch.autograd.grad(self(upstreams, *inputs), wanted)
        else:
            with torch.set_grad_enabled(tracked):
                self(upstreams, *inputs)
        self.train()

    def average_and_unscale(self, loss_scale: float) -> None:
        """What the library asks its caller to do before a step."""
        gradients = [p.grad for p in self.parameters() if p.grad is not None]
        flat = torch.cat([gradient.flatten() for gradient in gradients]) / loss_scale
        if self._context.world_size > 1:
            dist.all_reduce(flat)
            flat /= self._context.world_size
        parts = flat.split([gradient.numel() for gradient in gradients])
        for gradient, part in zip(gradients, parts, strict=True):
            gradient.copy_(part.view(gradient.shape))

    def gradients(self) -> list[torch.Tensor]:
        """A copy of each layer's gradient as a matrix, with the bias as its last column."""
        return [
            torch.cat([p.grad.reshape(len(p), -1) for p in layer.parameters()], dim=1)
            for layer in self.layers
        ]
