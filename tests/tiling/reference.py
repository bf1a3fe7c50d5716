"""A tiled implementation that shares no code with the oracle or the adapters, and its faults."""

from functools import cache
from itertools import islice

import numpy as np
import torch
from torch.nn import functional

from gradoracle.backends.tensors import snapshot
from gradoracle.cases import Observation, Variant
from gradoracle.cases.tiling import LossCase
from gradoracle.conformance.generation import Pool
from gradoracle.conformance.properties import all_properties

ACTIVATIONS = {
    "identity": torch.clone,
    "relu": torch.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


def variant_for(name, **facts):
    return Variant(name="test", operation=checks_of(name).operation.name, **facts)


def checks_of(name):
    return all_properties()[f"tiling/{name}"]


@cache
def cases_of(name, dtype="float32", ranks=1, count=40):
    """The simplest case, and then others in the order in which they are drawn."""
    checks = checks_of(name)
    strategy = checks.cases(checks.space(variant_for(name), dtype, ranks))
    drawn = (case for seed in range(count) for case in Pool(strategy, seed).draw()[bool(seed) :])
    return list(islice(drawn, count))


def verdict_of(name, case, observations, **facts):
    return checks_of(name).judge(variant_for(name, **facts), case.dtype)(case, observations)


def observe(case, fault=None):
    """What each rank would report. The ranks run one after another in this process."""
    torch.manual_seed(0)
    ranks = [_Rank(case, rank, fault) for rank in range(case.ranks)]
    observations = []
    for rank in ranks:
        outputs = {name: torch.stack(values) for name, values in rank.passes.items()}
        for name, own in rank.parameters.items():
            if not own.requires_grad:
                continue
            gradient = sum(other.parameters[name].grad / case.ranks for other in ranks)
            if fault == "unreduced":
                gradient = own.grad
            if fault == "summed over ranks":
                gradient = gradient * case.ranks
            outputs[name] = gradient.double() / case.loss_scale
        outputs["layout_warnings"] = 0
        witnesses = {name: np.stack(masks) for name, masks in rank.masks.items()}
        observations.append(Observation({k: snapshot(v) for k, v in outputs.items()}, witnesses))
    return observations


class _Rank:
    def __init__(self, case, rank, fault):
        self.case, self.rank, self.fault = case, rank, fault
        self.dtype = getattr(torch, case.dtype)
        self.parameters, self.passes, self.masks = {}, {}, {}
        for self.microbatch in range(case.microbatches):
            self.run_pass()

    def own(self, values, dtype=None):
        values = values[self.rank, self.microbatch]
        return torch.tensor(np.array(values), dtype=dtype or self.dtype)

    def record(self, name, value):
        self.passes.setdefault(name, []).append(value.detach())

    def run_pass(self):
        case = self.case
        inputs = self.own(case.inputs).requires_grad_()
        rows = inputs.flatten(end_dim=-2)
        size = -(-case.tokens // case.tiles)
        self.spans = [slice(start, start + size) for start in range(0, case.tokens, size)]
        for index, block in enumerate(case.blocks):
            rows = self.block(f"block{index}", block, rows)
        upstream = self.own(case.upstream)
        if isinstance(case, LossCase):
            result = self.loss(rows)
            self.record("loss", result)
            if case.other_term is not None:
                result = result + (rows * self.own(case.other_term).view_as(rows)).sum()
        else:
            result = rows.view_as(upstream)
            self.record("output", result)
        scale = case.loss_scale / (1 if self.fault == "not averaged" else case.microbatches)
        if self.fault == "loss not scaled":
            scale /= case.loss_scale
        if self.fault == "slightly off":
            scale *= 1 + 64 * torch.finfo(self.dtype).eps
        result.backward(upstream * scale)
        if not case.frozen_input:
            self.record("input_grad", inputs.grad)

    def linear(self, name, layer, rows):
        values = {"weight": layer.weight, "bias": layer.bias}
        for kind, value in values.items():
            if value is not None and name + kind not in self.parameters:
                trained = kind == "bias" or not layer.frozen
                tensor = torch.tensor(value, dtype=self.dtype, requires_grad=trained)
                self.parameters[name + kind] = tensor
        return functional.linear(rows, *(self.parameters.get(name + kind) for kind in values))

    def block(self, name, block, rows):
        keep = self.dropout(name, len(block.up.weight))
        tiles = []
        for span in self.spans:
            hidden = up = self.linear(f"grad/{name}.up.", block.up, rows[span])
            if block.gate:
                hidden = self.linear(f"grad/{name}.gate.", block.gate, rows[span])
            hidden = ACTIVATIONS[block.activation](hidden)
            if block.gate:
                hidden = hidden * up
            if keep is not None:
                hidden = hidden * keep[span]
            tiles.append(self.linear(f"grad/{name}.down.", block.down, hidden))
        outputs = torch.cat(tiles if isinstance(self.case, LossCase) else self.miscounted(tiles))
        if self.fault == "tiles swapped" and not isinstance(self.case, LossCase):
            outputs.register_hook(lambda gradient: gradient.roll(self.spans[0].stop, 0))
        return rows + outputs if block.residual else outputs

    def dropout(self, name, width):
        probability = getattr(self.case, "dropout", 0)
        if not probability:
            return None
        used, other = torch.rand(2, self.case.tokens, width) >= probability
        reported = other if self.fault == "wrong mask reported" else used
        shape = (*self.case.token_shape, width)
        self.masks.setdefault(f"mask/{name}", []).append(reported.numpy().reshape(shape))
        return used.to(self.dtype) / (1 - probability)

    def miscounted(self, tiles):
        """The same values. Only the backward pass loses or repeats a tile."""
        last, others = {
            "dropped tile": (0, 1),
            "repeated tile": (2, 1),
            "last tile only": (1, 0),
        }.get(self.fault, (1, 1))
        for tile in tiles:
            factor = last if tile is tiles[-1] else others
            tile.register_hook(lambda gradient, factor=factor: gradient * factor)
        return tiles

    def loss(self, rows):
        case = self.case
        wide = torch.promote_types(self.dtype, torch.float32)
        labels = self.own(case.labels, torch.int64).flatten()
        counts = labels != case.ignore_index
        if case.mask is not None and self.fault != "mask ignored":
            counts &= self.own(case.mask, torch.bool).flatten()
        labels = labels * counts
        weights = counts.to(wide)
        if case.class_weights is not None:
            weights = weights * torch.tensor(case.class_weights, dtype=wide)[labels]
        tiles = []
        for span in self.spans:
            logits = self.linear("head_grad/", case.head, rows[span]).to(wide)
            losses = functional.cross_entropy(logits, labels[span], reduction="none")
            tiles.append(losses * weights[span])
        tiles = self.miscounted(tiles)
        if case.reduction == "none":
            return torch.cat(tiles).to(self.dtype).view(case.token_shape)
        if case.reduction == "mean" and self.fault == "mean of means":
            totals = [weights[span].sum() * len(tiles) for span in self.spans]
        else:
            totals = [weights.sum() if case.reduction == "mean" else torch.ones(())] * len(tiles)
        loss = torch.zeros((), dtype=self.dtype if self.fault == "narrow sum" else wide)
        for tile, total in zip(tiles, totals, strict=True):
            # 0 / 0 for the value, and no gradient.
            share = tile.sum() / total if total else tile.sum() + torch.nan
            loss = loss + share.to(loss.dtype)
        return loss.to(self.dtype)
