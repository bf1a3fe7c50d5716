"""Influence scores of linear modules. The other split forms no training gradient."""

from typing import Any

import numpy as np

from benchmarks.machine import Machine, on_every_rank
from gradoracle.cases import Array, Observation
from gradoracle.cases.kfac_influence import Calls, InfluenceCase


def scores(case: InfluenceCase, machine: Machine) -> list[Observation]:
    modules = [_Module(case, machine, calls, f"l{i}") for i, calls in enumerate(case.modules)]
    each = {f"score/{module.where}": module.scores() for module in modules}
    outputs = each if case.per_module else {"score/all": machine.combine(each.values())}
    outputs |= {name: values for module in modules for name, values in module.outputs.items()}
    bases = {name: values for module in modules for name, values in module.bases.items()}
    return on_every_rank(outputs, witnesses=bases)


class _Module:
    def __init__(self, case: InfluenceCase, machine: Machine, calls: Calls, where: str) -> None:
        self.case, self.machine, self.calls, self.where = case, machine, calls, where
        self.outputs: dict[str, Array] = {}
        self.bases: dict[str, Array] = {}

    def rows(self, multiples: Array | None) -> tuple[Array, Array]:
        """[examples, calls, S, width]"""
        a, g = (
            np.stack([x.reshape(len(x), -1, x.shape[-1]) for x in side], 1)
            for side in zip(*((call.inputs, call.upstream) for call in self.calls), strict=True)
        )
        a = np.concatenate([a, np.ones_like(a[..., :1])], -1) if self.calls[0].bias else a
        return a, g if multiples is None else self.machine.store((g.T * multiples).T)

    def product(self, left: Array, right: Array) -> Array:
        return self.machine.store(self.machine.matmul(left, right))

    def gradients(self, multiples: Array | None = None) -> Array:
        a, g = self.rows(multiples)
        by_call = self.product(g.swapaxes(-1, -2), a).swapaxes(0, 1)
        by_call = by_call[:2] if self.machine.has("a third call is lost") else by_call
        return self.machine.store(self.machine.combine(by_call) * self.case.gradient_factor)

    def decompose(self, side: str, rows: Array) -> tuple[Array, Array]:
        case, machine = self.case, self.machine
        kept = np.ones(rows.shape[:-1])
        if case.mask is not None and case.is_masked(self.calls[0]):
            kept *= case.mask[:, None]
        chosen = slice(min(case.factor_examples or case.examples, case.examples))
        rows, kept = (rows * kept[..., None])[chosen], kept[chosen]
        sums = self.product(rows.swapaxes(-1, -2), rows).reshape(-1, *rows.shape[-1:] * 2)
        factor = machine.combine(sums) / (
            kept.size if machine.has("padding is counted") else kept.sum()
        )
        values, vectors = map(machine.store, np.linalg.eigh(factor.astype(machine.wide)))
        name = f"{side}/{self.where}"
        self.outputs |= {name: factor} | (
            {f"spectrum/{name}": values} if case.approximation == "kfac" else {}
        )
        self.bases[f"basis/{name}"] = vectors
        return values, vectors

    def solve(self, gradients: Array) -> Array:
        case, machine = self.case, self.machine
        if case.approximation == "identity":
            return gradients
        basis_g, basis_a = map(np.eye, gradients.shape[1:])
        if case.approximation != "diagonal":
            (of_a, basis_a), (of_g, basis_g) = map(self.decompose, "AG", self.rows(case.sampled))
        if case.approximation == "kfac":
            values = machine.temporary(np.outer(of_g, of_a))
        else:
            multiples = None if machine.has("eigenvalues use the true targets") else case.sampled
            fitted = self.gradients(multiples)[: case.examples][: case.eigenvalue_examples]
            rotated = self.product(basis_g.T, self.product(fitted, basis_a))
            values = machine.combine(machine.temporary(rotated**2)) / len(fitted)
            self.outputs[f"eigenvalues/{self.where}"] = values
        typical = (
            values.max()
            if machine.has("the heuristic takes the largest eigenvalue")
            else values.mean()
        )
        damped = machine.temporary(
            values + (0.1 * typical if case.damping is None else case.damping)
        )
        rotated = self.product(basis_g.T, self.product(gradients, basis_a))
        return self.product(
            basis_g, self.product(machine.store(machine.divide(rotated, damped)), basis_a.T)
        )

    def scores(self) -> Any:
        case, machine, examples = self.case, self.machine, self.case.examples
        first = self.gradients(None if case.score == "self" else case.measured)
        first = first[examples:] if case.score == "pairwise" else first[:examples]
        solved = self.solve(machine.combine(first)[None] if case.summed_queries else first)
        if case.query_rank and case.query_rank < min(solved.shape[1:]):
            left, values, right = np.linalg.svd(solved.astype(machine.wide), full_matrices=False)
            kept = slice(case.query_rank)
            solved = self.product(
                machine.store((left * values[:, None])[..., kept]), machine.store(right[:, kept])
            )
        if case.per_token or machine.style.other_split:
            a, g = (
                rows[:examples].reshape(examples, -1, rows.shape[-1]) for rows in self.rows(None)
            )
            halves = self.product(g, solved[:, None])
            terms = (halves * a * case.gradient_factor).reshape(
                len(solved), examples, *a.shape[1:2] * case.per_token, -1
            )
        else:
            terms = (solved[:, None] * self.gradients()[:examples]).reshape(
                len(solved), examples, -1
            )
        terms = terms.reshape(len(solved), 1, -1) if case.summed_examples else terms
        pairs = machine.store(machine.sum(terms))
        return pairs if case.score == "pairwise" else np.diagonal(pairs)
