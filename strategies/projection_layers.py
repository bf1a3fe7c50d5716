"""Draw any layer whose per-example gradients can be asked for."""

from dataclasses import replace

from hypothesis import strategies as st

from gradoracle.cases.layers import Embedding
from gradoracle.cases.projection_layers import AnyLayer, Bag, ChannelNorm, FeatureNorm
from gradoracle.strategies.layers import draw_layer
from gradoracle.strategies.space import between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, Filler

POSITION_WISE = ("linear", "embedding", "layer-norm", "rms-norm")
"""These treat all leading axes alike, so the example need not come first."""

# A large one shows where it is added, or that it is not.
_EPSILONS = (1e-5, 2.0**-7, 0.5)


def draw_any_layer(draw: st.DrawFn, kind: str, examples: int, fill: Filler) -> AnyLayer:
    if kind in ("layer-norm", "rms-norm"):
        return _draw_feature_norm(draw, kind == "layer-norm", examples, fill)
    if kind in ("group-norm", "instance-norm"):
        return _draw_channel_norm(draw, kind == "group-norm", examples, fill)
    if kind == "embedding-bag":
        return _draw_bag(draw, examples, fill)
    return draw_layer(draw, kind, examples, fill)


def refilled(layer: AnyLayer, fill: Filler) -> AnyLayer:
    """The same layer with other data."""
    upstream = fill(layer.upstream.shape)
    if isinstance(layer, Embedding | Bag):
        rows = fill.random.integers(0, layer.rows, layer.inputs.shape)
        return replace(layer, inputs=rows, upstream=upstream)
    return replace(layer, inputs=fill(layer.inputs.shape), upstream=upstream)


def with_positions(layer: AnyLayer) -> AnyLayer:
    """A position-wise layer with at least one axis between its examples and its features."""
    if layer.upstream.ndim > 1 + getattr(layer, "axes", 1):
        return layer
    return replace(layer, inputs=layer.inputs[:, None], upstream=layer.upstream[:, None])  # type: ignore[arg-type]


def _draw_feature_norm(draw: st.DrawFn, centered: bool, examples: int, fill: Filler) -> FeatureNorm:
    axes = pick(draw, (1, 1, 2))
    positions = [between(draw, 1, 3) for _ in range(between(draw, 0, 2))]
    shape = (examples, *positions, *(between(draw, 2, 5) for _ in range(axes)))
    return FeatureNorm(
        inputs=fill(shape),
        upstream=fill(shape),
        axes=axes,
        centered=centered,
        epsilon=pick(draw, _EPSILONS),
        bias=centered and not sometimes(draw, 4),
        layout=pick(draw, ("contiguous", *LAYOUTS)),
    )


def _draw_channel_norm(draw: st.DrawFn, grouped: bool, examples: int, fill: Filler) -> ChannelNorm:
    groups = between(draw, 1, 3)
    size = [between(draw, 2, 3) for _ in range(between(draw, 1, 3))]
    shape = (examples, groups * between(draw, 1, 2), *size)
    return ChannelNorm(
        inputs=fill(shape),
        upstream=fill(shape),
        groups=groups if grouped else None,
        epsilon=pick(draw, _EPSILONS),
        layout=pick(draw, ("contiguous", "contiguous", "channels-last", *LAYOUTS)),
    )


def _draw_bag(draw: st.DrawFn, examples: int, fill: Filler) -> Bag:
    rows, longest = pick(draw, (1, 3, 7, 12)), between(draw, 1, 3)
    return Bag(
        inputs=fill.random.integers(0, rows, (examples, longest)),
        upstream=fill((examples, between(draw, 1, 3))),
        lengths=tuple(fill.random.integers(1, longest + 1, examples).tolist()),
        rows=rows,
        mode="mean" if sometimes(draw) else "sum",
    )
