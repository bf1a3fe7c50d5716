"""Dividing a gradient by the root of an optimizer's second moments.

G is a gradient [..., out, in], V its full moments [out, in], and r [out] and c [in] the means of
V's rows and columns. With a `rounding` other than `EXACT`, arrays are lifted on the way in and on
the way out, and `role` is the format of the moments. The update rules of whole optimizers are in
`normalization_steps`, and normalize-then-project is in `projection_sketches`.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.normalization import ConversionCase, NormalizeCase
from gradoracle.cases.normalization_moments import FullMoments, Moments
from gradoracle.oracle.expected import Expected, Outputs, Within
from gradoracle.oracle.rounding import EXACT, Rounding


@dataclass(frozen=True, kw_only=True)
class Epsilons:
    """The conventions that keep a normalizer from dividing by zero."""

    adam: float = 1e-8
    adam_inside_root: bool = False
    adafactor: float = 1e-30
    adafactor_bias: float = 1e-30

    @classmethod
    def declared(cls, facts: Facts, given: float | None = None) -> Self:
        """A backend's conventions. A `given` value takes the place of each of its own."""

        def value(name: str) -> float:
            return facts.number(name) if given is None else given

        return cls(
            adam=value("adam_epsilon"),
            adam_inside_root=facts.conventions["adam_epsilon_place"] == "inside-root",
            adafactor=value("adafactor_epsilon"),
            adafactor_bias=value("adafactor_bias_epsilon"),
        )


def normalize_adam(
    gradient: Array,
    moments: Array,
    epsilon: float = 1e-8,
    inside_root: bool = False,
    rounding: Rounding = EXACT,
    role: str = "store",
) -> Array:
    """G / (√V + ε), or G / √(V + ε).

    >>> normalize_adam(np.array([6.0, 1.0]), np.array([4.0, 0.0]), epsilon=1.0)
    array([2., 1.])
    """
    if inside_root:
        divisor = np.sqrt(rounding.rounded(moments + epsilon, role))
    else:
        divisor = rounding.rounded(np.sqrt(moments), role) + epsilon
    divisor = rounding.rounded(rounding.rounded(divisor, role))
    return rounding.stored(gradient / spread_over(divisor, gradient, rounding))


def normalize_adafactor(
    gradient: Array,
    row: Array,
    col: Array,
    epsilon: float = 1e-30,
    rounding: Rounding = EXACT,
    role: str = "store",
) -> Array:
    """Gᵢⱼ / √(rᵢ cⱼ / mean r), with ε added to r and to c.

    >>> normalize_adafactor(np.ones((2, 1)), np.array([4.0, 4.0]), np.array([16.0]))
    array([[0.25],
           [0.25]])
    """
    by_row, by_col = adafactor_factors(row, col, epsilon, rounding, role)
    half = rounding.stored(gradient * spread_over(by_row[..., None], gradient, rounding))
    return rounding.stored(half * spread_over(by_col, gradient, rounding))


def adafactor_factors(
    row: Array, col: Array, epsilon: float, rounding: Rounding = EXACT, role: str = "store"
) -> tuple[Array, Array]:
    """√(mean r / rᵢ) and 1 / √cⱼ, whose outer product multiplies the gradient."""
    row, col = rounding.rounded(row + epsilon, role), rounding.rounded(col + epsilon, role)
    root_mean = rounding.rounded(np.sqrt(_mean(row, -1, rounding, role)), role)
    by_row = root_mean[..., None] * rounding.rounded(1 / np.sqrt(row), role)
    by_col = 1 / np.sqrt(col)
    return (
        rounding.rounded(rounding.rounded(by_row, role)),
        rounding.rounded(rounding.rounded(by_col, role)),
    )


def factor_moments(moments: Array, rounding: Rounding = EXACT) -> tuple[Array, Array]:
    """r and c. Their expansion is the rank-one matrix nearest to V in I-divergence.

    >>> factor_moments(np.array([[1.0, 3.0], [3.0, 9.0]]))
    (array([2., 6.]), array([2., 6.]))
    """
    row, col = (_mean(moments, axis, rounding, "store") for axis in (-1, -2))
    return rounding.stored(row), rounding.stored(col)


def expand_moments(row: Array, col: Array, rounding: Rounding = EXACT) -> Array:
    """Vᵢⱼ = rᵢ cⱼ / mean r, and zero if every rᵢ is.

    >>> expand_moments(np.array([2.0, 6.0]), np.array([2.0, 6.0]))
    array([[1., 3.],
           [3., 9.]])
    """
    mean = _mean(row, -1, rounding, "store")[..., None]
    share = rounding.rounded(row / np.where(mean > 0, mean, 1))
    return rounding.stored(share[..., :, None] * col[..., None, :])


def normalize_weight(
    gradient: Array, moments: Moments, epsilons: Epsilons, rounding: Rounding = EXACT
) -> Array:
    """With either kind of moments, which are not lifted."""
    if isinstance(moments, FullMoments):
        full, inside = rounding.lift(moments.weight), epsilons.adam_inside_root
        return normalize_adam(gradient, full, epsilons.adam, inside, rounding, moments.dtype)
    row, col = rounding.lift(moments.row), rounding.lift(moments.col)
    return normalize_adafactor(gradient, row, col, epsilons.adafactor, rounding, moments.dtype)


def normalize_bias(
    gradient: Array, moments: Moments, epsilons: Epsilons, rounding: Rounding = EXACT
) -> Array:
    """A vector's moments are never factored. Adafactor has its ε inside the root."""
    if moments.bias is None:
        raise ValueError("a bias gradient needs moments of its own")
    if isinstance(moments, FullMoments):
        epsilon, inside = epsilons.adam, epsilons.adam_inside_root
    else:
        epsilon, inside = epsilons.adafactor_bias, True
    full = rounding.lift(moments.bias)
    return normalize_adam(gradient, full, epsilon, inside, rounding, moments.dtype)


def spread_over(factor: Array, values: Array, rounding: Rounding) -> Array:
    """`factor`, with axes of size 1 for the leading axes that only `values` has."""
    first = rounding.run_axes
    return np.expand_dims(factor, tuple(range(first, first + values.ndim - factor.ndim)))


def expect_normalized(case: NormalizeCase, rounding: Rounding, facts: Facts) -> Outputs:
    epsilons = Epsilons.declared(facts, case.epsilon)
    first = {
        "weight": normalize_weight(rounding.lift(case.weight), case.moments, epsilons, rounding)
    }
    if case.bias is not None:
        first["bias"] = normalize_bias(rounding.lift(case.bias), case.moments, epsilons, rounding)
    return first | {f"again/{name}": values for name, values in first.items()}


def expect_conversion(case: ConversionCase, rounding: Rounding, facts: Facts) -> Outputs:
    moments = case.moments
    outputs: dict[str, Expected] = {}
    if isinstance(moments, FullMoments):
        outputs["row"], outputs["col"] = factor_moments(rounding.lift(moments.weight), rounding)
    else:
        row, col = rounding.lift(moments.row), rounding.lift(moments.col)
        outputs["full"] = expand_moments(row, col, rounding)
    if moments.bias is not None:
        outputs["bias"] = Within(moments.bias)
    return outputs


def _mean(values: Array, axis: int, rounding: Rounding, role: str) -> Array:
    return rounding.rounded(rounding.sum(values, axis) / values.shape[axis], role)
