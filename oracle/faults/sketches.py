"""Faults in a sketch of per-example gradients."""

import math
from dataclasses import replace
from typing import Any

from gradoracle.cases import Facts
from gradoracle.cases.layers import Linear
from gradoracle.cases.normalization_moments import FactoredMoments
from gradoracle.cases.projection_sketches import SketchCase, Sketched, TransformerCase
from gradoracle.oracle.expected import BadWitness, Outputs, Within
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.normalization import Epsilons
from gradoracle.oracle.projection.documents import loss_gradient
from gradoracle.oracle.projection.expect import captured_layers, expect_sketches
from gradoracle.oracle.rounding import Rounding


@Fault(
    "mean of each head",
    "Adafactor's mean row moment taken over one head's rows, not over the layer's",
)
def mean_of_each_head(
    case: SketchCase | TransformerCase, rounding: Rounding, facts: Facts
) -> Outputs:
    if "adafactor-heads" not in case.traits:
        return {}
    if isinstance(case, TransformerCase):
        case = captured_layers(case, facts)
    epsilon = Epsilons.declared(facts).adafactor

    def rescaled(part: Sketched) -> Sketched:
        moments = part.moments
        if not (isinstance(moments, FactoredMoments) and part.heads):
            return part
        # With each head's rows scaled to one mean, the layer's mean is each head's own.
        rows = (moments.row + epsilon).reshape(part.heads, -1)
        level = (rows / rows.mean(1, keepdims=True)).ravel()
        return replace(part, moments=replace(moments, row=level / level.min()))

    return expect_sketches(replace(case, layers=tuple(map(rescaled, case.layers))), rounding, facts)


@Fault(
    "read as linear", "a convolution read as a linear layer, with its channels for positions"
).on("convolution")
def read_as_linear(case: SketchCase, rounding: Rounding, facts: Facts) -> Outputs:
    """The witnesses `as-linear/<matrix>` are the matrices for a gradient of that shape."""
    layer = case.layers[0].layer
    channels = layer.inputs.shape[1]
    if len(case.layers) > 1 or layer.inputs.ndim > 3 or layer.upstream.shape[1] != channels:
        return {}
    linear = Linear(inputs=layer.inputs, upstream=layer.upstream, bias=layer.bias)
    seen = dict(facts.witnesses[0])
    seen |= {name.removeprefix("as-linear/"): seen[name] for name in seen if "as-linear/" in name}
    changed = replace(case, layers=(Sketched(layer=linear),))
    try:
        outputs = expect_sketches(changed, rounding, replace(facts, witnesses=[seen]))
    except BadWitness:
        return {}
    claimed = (channels, channels + (case.include_bias and layer.bias))

    def as_claimed(rows: Any) -> Any:
        if isinstance(rows, Within):
            return Within(as_claimed(rows.value))
        fits = math.prod(rows.shape[1:]) == math.prod(claimed)
        return rows if case.projection else rows.reshape(len(rows), *(claimed if fits else (-1,)))

    return {name: as_claimed(each) for name, each in outputs.items() if "batch/" not in name}


@Fault("mean over the batch", "divided by the number of documents that shared its batch")
def mean_over_batch(case: TransformerCase, rounding: Rounding, facts: Facts) -> Outputs:
    sizes = facts.witnesses[0].get("batch_sizes")
    if case.loss is None or sizes is None or sizes.shape != (len(case.documents),):
        return {}
    return {"loss_gradient": loss_gradient(case, rounding, facts) / sizes[:, None, None]}
