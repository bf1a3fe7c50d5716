"""Correct code in real arithmetic passes, and subtly wrong code does not."""

import math
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from in_process import cases_of, signatures, verdicts

from gradoracle.cases import FORMATS
from gradoracle.cases.clipping import norm_of

DTYPES = ["float64", "float32", "bfloat16", "float16"]


def native(case):
    return np.dtype(ml_dtypes.bfloat16 if case.dtype == "bfloat16" else case.dtype)


def clip(case, *, divide=False, epsilon=1e-6, bias=1.0, clamp=True, skip_last=False):
    """Norms of tensors in the dtype, each summed sequentially in at least float32."""
    held = native(case)
    wide = np.float64 if case.dtype == "float64" else np.float32

    def norm(values):
        sizes = np.abs(np.append(values, 0)).astype(wide)
        if case.norm_type == math.inf:
            return sizes.max().astype(held)
        total = np.cumsum(sizes ** wide(case.norm_type))[-1]
        return (total ** wide(1 / case.norm_type)).astype(held)

    norms = [float(norm(gradient)) for gradient in case.present.values()]
    total = norm(norms[:-1] if skip_last and len(norms) > 3 else norms)
    padded = wide(total) + wide(epsilon)
    outputs = {"norm": total}
    for index, gradient in case.present.items():
        if divide:
            scaled = gradient.astype(wide) / max(padded / wide(case.max_norm), wide(1))
        else:
            factor = (wide(case.max_norm) / padded).astype(held)
            scaled = gradient.astype(held) * (min(factor, held.type(1)) if clamp else factor)
        clipped = padded > case.max_norm
        outputs[f"grad/p{index}"] = (scaled.astype(float) * (bias if clipped else 1)).astype(held)
    return outputs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("divide", [False, True])
def test_correct_norm_clipping_passes_and_is_rarely_weak(dtype, divide):
    found = list(verdicts("clipping/global-norm", partial(clip, divide=divide), 120, dtype))
    assert not [(case.describe(), v.mismatches) for case, v in found if v.mismatches]
    assert sum(verdict.weak for _, verdict in found) < len(found) / 10


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_error_of_32_roundoffs_is_caught(dtype):
    biased = partial(clip, bias=1 + 32 * FORMATS[dtype].roundoff)
    assert "grad: wrong values" in signatures("clipping/global-norm", biased, 60, dtype)


@pytest.mark.parametrize("fault", [{"epsilon": 1e-8}, {"clamp": False}, {"skip_last": True}])
def test_a_wrong_formula_is_caught(fault):
    assert signatures("clipping/global-norm", partial(clip, **fault), 60)


def steps(case, *, clip_before_unscaling=False, clip_each_rank=False, skips=True):
    weights = [np.zeros(shape) for shape in case.shapes]
    outputs = {}

    def clipped(gradients, scale=1.0):
        norm = norm_of(gradients, case.norm_type)
        if case.clip == "value":
            return [np.clip(gradient, -case.limit, case.limit) for gradient in gradients], norm
        factor = min(1, case.limit / (norm * scale + 1e-6)) if case.clip == "norm" else 1
        return [gradient * factor for gradient in gradients], norm

    for step, window in enumerate(case.windows):
        ranks = [
            [
                sum((m[rank][i] for m in window if m[rank][i] is not None), np.zeros(shape))
                / len(window)
                for i, shape in enumerate(case.shapes)
            ]
            for rank in range(case.world_size)
        ]
        if clip_each_rank:
            ranks = [clipped(gradients)[0] for gradients in ranks]
        mean = [np.mean(column, axis=0) for column in zip(*ranks, strict=True)]
        update, norm = clipped(mean, case.loss_scale if clip_before_unscaling else 1)
        skipped = skips and case.overflows(window)
        for i, group in enumerate(case.groups):
            weights[i] = weights[i] - (0 if skipped else case.learning_rates[group] * update[i])
            outputs |= {f"grad/step{step}/p{i}": update[i], f"weight/step{step}/p{i}": weights[i]}
            if case.inspect:
                outputs[f"gradient/step{step}/p{i}"] = mean[i]
        outputs |= {f"norm/step{step}": norm, f"skipped/step{step}": skipped}
    return outputs


def test_correct_steps_pass():
    assert not signatures("clipping/step", steps, 40, "float32", 3)


@pytest.mark.parametrize(
    "fault", [{"clip_before_unscaling": True}, {"clip_each_rank": True}, {"skips": False}]
)
def test_wrong_steps_are_caught_by_a_small_budget(fault):
    assert signatures("clipping/step", partial(steps, **fault), 14, "float32", 2)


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
