"""The oracle of a mesh against autograd on the whole network, and against closed forms."""

import math
from dataclasses import replace

import numpy as np
import pytest
from in_process import judge_of, observations, signatures

from gradoracle.cases import Mesh, Observation
from gradoracle.cases.mesh_network import Experts, Unit
from gradoracle.cases.mesh_pieces import ParallelLossCase
from gradoracle.cases.mesh_steps import Overflow

from .small_cases import ACCUMULATION, CLIPPING, dense, linear_case, unit
from .unsharded import cases_on, observed_on_ranks, verdict_of


def target(case, output, rank=0, seen=None, **facts):
    seen = seen or [Observation({})] * case.world_size
    return verdict_of(CLIPPING, case, seen, **facts).expected[output].targets[rank]


@pytest.mark.parametrize(
    ("property_id", "axes", "world_size", "dtype"),
    [
        (ACCUMULATION, ("sequence",), 3, "float64"),
        (CLIPPING, ("expert",), 2, "float64"),
        (CLIPPING, ("pipeline", "tensor"), 4, "bfloat16"),
        (ACCUMULATION, ("data", "shard"), 4, "float16"),
    ],
)
def test_autograd_on_the_whole_network_passes(property_id, axes, world_size, dtype):
    for case in cases_on(property_id, axes, world_size, dtype):
        verdict = verdict_of(property_id, case)
        assert (verdict.mismatches, verdict.weak, verdict.unjudged) == ((), False, ()), case


def test_a_bfloat16_gradient_that_is_a_quarter_too_large_fails():
    for case in cases_on(CLIPPING, ("pipeline", "tensor"), 4, "bfloat16"):
        seen = observed_on_ranks(case)
        for outputs in (each.outputs for each in seen):
            outputs.update({n: v * 1.25 for n, v in outputs.items() if n.startswith("gradient")})
        assert "gradient" in {each.quantity for each in verdict_of(CLIPPING, case, seen).mismatches}


def test_the_inf_norm_is_that_of_all_shards_on_every_rank():
    case = linear_case(Mesh(shard=2), [-6, -8], [0, 1], clip="norm", norm_type=math.inf)
    assert [target(case, "norm/step0", rank).value for rank in (0, 1)] == [4, 4]


def test_two_calls_add_up_and_are_exact_in_bfloat16():
    case = linear_case(
        Mesh(pipeline=2), [-2] * 4, [0] * 4, (unit(),), "bfloat16", stages=2, calls=2
    )
    found = target(case, "gradient/step0/head.weight", rank=1)
    assert (found.value.tolist(), found.allowance.any()) == ([[2], [0]], False)
    assert target(case, "gradient/step0/head.weight", rank=0) is None


@pytest.mark.parametrize(("reduction", "right"), [("mean", 2), ("token-mean", 2.5), ("sum", 5)])
def test_the_objectives_differ_where_token_counts_do(reduction, right):
    """One replica has a token of gradient 1, and the other three of gradient 3."""
    inputs = -np.repeat([1.0, 3.0], 3).reshape(1, 2, 1, 1, 3, 1)
    labels = np.array([0, -100, -100, 0, 0, 0]).reshape(1, 2, 1, 1, 3)
    case = replace(linear_case(Mesh(data=2), [1, 1], [0, 0]), inputs=inputs, labels=labels)
    found = target(replace(case, reduction=reduction), "gradient/step0/head.weight")
    assert found.value[0, 0] == pytest.approx(right)


@pytest.mark.parametrize(("convention", "right"), [("sum", 2), ("mean", 1)])
def test_the_sequence_axis_sums_or_averages(convention, right):
    case = linear_case(Mesh(sequence=2), [-2], [0])
    found = target(case, "gradient/step0/head.weight", conventions={"over_sequence": convention})
    assert found.value[0, 0] == right


def test_an_overflow_on_one_stage_must_stop_both():
    overflow = Overflow(step=0, rank=1, parameter="head.weight")
    case = linear_case(Mesh(pipeline=2), [1], [0], (unit(),), stages=2, overflow=overflow)
    assert [target(case, "skipped/step0", rank).value for rank in (0, 1)] == [1, 1]
    assert not target(case, "update/step0/block0.up.weight").value.any()


@pytest.mark.parametrize(
    ("second_logit", "went_to", "trained"),
    [(1.0, 0, 0), (1.0, 1, 1), (1.0, None, None), (0.5, 1, 0), (0.5, None, 0)],
)
def test_only_a_tie_is_the_librarys_choice(second_logit, went_to, trained):
    experts = Experts(router=dense([1], [second_logit]), experts=(unit().body,) * 2)
    case = linear_case(Mesh(), [1], [0], (Unit(body=experts),))
    routing = {} if went_to is None else {"routing/step0/block0": np.eye(2)[None, None, [went_to]]}
    seen = [Observation({}, routing)]
    found = [target(case, f"gradient/step0/block0.expert{e}.up.weight", 0, seen) for e in (0, 1)]
    if trained is None:
        assert found == [None, None]
    else:
        assert [bool(each.value.any()) for each in found] == [trained == 0, trained == 1]


@pytest.mark.parametrize(
    ("labels", "fields", "convention", "right"),
    [
        ([0], {"label_smoothing": 0.3}, "other-classes", [[-0.45, 0.15, 0.15, 0.15]]),
        ([0], {"label_smoothing": 0.3}, "all-classes", [[-0.525, 0.175, 0.175, 0.175]]),
        (
            [1, -100],
            {"class_weights": np.array([1.0, 2, 3, 4])},
            "all-classes",
            [[0.5, -1.5, 0.5, 0.5], [0, 0, 0, 0]],
        ),
    ],
)
def test_the_gradient_of_four_equal_logits_on_three_ranks(labels, fields, convention, right):
    case = ParallelLossCase(
        dtype="float32",
        mesh=Mesh(tensor=3),
        logits=np.zeros((len(labels), 4)),
        labels=np.array(labels),
        upstream=np.ones(len(labels)),
        **fields,
    )
    facts = {"conventions": {"smoothing": convention}, "unobserved": {"loss": "not in this test"}}
    judge = judge_of("tiling/parallel-loss", "float32", **facts)
    assert judge(case, observations({"logits_grad": np.float32(right)}, 3)).mismatches == ()
    tripled = judge(case, observations({"logits_grad": np.float32(right) * 3}, 3))
    assert "logits_grad: times the size of the tensor axis" in signatures(tripled)
