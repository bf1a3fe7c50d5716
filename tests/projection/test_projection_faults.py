"""Correct code in real arithmetic passes, and each planted fault is caught."""

import ml_dtypes
import numpy as np
import pytest
from in_process import signatures, verdicts
from projection.sketcher import shows, sketch_verdicts

from gradoracle.cases import Only
from gradoracle.names import DTYPES

LINEAR = {
    "layer": Only(("linear",), "test"),
    "called_twice": Only((False,), "test"),
}


def per_example(case, fault=None):
    """Sums over positions one by one, in at least float32."""
    held = ml_dtypes.bfloat16 if case.dtype == "bfloat16" else case.dtype
    wide = np.float64 if case.dtype == "float64" else np.float32
    factor = case.examples if case.mean_loss and fault != "mean not undone" else 1
    outputs = {}
    for index, layer in enumerate(case.layers):
        a, g = (
            x.reshape(len(x), -1, x.shape[-1]).astype(wide) for x in (layer.inputs, layer.upstream)
        )
        a = a[::-1] if fault == "examples mispaired" else a
        terms = {"weight": g[..., :, None] * a[..., None, :]} | ({"bias": g} if layer.bias else {})
        for name, values in terms.items():
            each = np.cumsum(values, 1)[:, -1].astype(held)
            square = name == "weight" and each.shape[1] == each.shape[2]
            if case.transposed and name == "weight" and not (square and fault == "square unturned"):
                each = each.swapaxes(1, 2)
            if fault == "one ulp":
                each = np.nextafter(each, np.array(np.inf, held))
            outputs[f"grad/l{index}/{name}"] = (each.astype(wide) * factor).astype(held)
            outputs[f"batch/l{index}/{name}"] = np.cumsum(each, 0)[-1]
            outputs[f"alone/l{index}/{name}"] = each[:1] if fault == "stale" else each[-1:]
    return outputs


@pytest.mark.parametrize("dtype", DTYPES)
def test_correct_per_example_gradients_pass(dtype):
    found = [
        v for _, v in verdicts("projection/per-example", per_example, 30, dtype, limits=LINEAR)
    ]
    assert [mismatch for verdict in found for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in found) <= 3


@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("mean not undone", "grad: over the batch size"),
        ("examples mispaired", "grad: wrong values"),
        ("square unturned", "grad: wrong values"),
        ("stale", "alone: wrong values"),
        ("one ulp", "grad: wrong values"),  # Only an exact case can show it.
    ],
)
def test_a_wrong_per_example_gradient_is_caught_in_bfloat16(fault, signature):
    def faulty(case):
        return per_example(case, fault)

    assert signature in signatures("projection/per-example", faulty, 30, "bfloat16", limits=LINEAR)


@pytest.mark.parametrize("project_first", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_correct_sketch_passes_in_either_order(dtype, project_first):
    found = list(sketch_verdicts("projection/sketch", dtype, 40, project_first=project_first))
    assert [mismatch for verdict in found for mismatch in verdict.mismatches] == []
    assert sum(verdict.weak for verdict in found) <= 4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("bias first", "sketch: wrong values"),
        ("column-major", "sketch: wrong values"),
        ("heads interleaved", "sketch: wrong values"),
        ("last position lost", "sketch: wrong values"),
        ("mean over batch", "sketch: over the batch size"),
        ("scaled", "sketch: factor"),
        ("lossy save", "reloaded: wrong values"),
    ],
)
def test_a_wrong_sketch_is_caught(fault, signature, dtype):
    assert shows(signature, sketch_verdicts("projection/sketch", dtype, 40, fault=fault))
