"""How far rounding can turn the leading singular vectors of a matrix.

A stable SVD is exact for a matrix within δ, a few roundoffs of the norm. That turns a singular
vector towards another by at most δ over the gap between their singular values (Wedin 1972,
Perturbation Bounds in Connection with Singular Value Decomposition). Where values repeat, any
choice among their vectors is right.
"""

import math
from typing import Any

import numpy as np

from gradoracle.cases import Array
from gradoracle.oracle.rounding.array import Rounded
from gradoracle.oracle.rounding.linalg import BACKWARD_ERROR
from gradoracle.oracle.rounding.marks import by_element, by_run, chained, exact, format_of
from gradoracle.oracle.rounding.noise import SPREADS_PER_ELEMENT, SPREADS_PER_NORM
from gradoracle.oracle.rounding.orders import terms_rounded

# As for any sum, one element may be this many times the worst-case bound out.
_ROUNDOFFS = (BACKWARD_ERROR + 1) * SPREADS_PER_ELEMENT / SPREADS_PER_NORM
# Closer values, relative to the largest, are beyond the magnified moves of float64.
_TIE = 2.0**-30


def flaw_of_leading_vectors(basis: Any, matrix: Array) -> str | None:
    """Why `basis` [m, r] cannot hold the r leading left singular vectors of `matrix`, if so."""
    if not isinstance(basis, Rounded):
        return None
    given, rank = exact(basis), basis.shape[1]
    computed = _ROUNDOFFS * format_of(basis, "decompose").roundoff
    # The length by which storing and computing may move one vector.
    moved = format_of(basis, "own").roundoff + computed
    if (skew := np.abs(given.T @ given - np.eye(rank)).max()) > 2 * moved + moved**2:
        return f"is not orthonormal: its Gram matrix is {skew:.3g} from the identity"
    vectors, values, _ = np.linalg.svd(exact(matrix))
    values = np.pad(values, (0, len(vectors) + 1 - len(values)))
    nearby = computed * np.hypot.reduce(values)
    leading = np.arange(len(vectors)) < rank
    gaps = np.where(leading, values[:-1] - values[rank], values[rank - 1] - values[:-1]) - nearby
    # A leading vector must lie inside the span, and any other outside it.
    inside = given @ np.linalg.pinv(given) @ vectors
    angles = np.linalg.norm(np.where(leading, vectors - inside, inside), axis=0)
    turns = np.divide(nearby, gaps, out=np.full(len(gaps), np.inf), where=gaps > 0)
    allowances = turns + moved * math.sqrt(rank)
    if angles[worst := np.argmax(angles / allowances)] > allowances[worst]:
        return (
            f"does not span the {rank} leading singular vectors: the sine of its angle to vector "
            f"{worst} is {angles[worst]:.3g} out, where {allowances[worst]:.3g} is allowed"
        )
    return None


def truncated(matrices: Any, rank: int) -> Array:
    """The nearest matrices of that rank, as products of two stored factors."""
    norms = np.linalg.norm(exact(matrices), axis=(-2, -1), keepdims=True)
    nearby = by_run(chained(matrices, norms, BACKWARD_ERROR + 1, "decompose"))
    left, values, right = np.linalg.svd(nearby, full_matrices=False)
    left, right = left[..., :rank] * values[..., None, :rank], right[..., :rank, :]
    products, sizes = by_element(left @ right), by_element(np.abs(left) @ np.abs(right))[..., 0]
    if not isinstance(matrices, Rounded):
        return products[..., 0]
    result = chained(matrices.with_runs(products), norms, BACKWARD_ERROR + 1, "decompose")
    return terms_rounded(result, sizes, "the left factor", "the right factor", "a partial product")


def is_cut_within_a_tie(matrices: Array, rank: int) -> bool:
    """Whether the last singular value kept equals the first one dropped, and is not zero."""
    values = np.linalg.svd(exact(matrices), compute_uv=False)
    kept, dropped, least = values[..., rank - 1], values[..., rank], _TIE * values[..., 0]
    return bool(((kept - dropped < least) & (dropped > least)).any())
