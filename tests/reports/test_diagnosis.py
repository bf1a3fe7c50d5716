"""The diagnoses that need no knowledge of a family, through a judge of made-up gradients."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from gradoracle.cases import FORMATS, Array, Case, Observation
from gradoracle.oracle.expected import Suspect, Within
from gradoracle.verdict.allowance import Target
from gradoracle.verdict.diagnosis import diagnoses
from gradoracle.verdict.judge import Judge

PARTS = np.random.default_rng(0).uniform(1, 9, (3, 4, 5))
TOTAL = PARTS.sum(0)


@dataclass(frozen=True, eq=False, kw_only=True)
class SumCase(Case):
    parts: Array
    named: dict[str, float] = field(default_factory=dict)

    def describe(self):
        return "a sum"

    def trait_table(self):
        return {}

    def factors(self):
        return self.named


def sum_of(chosen):
    def oracle(case, rounding, facts):
        return {"grad": np.stack(rounding.lift(tuple(case.parts[chosen]))).sum(0)}

    return oracle


DROPPED = Suspect("dropped microbatch", "the last microbatch was dropped", sum_of(slice(-1)))


def diagnose(*on_ranks, parts=PARTS, dtype="float32", suspects=(DROPPED,), **named):
    formats = {"store": FORMATS[dtype], "accumulate": FORMATS["float32"]}
    judge = Judge(oracle=sum_of(slice(None)), formats=formats, suspects=suspects)
    case = SumCase(dtype=dtype, parts=np.asarray(parts, dtype=float), named=named)
    observations = [Observation({"grad": FORMATS[dtype].round(each)}) for each in on_ranks]
    mismatch = judge(case, observations).mismatches[0]
    return mismatch.kinds[0], mismatch.looks_like


def altered(value, where=np.s_[-1]):
    observed = TOTAL.copy()
    observed[where] = value
    return observed


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("observed", "kind", "words"),
    [
        (TOTAL * 2, "times W", "the right result × 2, which is W"),
        (TOTAL / 5, "over K", "the right result ÷ 5, which is K"),
        (TOTAL * 10, "factor", "the right result × 10, which is W × K"),
        (TOTAL * -0.75, "factor", "the right result × -0.75"),
        (TOTAL * 0, "zeros", "all zeros: the result was lost, or it underflowed"),
        (TOTAL.T, "shape", "the right values, transposed"),
        (TOTAL.T.reshape(4, 5), "transposed", "the right values, transposed"),
        (TOTAL.reshape(5, 4).T, "transposed", "the right values, transposed"),
        (PARTS[:-1].sum(0), "dropped microbatch", "the last microbatch was dropped"),
        (altered(np.inf), "not finite", "an overflow, or a division by zero"),
        (altered(0), "wrong values", "a part was lost: 5 of 20 elements are zero, the rest right"),
    ],
)
def test_a_fault_is_named(observed, kind, words, dtype):
    assert diagnose(observed, dtype=dtype, W=2, K=5) == (kind, words)


def test_a_factor_close_to_one_is_not_rounded_to_one():
    assert diagnose(TOTAL * 1.0004)[1] == "the right result × 1.0004"


def test_errors_that_average_out_are_not_called_a_factor_of_one():
    right = np.array([6.0, 6.0, 2.0])
    target = Target(right, np.zeros(3))
    observed = right + np.array([1, -1, 0]) * 2.0**-21
    found = list(diagnoses(observed, target, SumCase(dtype="float32", parts=right)))
    assert found
    assert not any("×" in (each.looks_like or "") for each in found)


def test_a_result_clamped_to_the_largest_value_is_an_overflow():
    assert "overflow" in diagnose(altered(65504), dtype="float16")[1]


@pytest.mark.parametrize("scale", [1, 3], ids=["sum", "mean"])
def test_ranks_that_kept_their_own_part_were_never_reduced(scale):
    assert diagnose(*PARTS * scale)[0] == "never reduced"


def test_accounts_that_the_numbers_cannot_tell_apart_are_all_given():
    assert diagnose([2.0, 6.0], parts=[[2, 6], [2, 6]], W=2, K=2)[1] == (
        "the last microbatch was dropped; or the right result ÷ 2, which is W and K"
    )


def test_no_account_that_fits_is_left_out():
    names = [f"fault {number}" for number in range(5)]
    suspects = [Suspect(name, name, sum_of(slice(1))) for name in names]
    words = diagnose([0.0, 0.0], parts=[[0, 0], [2, 6]], suspects=suspects)[1]
    assert words.split("; or ")[1:] == names


def test_a_symmetric_result_is_never_called_transposed():
    lopsided = Target(np.eye(2), np.array([[0, 0], [0.5, 0]]))
    found = diagnoses(
        np.array([[1, 0.25], [0, 1]]), lopsided, SumCase(dtype="float32", parts=PARTS)
    )
    assert [each.kind for each in found] == ["wrong values"]


def test_an_account_that_predicts_the_right_value_is_not_named():
    vague = Suspect("vague", "vague", lambda *_: {"grad": Within(TOTAL, allowance=100)})
    assert diagnose(altered(1), suspects=(vague,)) == ("wrong values", None)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_nothing_is_said_of_random_errors(dtype):
    random = np.random.default_rng(1)
    for _ in range(40):
        on_ranks = TOTAL * random.uniform(0.4, 2.2, (2, 4, 5))
        assert diagnose(*on_ranks, dtype=dtype, W=2, K=5) == ("wrong values", None)


@pytest.mark.parametrize(
    ("observed", "parts"),
    [
        ([7.0], [[1], [2]]),
        ([7.0, 7.0], [[1, 1], [2, 2]]),
        ([np.nan, 3.0], [[1, 1], [2, 2]]),
        ([np.inf, np.inf], [[np.inf, 1], [2, 2]]),
    ],
    ids=["one number", "equal numbers", "NaN", "an infinite input"],
)
def test_nothing_is_said_where_the_numbers_are_no_evidence(observed, parts):
    assert diagnose(observed, parts=parts)[1] is None


def test_a_bias_that_only_the_norm_shows_is_not_called_a_factor_of_one():
    assert diagnose(TOTAL * 1.015, dtype="bfloat16")[1] == "the right result × 1.01"
