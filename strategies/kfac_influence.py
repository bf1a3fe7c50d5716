"""Models, data sets and settings for influence scores."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import IntArray
from gradoracle.cases.kfac_influence import Calls, InfluenceCase
from gradoracle.cases.kfac_layers import KroneckerLayer
from gradoracle.cases.layers import Linear
from gradoracle.oracle.kfac.influence import Module
from gradoracle.strategies.kfac_layers import PATTERNS, draw_any_layer, rescaled
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.values import Filler, draw_filler

# The damping as a share of the largest trace, which bounds the condition number.
_DAMPING_RATIOS = (0.25, 0.03, 0.03, 0.002, 2.0)
# Under these, a mean eigenvalue may be nothing but rounding errors, or its reciprocal overflow.
_LEAST_SCALE = 1e-7
_LEAST_FLOAT16_SCALE = 2.0**-7
_MULTIPLES = (2.0, -1.0, 0.5, 1.0)


@st.composite
def influence_cases(draw: st.DrawFn, space: Space) -> InfluenceCase:
    fill = draw_filler(draw, space.format, PATTERNS)
    examples, queries = pick(draw, (1, 2, 3, 3, 4, 5)), pick(draw, (1, 2, 3))
    count, settings = examples + queries, _draw_scoring(draw, space)
    layers = [draw_any_layer(draw, space, count, fill) for _ in range(pick(draw, (1, 1, 2, 3)))]
    positions, per_token = between(draw, 2, 4), settings.get("per_token")
    masked = "linear" in space.choices["layer"] and space.choose(draw, "masked")
    for i in range(len(layers) if per_token else masked):
        layers[i] = _draw_sequence(draw, count, positions, fill)
    calls = 1 if per_token else space.choose(draw, "calls")
    shared = between(draw, 0, len(layers) - 1)
    case = InfluenceCase(
        dtype=space.dtype,
        modules=tuple(
            (layer, *(_again(layer, fill) for _ in range((calls - 1) * (i == shared))))
            for i, layer in enumerate(layers)
        ),
        queries=queries,
        batch_size=pick(draw, (5, 1, 1, 2, 2, 3)),
        measured=np.resize(_MULTIPLES, count),
        sampled=np.resize(_MULTIPLES[::-1], count + 1)[1:] if sometimes(draw) else None,
        mask=_mask(count, positions, fill) if masked else None,
        approximation=space.choose(draw, "approximation"),
        factor_examples=between(draw, 1, examples) if sometimes(draw, 4) else None,
        eigenvalue_examples=between(draw, 1, examples) if sometimes(draw, 4) else None,
        options=space.draw_options(draw),
        **settings,
    )
    modules = tuple(_prepared(case, calls, space) for calls in case.modules)
    return _with_damping(draw, replace(case, modules=modules))


def _draw_scoring(draw: st.DrawFn, space: Space) -> dict[str, Any]:
    names = ["score", "per_module", "gradient_factor"]
    settings = {name: space.choose(draw, name) for name in names}
    if settings["score"] == "pairwise":
        names = ["summed_queries", "summed_examples", "query_rank", "per_token"]
        settings |= {name: space.choose(draw, name) for name in names}
        settings["per_token"] &= "linear" in space.choices["layer"]
    # A hook and a sum both act on whole examples' gradients.
    return settings | (
        {"gradient_factor": 1.0, "summed_examples": False} if settings.get("per_token") else {}
    )


def _draw_sequence(draw: st.DrawFn, count: int, positions: int, fill: Filler) -> Linear:
    inputs, upstream = (fill((count, positions, between(draw, 1, 4))) for _ in range(2))
    return Linear(inputs=inputs, upstream=upstream, bias=sometimes(draw))


def _mask(count: int, positions: int, fill: Filler) -> IntArray:
    """Padded on the right or on the left, with unequal lengths."""
    lengths = fill.random.integers(1, positions + 1, count)
    lengths[0] = positions - 1
    mask = (np.arange(positions) < lengths[:, None]).astype(np.int64)
    return mask[:, :: fill.random.choice([1, -1])]


def _again(layer: KroneckerLayer, fill: Filler) -> KroneckerLayer:
    return replace(layer, inputs=fill(layer.inputs.shape), upstream=fill(layer.upstream.shape))


def _prepared(case: InfluenceCase, calls: Calls, space: Space) -> Calls:
    """No gradient reaches padding. In float16, a row and a gradient are about 1 long."""
    if case.mask is not None and case.is_masked(calls[0]):
        kept = case.mask.reshape(*calls[0].upstream.shape[:-1], 1)
        calls = tuple(replace(call, upstream=call.upstream * kept + 0.0) for call in calls)
    if space.dtype != "float16":
        return calls
    inputs = _towards_one(max(np.abs(call.inputs).max() for call in calls) * 2)
    calls = tuple(rescaled(call, space, inputs, 1) for call in calls)
    sizes = Module(case, calls).sizes().gradients(slice(None))
    largest = max(
        np.linalg.norm(sizes, axis=(1, 2)).max(), *(np.abs(c.upstream).max() for c in calls)
    )
    return tuple(rescaled(call, space, 1, 2 * _towards_one(largest)) for call in calls)


def _towards_one(size: float) -> float:
    return 2.0 ** -max(math.frexp(size)[1], 0)


def _with_damping(draw: st.DrawFn, case: InfluenceCase) -> InfluenceCase:
    """Also for a library that averages the groups of a convolution."""
    traces, means = [], []
    for calls, own_groups in ((calls, own) for calls in case.modules for own in (True, False)):
        module = Module(case, calls, own_groups=own_groups)
        if case.approximation == "kfac":
            a, g = module.factors().values()
            squares = np.outer(np.diagonal(g), np.diagonal(a))
        else:
            squares = np.mean(module.fitted_gradients() ** 2, 0)
        traces.append(float(squares.sum()))
        means.append(float(squares.mean()))
    least = _LEAST_FLOAT16_SCALE if case.dtype == "float16" else _LEAST_SCALE
    if not sometimes(draw) or min(means) < least:
        share = float(f"{pick(draw, _DAMPING_RATIOS) * max(traces):.1g}")
        return replace(case, damping=max(share, least))
    return case
