"""Collectives between simulated ranks, each with the backward pass that a real one has.

The other split deals an axis out as evenly as it can, where the plain one leaves the end short.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from benchmarks.machine import Machine
from gradoracle.cases.mesh import Mesh

ByRank = dict[int, Tensor]
Collective = Callable[[Sequence[Tensor]], Sequence[Tensor]]
"""From what the ranks of one group give to what they get."""

TOKENS = 1
"""Their axis, in [examples, tokens, width]."""


@dataclass(frozen=True)
class Wires:
    mesh: Mesh
    machine: Machine

    def cut(self, size: int, ranks: int) -> list[int]:
        """How much of an axis each rank gets."""
        if self.machine.style.other_split:
            return [size // ranks + (index < size % ranks) for index in range(ranks)]
        most = -(-size // ranks)
        return [max(0, min(most, size - index * most)) for index in range(ranks)]

    def part(self, size: int, rank: int, *axes: str) -> slice:
        peers = self.mesh.peers(rank, *axes)
        bounds = list(pairwise(accumulate(self.cut(size, len(peers)), initial=0)))
        return slice(*bounds[peers.index(rank)])

    def groups(self, ranks: Iterable[int], *axes: str) -> list[list[int]]:
        """Those of the ranks that differ only along the axes."""
        present = list(ranks)
        every = {tuple(self.mesh.peers(rank, *axes)) for rank in present}
        return [[rank for rank in group if rank in present] for group in sorted(every)]

    def exchange(
        self, given: ByRank, axes: Sequence[str], forward: Collective, backward: Collective = tuple
    ) -> ByRank:
        received: ByRank = {}
        for group in self.groups(given, *axes):
            own = [given[rank] for rank in group]
            got = _Exchange.apply(forward, backward, *own) if len(group) > 1 else own  # type: ignore[no-untyped-call]
            received |= zip(group, got, strict=True)
        return received

    def all_reduce(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        dtype = tensors[0].dtype
        machine = self.machine.holding(str(dtype).removeprefix("torch."))
        total = machine.combine(each.detach().double().numpy() for each in tensors)
        return [torch.tensor(total).to(dtype)] * len(tensors)

    def all_gather(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [torch.cat(list(tensors), TOKENS)] * len(tensors)

    def keep_own(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        sizes = self.cut(tensors[0].shape[TOKENS], len(tensors))
        return [each.split(sizes, TOKENS)[index] for index, each in enumerate(tensors)]

    def reduce_scatter(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.keep_own(self.all_reduce(tensors))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Collective, backward: Collective, *given: Tensor) -> Any:
        ctx.collective = backward
        return tuple(each.clone() for each in forward(given))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *ctx.collective(gradients)
