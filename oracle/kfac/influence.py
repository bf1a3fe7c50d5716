"""Influence scores ⟨H⁻¹ ∇ₘ, ∇ₙ⟩, where H approximates each module's Fisher matrix.

∇ₙ is the gradient of example n's loss and ∇ₘ that of a measurement. Each stage is judged from the
library's own results of the one before.

Grosse et al. 2023, Studying Large Language Model Generalization with Influence Functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.kfac_influence import Calls, InfluenceCase
from gradoracle.cases.kfac_layers import KroneckerLayer
from gradoracle.oracle import kfac
from gradoracle.oracle.expected import BadWitness, Expected, Outputs, Unjudged, witness
from gradoracle.oracle.model.layers import layer_gradients, weight_gradient, with_bias_column
from gradoracle.oracle.rounding import (
    EXACT,
    Rounding,
    chained,
    map_arrays,
    size_of,
    stored,
    total,
)
from gradoracle.oracle.rounding.linalg import flaw_of_eigenvectors, rayleigh_quotients
from gradoracle.oracle.rounding.orders import square_of_sum, terms_rounded
from gradoracle.oracle.rounding.subspaces import is_cut_within_a_tie, truncated
from gradoracle.oracle.stages import stage, unless_singular

HEURISTIC_SHARE = 0.1


@dataclass(frozen=True)
class Module:
    """One module's share of a case."""

    case: InfluenceCase
    calls: Calls
    rounding: Rounding = EXACT
    own_groups: bool = True

    def factors(self) -> dict[str, Array]:
        """A and G: means over all rows that are not padding, in all calls."""
        case, rows = self.case, slice(self._first(self.case.factor_examples))
        layers = [self._part(call, rows, case.sampled) for call in self.calls]
        inputs, upstream = map(np.concatenate, zip(*map(self._rows, layers), strict=True))
        count = len(inputs) * inputs.shape[1]
        if case.mask is not None and case.is_masked(self.calls[0]):
            kept = np.concatenate([case.mask[rows]] * len(layers))
            inputs, count = inputs * kept[..., None], kept.sum()
        return {"A": _mean_over_passes(inputs, count), "G": _mean_over_passes(upstream, count)}

    def fitted_gradients(self) -> Array:
        """Those from which Λ is taken."""
        return self.gradients(slice(self._first(self.case.eigenvalue_examples)), self.case.sampled)

    def gradients(self, rows: slice, multiples: Array | None = None) -> Array:
        """[examples, out, columns]: the sum over the module's calls."""
        parts = [self._gradient(self._part(call, rows, multiples)) for call in self.calls]
        return total(np.stack(parts), 0, "own") * self.case.gradient_factor

    def training_gradients(self) -> Array:
        """What the second side of a pairwise score holds."""
        case = self.case
        if case.per_token:
            inputs, upstream = self._rows(self._part(self.calls[0], slice(case.examples)))
            products = upstream[..., None] * inputs[..., None, :]
            return products.reshape(-1, *products.shape[2:])
        gradients = self.gradients(slice(case.examples))
        return total(gradients, 0, "own")[None] if case.summed_examples else gradients

    def sizes(self) -> "Module":
        """The module whose gradients are the sums of the sizes of this one's terms."""
        return replace(self, calls=map_arrays(np.abs, self.calls), rounding=EXACT)

    def _first(self, limit: int | None) -> int:
        return min(limit or self.case.examples, self.case.examples)

    def _part(self, call: KroneckerLayer, rows: slice, multiples: Array | None = None) -> Any:
        inputs, upstream = self.rounding.lift((call.inputs[rows], call.upstream[rows]))
        if multiples is not None:
            upstream = upstream * multiples[rows].reshape(-1, *[1] * (upstream.ndim - 1))
        return replace(call, inputs=inputs, upstream=upstream)

    def _rows(self, layer: KroneckerLayer) -> tuple[Array, Array]:
        inputs, upstream = kfac.layer_rows(layer)
        return kfac.with_ones(inputs) if layer.bias else inputs, upstream

    def _gradient(self, layer: KroneckerLayer) -> Array:
        if not self.own_groups:
            return weight_gradient(*self._rows(layer))
        found = layer_gradients(layer)
        weight = found["weight"].reshape(*found["weight"].shape[:2], -1)
        return with_bias_column(weight, found["bias"]) if layer.bias else weight


Preconditioner = Callable[[Array], Array]


