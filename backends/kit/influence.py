"""The model of an influence case, as a torch module."""

from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gradoracle.backends.kit.layers import build_module
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Array
from gradoracle.cases.kfac_influence import InfluenceCase


class InfluenceModel(nn.Module):
    """Called with some examples' indices, it gives the sum of their losses."""

    def __init__(self, case: InfluenceCase, context: Context) -> None:
        super().__init__()
        self._case = case
        self._tensor = partial(to_tensor, dtype=case.dtype, context=context)
        self.layers = nn.ModuleList(
            build_module(calls[0], case.dtype, context) for calls in case.modules
        )
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, rows: list[int], multiples: Array | None = None) -> torch.Tensor:
        """`multiples` is the case's `measured` or `sampled`."""
        losses = self._losses
        if self._case.options.get("checkpointing"):
            losses = partial(checkpoint, losses, use_reentrant=False)
        return (losses(rows) * self._tensor(1.0 if multiples is None else multiples[rows])).sum()

    def _losses(self, rows: list[int]) -> torch.Tensor:
        in_place, terms = bool(self._case.options.get("in_place_activation")), []
        for layer, calls in zip(self.layers, self._case.modules, strict=True):
            for call in calls:
                # What changes a layer's output in place comes after other layers, as a rule.
                inputs = self._tensor(
                    call.inputs[rows], layout="contiguous" if in_place else call.layout
                )
                output, upstream = (
                    layer(inputs.requires_grad_(in_place)),
                    self._tensor(call.upstream[rows]),
                )
                terms.append((output.mul_(upstream) if in_place else output * upstream).flatten(1))
        return torch.cat(terms, 1).sum(1)
