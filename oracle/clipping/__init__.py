"""Gradient clipping.

g is the list of all gradients, ‖g‖ the p-norm of their elements together, and c the limit.
"""

from collections.abc import Sequence

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.clipping_units import units_of
from gradoracle.oracle.model.step import clip_factor, global_norm, p_norm
from gradoracle.oracle.rounding import rounds_also

__all__ = ["clip_by_norm", "clip_by_unit", "clip_by_value", "clip_per_example", "global_norm"]


def clip_by_norm(
    gradients: Sequence[Array], max_norm: float, norm_type: float = 2.0, epsilon: float = 1e-6
) -> tuple[list[Array], Array]:
    """g · min(1, c / (‖g‖ + ε)), and the norm before clipping.

    >>> clip_by_norm([np.array([3.0, 4.0])], 1.0, epsilon=0)
    ([array([0.6, 0.8])], array(5.))

    Pascanu, Mikolov and Bengio 2013, On the Difficulty of Training Recurrent Neural Networks.
    """
    norm = global_norm(gradients, norm_type)
    factor = clip_factor(norm, max_norm, epsilon)
    return [gradient * factor for gradient in gradients], norm[...]


def clip_by_value(gradient: Array, limit: float) -> Array:
    """Each element brought into [−c, c].

    >>> clip_by_value(np.array([-3.0, 0.5]), 1.0)
    array([-1. ,  0.5])

    Mikolov 2012, Statistical Language Models Based on Neural Networks.
    """
    return np.clip(gradient, -limit, limit)


def clip_by_unit(
    gradient: Array,
    weight: Array,
    factor: float,
    least_weight_norm: float = 1e-3,
    norm_type: float = 2.0,
    least_gradient_norm: float = 1e-6,
) -> Array:
    """gᵢ · Lᵢ / max(‖gᵢ‖, δ) for each unit i whose norm reaches Lᵢ = c · max(‖wᵢ‖, ε).

    >>> clip_by_unit(np.array([[3.0, 4.0], [0.0, 1.0]]), np.array([[1.0, 0], [4, 0]]), 0.5)
    array([[0.3, 0.4],
           [0. , 1. ]])

    Brock et al. 2021, High-Performance Large-Scale Image Recognition Without Normalization.
    """
    units = units_of(gradient)
    limits = factor * np.maximum(p_norm(units_of(weight), norm_type), least_weight_norm)
    norms = p_norm(units, norm_type)
    under = norms < limits
    shares = limits / np.where(under, 1, np.maximum(norms, least_gradient_norm))
    return np.where(under[:, None], units, units * shares[:, None]).reshape(gradient.shape)


def clip_per_example(
    gradients: Sequence[Array],
    max_norm: float,
    epsilon: float = 1e-6,
    *,
    norms: Array | None = None,
) -> list[Array]:
    """Σᵢ gᵢ · min(1, c / (‖gᵢ‖₂ + ε)), where the first axis of each gradient is the example i.

    For per-layer clipping, call it on one gradient at a time. `norms` may give each ‖gᵢ‖₂.

    >>> clip_per_example([np.array([[3.0, 4.0], [0.0, 0.5]])], 1.0, epsilon=0)
    [array([0.6, 1.3])]

    Abadi et al. 2016, Deep Learning with Differential Privacy.
    """
    factors = clip_factor(example_norms(gradients) if norms is None else norms, max_norm, epsilon)
    return [(g * factors.reshape(-1, *[1] * (g.ndim - 1))).sum(0) for g in gradients]


@rounds_also("each tensor's norm")
def example_norms(gradients: Sequence[Array]) -> Array:
    return p_norm(np.concatenate([g.reshape(len(g), -1) for g in gradients], axis=-1))
