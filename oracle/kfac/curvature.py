"""KFAC and EKFAC of a data set: factors, products and solves."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_curvature import Branch, CurvatureCase
from gradoracle.oracle import kfac
from gradoracle.oracle.expected import BadWitness, Expected, Outputs, Unspecified, witness
from gradoracle.oracle.kfac.signals import batch_weight, loss_signals
from gradoracle.oracle.model.layers import as_rows, groups_of
from gradoracle.oracle.rounding import Rounding, exact, fused, total
from gradoracle.oracle.rounding.linalg import flaw_of_eigenvectors
from gradoracle.oracle.rounding.orders import mean_by_axes, squares_expanded
from gradoracle.oracle.stages import stage, unless_singular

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
        products = [_product(block, vectors[..., block.columns]) for block in blocks[i]]
        results: dict[str, Expected] = {"product": np.concatenate(products, axis=-1)}
        if case.damping_rule:
            results["solve"] = unless_singular(_solve(case, blocks[i], vectors))
        outputs |= {f"{name}/{call}/l{i}": results[name] for call in CALLS for name in results}
    return outputs | _summaries(case, [b for own in blocks.values() for b in own])


def estimates_of(case: CurvatureCase, rounding: Rounding, facts: Facts) -> dict[str, Array]:
    """All that depends on the data: the factors, and for EKFAC the corrected eigenvalues."""
    signals = loss_signals(case, rounding, facts)
    estimates = {}
    for i, branch in case.covered.items():
        upstreams = [_propagate(branch, signal) for signal in signals]
        if branch.has_weight:
            estimates[f"A/l{i}"] = _input_factor(case, branch, rounding)
        estimates[f"G/l{i}"] = _gradient_factor(case, branch, upstreams, rounding)
        if case.corrected:
            estimates[f"eigenvalues/l{i}"] = _eigenvalues(case, i, upstreams, rounding, facts)
    return estimates


def _propagate(branch: Branch, signal: Array) -> Array:
    """g [N, S, out] at the layer's output."""
    upstream = as_rows(branch.layer)[1]
    terms = np.arange(upstream.shape[1]) % signal.shape[-2]
    return (signal @ branch.readout)[:, terms] * upstream


def _is_joint(case: CurvatureCase, branch: Branch) -> bool:
    return case.joint_bias and branch.has_weight and branch.has_bias


def _input_factor(case: CurvatureCase, branch: Branch, rounding: Rounding) -> Array:
    inputs = kfac.layer_rows(rounding.lift(branch.layer))[0]
    if case.sharing == "reduce" and inputs.shape[1] > 1:
        inputs = mean_by_axes(inputs)[:, None]
    inputs = kfac.with_ones(inputs) if _is_joint(case, branch) else inputs
    rows = len(inputs) * inputs.shape[1]
    parts = [kfac.second_moment(_rows(inputs[batch]), rows) for batch in case.batches]
    return _weighted_sum(parts) if len(parts) > 1 else parts[0]


def _gradient_factor(
    case: CurvatureCase, branch: Branch, upstreams: list[Array], rounding: Rounding
) -> Array:
    if case.fisher == "identity":
        return rounding.lift(np.eye(branch.readout.shape[1]))
    if case.sharing == "reduce":
        upstreams = [g.sum(1, keepdims=True) for g in upstreams]
    parts = [kfac.second_moment(_rows(g[batch]), 1) for batch in case.batches for g in upstreams]
    return _weighted_sum(parts, [batch_weight(case, b) for b in case.batches for _ in upstreams])


@fused
def _weighted_sum(parts: list[Array], weights: list[float] | None = None) -> Array:
    """Each batch's part is added to a stored running total."""
    return total(np.stack(parts, -1) * np.array(weights or 1.0), -1, "own")


def _rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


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
    groups = (
        groups_of(branch.layer) if facts.conventions["grouped_correction"] == "own-group" else 1
    )
    columns = []
    for _, is_bias in _layout(case, branch):
        if is_bias:
            inputs, basis_a = rounding.lift((np.ones((*upstreams[0].shape[:-1], 1)), np.eye(1)))
            signals = upstreams
        else:
            basis_a = _basis(case, "A", i, rounding, facts)
            inputs, signals = _ungrouped(branch, upstreams, groups, rounding)
            inputs = kfac.with_ones(inputs) if _is_joint(case, branch) else inputs
        parts, weights = [], []
        for batch, g in product(case.batches, signals):
            part = kfac.corrected_eigenvalues(inputs[batch], g[batch], basis_a, basis_g)
            if "squares-expanded" in facts.orders:
                rotated = (exact(inputs[batch]) @ exact(basis_a), exact(g[batch]) @ exact(basis_g))
                part = squares_expanded(part, *rotated)
            parts.append(part)
            weights.append(batch_weight(case, batch))
        columns.append(_weighted_sum(parts, weights))
    return np.concatenate(columns, axis=-1)


