"""Column-, row- and vocabulary-parallel layers, on torch's kernels.

The fused style adds a bias inside the product; the others add it to the rounded product.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.implementations.mesh.wires import ByRank, Wires
from benchmarks.implementations.tiling import ACTIVATIONS
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.network import Block

TENSOR = ("tensor",)


@dataclass(frozen=True)
class Layers:
    wires: Wires
    weights: Mapping[int, Mapping[str, Tensor]]
    """Each rank's own shards, by name."""
    shares_tokens: bool
    """Whether, outside the split layers, a rank along `tensor` has only some tokens."""

    def has(self, fault: str) -> bool:
        return self.wires.machine.has(fault)

    def enter(self, x: ByRank) -> ByRank:
        """Into the split layers, where every rank has all tokens."""
        wires = self.wires
        lost = self.has("an input's gradient is not reduced over tensor")
        if self.shares_tokens:
            backward = wires.keep_own if lost else wires.reduce_scatter
            return wires.exchange(x, TENSOR, wires.all_gather, backward)
        return wires.exchange(x, TENSOR, tuple, tuple if lost else wires.all_reduce)

    def leave(self, partial: ByRank) -> ByRank:
        wires = self.wires
        if self.shares_tokens:
            return wires.exchange(partial, TENSOR, wires.reduce_scatter, wires.all_gather)
        again = self.has("a sum over tensor is summed again on the way back")
        return wires.exchange(
            partial, TENSOR, wires.all_reduce, wires.all_reduce if again else tuple
        )

    def linear(self, name: str, x: ByRank) -> ByRank:
        def apply(own: Mapping[str, Tensor], values: Tensor) -> Tensor:
            weight, bias = own[f"{name}.weight"], own.get(f"{name}.bias")
            if bias is None or self.wires.machine.style.fused:
                return functional.linear(values, weight, bias)
            return functional.linear(values, weight) + bias

        return {rank: apply(self.weights[rank], values) for rank, values in x.items()}

    def row(self, name: str, x: ByRank) -> ByRank:
        """A layer whose inputs the ranks share."""
        if self.has("every rank adds a row layer's bias"):
            return self.leave(self.linear(name, x))
        own = self.weights
        total = self.leave({r: functional.linear(x[r], own[r][f"{name}.weight"]) for r in x})
        return {rank: values + own[rank].get(f"{name}.bias", 0) for rank, values in total.items()}

    def block(self, prefix: str, block: Block, x: ByRank, split: bool) -> ByRank:
        x = self.enter(x) if split else x
        up = self.linear(f"{prefix}up", x)
        gate = self.linear(f"{prefix}gate", x) if block.gate else up
        hidden = {rank: ACTIVATIONS[block.activation](values) for rank, values in gate.items()}
        if block.gate:
            hidden = {rank: values * up[rank] for rank, values in hidden.items()}
        return (self.row if split else self.linear)(f"{prefix}down", hidden)

    def look_up(self, name: str, table: Table, ids: ByRank, split: bool) -> ByRank:
        """Every rank along `tensor` is given all of its tokens' ids."""
        found = {}
        for rank, tokens in ids.items():
            rows = self.wires.part(len(table.weight), rank, *TENSOR * split)
            weight = self.weights[rank][f"{name}.weight"]
            foreign = (tokens < rows.start) | (tokens >= rows.stop)
            local = (tokens - rows.start).masked_fill(foreign, len(weight))
            values = functional.embedding(local, functional.pad(weight, (0, 0, 0, 1)))
            if self.has("another shard's token sends its gradient to row 0") and len(weight):
                values = values + foreign[..., None] * (weight[0] - weight[0].detach())
            if table.padding_row is not None:
                compared = local if self.has("the padding row is a local index") else tokens
                values = values.detach().where((compared == table.padding_row)[..., None], values)
            found[rank] = values
        if split:
            return self.leave(found)
        own_tokens = self.wires.keep_own if self.shares_tokens else tuple
        return {
            rank: values
            for group in self.wires.groups(found, *TENSOR)
            for rank, values in zip(group, own_tokens([found[r] for r in group]), strict=True)
        }


def leaf(values: object, dtype: str, trained: bool = False) -> Tensor:
    return torch.tensor(values, dtype=getattr(torch, dtype), requires_grad=trained)
