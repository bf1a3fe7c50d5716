"""A small budget shows and names faults, and reaches every trait."""

import numpy as np
import pytest
from in_process import cases_of, shows, signatures

from benchmarks.cells import BenchCell
from gradoracle.cases.accumulation import AccumulationCase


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
    case = AccumulationCase(
        dtype="bfloat16",
        shapes=((1,),),
        windows=(tuple(((np.array([gradient]),),) for gradient in (512.0, 1.0)),),
        microbatches=2,
        groups=(0,),
        learning_rates=(1.0,),
        inspect=True,
        accumulation_dtype="float32",
        communication_dtype="float32",
    )
    cell = BenchCell("accumulation/window", "bfloat16")
    assert "wide-sum-is-visible" in case.traits
    assert not cell.verdict(case).mismatches
    assert "synced: narrow sum" in signatures(cell.verdict(case, "float32 accumulation is ignored"))


@pytest.mark.parametrize("name", ["window", "loader", "token-mean"])
def test_twenty_cases_reach_every_trait(name):
    cases = cases_of(f"accumulation/{name}", 20, world_size=2)
    assert set(cases[0].trait_table()) <= set().union(*(case.traits for case in cases))
