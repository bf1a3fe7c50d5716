"""Influence scores, against autograd and dense matrices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from in_process import cases_of

from gradoracle import Context, kit
from gradoracle.cases import Facts
from gradoracle.oracle.kfac.influence import Module, expect_influence
from gradoracle.oracle.rounding import EXACT

CASES = cases_of("kfac/influence", 12, "float64")


def by_autograd(model, index, example, multiples=None):
    layer = model.layers[index]
    parts = torch.autograd.grad(model([example], multiples), list(layer.parameters()))
    return torch.cat([part.reshape(len(part), -1) for part in parts], 1).numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_a_pairwise_score_solves_with_the_dense_kronecker_product(case):
    plain = dict.fromkeys(("per_token", "summed_queries", "summed_examples"), False)
    case = replace(case, **plain, score="pairwise", query_rank=None, per_module=True)
    case = replace(case, approximation="kfac", damping=case.damping or 1.0)
    factors = [Module(case, calls).factors() for calls in case.modules]
    bases = {
        f"basis/{side}/l{i}": np.linalg.eigh(factor)[1]
        for i, both in enumerate(factors)
        for side, factor in both.items()
    }
    facts = Facts(conventions={"grouped_gradient": "own-group"}, witnesses=[bases])
    outputs, model = expect_influence(case, EXACT, facts), kit.model(case, Context())
    for i, both in enumerate(factors):
        dense = np.kron(both["G"], both["A"])
        training, queries = (
            np.stack([by_autograd(model, i, n, multiples).ravel() for n in rows])
            for rows, multiples in (
                (range(case.examples), None),
                (range(case.examples, len(case.measured)), case.measured),
            )
        )
        scores = queries @ np.linalg.solve(dense + case.damping * np.eye(len(dense)), training.T)
        scores *= case.gradient_factor**2
        assert outputs[f"score/l{i}"] == pytest.approx(scores, abs=1e-7 * np.abs(scores).max())


def test_padding_is_as_if_its_rows_were_not_there():
    case = next(case for case in CASES if case.mask is not None)
    case = replace(case, sampled=None, factor_examples=None)
    calls, kept = case.modules[0], case.mask[: case.examples] == 1
    rows = np.concatenate([call.upstream[: case.examples][kept] for call in calls])
    inputs = np.concatenate([call.inputs[: case.examples][kept] for call in calls])
    factors, width = Module(case, calls).factors(), inputs.shape[1]
    assert factors["G"] == pytest.approx(rows.T @ rows / len(rows))
    assert factors["A"][:width, :width] == pytest.approx(inputs.T @ inputs / len(rows))
