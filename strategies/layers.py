"""Draw layers with their options, inputs and upstream gradients."""

from typing import Literal, get_args

from hypothesis import strategies as st

from gradoracle.cases import Shape
from gradoracle.cases.layers import Convolution, Embedding, Layer, Linear, PaddingMode, Window
from gradoracle.strategies.space import between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, Filler

LAYER_KINDS = ("linear", "conv2d", "embedding", "conv1d", "conv3d")
LONG_SEQUENCES = (17, 40, 70)
"""Past the sizes of blocks in which kernels and chunked loops tend to work."""


def draw_layer(draw: st.DrawFn, kind: str, examples: int, fill: Filler) -> Layer:
    if kind == "linear":
        return draw_linear(draw, examples, fill)
    if kind == "embedding":
        return draw_embedding(draw, examples, fill)
    return draw_convolution(draw, int(kind.removeprefix("conv")[0]), examples, fill)


def draw_linear(draw: st.DrawFn, examples: int, fill: Filler) -> Linear:
    leading = (examples, *_draw_positions(draw))
    return Linear(
        inputs=fill((*leading, between(draw, 1, 5))),
        upstream=fill((*leading, between(draw, 1, 5)), upstream_scale(leading)),
        bias=sometimes(draw),
        layout=pick(draw, ("contiguous", *LAYOUTS)),
    )


def draw_embedding(draw: st.DrawFn, examples: int, fill: Filler) -> Embedding:
    leading = (examples, *_draw_positions(draw))
    rows = between(draw, 1, 5)
    return Embedding(
        inputs=fill.random.integers(0, rows, leading),
        upstream=fill((*leading, between(draw, 1, 4)), upstream_scale(leading)),
        rows=rows,
        padding_index=between(draw, 0, rows - 1) if rows > 1 and sometimes(draw, 3) else None,
    )


def draw_convolution(
    draw: st.DrawFn, axes: int, examples: int, fill: Filler, *, grouped: bool = True
) -> Convolution:
    window = _draw_window(draw, axes)
    # Reflection needs an input that is longer than the padding.
    size = tuple(
        max(span - sum(pad), max(pad) + (window.padding_mode != "circular"), 1)
        + between(draw, 0, 5 - axes)
        for span, pad in zip(window.spans, window.pads, strict=True)
    )
    groups = pick(draw, (1, 1, 2, 3)) if grouped else 1
    return Convolution(
        inputs=fill((examples, groups * between(draw, 1, 3), *size)),
        upstream=fill((examples, groups * between(draw, 1, 3), *window.output_size(size))),
        window=window,
        groups=groups,
        bias=sometimes(draw),
        layout=pick(draw, ("contiguous",) * 4 + ("channels-last", *LAYOUTS[1:])),
    )


def upstream_scale(leading: Shape) -> float:
    """Keeps the sum over a long sequence within float16, as a mean loss would."""
    return 2.0**-4 if max(leading[1:], default=0) >= LONG_SEQUENCES[0] else 1.0


def _draw_window(draw: st.DrawFn, axes: int) -> Window:
    def each(low: int, high: int) -> Shape:
        return tuple(between(draw, low, high) for _ in range(axes))

    ones = (1,) * axes
    padding: Shape | Literal["same", "valid"] = (0,) * axes
    match pick(draw, ("none", "numbers", "numbers", "same", "valid")):
        case "numbers":
            padding = each(0, 2 if axes < 3 else 1)
        case "same":
            padding = "same"
        case "valid":
            padding = "valid"
    modes: tuple[PaddingMode, ...] = ("zeros", "zeros", *get_args(PaddingMode))
    return Window(
        kernel=each(1, 3 if axes < 3 else 2),
        stride=each(1, 3) if padding != "same" and sometimes(draw) else ones,
        dilation=each(1, 2) if sometimes(draw, 3) else ones,
        padding=padding,
        padding_mode=pick(draw, modes),
    )


def _draw_positions(draw: st.DrawFn) -> Shape:
    if sometimes(draw, 7):
        return (pick(draw, LONG_SEQUENCES),)
    return tuple(between(draw, 1, 4) for _ in range(pick(draw, (0, 1, 1, 2))))
