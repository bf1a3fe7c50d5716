"""Cases for the clipping family.

Core cases keep every norm, and the factor that clips it, well inside the dtype's normal range.
"""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import FORMATS, Array
from gradoracle.cases.clipping import (
    ClippedStepsCase,
    Edit,
    ExampleClipCase,
    LongNormCase,
    NormClipCase,
    ValueClipCase,
    norm_of,
    window_norm,
)
from gradoracle.cases.training import StepsCase
from gradoracle.oracle.model.layers import layer_gradients
from gradoracle.strategies.layers import draw_layer
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.training import draw_steps
from gradoracle.strategies.values import LAYOUTS, draw_filler, draw_shapes

# The limit as a multiple of the norm: over, under, at and on both sides of the threshold.
_LIMIT_RATIOS = (2.0, 0.5, 0.25, 0.8, 0.98, 1.0, 1.02, 1.25, 2.0**-8, 2.0**-12, 2.0**10)
_BARELY_OVER = (0.998, 0.9999)
# For a p whose powers would leave the range that suits squares.
_MODEST_EXPONENTS = (0, 3, -3)
# Past the blocks in which kernels sum, with a tail left over.
_LONG_SHAPES = ((300,), (33, 35), (4099,))


@st.composite
def norm_clip_cases(draw: st.DrawFn, space: Space) -> NormClipCase:
    norm_type = space.choose(draw, "norm_type")
    exponents: tuple[int, ...] = (0, 0, 3, -3, -8, -17, -20, -24)
    if space.dtype != "float16":
        exponents += (12, 24, 40, -13, -30, -40)
    if other := space.choose(draw, "other_norm"):
        norm_type, exponents = other, _MODEST_EXPONENTS
    gradients = _draw_gradients(draw, space, 2.0 ** pick(draw, exponents))
    norm = norm_of((gradient for gradient in gradients if gradient is not None), norm_type)
    return NormClipCase(
        dtype=space.dtype,
        gradients=gradients,
        max_norm=_draw_limit(draw, space, norm, _LIMIT_RATIOS + _BARELY_OVER),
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


@st.composite
def extreme_norm_cases(draw: st.DrawFn, space: Space) -> NormClipCase:
    """The gradient, its norm and the result all fit the dtype; what lies between may not."""
    held, norm_type = space.format, space.choose(draw, "norm_type")
    fill = draw_filler(draw, held, ("counting", "integers", "normal", "constant"))
    unit = [fill((between(draw, 1, 4),)) for _ in range(between(draw, 1, 2))]
    top = held.max_exponent
    size = 2.0 ** pick(draw, (0, top, top - 2, top * 3 // 4, 4 - top, -top * 3 // 4, -17))
    gradients = tuple(held.round(g / (norm_of(unit, norm_type) or 1) * size) for g in unit)
    return NormClipCase(
        dtype=space.dtype,
        gradients=gradients,
        max_norm=pick(draw, (1.0, 1e-3, 2.0 ** (6 - top), size / 2)),
        norm_type=norm_type,
        options=space.draw_options(draw),
    )


@st.composite
def long_norm_cases(draw: st.DrawFn, space: Space) -> LongNormCase:
    fill = draw_filler(draw, space.format, ("counting", "constant", "normal"))
    length = pick(draw, (1, 2, 8))
    return LongNormCase(
        dtype=space.dtype,
        pattern=fill((length,), 2.0**-13 if space.dtype == "float16" else 1),
        repeats=2 ** pick(draw, (13, 17, 21, 25)) // length,
        norm_type=space.choose(draw, "norm_type"),
        options=space.draw_options(draw),
    )


@st.composite
def clipped_step_cases(draw: st.DrawFn, space: Space, edited: bool = False) -> ClippedStepsCase:
    loss_scale = space.choose(draw, "loss_scale")
    clip = space.choose(draw, "clip")
    norm_type = space.choose(draw, "norm_type") if clip == "norm" else 2.0
    if space.dtype == "float16":
        exponents: tuple[int, ...] = (0, 0, 4, -3, -7)
        if clip == "norm" and norm_type == 2 and loss_scale == 1:
            exponents += (6, -11)  # The norm fits float16, and its square does not.
        # The scaled gradient must fit, and the weights must not vanish.
        scale = max(2.0 ** pick(draw, exponents) / loss_scale, 2.0**-11)
    elif clip == "norm" and (other := space.choose(draw, "other_norm")):
        norm_type, scale = other, 2.0 ** pick(draw, _MODEST_EXPONENTS)
    else:
        scale = 2.0 ** pick(draw, (0, 0, 0, 4, -4, 16, 36, -17, -21, -30))
    steps = draw_steps(draw, space, scale, loss_scale, pick(draw, (1, 1, 2, 3)))
    window = pick(draw, steps.windows)
    limit = _draw_limit(
        draw, space, window_norm(window, math.inf if clip == "value" else norm_type)
    )
    edit = _draw_edit(draw, space, steps, window_norm(window, math.inf)) if edited else None
    if not edited and (kind := space.choose(draw, "non_finite")):
        _spoil(draw, steps, kind)
    return ClippedStepsCase(
        **vars(steps),
        clip=clip,
        limit=float(space.format.round(limit)) if clip == "value" else limit,
        norm_type=norm_type,
        inspect=sometimes(draw),
        edit=edit,
    )


def edited_step_cases(space: Space) -> st.SearchStrategy[ClippedStepsCase]:
    return clipped_step_cases(space, edited=True)


@st.composite
def example_clip_cases(draw: st.DrawFn, space: Space) -> ExampleClipCase:
    fill = draw_filler(draw, space.format)
    splitting = space.choose(draw, "passes")
    passes = 1 if splitting == "one" else between(draw, 2, 3)
    examples = passes * between(draw, 1, 4 // passes + 1)
    # In float16, squared norms must fit as well as norms.
    exponents = (-4, -5) if space.dtype == "float16" else (0, 0, 0, 10, -6, -21)
    sizes = 2.0 ** (pick(draw, exponents) - fill.random.integers(0, 3, examples))
    layers = []
    for _ in range(pick(draw, (1, 1, 2, 3))):
        layer = draw_layer(draw, space.choose(draw, "layer"), examples, fill)
        layers.append(replace(layer, upstream=space.format.round((layer.upstream.T * sizes).T)))
    gradients = [g for layer in layers for g in layer_gradients(layer).values()]
    per_layer = space.choose(draw, "per_layer")
    chosen = between(draw, 0, examples - 1)
    groups = [[gradient] for gradient in gradients] if per_layer else [gradients]
    norms = (norm_of((gradient[chosen] for gradient in group), 2) for group in groups)
    return ExampleClipCase(
        dtype=space.dtype,
        layers=tuple(layers),
        limits=tuple(_draw_limit(draw, space, norm, _LIMIT_RATIOS[:8]) for norm in norms),
        per_layer=per_layer,
        expected_batch_size=between(draw, 1, 6) if sometimes(draw) else None,
        passes=passes,
        virtual_steps=splitting == "virtual",
        options=space.draw_options(draw),
    )


def _draw_edit(draw: st.DrawFn, space: Space, steps: StepsCase, largest: float) -> Edit:
    # A library need not hold a gradient for a parameter that a window leaves out.
    editable = tuple(
        index
        for index in range(len(steps.shapes))
        if all(any(m[0][index] is not None for m in window) for window in steps.windows)
    )
    chosen = editable[: between(draw, 1, len(editable))] if sometimes(draw, 3) else editable
    if sometimes(draw):
        return Edit(kind="multiply", amount=pick(draw, (0.25, 4.0, 2.0**-5)), parameters=chosen)
    amount = space.format.round(largest * pick(draw, (0.5, 0.125, 0.75)))
    return Edit(kind="clamp", amount=float(amount), parameters=chosen)


def _spoil(draw: st.DrawFn, steps: StepsCase, kind: str) -> None:
    """Make one element non-finite, on one rank in one microbatch of one step."""
    gradients = pick(draw, pick(draw, pick(draw, steps.windows)))
    gradient = pick(draw, [gradient for gradient in gradients if gradient is not None])
    value = np.nan if kind == "nan" else np.inf
    if kind == "overflow" and steps.loss_scale >= 8 * steps.microbatches:
        value = 2.0 ** FORMATS[steps.dtype].max_exponent
    gradient.flat[pick(draw, (0, -1, gradient.size // 2))] = value * pick(draw, (1, -1))


def _draw_gradients(draw: st.DrawFn, space: Space, scale: float) -> tuple[Array | None, ...]:
    fill = draw_filler(draw, space.format)
    shapes = draw_shapes(draw, most=6)
    match pick(draw, ("few",) * 7 + ("long", "long", "many")):
        case "long":
            shapes[-1] = pick(draw, _LONG_SHAPES)
            # The 1-norm must still fit float16.
            scale = min(scale, 2.0**-2) if space.dtype == "float16" else scale
        case "many":
            # Mostly 35 more tensors. Offering 1 lets a failure that needs just two shrink to two.
            shapes += [(2,)] * pick(draw, (1, 35, 35, 35, 35, 35))
    gradients: list[Array | None] = [fill(shape, scale) for shape in shapes]
    for extra in (None, (), (0, 2)):
        if sometimes(draw, 5):
            position = between(draw, 0, len(gradients))
            gradients.insert(position, None if extra is None else fill(extra, scale))
    return tuple(gradients)


def _draw_limit(
    draw: st.DrawFn, space: Space, norm: float, ratios: tuple[float, ...] = _LIMIT_RATIOS
) -> float:
    limit = (norm or 1.0) * pick(draw, ratios)
    if space.dtype == "float16":
        limit = min(max(limit, 2.0**-10), 2.0**14)
    return limit
