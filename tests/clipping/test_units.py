"""Adaptive clipping, against what defines it."""

import numpy as np
import pytest
from in_process import cases_of

from gradoracle.oracle.clipping import clip_by_unit


def test_each_unit_keeps_its_direction_and_ends_at_the_smaller_of_norm_and_limit():
    for case in cases_of("clipping/adaptive", 15, "float64"):
        floor, p = case.least_weight_norm, case.norm_type
        for index, gradient in case.present.items():
            weight = case.weights[index]
            clipped = clip_by_unit(gradient, weight, case.factor, floor, p, least_gradient_norm=0)
            units = (each if each.ndim > 1 else [each] for each in (gradient, weight, clipped))
            for before, own, after in zip(*units, strict=True):
                norm, size = (np.linalg.norm(np.ravel(each), p) for each in (before, own))
                target = min(norm, case.factor * max(size, floor))
                assert after * norm == pytest.approx(before * target, rel=1e-12, abs=0)


def test_a_tiny_norm_over_its_limit_is_divided_by_the_floor():
    clipped = clip_by_unit(np.array([5e-7]), np.zeros(1), 1e-4)
    assert clipped == pytest.approx([5e-7 * 1e-7 / 1e-6], abs=0, rel=1e-12)
