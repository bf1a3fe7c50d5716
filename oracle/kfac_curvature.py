"""KFAC and EKFAC of a data set: factors, products and solves."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_curvature import Branch, CurvatureCase
from gradoracle.cases.layers import Convolution
from gradoracle.oracle import kfac
from gradoracle.oracle.expected import BadWitness, Expected, Outputs, Unspecified
from gradoracle.oracle.kfac_losses import batch_weight, loss_signals
from gradoracle.oracle.layers import as_rows
from gradoracle.oracle.rounding import SPREADS_PER_ELEMENT, Rounding

CALLS = ("first", "again")


@dataclass(frozen=True)
class _Block:
    """One Kronecker product on the diagonal. A bias on its own has A = [1]."""

    columns: slice
    a: Array
    g: Array
    is_bias: bool
    eigenvalues: Array | None = None
    """If given, `a` and `g` are eigenvectors."""


def expect_curvature(case: CurvatureCase, rounding: Rounding, facts: Facts) -> Outputs:
    estimates = estimates_of(case, rounding, facts)
    outputs: dict[str, Expected] = dict(estimates)
    blocks = {i: list(_blocks(case, i, estimates, rounding, facts)) for i in case.covered}
    for i, branch in case.covered.items():
        vectors = rounding.lift(branch.vectors)
        products = [_product(block, vectors[..., block.columns], rounding) for block in blocks[i]]
        results: dict[str, Expected] = {"product": np.concatenate(products, axis=-1)}
        if case.damping_rule:
            results["solve"] = kfac.unless_singular(_solve(case, blocks[i], vectors, rounding))
        outputs |= {f"{name}/{call}/l{i}": results[name] for call in CALLS for name in results}
    return outputs | _summaries(case, [b for own in blocks.values() for b in own], rounding)


def estimates_of(case: CurvatureCase, rounding: Rounding, facts: Facts) -> dict[str, Array]:
    """All that depends on the data: the factors, and for EKFAC the corrected eigenvalues."""
    signals = loss_signals(case, rounding, facts)
    estimates = {}
    for i, branch in case.covered.items():
        upstreams = [_propagate(branch, signal, rounding) for signal in signals]
        if branch.has_weight:
            estimates[f"A/l{i}"] = _input_factor(case, branch, rounding)
        estimates[f"G/l{i}"] = _gradient_factor(case, branch, upstreams, rounding)
        if case.corrected:
            estimates[f"eigenvalues/l{i}"] = _eigenvalues(case, i, upstreams, rounding, facts)
    return estimates


def _propagate(branch: Branch, signal: Array, rounding: Rounding) -> Array:
    """g [N, S, out] at the layer's output."""
    upstream = as_rows(branch.layer)[1]
    readout = rounding.lift(branch.readout[None])
    by_term = rounding.stored(rounding.matmul(signal, readout))
    terms = np.arange(upstream.shape[1]) % signal.shape[-2]
    return rounding.stored(by_term[..., terms, :] * upstream)


def _is_joint(case: CurvatureCase, branch: Branch) -> bool:
    return case.joint_bias and branch.has_weight and branch.has_bias


def _groups(branch: Branch) -> int:
    return branch.layer.groups if isinstance(branch.layer, Convolution) else 1


def _averaged_inputs(branch: Branch, rounding: Rounding) -> Array:
    inputs = rounding.lift(as_rows(branch.layer)[0])
    return kfac.mean_of(np.split(inputs, _groups(branch), -1), rounding)


def _input_factor(case: CurvatureCase, branch: Branch, rounding: Rounding) -> Array:
    inputs = _averaged_inputs(branch, rounding)
    positions = inputs.shape[-2]
    if case.sharing == "reduce" and positions > 1:
        # A convolution's patches may be averaged one axis at a time, with rounded weights.
        size = np.abs(inputs).mean(-2)
        inputs = rounding.summed(rounding.sum(inputs, -2) / positions, size, 5, "store")
        inputs = inputs[..., None, :]
    inputs = kfac.with_ones(inputs) if _is_joint(case, branch) else inputs
    rows = len(case.logits) * inputs.shape[-2]
    parts = [kfac.second_moment(_rows(inputs, b, rounding), rows, rounding) for b in case.batches]
    return rounding.add(parts, "store")


