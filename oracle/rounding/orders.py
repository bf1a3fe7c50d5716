"""Other correct ways to evaluate a formula. None changes a value; each adds to its error.

Those that only some libraries use apply where the variant declares them, in `Variant.orders`.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from gradoracle.cases import Array
from gradoracle.oracle.rounding.array import Rounded
from gradoracle.oracle.rounding.marks import (
    chained,
    exact,
    in_tf32,
    runs_of,
    size_of,
    stored,
    unrounded,
    wide,
)
from gradoracle.oracle.rounding.noise import LONGEST_CHAIN, SPREADS_PER_NORM, spread


def either(first: Any, second: Any) -> Array:
    """Two groupings of one formula. Each element has the error of the one that rounds more."""
    if not isinstance(first, Rounded):
        return np.asarray(first)
    worse = np.where(spread(second) > spread(first), plus_error_of(exact(first), second), first)
    # The second may have worked in a wider format, which what follows does not.
    return first.with_runs(runs_of(worse))  # type: ignore[no-any-return]


def plus_error_of(values: Any, other: Any) -> Array:
    """`values`, and on top of their own error that of `other`."""
    if isinstance(other, Rounded):
        with unrounded():
            values = values + (other - exact(other))
    return values  # type: ignore[no-any-return]


def terms_rounded(values: Array, size: Array, *steps: str) -> Array:
    """A sum whose terms, of sizes that add up to `size`, were rounded at each named step."""
    return chained(values, size, len(steps) + 1, "own")


def in_one_chain(values: Array, size: Array, terms: int) -> Array:
    """A sum of any length that is not split into blocks, as in a matrix product's inner loop."""
    additions = min(terms - 1, LONGEST_CHAIN)
    return chained(values, size * (terms - 1) / max(additions, 1), additions + 1)


def in_a_narrow_tree(values: Array, size: Array, terms: int) -> Array:
    """A sum that 256 threads store in the dtype, and then add up pairwise in it, in 8 rounds."""
    return chained(values, size, 1 + min(terms, 1 + 8), "own")


def in_parts(left: Array, right: Array, ranks: int, bias: Array | None = None) -> Array:
    """A matrix product of whose terms each rank stores the sum of some, before the ranks add up.

    Each part may carry its share of a bias, which the caller adds.
    """
    if ranks == 1:
        return left @ right
    size = size_of(left) @ size_of(right) + (0 if bias is None else size_of(bias))
    whole = left @ right
    with unrounded():
        part = whole if bias is None else whole + bias / ranks
    return chained(whole, size, ranks + 1, "partial", of=part)


def in_any_order(*matrices: Array) -> Array:
    """The product of several matrices, in one kernel that may take its sums in any order."""
    first: Any = matrices[0]
    if not isinstance(first, Rounded):
        return np.asarray(reduce(np.matmul, matrices))
    runs = reduce(lambda a, b: np.einsum("...ijr,...jkr->...ikr", a, b), [m.runs for m in matrices])  # type: ignore[attr-defined]
    size = reduce(np.matmul, [size_of(matrix) for matrix in matrices])
    terms = sum(matrix.shape[-1] + 1 for matrix in matrices[:-1])
    cut = in_tf32(first.with_runs(runs), size * (len(matrices) - 1), "tf32-products")
    return chained(cut, size, terms)


def square_of_sum(values: Any) -> Array:
    """The square of a sum that may cancel, and so be all error.

    An allowance is a multiple of the spread, but an error of n spreads squares to n² of them.
    """
    if not isinstance(values, Rounded):
        return np.asarray(values**2)
    with unrounded():
        excess = (SPREADS_PER_NORM - 1) * (values - exact(values)) ** 2
    return plus_error_of(values**2, excess)


def mean_by_axes(patches: Array) -> Array:
    """The mean over positions of [N, positions, width], perhaps along one image axis at a time."""
    with unrounded():
        mean = patches.mean(-2)
    steps = ("a row's weight", "a row's mean", "a column's weight", "the mean")
    return terms_rounded(mean, size_of(patches).mean(-2), *steps)


def one_less_power(base: float, count: int, like: Array) -> Array:
    """1 − baseᶜᵒᵘⁿᵗ. The power may be a running product, whose error the subtraction magnifies."""
    power = wide(np.zeros_like(like)) + base**count
    with unrounded():
        return np.subtract(1 - base**count, math.sqrt(count) * (power - base**count))


def norm_by_gram(layers: list[tuple[Array, Array, bool]], norms: Array) -> Array:
    """‖Σₛ gₛaₛᵀ‖² as Σₛₜ ⟨aₛ, aₜ⟩⟨gₛ, gₜ⟩, whose terms may cancel. A layer is (a, g, bias).

    Li et al. 2022, Large Language Models Can Be Strong Differentially Private Learners.
    """
    with unrounded():
        squares = norms * norms
        for inputs, upstream, bias in layers:
            a, g = np.abs(inputs), np.abs(upstream)
            size = ((a @ a.swapaxes(1, 2) + bias) * (g @ g.swapaxes(1, 2))).sum((1, 2))
            squares = terms_rounded(squares, size, "⟨aₛ, aₜ⟩", "⟨gₛ, gₜ⟩", "their product")
            squares = chained(squares, size, inputs.shape[1] ** 2)
        return plus_error_of(exact(norms), np.sqrt(np.abs(squares)))


def squares_expanded(squares: Array, a: Array, g: Array) -> Array:
    """Σₙ (Σₛ gₛaₛᵀ)², with each square expanded into S² terms that cancel only afterwards."""
    size = (np.abs(g).swapaxes(-1, -2) @ np.abs(a)) ** 2
    products = ("g's", "a's", "their product")
    return chained(squares, size.sum(-3), a.shape[-2] ** 2 + len(products))


def sides_apart(gradient: Array, sizes: Array, weight: Array) -> Array:
    """(p − y) W as pW − yW, where each side is summed and stored before the two meet."""
    size = exact(sizes) @ np.abs(weight)
    return chained(terms_rounded(gradient, size, "a side"), size, 2)


def as_flash_attention(scores: Array, weights: Array, upstream: Array, products: Array) -> Array:
    """A softmax's gradient p (g − Σ p g), as in Dao et al. 2022, FlashAttention.

    p is taken anew as exp(z − log Σ exp z), and the sum is that of `products`: the attention's
    output times its gradient.
    """
    log_total = np.logaddexp.reduce(exact(scores), -1, keepdims=True)
    steps = ("the logarithm", "adding the maximum")
    again = chained(weights, exact(weights) * np.abs(log_total), len(steps) + 1)
    return again * (upstream - products.sum(-1, keepdims=True))  # type: ignore[no-any-return]


def smoothing_added_back(targets: Array, moved: Array) -> Array:
    """p − (1 − α) as (p − 1) + α in a wide format, which rounds at the size of what α moves."""
    steps = ("p − 1", "the z-loss", "every class's share", "α")
    return chained(targets, moved, len(steps) + 1)


def upstream_last(gradient: Array, upstream: Array) -> Array:
    """Stored, and so liable to underflow, before the upstream gradient multiplied it."""
    return stored_divided(gradient, np.maximum(np.abs(exact(upstream)), 1))


def stored_divided(
    values: Array, divisor: Array | int, role: str = "own", *, only_underflow: bool = False
) -> Array:
    """Stored while they are smaller by a divisor, which is multiplied back."""
    with unrounded():
        early = values / divisor
    early = stored(early, role, only_underflow=only_underflow)
    with unrounded():
        return early * divisor
