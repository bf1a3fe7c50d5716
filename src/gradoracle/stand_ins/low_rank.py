"""A low-rank projector, and an optimizer that runs one of torch's on projected gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradoracle.cases.low_rank import Projection


class Projector:
    def __init__(self, projection: Projection) -> None:
        self._projection = projection
        self.basis: dict[str, Tensor] = {}
        """The vectors of each side, in columns."""

    def project(self, gradient: Tensor, step: int) -> Tensor:
        result = gradient.double()
        if not self.basis or step % self._projection.interval == 0:
            left, _, right = torch.linalg.svd(result, full_matrices=False)
            both, rank = {"left": left, "right": right.T}, self._projection.rank
            sides = self._projection.sides(gradient.shape)
            self.basis = {side: both[side][:, :rank].to(gradient) for side in sides}
        for side, vectors in self.basis.items():
            result = vectors.double().T @ result if side == "left" else result @ vectors.double()
        return result.to(gradient)

    def restore(self, projected: Tensor) -> Tensor:
        result = projected.double() * self._projection.scale
        for side, vectors in self.basis.items():
            result = vectors.double() @ result if side == "left" else result @ vectors.double().T
        return result.to(projected)


class LowRank(torch.optim.Optimizer):
    """`rule` is torch's AdamW or Adafactor. A group may have a `projection`."""

    def __init__(self, rule: Callable[..., Any], params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)
        self._rule = rule

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad, group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state, projector = self.state[weight], None
        if "projection" in group:
            projector = state.setdefault("projector", Projector(group["projection"]))
            gradient = projector.project(gradient, int(state.get("step", 0)))
            state |= {"projected": gradient, "basis": projector.basis}
        # The rule steps from zero, so what it leaves is the change.
        change = torch.zeros_like(gradient, dtype=torch.float64)
        change.grad = gradient.double()
        settings = {name: group[name] for name in self.defaults if name != "differentiable"}
        if isinstance(settings["eps"], tuple):
            first, least = settings["eps"]
            size = float(weight.double().square().mean().sqrt())
            settings["eps"] = (first or torch.finfo(weight.dtype).eps, max(least, size))
        inner = self._rule([change], **settings)
        inner.state[change] = state.setdefault("inner", {})
        inner.step()
        state |= state["inner"]
        change = projector.restore(change) if projector else change
        weight.copy_(weight.double() * (1 - group["lr"] * group["weight_decay"]) + change)
