"""The forward and backward pass of MLP blocks and of cross-entropy, token by token.

Nothing here knows of tiles. Arrays are [..., tokens, width]; the leading axes are kept. With a
`rounding` other than `EXACT` they are lifted, while the layers' weights are not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradoracle.cases import Array, IntArray
from gradoracle.cases.tiling import Activation, Block, Dense
from gradoracle.oracle.rounding import EXACT, Rounding


@dataclass(frozen=True)
class Terms:
    """A parameter's gradient before the sum over tokens: Σₜ gₜ aₜᵀ, or Σₜ gₜ for a bias."""

    upstream: Array
    inputs: Array | None
    """None for a bias."""
    sizes: Array | None = None
    """Where g is a difference whose two sides may be summed apart: the sum of their sizes."""


@dataclass(frozen=True)
class BlockPass:
    """What a block's backward pass needs of its forward pass."""

    inputs: Array
    before_activation: Array
    activated: Array
    slope: Array
    up: Array
    keep: Array | None
    hidden: Array
    outputs: Array


def linear(layer: Dense, inputs: Array, rounding: Rounding = EXACT) -> Array:
    """x Wᵀ + b."""
    product = rounding.stored(rounding.matmul(inputs, layer.weight.T))
    return product if layer.bias is None else rounding.stored(product + layer.bias)


def linear_backward(
    layer: Dense,
    inputs: Array,
    upstream: Array,
    rounding: Rounding = EXACT,
    sizes: Array | None = None,
) -> tuple[Array, dict[str, Terms]]:
    """The input's gradient g W, and the terms of the gradients of `weight` and `bias`."""
    terms = {} if layer.frozen else {"weight": Terms(upstream, inputs, sizes)}
    if layer.bias is not None:
        terms["bias"] = Terms(upstream, None, sizes)
    gradient = rounding.matmul(upstream, layer.weight)
    if sizes is not None:
        # Each side's product may be rounded before the two meet, every column on its own.
        apart = sizes @ np.abs(layer.weight)
        gradient = rounding.summed(rounding.summed(gradient, apart, 2, "store"), apart, 2)
    return rounding.stored(gradient), terms


def activate(name: Activation, z: Array, rounding: Rounding = EXACT) -> tuple[Array, Array]:
    """f(z) and f′(z). The slope of ReLU at 0 is 0.

    >>> activate("relu", np.array([-1.0, 0.0, 2.0]))
    (array([0., 0., 2.]), array([0., 0., 1.]))
    """
    match name:
        case "identity":
            return z, np.ones_like(z)
        case "relu":
            return np.maximum(z, 0), (z > 0).astype(np.float64)
        case "tanh":
            value = rounding.stored(_library_function(np.tanh(z), rounding))
            return value, 1 - rounding.rounded(value * value, "accumulate")
        case "silu":
            sigmoid = _library_function(np.exp(-np.logaddexp(0, -z)), rounding)
            slope = sigmoid * (1 + rounding.rounded(z * (1 - sigmoid), "accumulate"))
            return rounding.stored(z * sigmoid), slope


def block_forward(
    block: Block, inputs: Array, keep: Array | None = None, rounding: Rounding = EXACT
) -> BlockPass:
    """`keep` is dropout's factor for each hidden unit: 0 or 1 / (1 − p)."""
    up = linear(block.up, inputs, rounding)
    before = linear(block.gate, inputs, rounding) if block.gate else up
    activated, slope = activate(block.activation, before, rounding)
    hidden = rounding.stored(activated * up) if block.gate else activated
    if keep is not None:
        hidden = rounding.stored(hidden * keep)
    outputs = linear(block.down, hidden, rounding)
    if block.residual:
        outputs = rounding.stored(inputs + outputs)
    return BlockPass(inputs, before, activated, slope, up, keep, hidden, outputs)


def block_backward(
    block: Block, seen: BlockPass, upstream: Array, rounding: Rounding = EXACT
) -> tuple[Array, dict[str, Terms]]:
    """The input's gradient, and the terms of each parameter's, named like `up.weight`."""
    hidden, down_terms = linear_backward(block.down, seen.hidden, upstream, rounding)
    if seen.keep is not None:
        hidden = rounding.stored(hidden * seen.keep)
    activated = rounding.stored(hidden * seen.up) if block.gate else hidden
    before = activated * seen.slope
    if block.activation in ("silu", "tanh"):
        before = rounding.stored(before)
    up = rounding.stored(hidden * seen.activated) if block.gate else before
    inputs, up_terms = linear_backward(block.up, seen.inputs, up, rounding)
    terms = prefixed("down.", down_terms) | prefixed("up.", up_terms)
    if block.gate:
        through_gate, gate_terms = linear_backward(block.gate, seen.inputs, before, rounding)
        terms |= prefixed("gate.", gate_terms)
        inputs = rounding.stored(inputs + through_gate)
    return (rounding.stored(inputs + upstream) if block.residual else inputs), terms


def stack_forward(
    blocks: Sequence[Block],
    inputs: Array,
    keeps: Sequence[Array] = (),
    rounding: Rounding = EXACT,
) -> list[BlockPass]:
    """Each block's pass, in order. The last one's `outputs` is the result."""
    passes = []
    for index, block in enumerate(blocks):
        passes.append(block_forward(block, inputs, keeps[index] if keeps else None, rounding))
        inputs = passes[-1].outputs
    return passes


def stack_backward(
    blocks: Sequence[Block],
    passes: Sequence[BlockPass],
    upstream: Array,
    rounding: Rounding = EXACT,
) -> tuple[Array, dict[str, Terms]]:
    """The input's gradient, and the terms named like `block0.up.weight`, last block first."""
    terms: dict[str, Terms] = {}
    for index in reversed(range(len(blocks))):
        upstream, own = block_backward(blocks[index], passes[index], upstream, rounding)
        terms |= prefixed(f"block{index}.", own)
    return upstream, terms


def cross_entropy(
    logits: Array, labels: IntArray, rounding: Rounding = EXACT
) -> tuple[Array, Array, Array]:
    """Each token's loss −log softmax(z)[label], and the sides of its gradient, softmax − one-hot.

    >>> cross_entropy(np.zeros((1, 2)), np.array([1]))
    (array([0.69314718]), array([[0.5, 0.5]]), array([[0., 1.]]))
    """
    shifted = rounding.stored(logits - logits.max(axis=-1, keepdims=True))
    total = rounding.sum(rounding.stored(_library_function(np.exp(shifted), rounding)), -1)
    log_softmax = rounding.stored(shifted - np.log(total)[..., None])
    one_hot = (labels[..., None] == np.arange(logits.shape[-1])).astype(np.float64)
    return -(log_softmax * one_hot).sum(-1), rounding.stored(np.exp(log_softmax)), one_hot


def prefixed(prefix: str, terms: dict[str, Terms]) -> dict[str, Terms]:
    return {prefix + name: value for name, value in terms.items()}


def _library_function(values: Array, rounding: Rounding) -> Array:
    """exp and tanh are not correctly rounded: vectorised ones are good to about two roundings."""
    return rounding.rounded(rounding.rounded(values, "accumulate"), "accumulate")
