"""Low-rank projections, alone and inside an optimizer."""

from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, Shape
from gradoracle.cases.low_rank import LowRankAdafactorCase, LowRankAdamCase, LowRankCase, Projection
from gradoracle.cases.normalization_steps import OptimizerCase
from gradoracle.strategies.normalization_steps import adafactor_cases, adam_cases
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, Filler, draw_filler, draw_shape

_SIDE_LENGTHS = (1, 2, 2, 3, 3, 4, 5, 9)
_SPECTRA = ("any", "any", "any", "falling", "close", "equal")


@st.composite
def low_rank_cases(draw: st.DrawFn, space: Space) -> LowRankCase:
    fill, shape = draw_filler(draw, space.format), _draw_matrix_shape(draw)
    if sometimes(draw, 12):
        shape = pick(draw, ((33, 40), (40, 33)))  # Past the size at which an SVD divides its work.
    exponents = (0, 0, -6, 4) if space.dtype == "float16" else (0, 0, -10, -40, 20)
    scale, spectrum = 2.0 ** pick(draw, exponents), pick(draw, _SPECTRA)
    return LowRankCase(
        dtype=space.dtype,
        gradients=tuple(
            space.format.round(_matrix(fill, shape, spectrum) * scale)
            for _ in range(pick(draw, (1, 2, 4, 5)))
        ),
        projection=_draw_projection(draw, space, min(shape)),
        first_step=pick(draw, (0, 0, 1, 199)),
        layout=pick(draw, LAYOUTS),
        options=space.draw_options(draw),
    )


@st.composite
def low_rank_adam_cases(draw: st.DrawFn, space: Space) -> LowRankAdamCase:
    plain = _with(space, decoupled=True, amsgrad=False, maximize=False)
    case = draw(adam_cases(plain, _draw_parameter_shape))
    bias_correction = space.choose(draw, "bias_correction")
    return LowRankAdamCase(**_projected(draw, space, case), bias_correction=bias_correction)


@st.composite
def low_rank_adafactor_cases(draw: st.DrawFn, space: Space) -> LowRankAdafactorCase:
    case = draw(adafactor_cases(_with(space, maximize=False), _draw_parameter_shape))
    return LowRankAdafactorCase(**_projected(draw, space, case))


def _with(space: Space, **fixed: bool) -> Space:
    return replace(space, choices={**space.choices, **{n: (value,) for n, value in fixed.items()}})


def _projected(draw: st.DrawFn, space: Space, case: OptimizerCase) -> dict[str, Any]:
    """The case's fields, with a projection for most groups that hold nothing but matrices."""
    projections: list[Projection | None] = []
    for number in range(len(case.groups)):
        shapes = [p.initial.shape for p in case.parameters if p.group == number]
        chosen = all(len(shape) == 2 for shape in shapes) and not (
            any(projections) and sometimes(draw, 3)
        )
        projections.append(_draw_projection(draw, space, min(shapes[0])) if chosen else None)
    return {**vars(case), "projections": tuple(projections)}


def _draw_projection(draw: st.DrawFn, space: Space, shorter: int) -> Projection:
    return Projection(
        rank=between(draw, 1, max(shorter - 1, 1))
        if not sometimes(draw, 3)
        else shorter + between(draw, 0, 1),
        side=space.choose(draw, "side"),
        scale=pick(draw, (1.0, 0.25, 3.0)),
        interval=pick(draw, (200, 1, 2, 2, 3)),
    )


def _draw_matrix_shape(draw: st.DrawFn) -> Shape:
    return pick(draw, _SIDE_LENGTHS), pick(draw, _SIDE_LENGTHS)


def _draw_parameter_shape(draw: st.DrawFn) -> Shape:
    return draw_shape(draw) if sometimes(draw, 8) else _draw_matrix_shape(draw)


def _matrix(fill: Filler, shape: Shape, spectrum: str) -> Array:
    """The gaps between singular values decide how well the vectors are determined."""
    values = fill(shape)
    if spectrum == "any":
        return values
    left, _, right = np.linalg.svd(fill.random.standard_normal(shape), full_matrices=False)
    ratio = {"falling": 0.125, "close": 0.98, "equal": 1.0}[spectrum]
    return np.asarray(left * ratio ** np.arange(min(shape)) @ right)
