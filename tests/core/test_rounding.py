"""The array that rounds by itself, and the proof of exactness, against real low precision."""

import ml_dtypes
import numpy as np
import pytest

from gradoracle.cases import FORMATS
from gradoracle.oracle.rounding import (
    SPREADS_PER_ELEMENT,
    Perturbed,
    exact,
    fused,
    is_exact,
    must_not_underflow,
    spread,
    stored,
)
from gradoracle.oracle.rounding.array import UnknownFunction
from gradoracle.oracle.rounding.exactness import quantum_of

DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}

FORMULAS = {
    "arithmetic": lambda a, b: (a + b) * (a - b) / (1 + a * a),
    "functions": lambda a, b: np.tanh(a) * np.exp(b) + np.sqrt(np.abs(a)) + np.log(1 + b * b),
    "choices": lambda a, b: np.where(a > b, np.maximum(a, 0) * b, np.minimum(a, b) * a),
    "products": lambda a, b: (a @ b.T) @ a,
    "indexing": lambda a, b: a[::-1, None, 1:] * b[[2, 0], :-1] + a[..., 0][:, None, None],
    "joining": lambda a, b: np.concatenate([a * b, np.stack([a[0] * b[1]])]).reshape(-1, 2),
    "axes": lambda a, b: np.moveaxis((a * b)[None], -1, 0).swapaxes(1, 2).max(-2, keepdims=True),
}


def rounding_in(dtype):
    return Perturbed({"store": FORMATS[dtype], "accumulate": FORMATS["float32"]}, seed=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_a_lifted_formula_has_its_plain_value_and_covers_real_rounding(formula, dtype):
    for pair in FORMATS[dtype].round(np.random.default_rng(0).normal(size=(30, 2, 3, 4))):
        lifted = formula(*rounding_in(dtype).lift(tuple(pair)))
        assert exact(lifted) == pytest.approx(formula(*pair), rel=1e-12)
        error = np.abs(formula(*pair.astype(DTYPES[dtype])).astype(float) - exact(lifted))
        assert (error <= SPREADS_PER_ELEMENT * spread(lifted)).all()
        assert spread(lifted).max() < 8 * FORMATS[dtype].roundoff * np.abs(exact(lifted)).max()


def test_a_fused_formula_rounds_once():
    def cancels(x):
        return (x + 1000) - 1000

    one = rounding_in("bfloat16").lift(np.ones(1))
    assert spread(cancels(one)) > 1
    assert 0 < spread(fused(cancels)(one)) < FORMATS["bfloat16"].roundoff


def test_scaling_by_a_power_of_two_does_not_round():
    values = rounding_in("bfloat16").lift(np.array([3.0]))
    assert spread(values * 4 / 0.5) == 0 < spread(values * 3)


def test_a_value_below_half_a_subnormal_is_zero_in_some_runs_unless_it_must_not_underflow():
    tiny = rounding_in("float16").lift(np.array([2.6e-8]))
    assert exact(stored(tiny)) == 2.6e-8
    assert (stored(tiny).runs == 0).sum() >= 16
    assert (stored(tiny).runs >= 0).all()
    assert must_not_underflow(stored)(tiny).runs.all()


@pytest.mark.parametrize("escape", [np.asarray, np.fft.fft, np.add.reduceat])
def test_a_function_whose_rounding_is_unknown_is_refused(escape):
    values = rounding_in("float32").lift(np.ones(2))
    with pytest.raises(UnknownFunction):
        escape(values, [0]) if escape == np.add.reduceat else escape(values)


def test_the_proof_of_exactness():
    def square_is_exact(value, dtype):
        return is_exact(lambda r: r.lift(np.array([value])) * value, rounding_in(dtype))

    assert quantum_of([0.75, 2, 0], [-0.5]) == 0.25
    assert square_is_exact(15.0, "bfloat16")
    assert not square_is_exact(17.0, "bfloat16")
    assert not square_is_exact(2.0**-10, "float16")


def test_what_is_proved_exact_is_exact_in_any_order():
    random, proved = np.random.default_rng(0), 0
    for a, b in random.integers(-12, 13, size=(200, 2, 6)) / 4:
        if is_exact(lambda r, a=a, b=b: r.lift(a) @ r.lift(b), rounding_in("bfloat16")):
            proved += 1
            terms = a.astype(ml_dtypes.bfloat16) * b.astype(ml_dtypes.bfloat16)
            assert all(sum(random.permutation(terms)) == a @ b for _ in range(5))
    assert 20 < proved < 200


def test_sums_that_are_proved_exact_in_any_grouping_may_be_merged():
    random, proved = np.random.default_rng(0), 0
    # Equal odd terms: each row's total lacks the last bit that a merged sum must hold.
    for odd, rows in zip(
        2 * random.integers(0, 64, 200) + 1, random.integers(2, 5, 200), strict=True
    ):
        terms = np.full((rows, 2), float(odd))
        nested = lambda r, terms=terms: r.lift(terms).sum(1).sum()  # noqa: E731
        if is_exact(nested, rounding_in("bfloat16"), any_grouping=True):
            proved += 1
            assert sum(terms.ravel().astype(ml_dtypes.bfloat16)) == terms.sum()
    assert 20 < proved < 200
