"""A small budget shows small faults, and reaches every trait."""

import numpy as np
import pytest
from in_process import cases_of, shows, signatures

from benchmarks.cells import BenchCell
from gradoracle.cases import Observation
from gradoracle.cases.clipping import NormClipCase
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


def test_tensor_norms_that_are_squared_for_any_p_are_named():
    gradients = (np.array([3.0]), np.array([4.0]))
    case = NormClipCase(dtype="float32", gradients=gradients, max_norm=100, norm_type=1)
    cell = BenchCell("clipping/global-norm", "float32")

    def reporting(norm):
        seen = {"norm": np.float32(norm), "grad/p0": np.float32([3]), "grad/p1": np.float32([4])}
        return signatures(cell.judge(case, [Observation(seen)]))

    assert not reporting(7)
    assert "norm: squares for powers" in reporting(25)


def test_further_norms_are_drawn_on_offer_and_correct_code_passes():
    cell = BenchCell("clipping/global-norm", "float32")
    cases = cases_of("clipping/global-norm", 30, offers=("other_norm",))
    assert {case.norm_type for case in cases} == {1, 1.5, 2, 3, np.inf}
    for case in cases:
        flat = np.concatenate([each.ravel() for each in case.present.values()])
        norm = np.linalg.norm(flat, case.norm_type)
        factor = min(1, case.max_norm / (norm + 1e-6))
        seen = {f"grad/p{i}": np.float32(each * factor) for i, each in case.present.items()}
        assert not cell.judge(case, [Observation(seen | {"norm": np.float32(norm)})]).mismatches
