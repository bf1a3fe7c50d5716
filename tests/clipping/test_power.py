"""A small budget shows small faults, and reaches every trait."""

import pytest
from in_process import cases_of, shows

from gradoracle.names import DTYPES


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_error_of_32_roundoffs_is_caught(dtype):
    fault = "the factor is 32 roundoffs high"
    assert shows("grad: wrong values", fault, "clipping/global-norm", dtype, count=60)


@pytest.mark.parametrize(
    ("name", "fault", "signature"),
    [
        ("step", "each rank clips before the average", "weight: wrong values"),
        ("step", "no step is skipped", "skipped: wrong values"),
        ("step", "never reduced", "weight: unreduced"),
        ("edited-step", "the norm is taken before the edit", "weight: stale norm"),
    ],
)
def test_a_wrong_step_is_caught_and_named(name, fault, signature):
    assert shows(signature, fault, f"clipping/{name}", world_size=2, count=14)


@pytest.mark.parametrize(
    ("name", "out_of_reach"),
    [
        (
            "global-norm",
            {"factor-underflows", "reciprocal-overflows", "squares-overflow", "squares-underflow"},
        ),
        ("by-value", set()),
        ("step", set()),
        ("per-example", set()),
    ],
)
def test_thirty_cases_reach_every_trait(name, out_of_reach):
    cases = cases_of(f"clipping/{name}", 30, world_size=2)
    reached = set().union(*(case.traits for case in cases))
    assert set(cases[0].trait_table()) - reached == out_of_reach
