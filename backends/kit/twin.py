"""Copies of a model that no trainer touches: one in float64, and one that shows its rounding."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gradoracle.backends.kit.autocast import casting
from gradoracle.backends.protocol import Context
from gradoracle.cases import FORMATS
from gradoracle.cases.model_steps import SamplesCase

ROUNDED_RUNS = 6

Terms = Callable[[Any, Any], Mapping[str, Tensor]]
"""From a model and its frozen anchor to each term of one microbatch's loss."""

_NARROW = (torch.float32, torch.bfloat16, torch.float16)


class Twins:
    def __init__(self, case: SamplesCase, context: Context, model: nn.Module, anchor: Any) -> None:
        self._case, self._context = case, context
        self._rounded = copy.deepcopy(nn.ModuleList([model, anchor])).train()
        self._exact = copy.deepcopy(self._rounded).double()
        for module in self._exact.modules():
            # transformers' grouped products of experts have no float64 kernel.
            if hasattr(getattr(module, "config", None), "_experts_implementation"):
                module.config._experts_implementation = "eager"  # type: ignore[union-attr]
        self._given = [each.detach().clone() for each in self._exact.parameters()]
        self._trained = [n for n, p in enumerate(self._exact.parameters()) if p.requires_grad]

    def gradients(
        self, weights: Sequence[Tensor], window: Sequence[Terms]
    ) -> list[dict[str, Tensor]]:
        """For each microbatch and term, [1 + runs, P]: the float64 gradient, then rounded ones."""
        for index, weight in zip(self._trained, weights, strict=True):
            self._given[index] = weight.double()
        _load(self._exact, self._given)
        with _in_float64():
            losses = [terms(*self._exact) for terms in window]
        runs = [[_differentiated(self._exact, each, 1.0) for each in losses]]
        # The same on every rank, so that errors which the ranks share are seen to add up.
        random = torch.Generator().manual_seed(self._case.seed)
        for run in range(ROUNDED_RUNS):
            # Other last bits in the weights and in the loss's scale make each run round anew.
            reach = FORMATS[self._case.dtype].roundoff * (run > 0)
            moves = (2 * torch.rand(each.shape, generator=random) - 1 for each in self._given)
            moved = zip(self._given, moves, strict=True)
            _load(self._rounded, [each * (1 + reach * move.to(each)) for each, move in moved])
            scale = (1 + run / ROUNDED_RUNS) / max(int(self._case.items.sum()), 1)
            with casting(self._case, self._context):
                losses = [terms(*self._rounded) for terms in window]
            runs.append([_differentiated(self._rounded, each, scale) for each in losses])
        by_batch = zip(*runs, strict=True)
        return [{term: torch.stack([r[term] for r in own]) for term in own[0]} for own in by_batch]


@torch.no_grad()
def _load(model: nn.Module, values: Sequence[Tensor]) -> None:
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.copy_(value)


def _differentiated(
    model: nn.Module, losses: Mapping[str, Tensor], scale: float
) -> dict[str, Tensor]:
    trained = [each for each in model.parameters() if each.requires_grad]
    found = {}
    for term, loss in losses.items():
        parts = torch.autograd.grad(
            loss * scale, trained, retain_graph=True, materialize_grads=True
        )
        found[term] = torch.cat([part.flatten() for part in parts]).double() / scale
    return found


@contextmanager
def _in_float64() -> Iterator[None]:
    usual = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _NoNarrowing():
            yield
    finally:
        torch.set_default_dtype(usual)


class _NoNarrowing(TorchFunctionMode):
    """Models cast to float32 for their norms and softmaxes, which here would lose precision."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.float:
            return args[0].double()
        named = {name: _widened(value) for name, value in (kwargs or {}).items()}
        return func(*map(_widened, args), **named)


def _widened(value: Any) -> Any:
    return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value
