"""Each example's gradient of one layer, from the layer's definition."""

import math
from typing import Literal

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.layers import Convolution, Embedding, Layer, Window
from gradoracle.oracle.rounding import EXACT, Rounding

_PAD_MODES: dict[str, Literal["constant", "reflect", "edge", "wrap"]] = {
    "zeros": "constant",
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def patches(inputs: Array, window: Window) -> Array:
    """What the kernel sees at each position: [N, C, *size] to [N, positions, C · kernel size]."""
    padded = np.pad(inputs, [(0, 0), (0, 0), *window.pads], _PAD_MODES[window.padding_mode])
    seen = []
    for position in np.ndindex(window.output_size(inputs.shape[2:])):
        axes = zip(position, window.stride, window.spans, window.dilation, strict=True)
        taps = [slice(at * step, at * step + span, gap) for at, step, span, gap in axes]
        seen.append(padded[:, :, *taps].reshape(len(inputs), -1))
    return np.stack(seen, axis=1)


def as_rows(layer: Layer) -> tuple[Array, Array]:
    """The layer as a linear map on rows: inputs a [N, S, in] and upstream g [N, S, out]."""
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


def per_example_gradients(
    layer: Layer, rounding: Rounding = EXACT, role: str = "accumulate"
) -> dict[str, Array]:
    """`weight` = Σₛ gₛ aₛᵀ and `bias` = Σₛ gₛ, each [N, *the parameter's shape in torch].

    `role` is the format of the sums over s.
    """
    inputs, upstream = map(rounding.lift, as_rows(layer))
    examples = len(layer.inputs)
    groups = layer.groups if isinstance(layer, Convolution) else 1
    blocks = zip(np.split(upstream, groups, -1), np.split(inputs, groups, -1), strict=True)
    weight = np.concatenate([rounding.matmul(g.swapaxes(-1, -2), a, role) for g, a in blocks], -2)
    if isinstance(layer, Embedding):
        return {"weight": rounding.stored(weight.swapaxes(-1, -2))}
    if isinstance(layer, Convolution):
        kernel = layer.window.kernel
        channels = weight.shape[-1] // math.prod(kernel)
        weight = rounding.reshape(weight, examples, -1, channels, *kernel)
    gradients = {"weight": rounding.stored(weight)}
    if layer.bias:
        gradients["bias"] = rounding.stored(rounding.sum(upstream, -2, role))
    return gradients
