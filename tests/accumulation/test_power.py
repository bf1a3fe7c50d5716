"""A small budget shows and names faults, and reaches every trait."""

import pytest
from in_process import cases_of, shows


@pytest.mark.parametrize(
    ("name", "fault", "signature"),
    [
        ("window", "never reduced", "weight: unreduced"),
        ("window", "the first of three is dropped", "weight: first microbatch dropped"),
        ("window", "float32 is accumulated in bfloat16", "weight: wrong values"),
        ("loader", "a short last window is not applied", "updates: epoch end missed"),
        ("token-mean", "a mean of microbatch means", "gradient: mean of means"),
        ("token-mean", "the first label is counted", "gradient: unshifted count"),
    ],
)
def test_a_fault_is_caught_and_named(name, fault, signature):
    assert shows(signature, fault, f"accumulation/{name}", world_size=2, count=18)


def test_an_ignored_accumulation_dtype_is_named():
    fault = "float32 accumulation is ignored"
    assert shows("synced: narrow sum", fault, "accumulation/window", "bfloat16", count=60)


@pytest.mark.parametrize("name", ["window", "loader", "token-mean"])
def test_twenty_cases_reach_every_trait(name):
    cases = cases_of(f"accumulation/{name}", 20, world_size=2)
    assert set(cases[0].trait_table()) <= set().union(*(case.traits for case in cases))