def expect_influence(
    case: InfluenceCase,
    rounding: Rounding,
    facts: Facts,
    scores_of: "Callable[[Module, Preconditioner], Expected] | None" = None,
) -> Outputs:
    """`scores_of` models a fault."""
    own_groups = facts.conventions["grouped_gradient"] == "own-group"
    outputs: dict[str, Expected] = {}
    scores: dict[str, Any] = {}
    for i, calls in enumerate(case.modules):
        module = Module(case, calls, rounding, own_groups)
        estimates, solve = _fit(module, f"l{i}", facts)
        outputs |= estimates
        scores[f"score/l{i}"] = unless_singular((scores_of or module_scores)(module, solve))
    if case.per_module:
        return outputs | scores
    judged = not any(isinstance(each, Unjudged) for each in scores.values())
    summed = total(np.stack([*scores.values()]), 0, "own") if judged else Unjudged()
    return outputs | {"score/all": summed}


def module_scores(
    module: Module,
    solve: Preconditioner,
    queried: Module | None = None,
    trained: Module | None = None,
) -> Array | Unjudged:
    """The last two arguments give either side other calls, to model a fault."""
    case, queried, trained = module.case, queried or module, trained or module
    if case.score == "pairwise":
        queries = queried.gradients(slice(case.examples, None), case.measured)
        queries = total(queries, 0, "own")[None] if case.summed_queries else queries
    else:
        queries = queried.gradients(
            slice(case.examples), None if case.score == "self" else case.measured
        )
    solved = solve(queries)
    if case.query_rank and case.query_rank < min(solved.shape[1:]):
        if isinstance(unless_singular(solved), Unjudged) or is_cut_within_a_tie(
            solved, case.query_rank
        ):
            return Unjudged()
        solved = truncated(solved, case.query_rank)
    solved, gradients, sizes = (
        each.reshape(len(each), -1)
        for each in (solved, trained.training_gradients(), trained.sizes().training_gradients())
    )
    scores, sizes = solved @ gradients.T, size_of(solved) @ sizes.T
    # The three factors of ⟨P, Σₛ gₛaₛᵀ⟩ may be contracted in any order.
    scores = terms_rounded(scores, sizes, "a partial contraction", "the terms of the last one")
    if case.score != "pairwise":
        return np.diagonal(scores)
    return scores.reshape(len(scores), case.examples, -1) if case.per_token else scores


def _fit(module: Module, where: str, facts: Facts) -> tuple[dict[str, Array], Preconditioner]:
    """The module's estimates, and H⁻¹ as it follows from the library's own."""
    case, rounding = module.case, module.rounding
    estimates: dict[str, Array] = {}

    def held(name: str, own: Array) -> Array:
        estimates[name] = own
        # It may have been kept in a wider format until here.
        return stored(stage(facts, name, own, rounding))

    if case.approximation == "identity":
        return estimates, lambda gradients: gradients
    bases, spectra = {}, {}
    for side, own in module.factors().items() if case.approximation != "diagonal" else ():
        name = f"{side}/{where}"
        factor = held(name, own)
        bases[side] = stored(rounding.lift(witness(facts, f"basis/{name}", own.shape, "basis")))
        if flaw := flaw_of_eigenvectors(bases[side], factor):
            raise BadWitness("basis", f"the eigenvectors of {name} {flaw}")
        if case.approximation == "kfac":
            spectra[side] = held(f"spectrum/{name}", rayleigh_quotients(bases[side], factor))
    if spectra:
        eigenvalues = spectra["G"][:, None] * spectra["A"]
    else:
        gradients = module.fitted_gradients()
        rotated = kfac.sandwich(bases["G"].T, gradients, bases["A"]) if bases else gradients
        mean = total(square_of_sum(rotated), 0, "own") / len(gradients)
        eigenvalues = held(f"eigenvalues/{where}", mean)
    damping: Any = HEURISTIC_SHARE * eigenvalues.mean() if case.damping is None else case.damping
    weights = kfac.damped_reciprocal(eigenvalues, damping)
    if not bases:
        return estimates, lambda gradients: gradients * weights
    return estimates, lambda gradients: kfac.in_eigenbasis(
        gradients, bases["A"], bases["G"], weights
    )


def _mean_over_passes(rows: Array, count: int) -> Array:
    """Σ x xᵀ / count for [passes, S, width]. Each pass may be added to a stored running total."""
    flat = rows.reshape(-1, rows.shape[-1])
    size = kfac.second_moment(size_of(flat), count)
    return chained(kfac.second_moment(flat, count), size, len(rows), "own")
