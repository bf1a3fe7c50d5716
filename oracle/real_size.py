"""What a repeated pattern must give. Copies of a value are computed once, and counted in sums."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.real_size import RepeatedAdamCase, RepeatedClipCase, RepeatedLossCase
from gradoracle.oracle.expected import ByRow, Expected, Outputs, Within
from gradoracle.oracle.model.step import Parameters, Training, clip_factor, p_norm
from gradoracle.oracle.normalization.expect import expect_adam
from gradoracle.oracle.rounding import (
    Rounding,
    cast,
    chained,
    exact,
    fused,
    must_not_underflow,
    rounds_also,
    stored,
    total_of_copies,
)
from gradoracle.oracle.rounding.orders import in_one_chain, sides_apart
from gradoracle.oracle.tiling.tiles import tile_size_of
from gradoracle.oracle.tiling.tokens import Shares, token_terms

Drift = Callable[[Array], float]
"""In the model of a fault: from the gradient's pattern, the factor by which its norm is off."""


def expect_repeated_loss(case: RepeatedLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    """Nothing may underflow before the upstream gradient, with its loss scale, has met it."""
    loss, p, y = token_sides(case, rounding)
    p, y = must_not_underflow(lambda upstream: (p * upstream, y * upstream))(upstream_of(case))
    gradients = head_gradients(case, rounding, facts, p - y, sizes_of(p, y, facts))
    if case.pattern.reduction == "none":
        loss = extremes(cast(loss, "store"))
    else:
        loss = stored(stored(total_of_copies(loss, case.tokens.copies), "store"), "store")
    return {"loss": loss} | {name: by_row(values) for name, values in gradients.items()}


@must_not_underflow
def token_sides(case: RepeatedLossCase, rounding: Rounding) -> tuple[Array, Array, Array]:
    """`token_terms` of the pattern's tokens."""
    pattern = case.pattern
    counts = pattern.counts[0, 0].astype(np.float64)
    labels = np.where(counts, pattern.labels[0, 0], 0).astype(np.int64)
    shares = Shares(counts, counts)
    if pattern.reduction == "mean":
        weights = 1.0 if pattern.class_weights is None else pattern.class_weights[labels]
        totals = (each @ case.tokens.copies for each in (counts * weights, counts))
        shares = Shares(*(counts / total for total in totals))
    logits = _product(rounding.lift(pattern.inputs[0, 0]), pattern.head.weight, case.width.copies)
    if pattern.head.bias is not None:
        logits = logits + pattern.head.bias
    return token_terms(logits, labels, pattern, shares, case.classes.copies)


def upstream_of(case: RepeatedLossCase) -> Array:
    """[1, 1], or [tokens, 1] for a per-token loss."""
    return case.pattern.upstream.reshape(-1, 1) * case.pattern.loss_scale


def sizes_of(p: Array, y: Array, facts: Facts) -> Array | None:
    return np.abs(exact(p)) + np.abs(exact(y)) if "sides-apart" in facts.orders else None


def head_gradients(
    case: RepeatedLossCase, rounding: Rounding, facts: Facts, at_logits: Array, sides: Array | None
) -> dict[str, Array]:
    """g W for the input, and Σ g aᵀ over tiles for the head. `sides` is as in `sides_apart`."""
    head, tokens, classes = case.pattern.head, case.tokens, case.classes
    tiles = -(-tokens.size // tile_size_of(tokens.size, case.pattern.tiles, facts))
    sizes = np.abs(exact(at_logits)) if sides is None else sides

    def over_tiles(inputs: Array) -> Array:
        size = (sizes.T * tokens.copies) @ np.abs(inputs)
        share = _product(at_logits.T, inputs.T / tiles, tokens.copies)
        # Each tile's share is stored, and the shares may cancel.
        whole = chained(fused(lambda: share * tiles)(), size, 2, "store")
        return chained(whole, size, tiles, "combine")

    gradients = {"input_grad": _product(at_logits, head.weight.T, classes.copies)}
    if sides is not None:
        apart = sides_apart(gradients["input_grad"], sides * classes.copies, head.weight)
        gradients["input_grad"] = apart
    gradients["head_grad/weight"] = over_tiles(case.pattern.inputs[0, 0])
    if head.bias is not None:
        gradients["head_grad/bias"] = over_tiles(np.ones((tokens.entries, 1)))[:, 0]
    return gradients


def expect_repeated_clip(
    case: RepeatedClipCase, rounding: Rounding, facts: Facts, drift: Drift | None = None
) -> Outputs:
    gradient = rounding.lift(np.concatenate(case.gradients, -1)[0, 0])
    return _clipped(case, gradient, facts, "grad", drift)


def expect_repeated_step(
    case: RepeatedClipCase, rounding: Rounding, facts: Facts, drift: Drift | None = None
) -> Outputs:
    """From zero weights, SGD with a learning rate of 1 leaves minus the clipped gradient."""
    gradients = np.concatenate(case.gradients, -1)
    training = Training(rounding, gradients.shape[-1:])
    for microbatch in range(case.microbatches):
        training.backward(rounding.lift(gradients[:, microbatch]), case.microbatches)
    return _clipped(case, -cast(training.sync(), "store"), facts, "weight", drift)


def expect_repeated_adam(case: RepeatedAdamCase, rounding: Rounding, facts: Facts) -> Outputs:
    """Adam treats each element apart, so every copy follows the pattern."""
    outputs: Any = expect_adam(case.pattern, rounding, facts)
    return {n: each if isinstance(each, Within) else extremes(each) for n, each in outputs.items()}


def extremes(values: Array) -> Array:
    """The least and the greatest copy of each value must both be that value."""
    return np.stack([values, values])


def by_row(values: Array) -> Expected:
    return ByRow(extremes(values)) if values.ndim > 1 else extremes(values)


def _clipped(
    case: RepeatedClipCase, gradient: Array, facts: Facts, quantity: str, drift: Drift | None
) -> Outputs:
    norm = _norm(gradient, np.concatenate([axis.copies for axis in case.axes]), case.norm_type)
    if drift:
        norm = norm * drift(exact(gradient))
    clipped = gradient * clip_factor(norm, case.max_norm, facts.number("epsilon"))
    parts = Parameters([(axis.entries,) for axis in case.axes]).split(quantity, clipped)
    return {"norm": norm} | {name: extremes(part) for name, part in parts.items()}


@rounds_also("each shard's norm", "each tensor's norm")
@fused
def _norm(values: Array, copies: Array, p: float) -> Array:
    if p == math.inf:
        return p_norm(values, p)
    return total_of_copies(np.abs(values) ** p, copies) ** (1 / p)


def _product(left: Array, right: Array, copies: Array) -> Array:
    """left · rightᵀ, where each of their columns occurs `copies` times."""
    weighted = (right * copies).T
    return in_one_chain(left @ weighted, np.abs(exact(left)) @ np.abs(weighted), int(copies.sum()))