def _gradient_factor(
    case: CurvatureCase, branch: Branch, upstreams: list[Array], rounding: Rounding
) -> Array:
    if case.fisher == "identity":
        return rounding.lift(np.eye(branch.readout.shape[1]))
    if case.sharing == "reduce":
        upstreams = [rounding.stored(rounding.sum(g, -2))[..., None, :] for g in upstreams]
    parts = [
        kfac.second_moment(_rows(g, batch, rounding), 1, rounding) * batch_weight(case, batch)
        for batch in case.batches
        for g in upstreams
    ]
    return rounding.stored(rounding.add(parts, "store"))


def _rows(values: Array, batch: slice, rounding: Rounding) -> Array:
    return rounding.reshape(values[..., batch, :, :], -1, values.shape[-1])


def _layout(case: CurvatureCase, branch: Branch) -> list[tuple[slice, bool]]:
    """The columns of each block, and whether it is a bias on its own."""
    if _is_joint(case, branch) or not branch.has_bias:
        return [(slice(None), False)]
    return [(slice(-1), False)] * branch.has_weight + [(slice(-1, None), True)]


def _eigenvalues(
    case: CurvatureCase, i: int, upstreams: list[Array], rounding: Rounding, facts: Facts
) -> Array:
    branch = case.branches[i]
    basis_g = _basis(case, "G", i, rounding, facts)
    groups = _groups(branch) if facts.conventions["grouped_correction"] == "own-group" else 1
    columns = []
    for _, is_bias in _layout(case, branch):
        if is_bias:
            inputs, basis_a = np.ones((*upstreams[0].shape[:-1], 1)), rounding.lift(np.eye(1))
            signals = upstreams
        else:
            basis_a = _basis(case, "A", i, rounding, facts)
            inputs, signals = _ungrouped(branch, upstreams, groups, rounding)
            inputs = kfac.with_ones(inputs) if _is_joint(case, branch) else inputs
        parts = [
            batch_weight(case, batch)
            * kfac.corrected_eigenvalues(
                inputs[..., batch, :, :], g[..., batch, :, :], basis_a, basis_g, rounding
            )
            for batch in case.batches
            for g in signals
        ]
        columns.append(rounding.stored(rounding.add(parts, "store")))
    return np.concatenate(columns, axis=-1)


