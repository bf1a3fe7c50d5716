"""Per-example gradients of each kind of layer, and their random projection.

G is a gradient [..., out, in], with the bias as its last column if that is included.
With a `rounding` other than `EXACT`, arrays are lifted on the way in and on the way out.
`projection_sketches` puts the steps together, and `projection_matrices` tests the matrices.
"""

import math
from dataclasses import replace

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.layers import Convolution, Embedding, Linear
from gradoracle.cases.projection import PerExampleCase
from gradoracle.cases.projection_layers import AnyLayer, Bag, ChannelNorm, FeatureNorm
from gradoracle.oracle.expected import Expected, Outputs, Suspect, Within
from gradoracle.oracle.layers import per_example_gradients
from gradoracle.oracle.normalization import spread_over
from gradoracle.oracle.rounding import EXACT, Rounding, quantum_of


def project(
    gradient: Array,
    left: Array | None = None,
    right: Array | None = None,
    rounding: Rounding = EXACT,
) -> Array:
    """L · G · Rᵀ, for L [p, out] and R [p, in]. A side without a matrix stays as it is.

    >>> project(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[1.0, 1.0]]), np.array([[1.0, -1.0]]))
    array([[-2.]])
    """
    if left is not None:
        gradient = rounding.stored(rounding.matmul(spread_over(left, gradient, rounding), gradient))
    if right is not None:
        right = spread_over(right, gradient, rounding).swapaxes(-1, -2)
        gradient = rounding.stored(rounding.matmul(gradient, right))
    return gradient


def project_flat(gradient: Array, matrix: Array, rounding: Rounding = EXACT) -> Array:
    """M · vec(G), for M [p, out · in]. G is read row by row.

    >>> project_flat(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[0.0, 1.0, 0.0, 0.0]]))
    array([2.])
    """
    row = gradient.reshape(*gradient.shape[:-2], 1, -1)
    return project(row, right=matrix, rounding=rounding)[..., 0, :]


def with_bias_column(weight: Array, bias: Array) -> Array:
    """[W | b], from [..., out, in] and [..., out]."""
    return np.concatenate([weight, bias[..., None]], axis=-1)


def layer_gradients(layer: AnyLayer, rounding: Rounding = EXACT) -> dict[str, Array]:
    """`weight`, and `bias` if there is one, each [N, *the parameter's shape in torch]."""
    match layer:
        case FeatureNorm():
            return _feature_norm_gradients(layer, rounding)
        case ChannelNorm():
            return _channel_norm_gradients(layer, rounding)
        case Bag():
            return _bag_gradients(layer, rounding)
        case Embedding():
            return per_example_gradients(layer, rounding, "combine")
    return per_example_gradients(layer, rounding)


def batch_gradient(per_example: Array, layer: AnyLayer, rounding: Rounding = EXACT) -> Array:
    """The sum over the examples of one of the layer's gradients."""
    total = rounding.sum(per_example, rounding.run_axes, "combine")
    # A kernel may add up all positions of all examples in one chain.
    size = np.abs(per_example).sum(rounding.run_axes)
    role = "accumulate" if isinstance(layer, Linear | Convolution) else "combine"
    return rounding.stored(rounding.summed(total, size, _terms_in_batch(layer), role))


def last_rows(values: Array, count: int, rounding: Rounding) -> Array:
    """The last `count` entries along the axis of examples."""
    return values[(slice(None),) * rounding.run_axes + (slice(-count, None),)]


def expect_per_example(case: PerExampleCase, rounding: Rounding, facts: Facts) -> Outputs:
    exact = _is_exact(case, rounding)
    model = EXACT if exact else rounding
    gradients = _model_gradients(case, model)
    factor = case.examples if case.mean_loss else 1
    outputs = {f"grad/{name}": factor * values for name, values in gradients.items()}
    for index, layer in enumerate(case.layers):
        own = {name: each for name, each in gradients.items() if name.startswith(f"l{index}/")}
        outputs |= {f"batch/{name}": batch_gradient(own[name], layer, model) for name in own}
    outputs |= {f"alone/{name}": last_rows(each, 1, model) for name, each in gradients.items()}
    return exactly(outputs) if exact else outputs


def exactly(outputs: dict[str, Array]) -> dict[str, Expected]:
    return {name: Within(values) for name, values in outputs.items()}


def _terms_in_batch(layer: AnyLayer) -> int:
    if isinstance(layer, Bag):
        return sum(layer.lengths)
    if isinstance(layer, Convolution | ChannelNorm):
        return layer.upstream[:, 0].size
    return math.prod(layer.upstream.shape[: -layer.axes if isinstance(layer, FeatureNorm) else -1])


