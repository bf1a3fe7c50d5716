"""Influence scores under K-FAC, EK-FAC, a diagonal or the identity."""

from typing import Any

import torch
from torch import Tensor

from gradoracle.cases import Array
from gradoracle.cases.kfac_influence import Calls, InfluenceCase
from gradoracle.stand_ins.kronecker import gradient_rows, in_eigenbasis, input_rows, second_moment


class Influence:
    def __init__(self, model: Any, case: InfluenceCase) -> None:
        self._model = model
        self._case = case
        self.outputs: dict[str, Tensor] = {}
        self.witnesses: dict[str, Tensor] = {}
        scores = {f"score/l{i}": self._scores(f"l{i}", c) for i, c in enumerate(case.modules)}
        summed = {"score/all": torch.stack([*scores.values()]).sum(0)}
        self.outputs |= scores if case.per_module else summed

    def _rows(self, calls: Calls, multiples: Array | None) -> tuple[Tensor, Tensor]:
        """a and g of all examples, with the calls one after another along the positions."""
        passes: list[tuple[Tensor, Tensor]] = []
        layer = self._model.layers[[each is calls for each in self._case.modules].index(True)]
        with layer.register_forward_hook(lambda _, given, output: passes.append((*given, output))):
            loss = self._model(list(range(len(self._case.measured))), multiples)
        upstreams = torch.autograd.grad(loss, [output for _, output in passes])
        a = [input_rows(calls[0], inputs, with_ones=calls[0].bias) for inputs, _ in passes]
        g = [gradient_rows(calls[0], upstream) for upstream in upstreams]
        return torch.cat(a, 1).cpu(), torch.cat(g, 1).cpu()

    def _gradients(self, calls: Calls, multiples: Array | None = None) -> Tensor:
        a, g = self._rows(calls, multiples)
        return g.mT @ a * self._case.gradient_factor

    def _solve(self, where: str, calls: Calls, gradients: Tensor) -> Tensor:
        case, training = self._case, slice(self._case.examples)
        if case.approximation == "identity":
            return gradients
        a, g = self._rows(calls, case.sampled)
        kept = torch.ones(a.shape[:2], dtype=torch.bool)
        if case.is_masked(calls[0]):
            kept = torch.tensor(case.mask).bool().repeat(1, len(calls))
        kept[min(case.factor_examples or case.examples, case.examples) :] = False
        bases, spectra = [], []
        for side, rows in (("A", a[kept]), ("G", g[kept])):
            values, basis = torch.linalg.eigh(factor := second_moment(rows))
            if case.approximation == "diagonal":
                basis = torch.eye(len(basis)).double()
            else:
                self.outputs[f"{side}/{where}"] = factor
                self.witnesses[f"basis/{side}/{where}"] = basis
            bases.append(basis)
            spectra.append(values)
        if case.approximation == "kfac":
            self.outputs |= {f"spectrum/{s}/{where}": x for s, x in zip("AG", spectra, strict=True)}
            eigenvalues = torch.outer(spectra[1], spectra[0])
        else:
            fitted = self._gradients(calls, case.sampled)[training][: case.eigenvalue_examples]
            eigenvalues = (bases[1].T @ fitted @ bases[0]).square().mean(0)
            self.outputs[f"eigenvalues/{where}"] = eigenvalues
        damping: Any = 0.1 * eigenvalues.mean() if case.damping is None else case.damping
        return in_eigenbasis(gradients, bases[0], bases[1], 1 / (eigenvalues + damping))

    def _scores(self, where: str, calls: Calls) -> Tensor:
        case, examples = self._case, self._case.examples
        training, measured = (
            self._gradients(calls)[:examples],
            self._gradients(calls, case.measured),
        )
        if case.score != "pairwise":
            first = training if case.score == "self" else measured[:examples]
            return (self._solve(where, calls, first) * training).sum((1, 2))
        queries = measured[examples:]
        solved = self._solve(where, calls, queries.sum(0, True) if case.summed_queries else queries)
        if case.query_rank:
            left, values, right = torch.linalg.svd(solved, full_matrices=False)
            values[:, case.query_rank :] = 0
            solved = left * values[:, None] @ right
        if case.per_token:
            a, g = (rows[:examples] for rows in self._rows(calls, None))
            return torch.einsum("qoi,nso,nsi->qns", solved, g, a)
        training = training.sum(0, True) if case.summed_examples else training
        return torch.einsum("qoi,noi->qn", solved, training)
