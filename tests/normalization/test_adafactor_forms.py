"""Adafactor's documented forms, against closed forms and loops over elements."""

import math
from itertools import product

import numpy as np
import pytest
from in_process import judge_of, observations, signatures

from gradoracle.cases.normalization_steps import AdafactorCase, AdafactorGroup, Parameter
from gradoracle.oracle.normalization import AdafactorForm, adafactor_step

PAPER = {"epsilon_use": "added", "given_rate": "scaled", "decay_rate": "step-size"}


def run(gradients, form, weight=0.0, **settings):
    group = AdafactorGroup(**{"lr": 1.0, "epsilon": 1e-30, "scale_parameter": False} | settings)
    state = {"weight": np.full(np.shape(gradients[0]), weight)}
    for step, gradient in enumerate(gradients, 1):
        state = adafactor_step(
            state, np.array(gradient, float), step, group, AdafactorForm(**PAPER | form), peak_lr=2
        )
    return state


@pytest.mark.parametrize(
    ("rule", "shape", "axes"),
    [
        ("last", (4, 3, 2), (1, 2)),
        ("first-or-last", (3, 4, 3, 3), (0, 1)),
        ("first-or-last", (2, 4, 3), (1, 2)),
        ("longest", (5, 2, 3), (2, 0)),
        ("longest", (3, 3, 3), (1, 2)),
    ],
)
def test_a_gradient_of_rank_one_over_the_factored_axes_steps_by_its_sign(rule, shape, axes):
    random = np.random.default_rng(0)
    first, second = (
        random.normal(size=[1 if axis == left_out else n for axis, n in enumerate(shape)])
        for left_out in axes
    )
    state = run([first * second], {"factored_axes": rule}, least_factored=2)
    assert state["weight"] == pytest.approx(-np.sign(first * second))
    assert state["row_moment"] == pytest.approx(np.mean((first * second) ** 2, axes[1]))


def test_the_update_of_a_matrix_is_the_papers_element_by_element():
    gradient = np.random.default_rng(1).normal(size=(3, 4))
    squares = gradient**2 + 0.5
    weight = run([gradient], {}, epsilon=0.5, clip=math.inf)["weight"]
    for i, j in product(range(3), range(4)):
        variance = squares[i].sum() * squares[:, j].sum() / squares.sum()
        assert weight[i, j] == pytest.approx(-gradient[i, j] / math.sqrt(variance))


@pytest.mark.parametrize(
    ("form", "settings", "weight"),
    [
        ({}, {"scale_parameter": True, "lr": 0.5}, 4 - 2),
        ({"given_rate": "plain"}, {"scale_parameter": True, "lr": 0.5}, 4 - 0.5),
        ({"given_rate": "plain"}, {"scale_parameter": True, "step_rule": "relative"}, 4 - 0.04),
        ({}, {"step_rule": "warmup"}, 4 - 1e-6),
        ({}, {"scale_parameter": True, "lr": 0.5, "weight_decay": 0.25}, 2 - 2),
        ({"decay_rate": "lr"}, {"lr": 0.5, "weight_decay": 0.25, "unscaled_decay": True}, 3 - 0.5),
        ({"decay_rate": "lr"}, {"lr": 0.5, "weight_decay": 1, "corrected_decay": True}, 3.5 - 0.5),
    ],
)
def test_one_step_from_a_weight_of_four(form, settings, weight):
    assert run([[7.0]], form, 4.0, **settings)["weight"] == pytest.approx([weight], rel=1e-12)


@pytest.mark.parametrize(
    ("settings", "variance"),
    [({}, 5.0), ({"decay_offset": 1}, 9.0), ({"largest_decay": 0.25}, 7.0)],
)
def test_beta_is_offset_and_capped(settings, variance):
    state = run([[1.0], [3.0]], {}, decay_exponent=-1.0, **settings)
    assert state["second_moment"] == pytest.approx([variance])


@pytest.mark.parametrize(("momentum_of", "held"), [("step", 0.25), ("direction", 1.0)])
def test_a_cautious_step_drops_what_opposes_the_gradient(momentum_of, held):
    gradients = [[1.0, 1.0], [1.0, 1.0], [1.0, -1.0]]
    state = run(gradients, {"momentum_of": momentum_of}, lr=0.25, momentum=0.75, cautious=True)
    # The momenta are 1/4 and 7/16 in both elements, and then 37/64 and 5/64.
    assert state["first_moment"] == pytest.approx(held * np.array([37, 5]) / 64)
    assert state["weight"] == pytest.approx(-0.25 * (11 / 16 + np.array([2 * 37 / 64, 0])))


@pytest.mark.parametrize(
    ("loaded", "found"), [(529.0, set()), (528.0, {"narrowed on loading"}), (532.0, set())]
)
def test_only_the_nearest_16_bit_value_is_a_narrowed_moment(loaded, found):
    gradients = (np.array([[23.0]]), np.array([[1.0]]))
    case = AdafactorCase(
        dtype="bfloat16",
        parameters=(Parameter(initial=np.zeros(1), gradients=gradients),),
        groups=(AdafactorGroup(lr=0.0, decay_exponent=-1.0),),
        schedule=(1.0, 1.0),
        options={"resume": True},
    )
    outputs = {f"weight/step{step}/p0": [0.0] for step in (0, 1)} | {"count/p0": 2}
    outputs |= {"second_moment/step0/p0": [529.0], "second_moment/step1/p0": [(loaded + 1) / 2]}
    judge = judge_of("normalization/adafactor", "bfloat16", formats={"state": "wide"})
    kinds = {each.partition(": ")[2] for each in signatures(judge(case, observations(outputs)))}
    assert (bool(kinds), kinds & {"narrowed on loading"}) == (loaded != 529, found)
