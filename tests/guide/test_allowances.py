"""The worked example of docs/allowances.md."""

from pathlib import Path

import numpy as np

from gradoracle import Observation, Variant
from gradoracle.cases.clipping import NormClipCase
from gradoracle.conformance.properties import all_properties

PAGE = (Path(__file__).parents[2] / "docs" / "allowances.md").read_text(encoding="utf-8")


def targets(dtype):
    case = NormClipCase(dtype=dtype, gradients=(np.array([3.0, 4.0]),), max_norm=1.0, norm_type=2.0)
    variant = Variant(name="any", operation="clip_by_norm")
    verdict = all_properties()["clipping/global-norm"].judge(variant, dtype)(
        case, [Observation({})]
    )
    return [verdict.expected[name].targets[0] for name in ("norm", "grad/p0")]


def test_its_figures_are_the_oracles():
    norm, gradient = targets("bfloat16")
    first, second = gradient.allowance
    figures = (
        f"| {norm.allowance:.2f} | [{first:.3f}, {second:.3f}] |",
        f"| {norm.norm_allowance:.2f} | {gradient.norm_allowance:.3f} |",
        f"{gradient.ratio(np.array([0.6015625, 0.80078125])):.2f} of the allowance",
        f"{gradient.ratio(np.array([0.63, 0.84])):.1f} times the allowance",
        f"allow {targets('float32')[1].norm_allowance:.1e}",
    )
    assert [figure for figure in figures if figure not in PAGE] == []
