"""Cases of adaptive clipping. Each unit's gradient is sized by that unit's own limit."""

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, Shape
from gradoracle.cases.clipping_units import UnitClipCase, unit_sizes, units_of
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, draw_filler, draw_shape

# A unit's norm as a multiple of its limit.
_CLEAR_RATIOS = (2.0, 0.5, 4.0, 0.0, 2.0**-6, 2.0**6)
_RATIOS = (*_CLEAR_RATIOS, 1.25, 0.8, 1.02, 0.98, 1.0)
# Under a floor on the gradient's norm the result jumps at the limit, and may then go either way.
_LEAST_CONTINUOUS_LIMIT = 2e-6


@st.composite
def unit_clip_cases(draw: st.DrawFn, space: Space) -> UnitClipCase:
    fill, norm_type = draw_filler(draw, space.format), space.choose(draw, "norm_type")
    half = space.dtype == "float16"
    factor = pick(draw, (0.5, 0.125, 2.0) if half else (0.5, 0.01, 0.01, 2.0, 1e-4))
    floor = pick(draw, (1e-3, 1e-3, 0.25) if half else (1e-3, 1e-3, 0.25, 1e-8))
    scale = 2.0 ** pick(draw, (0, 0, -4, -11) if half else (0, 0, -4, -11, -24, 12))
    weights: list[Array] = []
    gradients: list[Array | None] = []
    for index in range(between(draw, 1, 3)):
        shape = _draw_weight_shape(draw)
        direction = units_of(fill(shape))
        spread = fill.random.choice([1.0, 1.0, 0.25, 2.0**-10, 0.0], (len(direction), 1))
        weights.append(space.format.round(units_of(fill(shape, scale)) * spread).reshape(shape))
        limits = factor * np.maximum(unit_sizes(weights[-1], norm_type), floor)
        near, clear = (fill.random.choice(each, len(limits)) for each in (_RATIOS, _CLEAR_RATIOS))
        norms = limits * np.where(limits < _LEAST_CONTINUOUS_LIMIT, clear, near)
        norms = np.minimum(norms, space.format.largest / 4)
        sizes = unit_sizes(direction, norm_type)
        gradient = direction * (norms / np.where(sizes > 0, sizes, 1))[:, None]
        missing = index > 0 and sometimes(draw, 4)
        gradients.append(None if missing else space.format.round(gradient).reshape(shape))
    order = pick(draw, (1, -1))
    return UnitClipCase(
        dtype=space.dtype,
        weights=tuple(weights[::order]),
        gradients=tuple(gradients[::order]),
        factor=factor,
        least_weight_norm=floor,
        norm_type=norm_type,
        layout=pick(draw, LAYOUTS),
        options=space.draw_options(draw),
    )


def _draw_weight_shape(draw: st.DrawFn) -> Shape:
    return pick(draw, ((), (2, 3, 2, 2), (3, 70))) if sometimes(draw, 4) else draw_shape(draw)