def _ungrouped(
    branch: Branch, upstreams: list[Array], groups: int, rounding: Rounding
) -> tuple[Array, list[Array]]:
    """Each group as further positions, at which only its own outputs have a gradient."""
    if groups == 1:
        return _averaged_inputs(branch, rounding), upstreams
    inputs = np.concatenate(np.split(as_rows(branch.layer)[0], groups, -1), axis=-2)
    masks = np.repeat(np.eye(groups), branch.readout.shape[1] // groups, axis=1)
    masked = [np.concatenate([g * mask for mask in masks], axis=-2) for g in upstreams]
    return rounding.lift(inputs), masked


def _basis(case: CurvatureCase, side: str, i: int, rounding: Rounding, facts: Facts) -> Array:
    """The library's eigenvectors. Where eigenvalues repeat, it was free to choose them."""
    branch = case.branches[i]
    size = branch.vectors.shape[1 if side == "G" else 2]
    size -= side == "A" and branch.has_bias and not case.joint_bias
    basis = facts.witnesses[0].get(f"basis/{side}/l{i}") if facts.witnesses else None
    if basis is None or basis.shape != (size, size) or not np.isfinite(basis).all():
        raise BadWitness("basis", f"{side} of layer {i} needs {size} finite eigenvectors")
    return rounding.lift(basis)


def _require_eigenvectors(basis: Array, factor: Array, name: str, rounding: Rounding) -> None:
    if not rounding.run_axes:
        return
    identity = np.eye(basis.shape[-1])
    moved = kfac.nearly_orthogonal(basis, rounding)
    back = moved.swapaxes(-1, -2)
    residuals = {
        "are not orthonormal": back @ moved - identity,
        "do not diagonalize it": back @ kfac.nearby(factor, rounding) @ moved * (1 - identity),
    }
    for problem, residual in residuals.items():
        spread = np.sqrt(np.mean(np.square(residual[1:] - residual[0])))
        if np.abs(residual[0]).max() > SPREADS_PER_ELEMENT * spread:
            raise BadWitness("basis", f"the eigenvectors of {name} {problem}")


def _blocks(
    case: CurvatureCase, i: int, estimates: dict[str, Array], rounding: Rounding, facts: Facts
) -> Iterator[_Block]:
    def operand(side: str) -> Array:
        name = f"{side}/l{i}"
        factor = kfac.factor_stage(facts, name, estimates[name], rounding)
        if not case.corrected:
            return factor
        basis = _basis(case, side, i, rounding, facts)
        _require_eigenvectors(basis, factor, name, rounding)
        return basis

    g, name = operand("G"), f"eigenvalues/l{i}"
    eigenvalues = kfac.stage(facts, name, estimates[name], rounding) if case.corrected else None
    for columns, is_bias in _layout(case, case.branches[i]):
        a = rounding.lift(np.eye(1)) if is_bias else operand("A")
        own = None if eigenvalues is None else eigenvalues[..., columns]
        yield _Block(columns, a, g, is_bias, own)


def _each(matrix: Array) -> Array:
    """Add the axis that counts the vectors."""
    return matrix[..., None, :, :]


def _product(block: _Block, vectors: Array, rounding: Rounding) -> Array:
    a, g = _each(block.a), _each(block.g)
    if block.eigenvalues is None:
        return kfac.sandwich(g, vectors, a, rounding)
    return kfac.in_eigenbasis(vectors, a, g, _each(block.eigenvalues), rounding)


def _solve(
    case: CurvatureCase, blocks: list[_Block], vectors: Array, rounding: Rounding
) -> Array | Unspecified:
    if case.damping_rule == "exact":
        solved = [_solve_exactly(case, b, vectors[..., b.columns], rounding) for b in blocks]
        return np.concatenate(solved, axis=-1)
    damping_a: float | Array
    damping_g: float | Array
    pair = case.damping if isinstance(case.damping, tuple) else (case.damping, case.damping)
    damping_a, damping_g = pair
    first = blocks[0]
    if case.damping_rule == "pi" and not first.is_bias:
        if min(np.trace(rounding.exact(factor)) for factor in (first.a, first.g)) <= 0:
            return Unspecified()
        # Two traces, their ratio, its root and a product all round.
        terms = first.a.shape[-1] + first.g.shape[-1] + 4
        damping_a, damping_g = (
            np.maximum(rounding.summed(share, share, terms, "store"), case.least_damping)
            for share in kfac.pi_damping(first.a, first.g, pair[0])
        )
    inverse_g = rounding.stored(kfac.damped_inverse(first.g, damping_g, rounding))
    solved = []
    for block in blocks:
        inverse_a = block.a
        if not block.is_bias:
            inverse_a = rounding.stored(kfac.damped_inverse(block.a, damping_a, rounding))
        own = vectors[..., block.columns]
        solved.append(kfac.sandwich(_each(inverse_g), own, _each(inverse_a), rounding))
    return np.concatenate(solved, axis=-1)


def _solve_exactly(case: CurvatureCase, block: _Block, vectors: Array, rounding: Rounding) -> Array:
    assert not isinstance(case.damping, tuple)
    a, g = _each(block.a), _each(block.g)
    if block.eigenvalues is not None:
        weights = kfac.damped_reciprocal(_each(block.eigenvalues), case.damping, rounding)
        return kfac.in_eigenbasis(vectors, a, g, weights, rounding)
    eigen_a, eigen_g = kfac.decompose(a, rounding), kfac.decompose(g, rounding)
    return kfac.solve_exactly_damped(vectors, eigen_a, eigen_g, case.damping, rounding)


def _summaries(
    case: CurvatureCase, blocks: list[_Block], rounding: Rounding
) -> dict[str, Expected]:
    def total(values: Array) -> Array:
        return rounding.stored(rounding.sum(rounding.stored(values), (-2, -1)))

    traces, squares = [], []
    for block in blocks:
        if block.eigenvalues is not None:
            traces.append(total(block.eigenvalues))
            squares.append(total(block.eigenvalues**2))
        else:
            trace_a, trace_g = (total(f * np.eye(f.shape[-1])) for f in (block.a, block.g))
            traces.append(rounding.stored(trace_a * trace_g))
            squares.append(rounding.stored(total(block.a**2) * total(block.g**2)))
    trace = rounding.add(traces, "store")
    # The squares leave the range of float16 long before the factors do.
    if case.dtype == "float16":
        return {"trace": trace, "norm": Unspecified()}
    return {
        "trace": trace,
        "norm": rounding.stored(np.sqrt(np.abs(rounding.add(squares, "store")))),
    }
