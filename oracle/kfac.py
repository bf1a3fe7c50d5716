"""Kronecker-factored curvature.

A layer maps rows a of width n to rows of width m, whose gradients are g. A [n, n] and G [m, m]
are second moments of a and of g. The curvature G ⊗ A acts on a gradient V [m, n] as G V A. A
bias is the last column of V, and a last element 1 of a.

With a `rounding` other than `EXACT`, arrays are lifted on the way in and on the way out.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_layers import KroneckerLayer
from gradoracle.cases.layers import Convolution
from gradoracle.oracle.expected import Unspecified
from gradoracle.oracle.layers import as_rows
from gradoracle.oracle.rounding import EXACT, Rounding

# A backward-stable decomposition is exact for a matrix that is a few roundoffs of the norm away.
# It is modelled as a sum of this many terms of that size.
_DECOMPOSITION_TERMS = 12


class Roles(NamedTuple):
    """The formats in which results are stored and sums accumulate."""

    store: str = "store"
    accumulate: str = "accumulate"

    @classmethod
    def of(cls, dtype: str) -> "Roles":
        """For a format that the case chooses."""
        return cls(dtype, "float64" if dtype == "float64" else "float32")


CELL = Roles()


class Eigen(NamedTuple):
    values: Array
    vectors: Array


def layer_rows(layer: KroneckerLayer) -> tuple[Array, Array]:
    """a [N, S, n] and g [N, S, m]. A grouped convolution's patches are averaged over groups."""
    inputs, upstream = as_rows(layer)
    if isinstance(layer, Convolution):
        inputs = np.mean(np.split(inputs, layer.groups, -1), axis=0)
    return inputs, upstream


def with_ones(rows: Array) -> Array:
    """The rows that a bias sees.

    >>> with_ones(np.array([[3.0]]))
    array([[3., 1.]])
    """
    return np.concatenate([rows, np.ones((*rows.shape[:-1], 1))], axis=-1)


def second_moment(
    rows: Array, divisor: float, rounding: Rounding = EXACT, roles: Roles = CELL
) -> Array:
    """Σ x xᵀ / divisor over the rows x.

    >>> second_moment(np.array([[1.0, 2.0], [3.0, 0.0]]), 2)
    array([[5., 1.],
           [1., 2.]])
    """
    divided = rounding.stored(rows / divisor, roles.store)
    total = rounding.matmul(rows.swapaxes(-1, -2), divided, roles.accumulate)
    # The second mark is for making it symmetric, or for dividing afterwards.
    return rounding.stored(rounding.stored(total, roles.store), roles.store)


def mean_of(terms: Sequence[Array], rounding: Rounding = EXACT, roles: Roles = CELL) -> Array:
    """The plain mean over microbatches or ranks, whatever their sizes."""
    if len(terms) == 1:
        return terms[0]
    share = rounding.rounded(rounding.add(terms, roles.store) / len(terms), roles.accumulate)
    return rounding.stored(share, roles.store)


def running_average(
    old: Array, new: Array, decay: float, rounding: Rounding = EXACT, roles: Roles = CELL
) -> Array:
    """α · old + (1 − α) · new.

    >>> running_average(np.eye(1), np.array([[9.0]]), 0.5)
    array([[5.]])
    """
    kept, added = (
        rounding.stored(rounding.rounded(term, roles.accumulate), roles.store)
        for term in (decay * old, (1 - decay) * new)
    )
    return rounding.stored(kept + added, roles.store)


def sandwich(
    left: Array, middle: Array, right: Array, rounding: Rounding = EXACT, roles: Roles = CELL
) -> Array:
    """left · middle · right, which is (left ⊗ rightᵀ) applied to `middle`."""

    def product(first: Array, second: Array) -> Array:
        return rounding.stored(rounding.matmul(first, second, roles.accumulate), roles.store)

    # Either product may come first, and their errors differ where terms cancel.
    other_order = left @ (product(middle, right) - middle @ right)
    return product(product(left, middle), right) + other_order


