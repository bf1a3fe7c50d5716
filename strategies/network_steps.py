"""Training steps of a real network, with a loss and a rate that are fitted to its gradient."""

import math
from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, IntArray, Shape
from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.clipping import norm_of
from gradoracle.cases.network import Network
from gradoracle.cases.network_steps import NetworkStepsCase, Place
from gradoracle.oracle.model.training import Tensors, gradient_of, passes
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.tiling_layers import SMOOTH, draw_block, fitted_dense
from gradoracle.strategies.values import Filler, draw_filler

_PATTERNS = ("counting", "normal", "normal", "normal", "wide", "integers")
_LIMIT_RATIOS = (2.0, 0.5, 0.25, 0.8, 1.25, 2.0**-8)
# Later steps have other weights and perhaps a larger scale, and must still fit float16. The
# small size is one at which a gradient without its scale would underflow.
_SCALED_GRADIENTS = (2.0**4, 2.0**4, 2.0**-6)


@st.composite
def network_cases(draw: st.DrawFn, space: Space, clipped: bool = False) -> NetworkStepsCase:
    """Only `clipped` steps have overflows and a scale that moves."""
    loss_scale = space.choose(draw, "loss_scale")
    moves = clipped and loss_scale != 1
    overflows = moves and space.choose(draw, "non_finite")
    steps = pick(draw, (2, 2, 3) if overflows else (1, 2, 2))
    replicas = space.mesh.replicas
    microbatches = pick(draw, (1, 2, 2) if clipped else (1, 2, 2, 3, 4))
    per_token = (steps, replicas, microbatches, between(draw, 1, 4))
    fill = draw_filler(draw, space.weight_format, _PATTERNS)
    inputs = fill((*per_token, between(draw, 1, 4)))
    network = draw_network(draw, space, fill, inputs)
    assert network.head is not None
    count = len(network.trained)
    group_count = between(draw, 1, min(count, 2))
    place = [between(draw, 0, size - 1) for size in per_token[:3]] if overflows else None
    narrow = space.format.precision < 24 and space.choose(draw, "narrow_communication")
    case = NetworkStepsCase(
        dtype=space.dtype,
        network=network,
        inputs=inputs,
        labels=_draw_labels(draw, fill, per_token, len(network.head.weight)),
        world_size=space.world_size,
        groups=tuple(index % group_count for index in range(count)),
        learning_rates=(1.0, 0.5)[:group_count],
        loss_scale=loss_scale,
        growing_scale=moves and space.choose(draw, "growing_scale"),
        overflow=Place(step=place[0], replica=place[1], microbatch=place[2]) if place else None,
        communication_dtype=space.dtype if narrow else None,
        inspect=sometimes(draw),
        options=space.draw_options(draw),
    )
    case, gradients = _with_fitted_loss(case, pick(draw, _SCALED_GRADIENTS))
    rate = _fitted_rate(case, gradients)
    if clipped:
        clip = space.choose(draw, "clip")
        norm_type = space.choose(draw, "norm_type") if clip == "norm" else 2.0
        norm = norm_of(gradients.values(), norm_type if clip == "norm" else math.inf) or 1.0
        ratio = pick(draw, _LIMIT_RATIOS)
        limit = float(space.weight_format.round(norm * ratio)) or 1.0
        case = replace(case, clip=clip, norm_type=norm_type, limit=limit, first_norm=norm)
    return replace(case, learning_rates=tuple(rate * each for each in case.learning_rates))


def draw_network(draw: st.DrawFn, space: Space, fill: Filler, hidden: Array) -> Network:
    """No ReLU: after an update, nothing keeps its input clear of the kink."""
    held, bias, blocks = space.weight_format, sometimes(draw), []
    for index in range(pick(draw, (0, 1, 1, 1, 2))):
        width, frozen = between(draw, 1, 4), index == 0 and sometimes(draw, 5)
        block, hidden = draw_block(
            draw, fill, held, hidden, SMOOTH, width=width, widest=4, bias=bias, frozen=frozen
        )
        blocks.append(block)
    head = fitted_dense(fill, held, hidden, between(draw, 2, 5), bias=bias, largest=2.0)
    return Network(tuple(blocks), head)


def _draw_labels(draw: st.DrawFn, fill: Filler, shape: Shape, classes: int) -> IntArray:
    labels = fill.random.integers(0, classes, shape)
    if sometimes(draw, 3):
        labels[..., 1:][fill.random.random(labels[..., 1:].shape) < 0.4] = IGNORED_LABEL
    return labels


def _with_fitted_loss(case: NetworkStepsCase, size: float) -> tuple[NetworkStepsCase, Tensors]:
    """A loss as small as its scale is meant for, and the first step's gradients."""
    _, terms = passes(case, 0, case.trained, 1.0)
    own = {name: gradient_of(terms[name]) for name in case.trained}
    peak = max(
        np.abs(each).max() for each in (*own.values(), *(t.upstream for t in terms.values()))
    )
    room = size / (max(peak, 1.0) * case.loss_scale)
    weight = min(1.0, 2.0 ** math.floor(math.log2(room)))
    gradients = {name: each.sum(1).mean(0) * weight for name, each in own.items()}
    return replace(case, loss_weight=weight), gradients


def _fitted_rate(case: NetworkStepsCase, gradients: Tensors) -> float:
    """It moves some weight by about a quarter, so that a pass on stale weights shows."""
    share = max(
        np.abs(gradients[name]).max() / max(np.abs(values).max(), 2.0**-4)
        for name, values in case.trained.items()
    )
    # A first gradient that happens to be tiny must not make later steps huge.
    return float(2.0 ** math.floor(math.log2(0.25 / max(share, case.loss_weight / 8))))