def _model_gradients(case: PerExampleCase, rounding: Rounding) -> dict[str, Array]:
    gradients: dict[str, Array] = {}
    for index, layer in case.calls:
        for parameter, values in layer_gradients(layer, rounding).items():
            if case.transposed and layer.kind == "linear" and parameter == "weight":
                values = values.swapaxes(-1, -2)
            name = f"l{index}/{parameter}"
            if name in gradients:
                values = rounding.stored(rounding.add([gradients[name], values], "combine"))
            gradients[name] = values
    return gradients


def _is_exact(case: PerExampleCase, rounding: Rounding) -> bool:
    """Whether every product, and every partial sum of the whole batch, fits every format."""
    largest, quantum = 0.0, 1.0
    for _, layer in case.calls:
        if isinstance(layer, FeatureNorm | ChannelNorm | Bag):
            return False
        sizes = replace(layer, inputs=np.abs(layer.inputs), upstream=np.abs(layer.upstream))  # type: ignore[arg-type]
        largest += max(float(each.sum(0).max()) for each in per_example_gradients(sizes).values())
        quantum = min(quantum, quantum_of(layer.inputs, 1.0) * quantum_of(layer.upstream))
    return rounding.holds_exactly(largest, quantum, "store", "accumulate", "combine")


def _standardize(values: Array, epsilon: float, centered: bool, rounding: Rounding) -> Array:
    """(x − mean) / √(variance + ε) over the last axis."""

    def mean(terms: Array) -> Array:
        return np.asarray(rounding.sum(terms, -1)[..., None] / terms.shape[-1])

    centre = mean(values) if centered else np.zeros_like(values[..., :1])
    variance = rounding.stored(mean((values - centre) ** 2) + epsilon)
    scale = rounding.rounded(1 / np.sqrt(variance))
    # Kernels scale the values and the stored mean apart, and subtract afterwards.
    shift = rounding.rounded(rounding.stored(centre) * scale)
    return rounding.stored(rounding.rounded(values * scale) - shift)


def _scale_and_shift_gradients(
    standardized: Array, upstream: Array, axis: int, rounding: Rounding
) -> dict[str, Array]:
    weight = rounding.sum(rounding.stored(standardized * upstream), axis, "combine")
    bias = rounding.sum(upstream, axis, "combine")
    return {"weight": rounding.stored(weight), "bias": rounding.stored(bias)}


def _feature_norm_gradients(layer: FeatureNorm, rounding: Rounding) -> dict[str, Array]:
    examples, features = len(layer.inputs), layer.inputs.shape[-layer.axes :]
    inputs, upstream = (
        rounding.lift(values.reshape(examples, -1, math.prod(features)))
        for values in (layer.inputs, layer.upstream)
    )
    standardized = _standardize(inputs, layer.epsilon, layer.centered, rounding)
    return {
        name: rounding.reshape(values, examples, *features)
        for name, values in _scale_and_shift_gradients(standardized, upstream, -2, rounding).items()
        if name == "weight" or layer.bias
    }


def _channel_norm_gradients(layer: ChannelNorm, rounding: Rounding) -> dict[str, Array]:
    examples, channels = layer.inputs.shape[:2]
    groups = rounding.lift(layer.inputs.reshape(examples, layer.groups or channels, -1))
    upstream = rounding.lift(layer.upstream.reshape(examples, channels, -1))
    standardized = _standardize(groups, layer.epsilon, True, rounding).reshape(upstream.shape)
    return _scale_and_shift_gradients(standardized, upstream, -1, rounding)


def _bag_gradients(layer: Bag, rounding: Rounding) -> dict[str, Array]:
    lengths = np.array(layer.lengths)[:, None]
    inside = np.arange(layer.inputs.shape[1]) < lengths
    chosen = np.eye(layer.rows)[layer.inputs] * inside[..., None]
    shares = layer.upstream / np.maximum(lengths, 1) if layer.mode == "mean" else layer.upstream
    terms = rounding.lift(chosen[..., None] * shares[:, None, None, :])
    total = rounding.sum(rounding.stored(rounding.rounded(terms)), -3, "combine")
    return {"weight": rounding.stored(total)}


def _without_option(case: PerExampleCase, rounding: Rounding, facts: Facts) -> Outputs:
    def plain(layer: AnyLayer) -> AnyLayer:
        if isinstance(layer, Convolution):
            return replace(layer, window=replace(layer.window, padding_mode="zeros"))
        return replace(layer, padding_index=None) if isinstance(layer, Embedding) else layer

    second = plain(case.second_call) if case.second_call else None
    changed = replace(case, layers=tuple(map(plain, case.layers)), second_call=second)
    return expect_per_example(changed, rounding, facts)


PADDING_IGNORED = Suspect(
    "padding option ignored",
    "the gradient of the same layer without its padding mode or padding index",
    _without_option,
)
