"""What the cases of per-example gradients and of sketches expect."""

import numpy as np

from gradoracle.cases import Array, DType, Facts
from gradoracle.cases.layers import Linear
from gradoracle.cases.normalization_moments import FactoredMoments, FullMoments, Moments
from gradoracle.cases.projection import PerExampleCase
from gradoracle.cases.projection_sketches import (
    LAYERS_PER_BLOCK,
    SketchCase,
    Sketched,
    TransformerCase,
)
from gradoracle.oracle.expected import (
    BadWitness,
    Expected,
    Outputs,
    Unspecified,
    Within,
    exact_if_proved,
    witness,
)
from gradoracle.oracle.normalization import Epsilons
from gradoracle.oracle.projection import batch_gradient, layer_gradients
from gradoracle.oracle.projection.documents import loss_gradient
from gradoracle.oracle.projection.sketches import sketches
from gradoracle.oracle.rounding import (
    EXACT,
    Rounding,
    is_power_of_two,
    must_not_underflow,
    stored,
    total,
)


def expect_per_example(case: PerExampleCase, rounding: Rounding, facts: Facts) -> Outputs:
    def outputs(rounding: Rounding) -> Outputs:
        gradients = _model_gradients(case, rounding, facts)
        factor = case.examples if case.mean_loss else 1
        named = {f"l{index}/{parameter}": each for (index, parameter), each in gradients.items()}
        batch = {
            f"batch/l{index}/{parameter}": batch_gradient(each, case.layers[index])
            for (index, parameter), each in gradients.items()
        }
        alone = {f"alone/{name}": each[-1:] for name, each in named.items()}
        return {f"grad/{name}": factor * each for name, each in named.items()} | batch | alone

    return exact_if_proved(outputs, rounding, any_grouping=True)


def expect_sketches(case: SketchCase, rounding: Rounding, facts: Facts) -> Outputs:
    seen = facts.witnesses[0]
    epsilons = Epsilons.declared(facts) if any(part.moments for part in case.layers) else None
    last = 1 if case.token_mask is None else int(case.token_mask[-1].sum())

    def sketched(rounding: Rounding) -> Outputs:
        results = sketches(case, seen, epsilons, rounding)
        alone = {f"alone/{name}": values[-last:] for name, values in results.items()}
        return {f"sketch/{name}": values for name, values in results.items()} | alone

    # A library may apply a matrix's scale apart from its entries, which only a power of two hides.
    matrices = [m for name, m in seen.items() if name.startswith(("left/", "right/", "flat/"))]
    # Normal entries are ±1 too once a row of one is normalized, and then the scale is arbitrary.
    of_signs = case.projection is None or case.projection.distribution == "rademacher"
    if epsilons is None and of_signs and all(map(is_power_of_two, matrices)):
        outputs = dict(exact_if_proved(sketched, rounding, any_grouping=True))
    else:
        outputs = dict(sketched(rounding))
    names = [name.partition("/")[2] for name in outputs if name.startswith("sketch/")]
    for index, part in enumerate(case.layers):
        for parameter, values in layer_gradients(rounding.lift(part.layer)).items():
            outputs[f"batch/l{index}/{parameter}"] = batch_gradient(values, part.layer)
    if case.reload:
        outputs |= {f"reloaded/{name}": Within(witness(facts, f"saved/{name}")) for name in names}
    return outputs


def expect_transformer(case: TransformerCase, rounding: Rounding, facts: Facts) -> Outputs:
    outputs = expect_sketches(captured_layers(case, facts), rounding, facts)
    loss = {"loss_gradient": loss_gradient(case, rounding, facts)} if case.loss else {}
    return loss | {name: each for name, each in outputs.items() if not name.startswith("alone/")}


def expect_sketch_in_range(case: SketchCase, rounding: Rounding, facts: Facts) -> Outputs:
    """As `expect_sketches`, but only the result may underflow, and only it is judged."""
    epsilons = Epsilons.declared(facts)
    results = must_not_underflow(sketches)(case, facts.witnesses[0], epsilons, rounding)
    outputs: dict[str, Expected] = dict.fromkeys(expect_sketches(case, EXACT, facts), Unspecified())
    return outputs | {f"sketch/{name}": stored(each) for name, each in results.items()}


def captured_layers(case: TransformerCase, facts: Facts) -> SketchCase:
    """The transformer's linear layers, with the inputs and upstream gradients that they saw."""
    lengths = np.array([len(document) for document in case.documents])
    # A document's last token predicts nothing.
    predicting = np.arange(lengths.max()) < lengths[:, None] - 1
    parts = []
    for index in range(LAYERS_PER_BLOCK * case.blocks):
        inputs, upstream = (witness(facts, f"{name}/l{index}") for name in ("inputs", "upstream"))
        for values in (inputs, upstream):
            if values.shape[:-1] != predicting.shape or not np.isfinite(values).all():
                problem = f"layer {index}'s are not finite values of shape [documents, longest, n]"
                raise BadWitness("captured", problem)
        if upstream[~predicting].any():
            raise BadWitness("captured", f"a gradient reaches layer {index} where no loss can")
        layer = Linear(inputs=inputs, upstream=upstream, bias=case.architecture == "gpt2")
        split = case.split_heads and index % LAYERS_PER_BLOCK == 0
        moments = _captured_moments(case, facts, index)
        parts.append(Sketched(layer=layer, heads=case.heads if split else None, moments=moments))
    return SketchCase(
        dtype=case.dtype,
        layers=tuple(parts),
        projection=case.projection,
        include_bias=case.include_bias,
        token_mask=predicting.astype(np.int64) if case.per_token else None,
    )


def _captured_moments(case: TransformerCase, facts: Facts, index: int) -> Moments | None:
    if not case.normalizer:
        return None
    dtype: DType = "float64" if case.dtype == "float64" else "float32"
    bias = witness(facts, f"bias_moments/l{index}") if case.architecture == "gpt2" else None
    if case.normalizer == "adam":
        return FullMoments(weight=witness(facts, f"moments/l{index}"), bias=bias, dtype=dtype)
    row, col = (witness(facts, f"{name}_moments/l{index}") for name in ("row", "col"))
    return FactoredMoments(row=row, col=col, bias=bias, dtype=dtype)


def _model_gradients(
    case: PerExampleCase, rounding: Rounding, facts: Facts
) -> dict[tuple[int, str], Array]:
    """By layer and parameter, summed over the layer's calls."""
    calls: dict[tuple[int, str], list[Array]] = {}
    for index, layer in case.calls:
        gradients = layer_gradients(rounding.lift(layer), orders=facts.orders)
        for parameter, values in gradients.items():
            if case.transposed and layer.kind == "linear" and parameter == "weight":
                values = values.swapaxes(-1, -2)
            calls.setdefault((index, parameter), []).append(values)
    return {key: total(np.stack(each), 0, "combine") for key, each in calls.items()}
