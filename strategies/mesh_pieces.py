"""One parallel layer, and a loss over a vocabulary that ranks share."""

from dataclasses import replace
from typing import Any

from hypothesis import strategies as st

from gradoracle.cases.accumulation import IGNORED_LABEL
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.strategies.mesh_network import draw_size
from gradoracle.strategies.space import Space, between, pick, sometimes
from gradoracle.strategies.tiling_layers import (
    ACTIVATIONS,
    clear_of_kinks,
    draw_block,
    fitted_dense,
)
from gradoracle.strategies.values import Filler, draw_filler

_LAYER_PATTERNS = ("counting", "integers", "integers", "one-hot", "normal", "normal", "wide")
_LOGIT_PATTERNS = ("counting", "normal", "normal", "wide", "constant", "integers")


@st.composite
def parallel_layer_cases(draw: st.DrawFn, space: Space) -> ParallelLayerCase:
    mesh, options, held = space.draw_mesh(draw), space.draw_options(draw), space.format
    style, fill = space.choose(draw, "style"), draw_filler(draw, held, _LAYER_PATTERNS)
    token_ranks = mesh.tensor if options.get("sequence_parallel") else 1
    tokens = (between(draw, 1, 3), draw_size(draw, space, "lengths", token_ranks))
    shared, other = draw_size(draw, space, "widths", mesh.tensor), between(draw, 1, 4)
    in_width, out_width = (shared, other) if style == "row" else (other, shared)
    bias, frozen = space.choose(draw, "bias"), space.choose(draw, "frozen")
    inputs = fill((*tokens, in_width))
    parts: dict[str, Any]
    if style == "embedding":
        row = between(draw, 0, shared - 1) if space.choose(draw, "padding_row") else None
        table, out_width = Table(weight=fill((shared, other)), padding_row=row), other
        parts = {"layer": table, "token_ids": fill.random.integers(0, shared, tokens)}
    elif style == "block":
        out_width = between(draw, 1, 4)
        sizes: dict[str, Any] = {"width": out_width, "widest": shared, "hidden_width": shared}
        block, _ = draw_block(
            draw, fill, held, inputs, ACTIVATIONS, bias=bias, frozen=frozen, **sizes
        )
        (block,), inputs = clear_of_kinks((replace(block, residual=False),), inputs, space)
        parts = {"layer": block, "inputs": inputs, "frozen_input": sometimes(draw, 4)}
    else:
        layer = fitted_dense(fill, held, inputs, out_width, bias=bias, frozen=frozen)
        frozen_input = sometimes(draw, 4) and (bias or not frozen)
        parts = {"layer": layer, "inputs": inputs, "frozen_input": frozen_input}
    upstream = fill((*tokens, out_width))
    return ParallelLayerCase(
        dtype=space.dtype, options=options, mesh=mesh, style=style, upstream=upstream, **parts
    )


@st.composite
def parallel_loss_cases(draw: st.DrawFn, space: Space) -> ParallelLossCase:
    mesh, fill = space.draw_mesh(draw), draw_filler(draw, space.format, _LOGIT_PATTERNS)
    tokens, classes = (
        between(draw, 1, 6),
        draw_size(draw, space, "vocabulary", mesh.tensor, least=2),
    )
    # Far from zero, exp overflows or vanishes unless the largest logit of all ranks is taken out.
    offsets = fill.random.choice([-96.0, 0.0, 96.0], (tokens, 1)) * sometimes(draw, 4)
    logits = fill((tokens, classes), pick(draw, (0.5, 1.0, 1.0, 4.0)))
    if sometimes(draw, 6):
        logits[0, between(draw, 0, classes - 1)] += 128
    labels = fill.random.integers(0, classes, tokens)
    if space.choose(draw, "ignored_labels"):
        labels[1:][fill.random.random(tokens - 1) < 0.5] = IGNORED_LABEL
    reduction = space.choose(draw, "reduction")
    shape = (tokens,) if reduction == "none" else ()
    return ParallelLossCase(
        dtype=space.dtype,
        options=space.draw_options(draw),
        mesh=mesh,
        logits=space.format.round(logits + offsets),
        labels=labels,
        reduction=reduction,
        upstream=fill.random.choice([1.0, -0.5, 3.0, 1.5, 0.25], shape or 1).reshape(shape),
        **draw_loss_options(draw, space, fill, classes),
    )


def draw_loss_options(draw: st.DrawFn, space: Space, fill: Filler, classes: int) -> dict[str, Any]:
    """Class weights have so few bits that their sum over the labels is exact."""
    weighted = space.choose(draw, "class_weights")
    return {
        "label_smoothing": space.choose(draw, "label_smoothing"),
        "class_weights": fill.random.choice([0.5, 1.0, 1.5, 3.0], classes) if weighted else None,
    }
