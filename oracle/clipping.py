"""Gradient clipping.

g is the list of all gradients, ‖g‖ the p-norm of their elements together, and c the limit.
With a `rounding` other than `EXACT`, arrays are lifted on the way in and on the way out.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.clipping import NormClipCase, ValueClipCase
from gradoracle.oracle.expected import Expected, Outputs, Within
from gradoracle.oracle.rounding import EXACT, Rounding


def global_norm(
    gradients: Sequence[Array], norm_type: float = 2.0, rounding: Rounding = EXACT
) -> Array:
    """‖g‖ = (Σ |gᵢ|ᵖ)^(1/p), or max |gᵢ| for p = ∞.

    >>> float(global_norm([np.array([3.0]), np.array([[-4.0]])]))
    5.0
    """
    elements = np.concatenate([rounding.flat(gradient) for gradient in gradients], axis=-1)
    # Norms of each shard and of each tensor may be stored on the way to the total.
    return rounding.stored(rounding.stored(rounding.rounded(_norm(elements, norm_type, rounding))))


def clip_by_norm(
    gradients: Sequence[Array],
    max_norm: float,
    norm_type: float = 2.0,
    epsilon: float = 1e-6,
    rounding: Rounding = EXACT,
) -> tuple[list[Array], Array]:
    """g · min(1, c / (‖g‖ + ε)), and the norm before clipping.

    >>> clip_by_norm([np.array([3.0, 4.0])], 1.0, epsilon=0)
    ([array([0.6, 0.8])], np.float64(5.0))
    """
    norm = global_norm(gradients, norm_type, rounding)
    factor = _clip_factor(norm, max_norm, epsilon, rounding)
    return [rounding.stored(rounding.times(gradient, factor)) for gradient in gradients], norm


def clip_by_value(gradient: Array, limit: float) -> Array:
    """Each element brought into [−c, c].

    >>> clip_by_value(np.array([-3.0, 0.5]), 1.0)
    array([-1. ,  0.5])
    """
    return np.clip(gradient, -limit, limit)


def expect_norm_clip(case: NormClipCase, rounding: Rounding, facts: Facts) -> Outputs:
    gradients = [rounding.lift(gradient) for gradient in case.present.values()]
    epsilon = facts.number("epsilon")
    clipped, norm = clip_by_norm(gradients, case.max_norm, case.norm_type, epsilon, rounding)
    untouched = 2 * (rounding.exact(norm) + epsilon) < case.max_norm
    outputs: dict[str, Expected] = {"norm": norm}
    for (index, before), after in zip(case.present.items(), clipped, strict=True):
        outputs[f"grad/p{index}"] = Within(before) if untouched else after
    return outputs


def expect_value_clip(case: ValueClipCase, rounding: Rounding, facts: Facts) -> Outputs:
    # The limit is a value of the dtype, so nothing rounds.
    return {f"grad/p{i}": Within(clip_by_value(g, case.limit)) for i, g in case.present.items()}


def _norm(elements: Array, norm_type: float, rounding: Rounding) -> Array:
    sizes = np.abs(elements)
    largest = sizes.max(axis=-1, initial=0)
    if norm_type == math.inf:
        return np.asarray(largest)
    # Scaled by a power of two, so that no power leaves the range of float64.
    unit = np.ldexp(1.0, np.frexp(largest)[1] - 1)
    powers = rounding.rounded((sizes / unit[..., None]) ** norm_type, "accumulate")
    return np.asarray(unit * rounding.sum(powers, -1) ** (1 / norm_type))


def _clip_factor(norm: Array, limit: float, epsilon: float, rounding: Rounding) -> Array:
    with np.errstate(divide="ignore"):
        reciprocal = rounding.rounded(1 / rounding.rounded(norm + epsilon))
    factor = rounding.rounded(limit * reciprocal)
    return np.asarray(np.minimum(factor, 1))
