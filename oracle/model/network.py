"""The forward and backward pass of a `Network`, token by token.

Arrays are [..., tokens, width]. Nothing here knows of tiles or ranks. The backward pass is the
chain rule (Goodfellow, Bengio and Courville 2016, section 6.5).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.network import Activation, Block, Dense, Network
from gradoracle.oracle.model.losses import sigmoid
from gradoracle.oracle.rounding import exact, fused, wide
from gradoracle.oracle.rounding.orders import in_parts


@dataclass(frozen=True)
class Terms:
    """A parameter's gradient before the sum over tokens: Σₜ gₜ aₜᵀ, or Σₜ gₜ for a bias."""

    upstream: Array
    inputs: Array | None
    """None for a bias."""
    sizes: Array | None = None
    """Where g is a difference whose two sides may be summed apart: the sum of their sizes."""


Backward = Callable[[Array], tuple[Array, dict[str, Terms]]]
"""From the gradient at an output to that at the input, and the terms of each parameter's."""


def forward(network: Network, inputs: Array, keeps: Sequence[Array] = ()) -> tuple[Array, Backward]:
    """What leaves the last block, and the way back. Terms are named like `block0.up.weight`.

    `keeps` holds each block's dropout factors. The head is the caller's, since a loss follows it.
    """
    backwards = []
    for index, each in enumerate(network.blocks):
        inputs, back = block(each, inputs, keeps[index] if keeps else 1.0)
        backwards.append(back)
    return inputs, chain(backwards)


def chain(backwards: Sequence[Backward]) -> Backward:
    """The way back through blocks that follow each other."""

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        terms: dict[str, Terms] = {}
        for index, back in reversed(list(enumerate(backwards))):
            upstream, own = back(upstream)
            terms |= prefixed(f"block{index}.", own)
        return upstream, terms

    return backward


def block(
    layers: Block, inputs: Array, keep: Array | float = 1.0, ranks: int = 1
) -> tuple[Array, Backward]:
    """down(f(up(x))), or down(f(gate(x)) ∘ up(x)) as in Shazeer 2020, GLU Variants.

    `keep` is dropout's factor for each hidden unit: 0 or 1 / (1 − p). `ranks` share the units.
    """
    up, up_back = linear(layers.up, inputs, columns=ranks)
    gate, gate_back = linear(layers.gate, inputs, columns=ranks) if layers.gate else (up, up_back)
    activated, slope = activate(layers.activation, gate)
    hidden = activated * up if layers.gate else activated
    outputs, down_back = linear(layers.down, hidden * keep, rows=ranks)

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        at_hidden, down_terms = down_back(upstream)
        at_hidden = at_hidden * keep
        at_up = at_hidden * activated if layers.gate else _through(at_hidden, slope)
        gradient, up_terms = up_back(at_up)
        terms = prefixed("down.", down_terms) | prefixed("up.", up_terms)
        if layers.gate:
            through_gate, gate_terms = gate_back(_through(at_hidden * up, slope))
            gradient, terms = gradient + through_gate, terms | prefixed("gate.", gate_terms)
        return gradient + upstream if layers.residual else gradient, terms

    return inputs + outputs if layers.residual else outputs, backward


def _through(upstream: Array, slope: Array) -> Array:
    """upstream ∘ f′(z). Where a ReLU is off, not even a NaN gets through."""
    if exact(slope).dtype != bool:
        return upstream * slope
    return np.where(exact(slope) | np.isfinite(exact(upstream)), upstream * slope, 0)


def linear(layer: Dense, inputs: Array, columns: int = 1, rows: int = 1) -> tuple[Array, Backward]:
    """x Wᵀ + b. The input's gradient is g W.

    `columns` ranks may share the outputs, or `rows` the inputs (Shoeybi et al. 2019, Megatron-LM).
    That changes only how one of the two products rounds.
    """

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        terms = {} if layer.frozen else {"weight": Terms(upstream, inputs)}
        if layer.bias is not None:
            terms["bias"] = Terms(upstream, None)
        return in_parts(upstream, layer.weight, columns), terms

    outputs = in_parts(inputs, layer.weight.T, rows, layer.bias)
    return outputs if layer.bias is None else outputs + layer.bias, backward


def activate(name: Activation, z: Array) -> tuple[Array, Array]:
    """f(z) and f′(z). The slope of ReLU at 0 is 0.

    >>> activate("relu", np.array([-1.0, 0.0, 2.0]))
    (array([0., 0., 2.]), array([False, False,  True]))
    """
    match name:
        case "identity":
            return z, np.ones(z.shape)
        case "relu":
            return np.maximum(z, 0), z > 0  # type: ignore[return-value]
        case "tanh":
            value = np.tanh(z)
            return value, 1 - wide(value) ** 2
        case "silu":
            gate = sigmoid(wide(z))
            return z * gate, _slope_of_silu(gate, z)


def prefixed(prefix: str, terms: dict[str, Terms]) -> dict[str, Terms]:
    return {prefix + name: value for name, value in terms.items()}


@fused
def _slope_of_silu(gate: Array, z: Array) -> Array:
    return gate * (1 + z * (1 - gate))
