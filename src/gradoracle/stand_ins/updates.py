"""Clipping that keeps to a dtype's whole range, and a Muon for every release of torch."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def clip_grad_norm_(parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
    gradients = [each.grad for each in parameters if each.grad is not None]
    zero = torch.zeros(1, dtype=torch.float64, device=gradients[0].device if gradients else None)
    values = torch.cat([zero, *(gradient.flatten() for gradient in gradients)])
    # Scaled, so that no square overflows.
    scale = values.abs().max().clamp(min=torch.finfo(torch.float64).tiny)
    norm: Tensor = torch.linalg.vector_norm(values / scale, norm_type) * scale
    if norm + 1e-6 > max_norm:
        for gradient in gradients:
            gradient.copy_(gradient.double() / (norm + 1e-6) * max_norm)
    return norm


def clip_units_(
    parameters: Iterable[Tensor], factor: float, least_weight_norm: float, norm_type: float = 2
) -> None:
    for weight in parameters:
        if weight.grad is not None:
            axes = tuple(range(1, weight.ndim)) or None
            size, norm = (
                torch.linalg.vector_norm(each.double(), norm_type, axes, keepdim=True)
                for each in (weight, weight.grad)
            )
            limit = factor * size.clamp(min=least_weight_norm)
            weight.grad.copy_(weight.grad * (limit / norm.clamp(min=1e-6)).where(norm >= limit, 1))


class Muon(torch.optim.Optimizer):
    def __init__(self, params: Any, **defaults: Any) -> None:
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._update(weight, weight.grad.double(), group)

    def _update(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        buffer = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
        buffer.copy_(group["momentum"] * buffer.double() + gradient)
        x = gradient + group["momentum"] * buffer.double() if group["nesterov"] else buffer.double()
        x = x / x.norm().clamp(min=group["eps"])
        a, b, c = group["ns_coefficients"]
        for _ in range(group["ns_steps"]):
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        rows, columns = weight.shape
        original = group["adjust_lr_fn"] == "original"
        scale = max(1, rows / columns) ** 0.5 if original else 0.2 * max(rows, columns) ** 0.5
        decayed = weight.double() * (1 - group["lr"] * group["weight_decay"])
        weight.copy_(decayed - group["lr"] * scale * x)
