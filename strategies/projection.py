"""Cases for the projection family."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import IntArray
from gradoracle.cases.layers import Convolution, Linear, Window
from gradoracle.cases.projection import MatricesCase, PerExampleCase
from gradoracle.cases.projection_sketches import (
    DocumentLoss,
    Projection,
    SketchCase,
    Sketched,
    TransformerCase,
)
from gradoracle.strategies.layers import LONG_SEQUENCES, draw_convolution, upstream_scale
from gradoracle.strategies.projection_layers import (
    POSITION_WISE,
    draw_any_layer,
    refilled,
    with_positions,
)
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import LAYOUTS, Filler, draw_filler

# Signs over the root of 1, 4 or 16 are powers of two, which leads to exact cases.
_SIZES = (1, 2, 3, 4, 4, 7, 16)
_WIDTHS = (1, 2, 3, 4, 5, 9)
_SEEDS = (0, 1, 2, 10, 2**32, 2**32 + 1)


@st.composite
def per_example_cases(draw: st.DrawFn, space: Space) -> PerExampleCase:
    fill = draw_filler(draw, space.format)
    mean_loss = space.choose(draw, "mean_loss")
    # Multiplying by a power of two adds no rounding to what is being judged.
    examples = pick(draw, (1, 2, 4) if mean_loss else (1, 2, 2, 3, 3, 3, 5, 9))
    kinds = space.choices["layer"]
    position_wise = [kind for kind in kinds if kind in POSITION_WISE]
    sequence_first = bool(position_wise) and space.choose(draw, "sequence_first")
    layers = [
        draw_any_layer(
            draw, str(pick(draw, position_wise if sequence_first else kinds)), examples, fill
        )
        for _ in range(pick(draw, (1, 1, 1, 2)))
    ]
    if sequence_first:
        layers = list(map(with_positions, layers))
    return PerExampleCase(
        dtype=space.dtype,
        layers=tuple(layers),
        second_call=refilled(layers[0], fill) if space.choose(draw, "called_twice") else None,
        transposed=any(x.kind == "linear" for x in layers) and space.choose(draw, "transposed"),
        mean_loss=mean_loss,
        sequence_first=sequence_first,
        options=space.draw_options(draw),
    )


@st.composite
def sketch_cases(draw: st.DrawFn, space: Space) -> SketchCase:
    fill = draw_filler(draw, space.format)
    kind = space.choose(draw, "layer")
    if kind == "linear":
        return draw_linear_sketch(draw, space, fill, long=sometimes(draw, 8))
    examples = between(draw, 1, 3)
    if kind == "conv1d" and sometimes(draw):
        layer = _draw_pointwise_convolution(draw, examples, fill)
    else:
        layer = draw_convolution(draw, int(kind[4]), examples, fill, grouped=False)
    return SketchCase(
        dtype=space.dtype,
        layers=(Sketched(layer=layer),),
        projection=draw_projection(draw, space) if sometimes(draw, 3) else None,
        include_bias=sometimes(draw),
        options=space.draw_options(draw),
    )


@st.composite
def transformer_cases(draw: st.DrawFn, space: Space) -> TransformerCase:
    seed, vocabulary = between(draw, 0, 2**16 - 1), 11
    random = np.random.default_rng(seed)
    lengths = [between(draw, 2, 6) for _ in range(between(draw, 1, 3))]
    return TransformerCase(
        dtype=space.dtype,
        architecture=space.choose(draw, "architecture"),
        blocks=pick(draw, (1, 1, 2)),
        heads=between(draw, 1, 3),
        head_size=4,
        hidden=pick(draw, (4, 6, 8, 12)),
        vocabulary=vocabulary,
        documents=tuple(tuple(random.integers(0, vocabulary, n).tolist()) for n in lengths),
        seed=seed,
        projection=draw_projection(draw, space) if not sometimes(draw, 4) else None,
        include_bias=sometimes(draw),
        split_heads=space.choose(draw, "heads"),
        per_token=space.choose(draw, "per_token"),
        loss=_draw_loss(draw, space, lengths),
        options=space.draw_options(draw),
    )


def _draw_loss(draw: st.DrawFn, space: Space, lengths: list[int]) -> DocumentLoss | None:
    if not pick(draw, space.choices.get("judged_loss", (False,))):
        return None
    log_odds = space.choose(draw, "log_odds")
    prompts, weighted = sometimes(draw), sometimes(draw, 3)
    return DocumentLoss(
        function="log-odds" if log_odds else "cross-entropy",
        reduction="mean" if sometimes(draw) else "sum",
        label_smoothing=0.25 if not log_odds and space.choose(draw, "smoothed_loss") else 0.0,
        prompts=tuple(between(draw, 1, length - 1) for length in lengths) if prompts else None,
        weights=tuple(pick(draw, (0.5, -1.0, 1.5)) for _ in lengths) if weighted else None,
    )


@st.composite
def matrices_cases(draw: st.DrawFn, space: Space) -> MatricesCase:
    projection = draw_projection(draw, space)
    # Small matrices show a wrong scale of signs. Only large ones give the other tests power.
    if projection.sides == "flat":
        shapes = ((1, 2, 1), (3, 2, 5), (64, 8, 8), (256, 16, 20), (256, 20, 16), (2, 260, 260))
    else:
        shapes = ((1, 2, 1), (3, 2, 5), (8, 64, 64), (64, 24, 200), (256, 64, 300), (256, 300, 64))
    size, outputs, inputs = pick(draw, shapes)
    seeds = [projection.seed]
    if projection.seed is not None:
        others = [projection.seed + 1, projection.seed + 2**32]
        seeds.append(pick(draw, [*others, None] if False in space.choices["seeded"] else others))
    return MatricesCase(
        dtype=space.dtype,
        projections=tuple(replace(projection, size=size, seed=seed) for seed in seeds),
        layers=between(draw, 1, 2),
        outputs=outputs,
        inputs=inputs,
        options=space.draw_options(draw),
    )


def draw_projection(draw: st.DrawFn, space: Space) -> Projection:
    return Projection(
        size=pick(draw, _SIZES),
        sides=space.choose(draw, "sides"),
        distribution=space.choose(draw, "distribution"),
        seed=pick(draw, _SEEDS) if space.choose(draw, "seeded") else None,
    )


def draw_linear_sketch(
    draw: st.DrawFn, space: Space, fill: Filler, *, long: bool = False
) -> SketchCase:
    rows = (between(draw, 1, 3), pick(draw, LONG_SEQUENCES if long else range(1, 5)))
    per_token = space.choose(draw, "per_token")
    parts = tuple(_draw_part(draw, space, rows, fill) for _ in range(pick(draw, (1, 1, 2, 3))))
    return SketchCase(
        dtype=space.dtype,
        layers=parts,
        projection=draw_projection(draw, space) if between(draw, 0, 3) else None,
        include_bias=between(draw, 0, 2) > 0,
        token_mask=_token_mask(rows, fill) if per_token else None,
        reload=space.choose(draw, "reload"),
        options=space.draw_options(draw),
    )


def _draw_part(draw: st.DrawFn, space: Space, rows: tuple[int, int], fill: Filler) -> Sketched:
    heads = pick(draw, (2, 3, 1)) if space.choose(draw, "heads") else None
    outputs = heads * between(draw, 1, 3) if heads else pick(draw, _WIDTHS)
    inputs = outputs if sometimes(draw, 4) else pick(draw, _WIDTHS)
    layer = Linear(
        inputs=fill((*rows, inputs)),
        upstream=fill((*rows, outputs), upstream_scale(rows)),
        bias=between(draw, 0, 2) > 0,
        layout=pick(draw, ("contiguous", "contiguous", *LAYOUTS)),
    )
    return Sketched(layer=layer, storage=space.choose(draw, "storage"), heads=heads)


def _token_mask(rows: tuple[int, int], fill: Filler) -> IntArray:
    mask = fill.random.random(rows) < 0.7
    mask[-1, 0] = True  # The last example is also run alone.
    return mask.astype(np.int64)


def _draw_pointwise_convolution(draw: st.DrawFn, examples: int, fill: Filler) -> Convolution:
    """All axes are equally long, so that confusing two of them raises no error."""
    shape = (examples, *[between(draw, 2, 4)] * 2)
    window = Window(kernel=(1,), stride=(1,), dilation=(1,), padding=(0,))
    return Convolution(
        inputs=fill(shape), upstream=fill(shape), window=window, bias=sometimes(draw)
    )
