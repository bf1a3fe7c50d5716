"""Per-example gradients of each kind of layer, and their random projection.

G is a gradient [..., out, in], with the bias as its last column if that is included.
"""

import math

import numpy as np  # noqa: F401  The examples use it.

from gradoracle.cases import Array
from gradoracle.cases.layers import Convolution, Linear
from gradoracle.cases.projection_layers import AnyLayer, Bag, ChannelNorm, FeatureNorm
from gradoracle.oracle.model.layers import layer_gradients, with_bias_column
from gradoracle.oracle.rounding import chained, size_of, total

__all__ = ["batch_gradient", "layer_gradients", "project", "project_flat", "with_bias_column"]


def project(gradient: Array, left: Array | None = None, right: Array | None = None) -> Array:
    """L · G · Rᵀ, for L [p, out] and R [p, in]. A side without a matrix stays as it is.

    >>> project(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[1.0, 1.0]]), np.array([[1.0, -1.0]]))
    array([[-2.]])

    Choe et al. 2024, What is Your Data Worth to GPT?, section 3.
    """
    gradient = gradient if left is None else left @ gradient
    return gradient if right is None else gradient @ right.swapaxes(-1, -2)


def project_flat(gradient: Array, matrix: Array) -> Array:
    """M · vec(G), for M [p, out · in]. G is read row by row.

    >>> project_flat(np.array([[1.0, 2.0], [3.0, 4.0]]), np.array([[0.0, 1.0, 0.0, 0.0]]))
    array([2.])

    Park et al. 2023, TRAK, after Johnson and Lindenstrauss 1984.
    """
    return project(gradient.reshape(*gradient.shape[:-2], 1, -1), right=matrix)[..., 0, :]


def batch_gradient(per_example: Array, layer: AnyLayer) -> Array:
    """The sum over the examples of one of the layer's gradients."""
    # A kernel may add up all positions of all examples in one chain.
    size = size_of(per_example).sum(0)
    role = "accumulate" if isinstance(layer, Linear | Convolution) else "combine"
    return chained(total(per_example, 0, "combine"), size, _terms_in_batch(layer), role)


def _terms_in_batch(layer: AnyLayer) -> int:
    if isinstance(layer, Bag):
        return sum(layer.lengths)
    if isinstance(layer, Convolution | ChannelNorm):
        return layer.upstream[:, 0].size
    return math.prod(layer.upstream.shape[: -layer.axes if isinstance(layer, FeatureNorm) else -1])
