"""One parallel layer, and one vocabulary-parallel loss."""

from typing import Any

import numpy as np
import torch

from benchmarks.implementations.mesh.layers import TENSOR, Layers, leaf
from benchmarks.implementations.mesh.loss import label_weight, token_losses
from benchmarks.implementations.mesh.shards import Parameter, leaves, values_of
from benchmarks.implementations.mesh.units import widened
from benchmarks.implementations.mesh.wires import TOKENS, ByRank, Wires
from benchmarks.machine import Machine
from gradoracle.cases import Array, Observation
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.cases.network import Block

_FEATURES = 2


def layer(case: ParallelLayerCase, machine: Machine) -> list[Observation]:
    wires, ranks = Wires(case.mesh, machine), range(case.world_size)
    parameters = {n: Parameter(v, _axis(case, n)) for n, v in values_of(case.layers).items()}
    weights = {
        rank: leaves(
            {n: p.shard(wires, rank) for n, p in parameters.items()}, case.dtype, case.trained
        )
        for rank in ranks
    }
    outside = TOKENS if case.sequence_parallel else None
    upstream = Parameter(case.upstream, _FEATURES if case.style == "column" else outside)
    given = np.zeros(case.upstream.shape) if case.inputs is None else case.inputs
    inputs = Parameter(given, _FEATURES if case.style == "row" else outside)
    x = {r: leaf(inputs.shard(wires, r), case.dtype, case.has_input_gradient) for r in ranks}
    y = _forward(case, Layers(wires, weights, case.sequence_parallel), x)
    if y[0].requires_grad:
        torch.autograd.backward(
            [y[rank] for rank in ranks], [leaf(upstream.shard(wires, r), case.dtype) for r in ranks]
        )
    results = {"output": (upstream, {r: each.detach().double().numpy() for r, each in y.items()})}
    if case.has_input_gradient:
        results["input_grad"] = inputs, {r: inputs.gradient(wires, x[r]) for r in ranks}
    for name in case.trained:
        parameter = parameters[name]
        shards = {rank: parameter.gradient(wires, weights[rank][name]) for rank in ranks}
        if parameter.axis is None and case.sequence_parallel:
            shards = dict.fromkeys(ranks, machine.combine(shards.values()))
        results[f"grad/{name}"] = parameter, shards
    return _gathered(wires, results)


def _axis(case: ParallelLayerCase, name: str) -> int | None:
    if case.style == "row" or name.startswith("down"):
        return 1 if name.endswith("weight") else None
    return 0


def _forward(case: ParallelLayerCase, layers: Layers, x: ByRank) -> ByRank:
    if isinstance(case.layer, Table):
        ids = dict.fromkeys(x, torch.tensor(case.token_ids))
        return layers.look_up("layer", case.layer, ids, True)
    if isinstance(case.layer, Block):
        y = layers.block("", case.layer, x, True)
        return {rank: x[rank] + y[rank] for rank in x} if case.layer.residual else y
    return (
        layers.row("layer", x) if case.style == "row" else layers.linear("layer", layers.enter(x))
    )


def loss(case: ParallelLossCase, machine: Machine) -> list[Observation]:
    wires, ranks = Wires(case.mesh, machine), range(case.world_size)
    whole, labels = Parameter(case.logits, 1), torch.tensor(case.labels)
    logits = {rank: leaf(whole.shard(wires, rank), case.dtype, True) for rank in ranks}
    wide = {rank: widened(each) for rank, each in logits.items()}
    losses = token_losses(
        wires, case, wide, dict.fromkeys(ranks, labels), whole.whole.shape[1], TENSOR
    )
    if case.reduction != "none":
        divisor = label_weight(case, labels) if case.reduction == "mean" else 1
        losses = {rank: each.sum() / divisor for rank, each in losses.items()}
    torch.autograd.backward(
        list(losses.values()), [widened(leaf(case.upstream, case.dtype))] * len(ranks)
    )
    values = {rank: machine.store(each.detach().numpy()) for rank, each in losses.items()}
    gradients = {rank: whole.gradient(wires, each) for rank, each in logits.items()}
    results = {"loss": (Parameter(case.upstream, None), values), "logits_grad": (whole, gradients)}
    return _gathered(wires, results)


def _gathered(
    wires: Wires, results: dict[str, tuple[Parameter, dict[int, Array]]]
) -> list[Observation]:
    def on(rank: int) -> dict[str, Any]:
        return {
            name: wires.machine.typed(whole.gathered(wires, parts, rank))
            for name, (whole, parts) in results.items()
        }

    return [Observation(on(rank)) for rank in range(wires.mesh.world_size)]
