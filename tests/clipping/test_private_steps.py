"""The oracle of DP-SGD against autograd and against values worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from in_process import cases_of, judge_of, observations, shows, signatures

from gradoracle.backends import Context
from gradoracle.backends.kit.private import PrivateNetwork
from gradoracle.cases import Facts
from gradoracle.cases.network import Dense, Network
from gradoracle.cases.private_steps import Adaptation, PrivateStepsCase
from gradoracle.oracle.clipping.private import PrivateSteps, example_gradients
from gradoracle.oracle.expected import Unjudged
from gradoracle.oracle.rounding import EXACT

PROPERTY = "clipping/private-step"


def case_of(inputs, **fields):
    """At zero logits, a token with input x and label 0 has the gradient [−x / 2, x / 2]."""
    inputs = np.array(inputs, float)[..., None]
    plain = {
        "dtype": "float32",
        "network": Network((), Dense(weight=np.zeros((2, 1)))),
        "inputs": inputs,
        "labels": np.zeros(inputs.shape[:2], int),
        "batches": ((tuple(range(len(inputs))),),),
        "limits": (64.0,),
    }
    return PrivateStepsCase(**plain | fields)


def expected(case, output="grad/step0/head.weight"):
    return PrivateSteps.expect(case, EXACT, Facts(conventions={"epsilon": 0.0}))[output]


ONE_OF_FOUR = case_of([[1] * 4], labels=np.array([[0, -100, -100, -100]]), reduction="mean")
IN_TWO_PARTS = case_of([[2], [8]], physical_batch_size=1)


def test_each_examples_gradient_is_autograds():
    for case in cases_of(PROPERTY, 20, "float64"):
        network, found = PrivateNetwork(case, Context()), example_gradients(case)
        inputs, labels = network.batch([len(case.inputs) - 1])
        loss = network.losses(network(inputs), labels).sum()
        own = torch.autograd.grad(loss, list(network.trained.values()))
        for name, gradient in zip(network.trained, own, strict=True):
            np.testing.assert_allclose(found[name][-1], gradient, atol=1e-12)


@pytest.mark.parametrize(
    ("case", "right", "wrong", "name"),
    [
        (ONE_OF_FOUR, 0.5, 0.125, "ignored labels counted"),
        (IN_TWO_PARTS, 5, 8, "last physical batch twice"),
    ],
)
def test_faults_of_earlier_opacus_releases_are_told_from_the_right_value(case, right, wrong, name):
    def verdict(value):
        seen = {"grad/step0/head.weight": np.float32([[-value], [value]]), "updates/step0": 1}
        return judge_of(PROPERTY, "float32")(case, observations(seen))

    assert verdict(right).mismatches == ()
    assert f"grad: {name}" in signatures(verdict(wrong))


def test_a_mean_divides_by_the_expected_size_and_a_limit_decays():
    batches = (((0,), ()), ((1, 2), (3,)))
    case = case_of([[8]] * 4, batches=batches, reduction="mean", limits=(2.0,), limit_decay=0.25)
    norms = [np.linalg.norm(expected(case, f"grad/step{step}/head.weight")) for step in (0, 1)]
    assert norms == pytest.approx([1 * 2 / 2, 3 * 0.5 / 2])


def test_an_adaptive_limit_follows_the_whole_batch_unless_rounding_decides():
    rule = Adaptation(rate=1.0, quantile=0.25, lowest=0.125, highest=64.0)
    case = replace(IN_TWO_PARTS, limits=(2.0,), adaptation=rule)
    assert expected(case, "limit/step0") == pytest.approx(2 * math.exp(-0.25))
    assert isinstance(expected(replace(case, limits=(math.sqrt(2),)), "limit/step0"), Unjudged)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"batches": (((0, 2),),)}, "numbers run from 0 to 1"),
        ({"batches": (((0,),), ((0,), (1,)))}, "one batch for each rank"),
        ({"labels": np.full((2, 1), 2)}, "labels run from 0 to 1"),
        ({"limits": (1.0, 2.0)}, "limits needs one entry"),
        ({"physical_batch_size": 0}, "at least 1"),
    ],
)
def test_a_case_that_does_not_fit_together_says_why(fields, cause):
    with pytest.raises(ValueError, match=cause):
        replace(IN_TWO_PARTS, **fields)


@pytest.mark.parametrize(
    ("fault", "name"),
    [
        ("a scheduled limit stays where it began", "limit not scheduled"),
        ("a private sum is averaged over ranks", "averaged over ranks"),
    ],
)
def test_a_planted_fault_gets_its_name(fault, name):
    assert shows(f"grad: {name}", fault, PROPERTY, world_size=2, count=14)


def test_a_quick_cell_reaches_every_trait():
    cases = cases_of(PROPERTY, 14, world_size=2)
    assert set(cases[0].trait_table()) <= set().union(*(case.traits for case in cases))