def decompose(factor: Array, rounding: Rounding = EXACT, roles: Roles = CELL) -> Eigen:
    """Eigenvalues, none below zero, and eigenvectors in columns."""
    values, vectors = np.linalg.eigh(nearby(factor, rounding))
    vectors = nearly_orthogonal(vectors, rounding)
    return Eigen(
        rounding.stored(np.maximum(values, 0), roles.store), rounding.stored(vectors, roles.store)
    )


def nearby(factor: Array, rounding: Rounding) -> Array:
    """A symmetric matrix that a stable decomposition may take `factor` for."""
    norm = np.linalg.norm(factor, axis=(-2, -1), keepdims=True) + np.zeros(factor.shape)
    moved = rounding.summed(factor, norm, _DECOMPOSITION_TERMS, "decompose")
    return np.asarray((moved + moved.swapaxes(-1, -2)) / 2)


def nearly_orthogonal(vectors: Array, rounding: Rounding) -> Array:
    """Computed eigenvectors: each element is off by a few roundoffs of 1."""
    return rounding.summed(vectors, np.ones(vectors.shape), _DECOMPOSITION_TERMS, "decompose")


def in_eigenbasis(
    gradient: Array,
    basis_a: Array,
    basis_g: Array,
    weights: Array,
    rounding: Rounding = EXACT,
    roles: Roles = CELL,
) -> Array:
    """Q_G ((Q_Gᵀ V Q_A) ∘ weights) Q_Aᵀ."""
    rotated = sandwich(basis_g.swapaxes(-1, -2), gradient, basis_a, rounding, roles)
    weighted = rounding.stored(rotated * weights, roles.store)
    return sandwich(basis_g, weighted, basis_a.swapaxes(-1, -2), rounding, roles)


def damped_reciprocal(
    eigenvalues: Array, damping: float, rounding: Rounding = EXACT, roles: Roles = CELL
) -> Array:
    """1 / (eigenvalue + λ)."""
    damped = rounding.stored(rounding.rounded(eigenvalues + damping, roles.store), roles.store)
    return rounding.stored(1 / damped, roles.store)


def solve_exactly_damped(
    gradient: Array,
    a: Eigen,
    g: Eigen,
    damping: float,
    rounding: Rounding = EXACT,
    roles: Roles = CELL,
) -> Array:
    """(G ⊗ A + λ I)⁻¹ applied to V.

    >>> a, g = decompose(np.array([[3.0]])), decompose(np.array([[2.0]]))
    >>> solve_exactly_damped(np.array([[16.0]]), a, g, damping=2)
    array([[2.]])
    """
    products = rounding.stored(g.values[..., :, None] * a.values[..., None, :], roles.store)
    weights = damped_reciprocal(products, damping, rounding, roles)
    return in_eigenbasis(gradient, a.vectors, g.vectors, weights, rounding, roles)


def damped_inverse(
    factor: Array, damping: float | Array, rounding: Rounding = EXACT, role: str = "store"
) -> Array:
    """(F + λ I)⁻¹, where the sum is formed in the format `role`.

    >>> damped_inverse(np.array([[3.0]]), 1.0)
    array([[0.25]])
    """
    identity = np.eye(factor.shape[-1])
    shift = np.asarray(damping)[..., None, None] * identity + np.zeros(factor.shape)
    diagonal = rounding.stored(factor * identity + rounding.rounded(shift, role), role)
    values, vectors = np.linalg.eigh(nearby(factor * (1 - identity) + diagonal, rounding))
    # Columns are solved for one by one, so their errors are not those of one nearby matrix.
    return rounding.matmul(vectors / values[..., None, :], vectors.swapaxes(-1, -2), "decompose")


def from_one_triangle(inverse: Array, factor: Array, rounding: Rounding) -> Array:
    """A computed inverse whose upper triangle stands for both, as when only that is sent.

    Each column solves a nearby system of its own, so the triangles differ by the residuals.
    """
    size = np.abs(factor) @ np.abs(inverse)
    error = inverse @ (rounding.rounded(size, "decompose") - size)
    return np.asarray(inverse + np.triu(error) + np.triu(error, 1).swapaxes(-1, -2))


