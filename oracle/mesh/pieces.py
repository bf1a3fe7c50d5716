"""What a parallel layer and a vocabulary-parallel loss expect: the results of the whole ones."""

from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase, label_weights
from gradoracle.cases.network import Block
from gradoracle.oracle.expected import Outputs, exact_if_proved
from gradoracle.oracle.mesh.passes import summed_over_tokens, token_losses
from gradoracle.oracle.model.network import block, linear, prefixed
from gradoracle.oracle.model.units import lookup_terms
from gradoracle.oracle.rounding import Rounding, cast, chained, exact, rounds_also, total


def expect_parallel_layer(case: ParallelLayerCase, rounding: Rounding, facts: Facts) -> Outputs:
    return exact_if_proved(partial(layer_outputs, case), rounding, any_grouping=True)


def layer_outputs(case: ParallelLayerCase, rounding: Rounding) -> dict[str, Array]:
    layer, upstream, ranks = (
        rounding.lift(case.layer),
        rounding.lift(case.upstream),
        case.mesh.tensor,
    )
    if isinstance(layer, Table):
        token_ids: Any = case.token_ids
        gradient = summed_over_tokens(lookup_terms(layer, token_ids, upstream), "embedding")
        return {"output": layer.weight[token_ids], "grad/layer.weight": gradient}
    inputs: Any = rounding.lift(case.inputs)
    if isinstance(layer, Block):
        output, backward = block(layer, inputs, ranks=ranks)
    else:
        output, backward = linear(layer, inputs, *((1, ranks) if case.style == "row" else (ranks,)))
    input_gradient, terms = backward(upstream)
    terms = terms if isinstance(layer, Block) else prefixed("layer.", terms)
    outputs = {"output": output} | (
        {"input_grad": input_gradient} if case.has_input_gradient else {}
    )
    for name in case.trained:
        # Only a row-parallel layer's bias may see just some of the tokens.
        apart = case.sequence_parallel and name.endswith("bias")
        outputs[f"grad/{name}"] = summed_over_tokens(terms[name], name, ranks if apart else 1)
    return outputs


def expect_parallel_loss(case: ParallelLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    divisor = (
        label_weights(case.labels, case.class_weights).sum() if case.reduction == "mean" else 1
    )
    logits = cast(rounding.lift(case.logits), "loss")
    losses, slopes = token_losses(logits, case.labels, np.ones(1) / divisor, case, facts)
    # Each rank stores its part of Σ exp z. An error in that sum shifts the loss by as much.
    shares = label_weights(case.labels, case.class_weights) / divisor
    losses = chained(_narrow(losses), shares, case.mesh.tensor + 1, "loss")
    if "shift-restored" in facts.orders:
        losses = chained(losses, np.abs(case.logits.max(-1)) * shares, 2, "loss")
    return {
        "loss": losses if case.reduction == "none" else _narrow(total(losses, 0)),
        "logits_grad": cast(_weighted(slopes, case.upstream), "store"),
    }


def _narrow(values: Array) -> Array:
    return cast(values, "loss")


@rounds_also("the division by the labels' weights")
def _weighted(slopes: Array, upstream: Array) -> Array:
    return slopes * exact(upstream)[..., None]
