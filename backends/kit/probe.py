"""The model whose gradient a case prescribes, and its optimizer."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from gradoracle.backends.kit.network import NetworkModel
from gradoracle.backends.kit.tensors import snapshot, to_tensor, torch_dtype
from gradoracle.backends.kit.window import as_one, members
from gradoracle.backends.protocol import Context
from gradoracle.cases import Shape
from gradoracle.cases.accumulation import rate_multiplier
from gradoracle.cases.network_steps import AnyStepsCase, NetworkStepsCase
from gradoracle.cases.training import Microbatch, StepsCase

Inputs = list[torch.Tensor | None]


class _Term(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(shape))

    def forward(self, gradient: torch.Tensor) -> torch.Tensor:
        product = self.weight * gradient.to(self.weight.dtype)
        return product.to(torch.promote_types(product.dtype, torch.float32)).sum()


class Probe(nn.Module):
    """The loss Σ ⟨wᵢ, gᵢ⟩. Each weight has its own module, for wrappers that shard by module."""

    def __init__(
        self, shapes: Sequence[Shape], dtype: str, context: Context, *, frozen: bool = False
    ) -> None:
        super().__init__()
        self.frozen = _Term((3,)).requires_grad_(False) if frozen else None
        self.terms = nn.ModuleList(_Term(shape) for shape in shapes)
        self.to(context.device, torch_dtype(dtype))

    @property
    def weights(self) -> list[Any]:
        return [term.weight for term in self.terms]

    def forward(self, gradients: Inputs) -> torch.Tensor:
        pairs = zip(self.terms, gradients, strict=True)
        terms = [term(gradient) for term, gradient in pairs if gradient is not None]
        if self.frozen is not None:
            terms.append(self.frozen(torch.ones(3, device=terms[0].device)))
        return torch.stack(terms).sum()


def probe_for(case: AnyStepsCase, context: Context, dtype: str | None = None) -> Any:
    """A `Probe`, or the `NetworkModel` that stands in its place."""
    if isinstance(case, NetworkStepsCase):
        return NetworkModel(case, context)
    frozen = bool(case.options.get("frozen_parameter"))
    return Probe(case.shapes, dtype or case.dtype, context, frozen=frozen)


def inputs_of(microbatch: Microbatch, case: StepsCase, context: Context) -> Inputs:
    own = microbatch[context.rank]
    return [None if values is None else to_tensor(values, case.dtype, context) for values in own]


def sgd(model: Probe | NetworkModel, case: AnyStepsCase) -> torch.optim.SGD:
    groups = [
        {"params": [w for w, g in zip(model.weights, case.groups, strict=True) if g == i], "lr": lr}
        for i, lr in enumerate(case.learning_rates)
    ]
    return torch.optim.SGD(groups, lr=1.0)


def sgd_or_several(model: Probe | NetworkModel, case: AnyStepsCase) -> Any:
    """With the option `several_optimizers`, each group has its own."""
    whole = sgd(model, case)
    if not case.options.get("several_optimizers"):
        return whole
    return as_one(torch.optim.SGD(group["params"], group["lr"]) for group in whole.param_groups)


def scheduler_for(optimizer: Any, scheduled: bool) -> Any:
    return as_one(
        torch.optim.lr_scheduler.LambdaLR(each, lambda n: rate_multiplier(n * scheduled))
        for each in members(optimizer)
    )


def observed(prefix: str, tensors: Iterable[Any]) -> dict[str, Any]:
    """One output for each parameter, as it is now."""
    return {f"{prefix}/p{index}": snapshot(tensor) for index, tensor in enumerate(tensors)}
