"""Each example's gradient of one layer, from the layer's definition."""

import math
from collections.abc import Collection
from typing import Literal

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.layers import Convolution, Embedding, Layer, Window
from gradoracle.cases.projection_layers import AnyLayer, Bag, ChannelNorm, FeatureNorm
from gradoracle.oracle.rounding import fused, in_tf32, product, size_of, stored, total
from gradoracle.oracle.rounding.orders import in_a_narrow_tree

_PAD_MODES: dict[str, Literal["constant", "reflect", "edge", "wrap"]] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def weight_gradient(
    inputs: Array, upstream: Array, role: str | None = None, sizes: Array | None = None
) -> Array:
    """Σₛ gₛ aₛᵀ, for a [..., S, in] and g [..., S, out]. `role` and `sizes` are as in `product`.

    >>> weight_gradient(np.array([[1.0, 2.0]]), np.array([[3.0]]))
    array([[3., 6.]])
    """
    sizes = None if sizes is None else sizes.swapaxes(-1, -2)
    return product(upstream.swapaxes(-1, -2), inputs, role, sizes)


def with_bias_column(weight: Array, bias: Array) -> Array:
    """[W | b], from [..., out, in] and [..., out]."""
    return np.concatenate([weight, bias[..., None]], axis=-1)


def padded(inputs: Array, window: Window) -> Array:
    return np.pad(inputs, [(0, 0), (0, 0), *window.pads], _PAD_MODES[window.padding_mode])


def patches(inputs: Array, window: Window) -> Array:
    """What the kernel sees at each position: [N, C, *size] to [N, positions, C · kernel size]."""
    whole, seen = padded(inputs, window), []
    for position in np.ndindex(window.output_size(inputs.shape[2:])):
        axes = zip(position, window.stride, window.spans, window.dilation, strict=True)
        taps = [slice(at * step, at * step + span, gap) for at, step, span, gap in axes]
        seen.append(whole[:, :, *taps].reshape(len(inputs), -1))
    return np.stack(seen, axis=1)


def as_rows(layer: Layer) -> tuple[Array, Array]:
    """The layer as a linear map on rows: a [N, S, in] and g [N, S, out]."""
    examples = len(layer.inputs)
    if isinstance(layer, Convolution):
        upstream = layer.upstream.reshape(examples, layer.upstream.shape[1], -1).swapaxes(1, 2)
        return patches(layer.inputs, layer.window), upstream
    upstream = layer.upstream.reshape(examples, -1, layer.upstream.shape[-1])
    if isinstance(layer, Embedding):
        one_hot = np.eye(layer.rows)[layer.inputs.reshape(examples, -1)]
        if layer.padding_index is not None:
            one_hot[..., layer.padding_index] = 0
        return one_hot, upstream
    return layer.inputs.reshape(examples, -1, layer.inputs.shape[-1]), upstream


def groups_of(layer: Layer) -> int:
    return layer.groups if isinstance(layer, Convolution) else 1


def layer_gradients(
    layer: AnyLayer, *, scatter_role: str = "combine", orders: Collection[str] = ()
) -> dict[str, Array]:
    """`weight`, and `bias` if there is one, each [N, *the parameter's shape in torch].

    An embedding adds each row's hits one by one, in `scatter_role`.
    """
    examples = len(layer.inputs)
    match layer:
        case FeatureNorm():
            features = layer.inputs.shape[-layer.axes :]
            rows = (examples, -1, math.prod(features))
            standardized = standardize(layer.inputs.reshape(rows), layer.epsilon, layer.centered)
            both = _scale_and_shift_gradients(standardized, layer.upstream.reshape(rows), -2)
            names = ["weight"] + ["bias"] * layer.bias
            return {name: both[name].reshape(examples, *features) for name in names}
        case ChannelNorm():
            channels = layer.inputs.shape[1]
            groups = layer.inputs.reshape(examples, layer.groups or channels, -1)
            upstream = layer.upstream.reshape(examples, channels, -1)
            standardized = standardize(groups, layer.epsilon).reshape(upstream.shape)
            return _scale_and_shift_gradients(standardized, upstream, -1)
        case Bag():
            lengths = np.array(layer.lengths)[:, None]
            inside = np.arange(layer.inputs.shape[1]) < lengths
            chosen = np.eye(layer.rows)[layer.inputs] * inside[..., None]
            shares = layer.upstream / (np.maximum(lengths, 1) if layer.mode == "mean" else 1)
            terms = stored(shares)[:, None, None, :] * chosen[..., None]
            return {"weight": total(terms, -3, scatter_role)}
        case Embedding():
            return {"weight": weight_gradient(*as_rows(layer), scatter_role).swapaxes(-1, -2)}
    inputs, upstream = as_rows(layer)
    weight = _in_groups(inputs, upstream, groups_of(layer))
    if isinstance(layer, Convolution):
        size = _in_groups(size_of(inputs), size_of(upstream), layer.groups)
        weight = in_tf32(weight, size, "tf32-convolutions")
        depthwise_3d = len(layer.window.kernel) == 3 and layer.inputs.shape[1] == layer.groups
        if depthwise_3d and "depthwise-conv3d-tree" in orders:
            weight = in_a_narrow_tree(weight, size, examples * inputs.shape[1])
        weight = weight.reshape(*weight.shape[:2], -1, *layer.window.kernel)
    if not layer.bias:
        return {"weight": weight}
    # It may be taken as a product with a column of ones.
    bias = in_tf32(upstream.sum(-2), size_of(upstream).sum(-2), "tf32-products")
    return {"weight": weight, "bias": bias}


def _in_groups(inputs: Array, upstream: Array, groups: int) -> Array:
    blocks = (np.split(rows, groups, -1) for rows in (inputs, upstream))
    return np.concatenate(list(map(weight_gradient, *blocks)), -2)


def standardize(values: Array, epsilon: float, centered: bool = True) -> Array:
    """(x − mean) / √(variance + ε) over the last axis, with a mean of 0 unless `centered`.

    Ba, Kiros and Hinton 2016, Layer Normalization; Zhang and Sennrich 2019 for RMSNorm.
    """
    scale = inverse_deviation(values, epsilon, centered)
    # Kernels scale the values and the mean apart, and subtract afterwards.
    mean: Array = values.mean(-1, keepdims=True) * centered
    return values * scale - mean * scale


@fused
def inverse_deviation(values: Array, epsilon: float, centered: bool) -> Array:
    deviations = values - values.mean(-1, keepdims=True) * centered
    return 1 / np.sqrt(np.mean(deviations**2, -1, keepdims=True) + epsilon)  # type: ignore[no-any-return]


def _scale_and_shift_gradients(standardized: Array, upstream: Array, axis: int) -> dict[str, Array]:
    return {
        "weight": total(standardized * upstream, axis, "combine"),
        "bias": total(upstream, axis, "combine"),
    }
