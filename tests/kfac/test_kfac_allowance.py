"""Roundings that do not average out, and that correct preconditioners have."""

import numpy as np
import pytest
import torch

from gradoracle.cases import FORMATS
from gradoracle.cases.kfac_steps import Hyperparameters, KfacStepsCase, Pass, Schedule, Step
from gradoracle.cases.layers import Linear
from gradoracle.oracle.kfac import corrected_eigenvalues
from gradoracle.oracle.rounding import SPREADS_PER_ELEMENT, Perturbed, spread, stored
from gradoracle.oracle.rounding.linalg import flaw_of_eigenvectors

from .reference import run_steps, verdict_of


def one_step(layer, ranks, loss_scale=1.0, **fields):
    size = len(layer.inputs) // ranks
    passes = (Pass("train", tuple((rank * size, (rank + 1) * size) for rank in range(ranks))),)
    return KfacStepsCase(
        layers=(layer,), steps=(Step(passes=passes, loss_scale=loss_scale),), **fields
    )


@pytest.mark.parametrize("upstream", [10.75, 10.875, 11.0625, 11.25])
def test_a_scaled_upstream_may_round_alike_on_every_rank(upstream):
    layer = Linear(inputs=np.ones((64, 1)), upstream=np.full((64, 1), upstream), bias=False)
    case = one_step(layer, 64, loss_scale=3.0, dtype="bfloat16", factor_dtype="float32")
    unscaled = FORMATS["bfloat16"].round(3 * upstream) / 3
    outputs = run_steps(case)[0] | {"G/step0/l0": np.full((1, 1), (1 + unscaled**2) / 2)}
    assert not verdict_of("steps", case, outputs).mismatches


def test_an_inverse_may_be_sent_as_one_triangle_where_that_is_declared():
    random, undeclared = np.random.default_rng(0), []
    hyper = Hyperparameters(damping=Schedule((0.25,)), kl_clip=Schedule((2.0**100,)))
    for _ in range(40):
        inputs = random.integers(8, 64, (2, 4)).astype(float)
        layer = Linear(inputs=inputs, upstream=np.ones((2, 1)), bias=False)
        case = one_step(
            layer, 2, dtype="float32", method="inverse", workers=2, hyperparameters=hyper
        )
        outputs, stages = run_steps(case)
        a, g, plain = (torch.tensor(stages[f"{q}/step0/l0"]).float() for q in ("A", "G", "plain"))
        inverse = torch.linalg.inv(a + 0.25 * torch.eye(4))
        gradient = plain / (g + 0.25) @ (inverse.triu() + inverse.triu(1).T)
        outputs |= {"grad/step0/l0": gradient}
        assert not verdict_of("steps", case, outputs, stages, orders=("one-triangle",)).mismatches
        undeclared += verdict_of("steps", case, outputs, stages).mismatches
    assert undeclared


def test_an_eigenvalue_that_cancels_may_be_the_square_of_its_sum_s_worst_error():
    held = FORMATS["float32"]
    rounding = Perturbed({"store": held, "accumulate": held}, seed=0)
    inputs, upstream = np.array([[[1.0], [-1.0]]]), np.ones((1, 2, 1))
    eigenvalue = corrected_eigenvalues(*rounding.lift((inputs, upstream, np.eye(1), np.eye(1))))
    # Three products and one addition can each be off by a roundoff of both terms.
    worst = (4 * held.roundoff * np.abs(inputs).sum()) ** 2
    assert worst < SPREADS_PER_ELEMENT * spread(eigenvalue) < 10 * worst


def test_a_sum_of_terms_that_are_all_error_may_still_round():
    held = FORMATS["float32"]
    rounding = Perturbed({"store": held, "accumulate": held}, seed=0)
    sides, inputs = rounding.lift((np.array([[[1.0, -1.0]]]), np.ones((1, 1, 2))))
    upstream, basis_a = sides.sum(-1, keepdims=True), np.array([[1.0, 1.0], [-1.0, 1.0]]) / 2**0.5
    eigenvalues = corrected_eigenvalues(inputs, upstream, *rounding.lift((basis_a, np.eye(1))))
    # Both the upstream gradient and the rotated input cancel, and each leaves one roundoff.
    assert held.roundoff**4 < SPREADS_PER_ELEMENT * spread(eigenvalues)[0, 0] < 1e-24


def test_rounded_eigenvectors_of_a_matrix_with_few_large_elements_are_accepted():
    held, random = FORMATS["bfloat16"], np.random.default_rng(0)
    for seed in range(20):
        wide = dict.fromkeys(("accumulate", "decompose"), FORMATS["float32"])
        rounding = Perturbed({"store": held} | wide, seed)
        row = np.append(random.uniform(1, 2, 2), random.normal(size=30) * 1e-3)
        matrix = held.round(np.outer(row, row))
        right, factor = held.round(np.linalg.eigh(matrix)[1]), stored(rounding.lift(matrix))
        assert flaw_of_eigenvectors(stored(rounding.lift(right)), factor) is None
        assert flaw_of_eigenvectors(stored(rounding.lift(np.eye(32))), factor)
