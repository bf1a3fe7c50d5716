"""What tiled compute must give: the untiled result.

Arrays are [W, K, N, width] for W ranks, K microbatches and N tokens. Tiles enter in two places
only: they say where a sum over tokens may be rounded, and a mean of tile means depends on them.

Bekman et al. 2025, Arctic Long Sequence Training, describe the tiled MLP and the tiled loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import Array, Facts
from gradoracle.cases.tiling import LossCase, MlpCase, TiledCase
from gradoracle.oracle.model.losses import one_hot
from gradoracle.oracle.model.network import Terms, forward, linear, prefixed
from gradoracle.oracle.rounding import EXACT, Rounding, cast, exact, stored, total
from gradoracle.oracle.rounding.orders import sides_apart, smoothing_added_back, upstream_last
from gradoracle.oracle.tiling.tiles import by_tile, by_token, tiles_of
from gradoracle.oracle.tiling.tokens import Shares, token_terms

__all__ = ["Passes", "loss_passes", "mlp_passes", "token_weights"]


@dataclass(frozen=True)
class Passes:
    """Every pass, up to the sums over tokens that give the parameters' gradients."""

    result: Array
    """The output or the loss, in the shape that the case gives it."""
    input_gradient: Array
    terms: dict[str, Terms]
    """By the name of the output that each becomes."""


def mlp_passes(case: MlpCase, keeps: Sequence[Array] = (), rounding: Rounding = EXACT) -> Passes:
    """The blocks forward and backward. `keeps` holds dropout's factors for each block."""
    outputs, backward = forward(case.network, rounding.lift(by_token(case.inputs, case)), keeps)
    input_gradient, terms = backward(arriving(rounding.lift(by_token(case.upstream, case)), case))
    return Passes(outputs.reshape(case.upstream.shape), input_gradient, prefixed("grad/", terms))


def loss_passes(
    case: LossCase,
    facts: Facts,
    rounding: Rounding = EXACT,
    repeats: ArrayLike = 1.0,
) -> Passes:
    """The loss Σₜ wₜ · −log softmax(zₜ)[yₜ], whose gradient at zₜ is wₜ (softmax(zₜ) − one-hot).

    `repeats` says how often each token counts.
    """
    hidden, backward = forward(case.network, rounding.lift(by_token(case.inputs, case)))
    logits, head_backward = linear(case.head, hidden)
    labels = np.where(case.counts, case.labels.reshape(case.counts.shape), 0)
    weighted, undefined = _shares(case, facts, _label_weights(case))
    plain = _shares(case, facts, case.counts.astype(np.float64))[0]
    shares = Shares(weighted * np.asarray(repeats), plain * np.asarray(repeats))
    losses, *sides = token_terms(logits, labels, case, shares)
    if "smoothing-added-back" in facts.orders and case.label_smoothing:
        moved = shares.weighted * _label_weights(case) * case.label_smoothing
        at_label = one_hot(labels, logits.shape[-1]) * moved[..., None]
        sides[1] = smoothing_added_back(sides[1], at_label)

    if case.reduction == "none":
        loss = cast(losses, "store").reshape(case.labels.shape)
    else:
        tile_losses = by_tile(losses[..., None], tiles_of(case, facts))
        loss = stored(total(stored(tile_losses.sum((-2, -1)), "store"), -1, "accumulate"), "store")
        if facts.conventions["mean_of_nothing"] == "nan":
            loss = np.where(undefined, np.nan, loss)

    upstream = arriving(rounding.lift(case.upstream.reshape(*case.counts.shape[:2], -1, 1)), case)
    p, y = (upstream * side for side in sides)
    gradient, head_terms = head_backward(p - y)
    if "sides-apart" in facts.orders:
        sizes = np.abs(exact(p)) + np.abs(exact(y))
        gradient = sides_apart(gradient, sizes, case.head.weight)
        head_terms = {name: replace(terms, sizes=sizes) for name, terms in head_terms.items()}
    if "upstream-last" in facts.orders:
        gradient = upstream_last(gradient, upstream)
    if case.other_term is not None:
        gradient = gradient + upstream * by_token(case.other_term, case)
    input_gradient, terms = backward(gradient)
    terms = prefixed("head_grad/", head_terms) | prefixed("grad/", terms)
    return Passes(loss, input_gradient, terms)


def token_weights(case: LossCase, facts: Facts) -> tuple[Array, Array]:
    """Each token's weight in the loss, and for each pass whether a mean has nothing to average."""
    weights = _label_weights(case)
    shares, undefined = _shares(case, facts, weights)
    return weights * shares, undefined


def _label_weights(case: LossCase) -> Array:
    weights = case.counts.astype(np.float64)
    if case.class_weights is not None:
        weights *= case.class_weights[np.where(case.counts, case.labels.reshape(weights.shape), 0)]
    return weights


def _shares(case: LossCase, facts: Facts, weights: Array) -> tuple[Array, Array]:
    """1 for each counted token, which a mean divides by the sum of `weights`."""
    if case.reduction != "mean":
        return case.counts.astype(np.float64), np.zeros(weights.shape[:2])
    convention = facts.conventions["mean"]
    group = np.zeros(case.tokens, np.int64) if convention == "tokens" else tiles_of(case, facts)
    totals = by_tile(weights[..., None], group).sum((-2, -1))
    groups = case.tiles if convention == "all-tiles" else totals.shape[-1]
    undefined = (totals == 0).any(-1) | (groups > totals.shape[-1])
    return case.counts / np.where(totals == 0, 1, totals)[..., group] / groups, undefined


def arriving(upstream: Array, case: TiledCase) -> Array:
    """The upstream gradient of the objective × loss scale ÷ K."""
    return upstream * case.loss_scale / case.microbatches
