"""Faults of a loss or a norm that show at real sizes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.real_size import Axis, RepeatedClipCase, RepeatedLossCase
from gradoracle.cases.tiling import MANY_TILES
from gradoracle.oracle.expected import Outputs, Suspect, Within
from gradoracle.oracle.faults import NARROW_SUM, UPSTREAM_IGNORED, Fault
from gradoracle.oracle.faults.landing import running_total
from gradoracle.oracle.model.losses import cross_entropy
from gradoracle.oracle.real_size import (
    by_row,
    expect_repeated_loss,
    extremes,
    head_gradients,
    sizes_of,
    token_sides,
    upstream_of,
)
from gradoracle.oracle.rounding import (
    Rounding,
    cast,
    exact,
    is_power_of_two,
    must_not_underflow,
    stored,
)
from gradoracle.oracle.tiling.tiles import tile_size_of

_CHAINS = Fault(
    "sum in long chains", "the norm's sum lost late terms against a large float32 total"
)
_LANES = (1, 8, 16)
"""The sums that run side by side: one, or as many as a vector register holds."""
_MOST_SUMMED = 2**26


@Fault("underflow before the scale", "small gradients were lost before the loss scale met them")
def _scaled_too_late(case: RepeatedLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    if case.pattern.loss_scale == 1:
        return {}
    _, p, y = token_sides(case, rounding)
    unscaled = must_not_underflow(lambda: p - y)()
    lost = FORMATS[case.dtype].round(exact(unscaled)) - exact(unscaled)
    early, upstream = stored(unscaled + lost), upstream_of(case)
    if case.pattern.reduction == "none":
        sizes = sizes_of(p * upstream, y * upstream, facts)
        gradients = head_gradients(case, rounding, facts, early * upstream, sizes)
        return {name: by_row(values) for name, values in gradients.items()}
    gradients = head_gradients(case, rounding, facts, early, sizes_of(p, y, facts))
    return {name: by_row(values * upstream.item()) for name, values in gradients.items()}


@UPSTREAM_IGNORED
def _upstream_ignored(case: RepeatedLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    bare = replace(case.pattern, upstream=np.ones_like(case.pattern.upstream), loss_scale=1.0)
    if not case.pattern.scaled_upstream:
        return {}
    return expect_repeated_loss(replace(case, pattern=bare), rounding, facts)


@Fault("class weights overflow", "the sum of all class weights was taken in a format too narrow")
def _weights_overflow(case: RepeatedLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    """That sum, times the smoothing, multiplies the softmax of each token that counts."""
    if "class-weights-overflow" not in case.traits:
        return {}
    pattern = case.pattern
    spoiled = np.where(pattern.counts[0, 0], pattern.label_smoothing * np.inf, 0)
    at_logits = np.outer(spoiled, np.ones(case.classes.entries))
    predicted = {
        "input_grad": (at_logits[..., None] * pattern.head.weight).sum(1),
        "head_grad/weight": (at_logits[..., None] * pattern.inputs[0, 0][:, None]).sum(0),
        "head_grad/bias": at_logits.sum(0),
    }
    outputs = {name: Within(extremes(values)) for name, values in predicted.items()}
    if pattern.label_smoothing:
        outputs["loss"] = Within(extremes(spoiled) if pattern.reduction == "none" else np.inf)
    return outputs


@NARROW_SUM
def _narrow_loss_sum(case: RepeatedLossCase, rounding: Rounding, facts: Facts) -> Outputs:
    """A tile adds its shifted logits and its log-sums one after the other."""
    pattern, tokens = case.pattern, case.tokens
    tile = np.arange(tokens.size) // tile_size_of(tokens.size, pattern.tiles, facts)
    narrow = case.dtype in ("bfloat16", "float16")
    if not narrow or tile[-1] < MANY_TILES or pattern.reduction == "none":
        return {}
    losses = token_sides(case, rounding)[0]
    shifted = _shifted_share(case)
    terms = np.stack([losses * shifted, losses * (1 - shifted)], -1)
    entry = np.arange(tokens.size) % tokens.period
    entry[list(tokens.places)] = np.arange(tokens.period, tokens.entries)
    copies = np.zeros((tile[-1] + 1, tokens.entries))
    np.add.at(copies, (tile, entry), 1)
    return {"loss": running_total(cast(copies @ terms, "store").reshape(-1))}


def _shifted_share(case: RepeatedLossCase) -> Array:
    """How much of each token's cross-entropy is its label's distance from the largest logit."""
    pattern = case.pattern
    logits = (pattern.inputs[0, 0] * case.width.copies) @ pattern.head.weight.T
    logits = logits if pattern.head.bias is None else logits + pattern.head.bias
    labels = np.where(pattern.counts[0, 0], pattern.labels[0, 0], 0)
    gaps = logits.max(-1) - logits[np.arange(len(labels)), labels]
    surprise = cross_entropy(logits, labels, case.classes.copies)[0]
    return np.asarray(np.divide(gaps, surprise, out=np.zeros_like(gaps), where=gaps > 0))


def _sum_in_chains(terms: Array, axis: Axis, lanes: int) -> float:
    pattern = terms.astype(np.float32)
    spread_out = np.tile(pattern[: axis.period], -(-(axis.size + lanes) // axis.period))
    spread_out[list(axis.places)] = pattern[axis.period :]
    spread_out[axis.size :] = 0
    rows = spread_out[: -(-axis.size // lanes) * lanes].reshape(-1, lanes)
    return float(np.add.accumulate(rows, out=rows)[-1].sum())


def _drifting(
    case: RepeatedClipCase,
    rounding: Rounding,
    facts: Facts,
    *,
    expect: Callable[..., Outputs],
    lanes: int,
    nudge: float,
) -> Outputs:
    """Each tensor's powers are really added up that way.

    A mean over three ranks may be off by its last bit, and that `nudge` decides the sum's ties.
    """
    if case.norm_type == np.inf or max(case.tensor_sizes) > _MOST_SUMMED:
        return {}
    if nudge and is_power_of_two(case.world_size * case.microbatches):
        return {}

    def drift(pattern: Array) -> float:
        ends = np.cumsum([axis.entries for axis in case.axes])[:-1]
        tensors = list(
            zip(np.split(np.abs(pattern) ** case.norm_type, ends), case.axes, strict=True)
        )
        summed = sum(_sum_in_chains(terms * (1 + nudge), axis, lanes) for terms, axis in tensors)
        right = sum(terms @ axis.copies for terms, axis in tensors)
        return float(summed / right) ** (1 / case.norm_type) if right else 1.0

    return expect(case, rounding, facts, drift)


def drift_suspects(expect: Callable[..., Outputs]) -> tuple[Suspect, ...]:
    return tuple(
        _CHAINS(partial(_drifting, expect=expect, lanes=lanes, nudge=nudge))
        for nudge in (0, 2.0**-23, -(2.0**-23))
        for lanes in _LANES
    )


REPEATED_LOSS_SUSPECTS = (_scaled_too_late, _weights_overflow, _upstream_ignored, _narrow_loss_sum)
