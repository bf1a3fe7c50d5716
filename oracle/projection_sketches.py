"""A sketch, step by step: per-example gradient, normalizer, bias column, heads, projection."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import Array, DType, Facts
from gradoracle.cases.layers import Linear
from gradoracle.cases.normalization_moments import FactoredMoments, FullMoments, Moments
from gradoracle.cases.projection_sketches import (
    LAYERS_PER_BLOCK,
    SketchCase,
    Sketched,
    TransformerCase,
    block_names,
)
from gradoracle.oracle.expected import BadWitness, Expected, Outputs, Suspect, Unspecified, Within
from gradoracle.oracle.layers import as_rows
from gradoracle.oracle.normalization import (
    Epsilons,
    adafactor_factors,
    normalize_bias,
    normalize_weight,
    spread_over,
)
from gradoracle.oracle.projection import (
    batch_gradient,
    exactly,
    last_rows,
    layer_gradients,
    project,
    project_flat,
    with_bias_column,
)
from gradoracle.oracle.projection_matrices import witness
from gradoracle.oracle.rounding import EXACT, Rounding, is_power_of_two, quantum_of

Matrices = Mapping[str, Array]
"""By side and block, such as `left/l0` or `flat/l1.h2`. They are not lifted."""


def sketches(
    case: SketchCase,
    matrices: Matrices,
    epsilons: Epsilons | None = None,
    rounding: Rounding = EXACT,
) -> dict[str, Array]:
    """L · [norm(W) | norm(b)] · Rᵀ for each layer or head, with one row for each example or token.

    A flat projection gives one sum over all of them, named `all`.
    """
    epsilons = epsilons or Epsilons()
    flat = case.projection is not None and case.projection.sides == "flat"
    results = {}
    for index, part in enumerate(case.layers):
        inputs, upstream = map(rounding.lift, _rows(case, part))
        if part.moments or flat:
            # Either may be scaled, or multiplied by the matrix, before the two meet.
            inputs, upstream = rounding.stored(inputs), rounding.stored(upstream)
        gradient = _gradient(case, part, inputs, upstream, epsilons, rounding)
        inputs, upstream = _factors(part, inputs, upstream, epsilons, rounding)
        heads = part.heads or 1
        blocks = zip(np.split(gradient, heads, -2), np.split(upstream, heads, -1), strict=True)
        for name, (block, own) in zip(block_names(index, part.heads), blocks, strict=True):
            widths = case.projection.widths(*block.shape[-2:]) if case.projection else {}
            used = {
                side: rounding.lift(
                    witness(matrices, f"{side}/{name}", case.projection.size, width)
                )
                for side, width in widths.items()
                if case.projection
            }
            left, right = used.get("left"), used.get("right")
            if isinstance(part.moments, FactoredMoments) or (
                used and not flat and not part.moments
            ):
                error = _error_of_projecting_first(inputs, own, left, right, rounding)
            else:
                error = np.zeros(())
            if flat:
                # The matrix may be scaled after the product, so its stored form is rounded.
                block = block + _widened(error, block)
                results[name] = project_flat(block, rounding.rounded(used["flat"]), rounding)
            else:
                projected = project(block, left, right, rounding)
                results[name] = projected + _widened(error, projected)
    if flat:
        return {"all": rounding.stored(rounding.add(list(results.values()), "combine"))}
    return results


def expect_sketches(case: SketchCase, rounding: Rounding, facts: Facts) -> Outputs:
    seen = facts.witnesses[0]
    epsilons = Epsilons.declared(facts) if any(part.moments for part in case.layers) else None
    exact = _is_exact(case, seen, rounding)
    model = EXACT if exact else rounding
    results = sketches(case, seen, epsilons, model)
    last = 1 if case.token_mask is None else int(case.token_mask[-1].sum())
    arrays = {f"sketch/{name}": values for name, values in results.items()}
    arrays |= {f"alone/{name}": last_rows(values, last, model) for name, values in results.items()}
    outputs: dict[str, Expected] = exactly(arrays) if exact else dict(arrays)
    for index, part in enumerate(case.layers):
        for parameter, values in layer_gradients(part.layer, rounding).items():
            outputs[f"batch/l{index}/{parameter}"] = batch_gradient(values, part.layer, rounding)
    if case.reload:
        outputs |= {
            f"reloaded/{name}": Within(_captured(seen, f"saved/{name}")) for name in results
        }
    return outputs


def expect_transformer(case: TransformerCase, rounding: Rounding, facts: Facts) -> Outputs:
    outputs = expect_sketches(_captured_layers(case, facts.witnesses[0]), rounding, facts)
    return {name: value for name, value in outputs.items() if not name.startswith("alone/")}


def expect_sketch_in_range(case: SketchCase, rounding: Rounding, facts: Facts) -> Outputs:
    """As `expect_sketches`, but only the result may underflow, and only it is judged."""
    epsilons = Epsilons.declared(facts)
    results = sketches(case, facts.witnesses[0], epsilons, _WithoutUnderflow(rounding))
    outputs: dict[str, Expected] = dict.fromkeys(expect_sketches(case, EXACT, facts), Unspecified())
    return outputs | {f"sketch/{name}": rounding.stored(each) for name, each in results.items()}


class _WithoutUnderflow(Rounding):
    """Another rounding, in formats with its precision and an unlimited range."""

    def __init__(self, inner: Rounding) -> None:
        self._inner = inner
        self.run_axes = inner.run_axes

    def lift(self, values: ArrayLike) -> Array:
        return self._inner.lift(values)

    def exact(self, values: Array) -> Array:
        return self._inner.exact(values)

    def rounded(self, values: Array, role: str = "store") -> Array:
        return self._inner.rounded(values, role)

    stored = rounded

    def summed(self, total: Array, magnitude: Array, terms: int, role: str = "accumulate") -> Array:
        return self._inner.summed(total, magnitude, terms, role)


def _rows(case: SketchCase, part: Sketched) -> tuple[Array, Array]:
    inputs, upstream = as_rows(part.layer)
    if case.token_mask is None:
        return inputs, upstream
    marked = case.token_mask.astype(bool)
    return inputs[marked][:, None], upstream[marked][:, None]


def _gradient(
    case: SketchCase,
    part: Sketched,
    inputs: Array,
    upstream: Array,
    epsilons: Epsilons,
    rounding: Rounding,
) -> Array:
    weight = rounding.stored(rounding.matmul(upstream.swapaxes(-1, -2), inputs))
    if part.moments:
        weight = normalize_weight(weight, part.moments, epsilons, rounding)
    if not (case.include_bias and part.layer.bias):
        return weight
    if part.moments:
        upstream = normalize_bias(upstream, part.moments, epsilons, rounding)
    return with_bias_column(weight, rounding.stored(rounding.sum(upstream, -2)))


def _factors(
    part: Sketched, inputs: Array, upstream: Array, epsilons: Epsilons, rounding: Rounding
) -> tuple[Array, Array]:
    """The two matrices whose product is the weight's gradient, with Adafactor's factors in them."""
    if not isinstance(part.moments, FactoredMoments):
        return inputs, upstream
    by_row, by_col = adafactor_factors(part.moments.row, part.moments.col, epsilons.adafactor)
    return (
        rounding.stored(inputs * spread_over(rounding.lift(by_col), inputs, rounding)),
        rounding.stored(upstream * spread_over(rounding.lift(by_row), upstream, rounding)),
    )


def _error_of_projecting_first(
    inputs: Array, upstream: Array, left: Array | None, right: Array | None, rounding: Rounding
) -> Array:
    """The rounding of (g Lᵀ)ᵀ (a Rᵀ), an order that is as correct as the plain one.

    It is zero in exact arithmetic, so it adds to the allowance and never to the expected value.
    """
    upstream = project(upstream, right=left, rounding=rounding)
    if right is not None:
        inputs = project(inputs, right=right[..., : inputs.shape[-1]], rounding=rounding)
    product = rounding.stored(rounding.matmul(upstream.swapaxes(-1, -2), inputs))
    return np.asarray(product - rounding.exact(product))


def _widened(error: Array, result: Array) -> Array:
    """With zeros for a bias column that the error lacks."""
    if error.ndim and error.shape != result.shape:
        return with_bias_column(error, np.zeros(error.shape[:-1]))
    return error


def _is_exact(case: SketchCase, seen: Matrices, rounding: Rounding) -> bool:
    """Whether all operands are small multiples of powers of two, so that nothing rounds."""
    if any(part.moments for part in case.layers):
        return False
    if case.projection and case.projection.distribution != "rademacher":
        return False
    layers = [part.layer for part in case.layers]
    quantum = quantum_of(1.0, *(layer.inputs for layer in layers))
    quantum *= quantum_of(*(layer.upstream for layer in layers))
    sizes: dict[str, Array] = {}
    for side in ("left/", "right/", "flat/"):
        own = {name: np.abs(matrix) for name, matrix in seen.items() if name.startswith(side)}
        if not all(is_power_of_two(matrix.max(initial=0)) for matrix in own.values()):
            return False
        quantum *= quantum_of(*own.values())
        sizes |= own
    parts = tuple(
        replace(part, layer=replace(layer, inputs=abs(layer.inputs), upstream=abs(layer.upstream)))
        for part, layer in zip(case.layers, layers, strict=True)
    )
    largest = max(values.max() for values in sketches(replace(case, layers=parts), sizes).values())
    return rounding.holds_exactly(largest, quantum, "store", "accumulate", "combine")


def _captured(seen: Matrices, name: str) -> Array:
    if name not in seen:
        raise BadWitness(name, f"the adapter gave no witness {name}")
    return seen[name]


def _captured_layers(case: TransformerCase, seen: Matrices) -> SketchCase:
    lengths = np.array([len(document) for document in case.documents])
    # A document's last token predicts nothing.
    predicting = np.arange(lengths.max()) < lengths[:, None] - 1
    parts = []
    for index in range(LAYERS_PER_BLOCK * case.blocks):
        inputs, upstream = (_captured(seen, f"{name}/l{index}") for name in ("inputs", "upstream"))
        for values in (inputs, upstream):
            if values.shape[:-1] != predicting.shape or not np.isfinite(values).all():
                problem = f"layer {index}'s are not finite values of shape [documents, longest, n]"
                raise BadWitness("captured", problem)
        if upstream[~predicting].any():
            raise BadWitness("captured", f"a gradient reaches layer {index} where no loss can")
        layer = Linear(inputs=inputs, upstream=upstream, bias=case.architecture == "gpt2")
        split = case.split_heads and index % LAYERS_PER_BLOCK == 0
        moments = _captured_moments(case, seen, index)
        parts.append(Sketched(layer=layer, heads=case.heads if split else None, moments=moments))
    return SketchCase(
        dtype=case.dtype,
        layers=tuple(parts),
        projection=case.projection,
        include_bias=case.include_bias,
        token_mask=predicting.astype(np.int64) if case.per_token else None,
    )


def _captured_moments(case: TransformerCase, seen: Matrices, index: int) -> Moments | None:
    if not case.normalizer:
        return None
    dtype: DType = "float64" if case.dtype == "float64" else "float32"
    bias = _captured(seen, f"bias_moments/l{index}") if case.architecture == "gpt2" else None
    if case.normalizer == "adam":
        return FullMoments(weight=_captured(seen, f"moments/l{index}"), bias=bias, dtype=dtype)
    row, col = (_captured(seen, f"{name}_moments/l{index}") for name in ("row", "col"))
    return FactoredMoments(row=row, col=col, bias=bias, dtype=dtype)


def _mean_of_each_head(
    case: SketchCase | TransformerCase, rounding: Rounding, facts: Facts
) -> Outputs:
    if "adafactor-heads" not in case.traits:
        return {}
    if isinstance(case, TransformerCase):
        case = _captured_layers(case, facts.witnesses[0])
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


MEAN_OF_EACH_HEAD = Suspect(
    "mean of each head",
    "Adafactor's mean row moment taken over one head's rows, not over the layer's",
    _mean_of_each_head,
)
