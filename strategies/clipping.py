"""Cases for the clipping family.

Core cases keep every norm, and the factor that clips it, well inside the dtype's normal range.
"""

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array
from gradoracle.cases.clipping import NormClipCase, ValueClipCase, norm_of
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, draw_filler, draw_shapes

# The limit as a multiple of the norm: over, under, at and on both sides of the threshold.
_LIMIT_RATIOS = (2.0, 0.5, 0.25, 0.8, 0.98, 1.0, 1.02, 1.25, 2.0**-8, 2.0**-12, 2.0**10)


@st.composite
def norm_clip_cases(draw: st.DrawFn, space: Space) -> NormClipCase:
    norm_type = space.choose(draw, "norm_type")
    exponents: tuple[int, ...] = (0, 0, 3, -3, -8, -17, -20, -24)
    if space.dtype != "float16":
        exponents += (12, 24, 40, -13, -30, -40)
    gradients = _draw_gradients(draw, space, 2.0 ** pick(draw, exponents))
    norm = norm_of((gradient for gradient in gradients if gradient is not None), norm_type)
    return NormClipCase(
        dtype=space.dtype,
        gradients=gradients,
        max_norm=_draw_limit(draw, space, norm),
        norm_type=norm_type,
        layout=pick(draw, LAYOUTS),
        options=space.draw_options(draw),
    )


@st.composite
def value_clip_cases(draw: st.DrawFn, space: Space) -> ValueClipCase:
    scale = 2.0 ** pick(draw, (0, 0, 6, -6, -12))
    gradients = _draw_gradients(draw, space, scale)
    if sometimes(draw, 8) and gradients[-1] is not None and gradients[-1].size:
        gradients[-1].flat[-1] = pick(draw, (np.inf, -np.inf))
    return ValueClipCase(
        dtype=space.dtype,
        gradients=gradients,
        limit=float(space.format.round(scale * pick(draw, (1.0, 0.3, 2.5, 0.01, 100.0)))),
        layout=pick(draw, LAYOUTS),
        options=space.draw_options(draw),
    )


def _draw_gradients(draw: st.DrawFn, space: Space, scale: float) -> tuple[Array | None, ...]:
    fill = draw_filler(draw, space.format)
    gradients: list[Array | None] = [fill(shape, scale) for shape in draw_shapes(draw, most=6)]
    for extra in (None, (), (0, 2)):
        if sometimes(draw, 5):
            position = between(draw, 0, len(gradients))
            gradients.insert(position, None if extra is None else fill(extra, scale))
    return tuple(gradients)


def _draw_limit(draw: st.DrawFn, space: Space, norm: float) -> float:
    limit = (norm or 1.0) * pick(draw, _LIMIT_RATIOS)
    if space.dtype == "float16":
        limit = min(max(limit, 2.0**-10), 2.0**14)
    return limit
