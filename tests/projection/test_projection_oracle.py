"""The oracles against autograd in float64, and against closed forms."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from in_process import cases_of

from gradoracle.backends import Context
from gradoracle.backends.kit.per_example import SideBySide, batch, weighted_sum
from gradoracle.cases import Facts
from gradoracle.cases.layers import Linear
from gradoracle.cases.projection_sketches import Projection, SketchCase, Sketched, TransformerCase
from gradoracle.conformance.projection import PROPERTIES
from gradoracle.oracle.expected import BadWitness
from gradoracle.oracle.projection import project, project_flat
from gradoracle.oracle.projection.expect import (
    expect_per_example,
    expect_sketches,
    expect_transformer,
)
from gradoracle.oracle.rounding import EXACT


def test_each_example_s_gradient_is_autograd_s_on_its_own_loss():
    kinds = set()
    for case in cases_of("projection/per-example", 80, "float64"):
        kinds |= {layer.kind for layer in case.layers}
        model = SideBySide(case, Context())
        calls, upstream = batch(case, Context())
        results = model(*([argument.contiguous() for argument in call] for call in calls))
        expected = expect_per_example(case, EXACT, Facts())
        names, parameters = zip(*model.named_parameters(), strict=True)
        for example in range(case.examples):
            own = [
                [values.select(int(case.sequence_first), example) for values in group]
                for group in (results, upstream)
            ]
            loss = weighted_sum(*own) * (case.examples if case.mean_loss else 1)
            gradients = torch.autograd.grad(loss, parameters, retain_graph=True)
            for name, gradient in zip(names, gradients, strict=True):
                ours = expected[f"grad/{name.replace('.', '/')}"][example]
                np.testing.assert_allclose(ours, gradient, rtol=1e-9, atol=1e-9)
    assert len(kinds) == 6


def test_two_sided_projection_is_the_flat_one_with_a_kronecker_product():
    random = np.random.default_rng(0)
    gradient, left, right = (random.normal(size=shape) for shape in [(2, 3, 5), (4, 3), (4, 5)])
    flat = project_flat(gradient, np.kron(left, right))
    np.testing.assert_allclose(project(gradient, left, right).reshape(2, -1), flat)
    np.testing.assert_allclose(project(gradient, left), np.einsum("po,noi->npi", left, gradient))
    np.testing.assert_allclose(project(gradient, right=right), gradient @ right.T)


ONE_LAYER = SketchCase(
    dtype="float64",
    layers=(
        Sketched(layer=Linear(inputs=np.array([[[2.0]]]), upstream=np.array([[[3.0]]]), bias=True)),
    ),
    projection=Projection(size=1),
    include_bias=True,
)


def test_the_bias_is_the_last_column():
    matrices = {"left/l0": np.array([[1.0]]), "right/l0": np.array([[1.0, 100.0]])}
    assert expect_sketches(ONE_LAYER, EXACT, Facts(witnesses=[matrices]))["sketch/l0"] == 306


@pytest.mark.parametrize(
    ("right", "problem"),
    [
        ({}, "no witness right/l0"),
        (np.ones((1, 1)), "has shape"),
        (np.full((1, 2), np.nan), "finite"),
    ],
)
def test_a_bad_matrix_is_named(right, problem):
    matrices = {"left/l0": np.ones((1, 1))} | ({"right/l0": right} if len(right) else {})
    with pytest.raises(BadWitness, match=problem):
        expect_sketches(ONE_LAYER, EXACT, Facts(witnesses=[matrices]))


def test_captured_values_must_be_possible():
    sizes = {"blocks": 1, "heads": 1, "head_size": 1, "hidden": 1, "vocabulary": 2, "seed": 0}
    case = TransformerCase(dtype="float64", architecture="phi3", documents=((0, 1),), **sizes)
    captured = {
        f"{name}/l{index}": np.array([[[2.0], [0.0]]])
        for name in ("inputs", "upstream")
        for index in range(4)
    }
    assert expect_transformer(case, EXACT, Facts(witnesses=[captured]))["sketch/l3"] == 4
    leaking = captured | {"upstream/l2": np.ones((1, 2, 1))}
    with pytest.raises(BadWitness, match="where no loss can"):
        expect_transformer(case, EXACT, Facts(witnesses=[leaking]))
    with pytest.raises(BadWitness, match="no witness inputs/l4"):
        expect_transformer(replace(case, blocks=2), EXACT, Facts(witnesses=[captured]))


@pytest.mark.parametrize("prop", PROPERTIES, ids=lambda prop: prop.id)
def test_cases_reach_every_trait_and_survive_their_file(prop):
    cases = cases_of(prop.id, 120, offers=tuple(prop.operation.extras))
    assert {t for case in cases for t in case.traits} == {t for c in cases for t in c.trait_table()}
    for case in cases[:15]:
        assert type(case).from_json(case.to_json()).digest == case.digest
