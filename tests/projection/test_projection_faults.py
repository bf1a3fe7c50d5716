"""Each planted fault is caught and named, even in bfloat16."""

import pytest
from in_process import shows


@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("a mean is not undone", "grad: over the batch size"),
        ("examples are mispaired", "grad: wrong values"),
        ("a square weight is not transposed", "grad: wrong values"),
        ("a stale example", "alone: wrong values"),
        ("one unit in the last place high", "grad: wrong values"),  # Only an exact case shows it.
    ],
)
def test_a_wrong_per_example_gradient_is_caught_in_bfloat16(fault, signature):
    assert shows(signature, fault, "projection/per-example", "bfloat16")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("fault", "signature"),
    [
        ("the bias is the first column", "sketch: wrong values"),
        ("a flat gradient is read by columns", "sketch: wrong values"),
        ("heads are interleaved", "sketch: wrong values"),
        ("the last position is lost", "sketch: wrong values"),
        ("divided by the batch size", "sketch: over the batch size"),
        ("a sketch is 64 roundoffs high", "sketch: factor"),
        ("saving loses the last bit", "reloaded: wrong values"),
    ],
)
def test_a_wrong_sketch_is_caught(fault, signature, dtype):
    assert shows(signature, fault, "projection/sketch", dtype, count=40)
