"""Cases for the normalizers. `normalization_steps` draws those for whole optimizers.

Core cases keep a normalizer's factors, and the raw gradient, inside the dtype's range.
Range cases keep only the inputs and the result there.
"""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import FORMATS, Array, DType, Shape
from gradoracle.cases.normalization import ConversionCase, NormalizeCase
from gradoracle.cases.normalization_moments import FactoredMoments, FullMoments, Moments
from gradoracle.cases.projection_sketches import SketchCase, Sketched, TransformerCase
from gradoracle.strategies.projection import draw_linear_sketch, transformer_cases
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, Filler, draw_filler

# Around 1, around each default epsilon and its square, and large. Zeros are drawn apart.
_SCALES = (1.0, 1.0, 1e-4, 1e-8, 1e-16, 1e-30, 1e4, 1e12)
_FLOAT16_SCALES = (1.0, 1.0, 2.0**-6, 2.0**10)
_OCTAVES = 3
"""How far single moments lie from their scale, in each direction."""


@st.composite
def normalize_cases(draw: st.DrawFn, space: Space) -> NormalizeCase:
    fill = draw_filler(draw, space.format)
    leading = pick(draw, ((), (2,), (3,), (2, 3)))
    shape = _draw_weight_shape(draw)
    bias = sometimes(draw)
    return NormalizeCase(
        dtype=space.dtype,
        moments=_draw_moments(draw, space, fill, shape, bias),
        weight=fill((*leading, *shape)),
        bias=fill((*leading, shape[0])) if bias else None,
        epsilon=pick(draw, (None, None, None, 0.5, 2.0**-10)),
        layout=pick(draw, LAYOUTS),
        options=space.draw_options(draw),
    )


@st.composite
def conversion_cases(draw: st.DrawFn, space: Space) -> ConversionCase:
    scales = (1.0, 2.0**-3, 2.0**3) if space.dtype == "float16" else (1.0, 1e-8, 1e-16, 1e12)
    return _draw_conversion(draw, space, pick(draw, scales), pick(draw, (0,) * 8 + (0.3, 0.3, 1)))


@st.composite
def conversion_range_cases(draw: st.DrawFn, space: Space) -> ConversionCase:
    """Moments at the ends of the dtype's range, where the product of two lies outside it."""
    reach = 0.7 * space.format.max_exponent
    return _draw_conversion(draw, space, 2.0 ** int(pick(draw, (-reach, reach))), 0)


@st.composite
def normalized_sketch_cases(draw: st.DrawFn, space: Space) -> SketchCase:
    fill = draw_filler(draw, space.format)
    case = draw_linear_sketch(draw, space, fill)

    def with_moments(part: Sketched) -> Sketched:
        moments = _draw_moments(draw, space, fill, _weight_shape(part), part.layer.bias)
        return replace(part, moments=moments)

    others = [part if sometimes(draw, 5) else with_moments(part) for part in case.layers[1:]]
    return replace(case, layers=(with_moments(case.layers[0]), *others))


@st.composite
def sketch_range_cases(draw: st.DrawFn, space: Space) -> SketchCase:
    """Float32 moments that fit their gradients, as in training: the result is of about size 1."""
    fill = draw_filler(draw, space.format, ("counting", "integers", "normal"))
    case = draw_linear_sketch(draw, space, fill)
    input_exponent = pick(draw, (0, -6, -10, 6, 10))
    upstream_exponent = pick(draw, (0, -8, -13, 4, 10))
    scale = 4.0 ** (input_exponent + upstream_exponent) * pick(draw, (1.0, 2.0**-7))
    part = case.layers[0]
    layer = replace(
        part.layer,
        inputs=fill(part.layer.inputs.shape, 2.0**input_exponent),
        upstream=fill(part.layer.upstream.shape, 2.0**upstream_exponent),
        bias=False,
    )
    kind = space.choose(draw, "normalizer")
    moments = _moments(kind, fill, _weight_shape(part), False, "float32", scale, 0)
    part = replace(part, layer=layer, moments=moments, heads=None)
    return replace(case, layers=(part,), reload=False)


@st.composite
def normalized_transformer_cases(draw: st.DrawFn, space: Space) -> TransformerCase:
    return replace(draw(transformer_cases(space)), normalizer=space.choose(draw, "normalizer"))


def _draw_conversion(draw: st.DrawFn, space: Space, scale: float, zeros: float) -> ConversionCase:
    fill = draw_filler(draw, space.format, ("normal",))
    kind, shape = space.choose(draw, "normalizer"), _draw_weight_shape(draw)
    moments = _moments(kind, fill, shape, sometimes(draw), space.dtype, scale, zeros)
    return ConversionCase(dtype=space.dtype, moments=moments, options=space.draw_options(draw))


def _draw_weight_shape(draw: st.DrawFn) -> Shape:
    return between(draw, 1, 5), between(draw, 1, 5)


def _weight_shape(part: Sketched) -> Shape:
    return part.layer.upstream.shape[-1], part.layer.inputs.shape[-1]


def _draw_moments(draw: st.DrawFn, space: Space, fill: Filler, shape: Shape, bias: bool) -> Moments:
    half = space.dtype.endswith("16")
    dtype: DType = "float32" if half and not sometimes(draw, 3) else space.dtype
    scale = pick(draw, _FLOAT16_SCALES if space.dtype == "float16" else _SCALES)
    # Beside a zero, Adafactor multiplies by 1e30 · √(mean r), which must stay finite.
    zeros = pick(draw, (0, 0, 0, 0.3, 1)) if space.dtype != "float16" and scale <= 1 else 0
    return _moments(space.choose(draw, "normalizer"), fill, shape, bias, dtype, scale, zeros)


def _moments(
    kind: str, fill: Filler, shape: Shape, bias: bool, dtype: DType, scale: float, zeros: float
) -> Moments:
    def values(*size: int) -> Array:
        spread = 2.0 ** fill.random.uniform(-_OCTAVES, _OCTAVES, size)
        if fill.pattern == "counting":
            spread = 4.0 ** np.rint(np.log2(spread) / _OCTAVES)
        return FORMATS[dtype].round(scale * spread * (fill.random.random(size) >= zeros))

    for_bias = values(shape[0]) if bias else None
    if kind == "adam":
        return FullMoments(weight=values(*shape), bias=for_bias, dtype=dtype)
    return FactoredMoments(row=values(shape[0]), col=values(shape[1]), bias=for_bias, dtype=dtype)
