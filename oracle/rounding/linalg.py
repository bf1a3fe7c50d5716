"""The rounding of eigendecompositions and inverses of symmetric matrices.

A backward-stable routine is exact for a matrix that lies a few roundoffs of the norm away
(Golub and Van Loan 2013, Matrix Computations, chapter 8).
"""

from typing import Any

import numpy as np

from gradoracle.cases import Array
from gradoracle.oracle.rounding.array import Rounded
from gradoracle.oracle.rounding.marks import (
    by_element,
    by_run,
    cast,
    chained,
    exact,
    product,
    stored,
    unrounded,
)
from gradoracle.oracle.rounding.noise import RUNS, SPREADS_PER_ELEMENT

BACKWARD_ERROR = 11
"""How many roundoffs "a few" are. LAPACK states only that it grows modestly with the size."""


def eigh(matrix: Array, role: str) -> tuple[Array, Array]:
    """Eigenvalues, and eigenvectors in columns, stored in a role's format."""
    values, vectors = _eigh_nearby(matrix)
    return _result(values, role), _result(_nearly_orthogonal(vectors), role)


def inverse(matrix: Array, role: str) -> Array:
    values, vectors = _eigh_nearby(matrix)
    # Columns are solved for one by one, so their errors are not those of one nearby matrix.
    with unrounded():
        solved = product(vectors / values[..., None, :], vectors.swapaxes(-1, -2), "decompose")
    return _result(solved, role)


def one_triangle(inverted: Any, matrix: Array) -> Array:
    """A computed inverse whose upper triangle stands for both, as when only that is sent.

    Each column solves a nearby system of its own, so the triangles differ by the residuals.
    """
    if isinstance(inverted, Rounded):
        size = np.abs(exact(matrix)) @ np.abs(exact(inverted))
        residual: Any = stored(inverted.simulation.lift(size, "decompose"))
        error = exact(inverted) @ (by_run(residual) - size)
        error = np.triu(error) + np.triu(error, 1).swapaxes(-1, -2)
        inverted = inverted.with_runs(inverted.runs + by_element(error))
    return inverted  # type: ignore[no-any-return]


def either_triangle(matrix: Any) -> Array:
    """A nearly symmetric input, of which a routine may read only one triangle."""
    if isinstance(matrix, Rounded):
        given = exact(matrix)
        runs = np.repeat(given[..., None], RUNS, -1)
        runs[..., 1::2] = (np.tril(given) + np.tril(given, -1).T)[..., None]
        runs[..., 2::2] = (np.triu(given) + np.triu(given, 1).T)[..., None]
        matrix = matrix.with_runs(runs)
    return matrix  # type: ignore[no-any-return]


def flaw_of_eigenvectors(basis: Any, matrix: Array) -> str | None:
    """Why no stable routine can have given `basis` for `matrix`, if so."""
    if not isinstance(basis, Rounded):
        return None
    identity = np.eye(len(basis))
    moved = by_run(_nearly_orthogonal(basis))
    back = moved.swapaxes(-1, -2)
    residuals = {
        "are not orthonormal": back @ moved - identity,
        "do not diagonalize it": back @ by_run(_nearby(matrix)) @ moved * (1 - identity),
    }
    for flaw, residual in residuals.items():
        variances = np.square(residual[1:] - residual[0]).mean(0)
        # With one large eigenvalue, a few elements carry all of the error.
        spread = np.sqrt(np.maximum(variances, variances.mean()))
        if (np.abs(residual[0]) > SPREADS_PER_ELEMENT * spread).any():
            return flaw
    return None


def rayleigh_quotients(basis: Array, matrix: Array) -> Array:
    """The eigenvalue that belongs to each of a routine's own eigenvectors."""
    return np.diagonal(basis.T @ _nearby(matrix) @ basis)


def _result(values: Array, role: str) -> Array:
    with unrounded():
        values = cast(values, role)
    return stored(values)


def _eigh_nearby(matrix: Any) -> tuple[Array, Array]:
    if not isinstance(matrix, Rounded):
        return np.linalg.eigh(_nearby(matrix))
    values, vectors = np.linalg.eigh(by_run(_nearby(matrix)))
    return matrix.with_runs(values.swapaxes(-1, -2)), matrix.with_runs(by_element(vectors))


def _nearby(matrix: Any) -> Array:
    norm = np.linalg.norm(exact(matrix), axis=(-2, -1), keepdims=True)
    moved = chained(matrix, norm, BACKWARD_ERROR + 1, "decompose")
    with unrounded():
        return (moved + moved.swapaxes(-1, -2)) / 2


def _nearly_orthogonal(vectors: Any) -> Array:
    return chained(vectors, 1.0, BACKWARD_ERROR + 1, "decompose")