def pi_damping(a: Array, g: Array, damping: float) -> tuple[Array, Array]:
    """π √λ for A and √λ / π for G, where π² is the ratio of their mean eigenvalues.

    >>> [float(share) for share in pi_damping(4 * np.eye(3), np.eye(2), damping=9)]
    [6.0, 1.5]
    """
    mean_a, mean_g = (np.diagonal(factor, 0, -2, -1).mean(-1) for factor in (a, g))
    pi = np.sqrt(mean_a / mean_g)
    return np.asarray(damping**0.5 * pi), np.asarray(damping**0.5 / pi)


def corrected_eigenvalues(
    inputs: Array, upstream: Array, basis_a: Array, basis_g: Array, rounding: Rounding = EXACT
) -> Array:
    """Σₙ (Q_Gᵀ ∇ₙ Q_A)², squared by element, where ∇ₙ = Σₛ g aᵀ is one example's gradient.

    `inputs` is [N, S, n] and `upstream` is [N, S, m].

    >>> one = np.eye(1)
    >>> corrected_eigenvalues(np.full((2, 1, 1), 3.0), np.ones((2, 1, 1)), one, one)
    array([[18.]])
    """
    basis_a, basis_g = basis_a[..., None, :, :], basis_g[..., None, :, :]
    _, positions, width = inputs.shape[-3:]
    terms = positions + width + upstream.shape[-1]
    a, g = inputs @ basis_a, upstream @ basis_g
    size_a, size_g = np.abs(inputs) @ np.abs(basis_a), np.abs(upstream) @ np.abs(basis_g)
    # The three sums may be taken in any order.
    rotated = rounding.summed(g.swapaxes(-1, -2) @ a, size_g.swapaxes(-1, -2) @ size_a, terms + 3)
    # The square may also be expanded into S² terms, which cancel only afterwards.
    magnitude = np.abs(g).swapaxes(-1, -2) @ np.abs(a)
    squares = rounding.summed(rotated**2, magnitude**2, positions**2 + 3)
    return rounding.stored(rounding.sum(squares, -3))


def kl_scale(
    gradients: Sequence[Array],
    preconditioned: Sequence[Array],
    lr: float,
    limit: float,
    rounding: Rounding = EXACT,
) -> Array:
    """ν = min(1, √(limit / |lr² Σ ⟨P, ∇⟩|)), one factor for all layers.

    >>> float(kl_scale([np.array([[8.0]])], [np.array([[2.0]])], lr=0.5, limit=1.0))
    0.5
    """
    pairs = zip(gradients, preconditioned, strict=True)
    products = np.concatenate([rounding.flat(plain * new) for plain, new in pairs], axis=-1)
    terms = rounding.stored(rounding.rounded(rounding.stored(products) * lr**2, "accumulate"))
    total = np.abs(rounding.stored(rounding.sum(terms, -1)))
    with np.errstate(divide="ignore"):
        return np.asarray(np.minimum(np.sqrt(limit / total), 1))


def witnessed(facts: Facts, name: str, own: Array, rounding: Rounding) -> Array | None:
    """Rank 0's value of an output that is judged in its own right, if later stages can use it.

    Going on from it keeps one stage's rounding, or its fault, out of the next one's verdict.
    """
    seen = facts.witnesses[0].get(name) if facts.witnesses else None
    if seen is None or seen.shape != rounding.exact(own).shape or not np.isfinite(seen).all():
        return None
    return seen


def stage(facts: Facts, name: str, own: Array, rounding: Rounding) -> Array:
    """What the next stage starts from: the witness, lifted, or else the oracle's own value."""
    seen = witnessed(facts, name, own, rounding)
    return own if seen is None else rounding.lift(seen)


def unless_singular(solved: Array | Unspecified) -> Array | Unspecified:
    """A wrong factor can leave nothing to solve with. It is reported in its own right."""
    finite = isinstance(solved, np.ndarray) and np.isfinite(solved).all()
    return solved if finite else Unspecified()


def factor_stage(facts: Facts, name: str, own: Array, rounding: Rounding) -> Array:
    """`stage` for a factor. Where its triangles differ, a library may have read either."""
    factor = stage(facts, name, own, rounding)
    if factor is own or not rounding.run_axes:
        return factor
    factor[1::2] = np.tril(factor[0]) + np.tril(factor[0], -1).T
    factor[2::2] = np.triu(factor[0]) + np.triu(factor[0], 1).T
    return factor
