"""Faulty tiled code is caught and named."""

from dataclasses import replace

import numpy as np
import pytest
from in_process import signatures
from tiling.reference import cases_of, checks_of, observe, verdict_of

from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.machine import Machine
from gradoracle.backends.library import builtin_deviation_files
from gradoracle.cases import Observation
from gradoracle.verdict.deviations import read_deviations


@pytest.mark.parametrize(
    ("name", "dtype", "ranks", "fault", "signature"),
    [
        ("mlp", "bfloat16", 1, "the last tile is dropped", "grad: dropped tile"),
        ("mlp", "bfloat16", 1, "the last tile is repeated", "grad: repeated tile"),
        ("mlp", "float16", 1, "only the last tile counts", "grad: last tile only"),
        ("mlp", "float32", 1, "tiles get their neighbours' gradients", "input_grad: wrong values"),
        (
            "mlp",
            "float32",
            1,
            "not divided by the microbatches",
            "grad: times the number of microbatches",
        ),
        ("mlp", "float64", 1, "the backward is 64 roundoffs high", "grad: factor"),
        ("mlp", "float16", 1, "the backward is 64 roundoffs high", "grad: factor"),
        ("mlp-step", "bfloat16", 2, "never reduced", "grad: unreduced"),
        ("mlp-step", "bfloat16", 2, "summed over ranks", "grad: times the number of ranks"),
        ("mlp-step", "float16", 2, "the loss is not scaled", "grad: scale not applied"),
        ("dropout", "float32", 1, "another dropout mask is used", "output: wrong values"),
        ("loss", "bfloat16", 1, "the last tile is dropped", "head_grad: dropped tile"),
        ("loss", "float32", 1, "the last tile is repeated", "input_grad: repeated tile"),
        ("loss", "bfloat16", 1, "a mean of tile means", "input_grad: mean of means"),
        ("loss", "float32", 1, "a mean of tile means", "loss: mean of means"),
        ("loss", "float32", 1, "the mask is ignored", "loss: wrong values"),
        ("loss-step", "float32", 3, "never reduced", "head_grad: unreduced"),
        ("long-loss", "bfloat16", 1, "tile losses are summed in the dtype", "loss: narrow sum"),
    ],
)
def test_a_fault_is_caught_and_named(name, dtype, ranks, fault, signature):
    cases = cases_of(name, dtype, ranks, 20)
    assert any(signature in signatures(verdict_of(name, c, observe(c, fault))) for c in cases)


def test_a_declared_mean_of_tile_means_is_no_fault():
    cases = [case for case in cases_of("loss") if {"mean", "unequal-tiles"} <= case.traits]
    assert cases
    for case in cases:
        seen = observe(case, "a mean of tile means")
        assert not verdict_of("loss", case, seen, conventions={"mean": "filled-tiles"}).mismatches


@pytest.mark.parametrize("spoil", [lambda mask: mask + 2, lambda mask: mask[..., None]])
def test_a_malformed_dropout_mask_is_refused(spoil):
    case = cases_of("dropout", "float32", 1, 8)[0]
    (seen,) = observe(case)
    witnesses = {name: spoil(mask) for name, mask in seen.witnesses.items()}
    verdict = verdict_of("dropout", case, [replace(seen, witnesses=witnesses)])
    assert signatures(verdict) == {"mask: bad witness"}


@pytest.mark.parametrize("size", [0, 1.5, 10**6, [1]])
def test_an_impossible_tile_size_is_refused(size):
    case = cases_of("loss")[0]
    (seen,) = observe(case)
    verdict = verdict_of("loss", case, [replace(seen, witnesses={"tile_size": np.array(size)})])
    assert signatures(verdict) == {"tile_size: bad witness"}


def test_an_older_adapter_may_still_count_layout_warnings():
    case = cases_of("mlp")[0]
    (seen,) = observe(case)
    verdict = verdict_of(
        "mlp", case, [Observation({**seen.outputs, "layout_warnings": np.ones(())})]
    )
    assert verdict.mismatches == ()


DEVIATIONS = read_deviations(path for path in builtin_deviation_files() if path.stem == "tiling")


@pytest.mark.parametrize("deviation", DEVIATIONS, ids=lambda deviation: deviation.entry.id)
def test_no_known_deviation_hides_another_fault_on_its_own_case(deviation):
    cell = deviation.counterexample.cell
    prop = checks_of(cell.name)
    case = deviation.counterexample.load_case(
        prop.operation.case_type, deviation.counterexample_path
    )
    sharded = IMPLEMENTATIONS.get(f"{prop.id} tensor")
    seen = sharded.run(case, Machine(case.dtype)) if sharded else observe(case)
    for rank in seen:
        for name in rank.outputs:
            if "grad" in name:
                rank.outputs[name] = (rank.outputs[name] * -3 + 1).astype(rank.outputs[name].dtype)
    mismatches = verdict_of(cell.name, case, seen).mismatches
    assert mismatches
    for mismatch in mismatches:
        requirement = prop.requirement(mismatch.quantity)
        assert not deviation.entry.excuses(mismatch, requirement, case.traits)