def _ungrouped(
    branch: Branch, upstreams: list[Array], groups: int, rounding: Rounding
) -> tuple[Array, list[Array]]:
    """Each group as further positions, at which only its own outputs have a gradient."""
    if groups == 1:
        return kfac.layer_rows(rounding.lift(branch.layer))[0], upstreams
    inputs = np.concatenate(np.split(as_rows(branch.layer)[0], groups, -1), axis=-2)
    masks = np.repeat(np.eye(groups), branch.readout.shape[1] // groups, axis=1)
    masked = [np.concatenate([g * mask for mask in masks], axis=-2) for g in upstreams]
    return rounding.lift(inputs), masked


def _basis(case: CurvatureCase, side: str, i: int, rounding: Rounding, facts: Facts) -> Array:
    """The library's eigenvectors. Where eigenvalues repeat, it was free to choose them."""
    branch = case.branches[i]
    size = branch.vectors.shape[1 if side == "G" else 2]
    size -= side == "A" and branch.has_bias and not case.joint_bias
    return rounding.lift(witness(facts, f"basis/{side}/l{i}", (size, size), "basis"))


def _blocks(
    case: CurvatureCase, i: int, estimates: dict[str, Array], rounding: Rounding, facts: Facts
) -> Iterator[_Block]:
    def operand(side: str) -> Array:
        name = f"{side}/l{i}"
        factor = stage(facts, name, estimates[name], rounding)
        if not case.corrected:
            return factor
        basis = _basis(case, side, i, rounding, facts)
        if flaw := flaw_of_eigenvectors(basis, factor):
            raise BadWitness("basis", f"the eigenvectors of {name} {flaw}")
        return basis

    g, name = operand("G"), f"eigenvalues/l{i}"
    eigenvalues = stage(facts, name, estimates[name], rounding) if case.corrected else None
    for columns, is_bias in _layout(case, case.branches[i]):
        a = rounding.lift(np.eye(1)) if is_bias else operand("A")
        own = None if eigenvalues is None else eigenvalues[..., columns]
        yield _Block(columns, a, g, is_bias, own)


def _product(block: _Block, vectors: Array) -> Array:
    if block.eigenvalues is None:
        return kfac.sandwich(block.g, vectors, block.a)
    return kfac.in_eigenbasis(vectors, block.a, block.g, block.eigenvalues)


def _solve(case: CurvatureCase, blocks: list[_Block], vectors: Array) -> Array | Unspecified:
    pair = case.damping if isinstance(case.damping, tuple) else (case.damping, case.damping)
    if case.damping_rule == "exact":
        solved = [_solve_exactly(b, vectors[..., b.columns], pair[0]) for b in blocks]
        return np.concatenate(solved, axis=-1)
    dampings: Sequence[float | Array] = pair
    first = blocks[0]
    if case.damping_rule == "pi" and not first.is_bias:
        if min(np.trace(exact(factor)) for factor in (first.a, first.g)) <= 0:
            return Unspecified()
        shares = kfac.pi_damping(first.a, first.g, pair[0])
        dampings = [np.maximum(share, case.least_damping) for share in shares]
    inverse_g = kfac.damped_inverse(first.g, dampings[1])
    solved = []
    for block in blocks:
        inverse_a = block.a if block.is_bias else kfac.damped_inverse(block.a, dampings[0])
        solved.append(kfac.sandwich(inverse_g, vectors[..., block.columns], inverse_a))
    return np.concatenate(solved, axis=-1)


def _solve_exactly(block: _Block, vectors: Array, damping: float) -> Array:
    if block.eigenvalues is not None:
        weights = kfac.damped_reciprocal(block.eigenvalues, damping)
        return kfac.in_eigenbasis(vectors, block.a, block.g, weights)
    return kfac.solve_exactly_damped(
        vectors, kfac.decompose(block.a), kfac.decompose(block.g), damping
    )


def _summaries(case: CurvatureCase, blocks: list[_Block]) -> dict[str, Expected]:
    """The trace and the Frobenius norm. Those of G ⊗ A are the products of its factors'."""
    traces, squares = [], []
    for block in blocks:
        if block.eigenvalues is not None:
            traces.append(block.eigenvalues.sum())
            squares.append((block.eigenvalues**2).sum())
        else:
            traces.append(np.diagonal(block.a).sum() * np.diagonal(block.g).sum())
            squares.append((block.a**2).sum() * (block.g**2).sum())
    norm = np.sqrt(total(np.stack(squares), 0, "own"))
    # The squares leave the range of float16 long before the factors do.
    in_range = case.dtype != "float16"
    return {"trace": total(np.stack(traces), 0, "own"), "norm": norm if in_range else Unspecified()}
