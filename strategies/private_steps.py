"""Steps of DP-SGD, with limits that lie among the examples' norms."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import FORMATS, Array, IntArray, Shape
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.private_steps import Adaptation, Examples, PrivateStepsCase
from gradoracle.oracle.clipping import example_norms
from gradoracle.oracle.clipping.private import example_gradients
from gradoracle.strategies.network_steps import draw_network
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import Filler, draw_filler

_PATTERNS = ("counting", "normal", "normal", "normal", "integers")
# Of the median norm. Without clipping, a wrong constant factor shows best.
_LIMIT_RATIOS = (16.0, 16.0, 0.7, 0.7, 0.25, 1.4)


@st.composite
def private_step_cases(draw: st.DrawFn, space: Space) -> PrivateStepsCase:
    per_layer, rule = space.choose(draw, "per_layer"), space.choose(draw, "limit_rule")
    steps = pick(draw, (1, 2, 2, 3) if rule == "fixed" else (2, 2, 3))
    own_size = pick(draw, (1, 2, 3, 3, 4, 5))
    count = steps * own_size * space.world_size
    tokens = between(draw, 2, 4) if space.choose(draw, "token_loss") else 1
    fill = draw_filler(draw, space.format, _PATTERNS)
    # Examples of unlike sizes get unlike clip factors. Squared norms must fit float16.
    sizes = 2.0 ** -fill.random.integers(0, 3, (count, 1, 1))
    inputs = space.format.round(fill((count, tokens, between(draw, 1, 4)), 0.5) * sizes)
    network = draw_network(draw, space, fill, inputs)
    assert network.head is not None
    classes = len(network.head.weight)
    splits = own_size > 1 and space.choose(draw, "split_batches")
    adapts = rule == "adaptive" and not per_layer
    case = PrivateStepsCase(
        dtype=space.dtype,
        network=network,
        inputs=inputs,
        labels=_draw_labels(draw, fill, (count, tokens), classes),
        batches=_draw_batches(draw, space, fill, steps, own_size, may_be_empty=not adapts),
        physical_batch_size=between(draw, 1, own_size - 1) if splits else None,
        reduction="mean" if sometimes(draw) or sometimes(draw, 3) else "sum",
        label_smoothing=pick(draw, (0.0, 0.0, 0.25)),
        class_weights=fill.random.integers(1, 7, classes) / 4 if sometimes(draw, 3) else None,
        loss_weight=space.choose(draw, "loss_weight"),
        limits=(1.0,),
        limit_decay=pick(draw, (0.5, 2.0)) if rule == "scheduled" else 1.0,
        options=space.draw_options(draw),
    )
    gradients = list(example_gradients(case).values())
    groups = [[each] for each in gradients] if per_layer else [gradients]
    ratios = _LIMIT_RATIOS if rule == "fixed" else _LIMIT_RATIOS[2:]
    limits = tuple(_draw_limit(draw, example_norms(group), ratios) for group in groups)
    adaptation = _draw_adaptation(draw, limits[0]) if adapts else None
    return replace(case, limits=limits, per_layer=per_layer, adaptation=adaptation)


def _draw_labels(draw: st.DrawFn, fill: Filler, shape: Shape, classes: int) -> IntArray:
    labels = fill.random.integers(0, classes, shape)
    if sometimes(draw) or sometimes(draw):
        kept = fill.random.integers(0, shape[1], (shape[0], 1)) == np.arange(shape[1])
        labels[(fill.random.random(shape) < 0.6) & ~kept] = IGNORED_LABEL
    if len(labels) > 2 and sometimes(draw, 5):
        labels[between(draw, 0, len(labels) - 1)] = IGNORED_LABEL
    return labels


def _draw_batches(
    draw: st.DrawFn, space: Space, fill: Filler, steps: int, own_size: int, *, may_be_empty: bool
) -> tuple[tuple[Examples, ...], ...]:
    kind, shape = space.choose(draw, "batch_sizes"), (steps, space.world_size)
    count = steps * space.world_size * own_size
    sizes = np.full(shape, own_size)
    if kind != "equal":
        sizes = np.minimum(fill.random.integers(1, own_size + 2, shape), count // space.world_size)
    if kind == "some-empty" and may_be_empty and sizes.size > 1:
        sizes.flat[between(draw, 0, sizes.size - 1)] = 0

    def of_step(own_sizes: IntArray) -> tuple[Examples, ...]:
        parts = np.split(fill.random.permutation(count), np.cumsum(own_sizes))[:-1]
        return tuple(tuple(sorted(part.tolist())) for part in parts)

    return tuple(map(of_step, sizes))


def _draw_limit(draw: st.DrawFn, norms: Array, ratios: tuple[float, ...]) -> float:
    middle = float(np.median(norms[norms > 0])) if norms.any() else 1.0
    # Few digits, since a library may keep its limit in a tensor of any format.
    return float(FORMATS["bfloat16"].round(max(middle * pick(draw, ratios), 2.0**-10)))


def _draw_adaptation(draw: st.DrawFn, limit: float) -> Adaptation:
    reach = pick(draw, (16.0, 16.0, 1.125))
    return Adaptation(
        rate=pick(draw, (1.0, 0.25)),
        quantile=pick(draw, (0.5, 0.25, 0.875)),
        lowest=limit / reach,
        highest=limit * reach,
    )
