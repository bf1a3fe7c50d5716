"""The forward and backward pass of a `MeshNetwork`'s units, on [..., examples, tokens, width].

`ranks` says over how many ranks a unit's products are split, which changes only their rounding.
"""

import math
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from gradoracle.cases import Array, IntArray
from gradoracle.cases.mesh_network import Attention, Experts, Table, TokenNorm, Unit
from gradoracle.oracle.model.layers import inverse_deviation, standardize
from gradoracle.oracle.model.losses import one_hot, softmax
from gradoracle.oracle.model.network import Backward, Terms, block, linear, prefixed
from gradoracle.oracle.rounding import exact, total, wide
from gradoracle.oracle.rounding.orders import as_flash_attention, either

Route = Callable[[Array, int], Array]
"""From the router's logits and k to the mask of chosen experts."""


def unit(
    layers: Unit, inputs: Array, ranks: int, route: Route, orders: Collection[str] = ()
) -> tuple[Array, Backward]:
    normed, norm_back = token_norm(layers.norm, inputs) if layers.norm else (inputs, None)
    ranks = ranks if layers.split else 1
    match layers.body:
        case Attention():
            outputs, body_back = attention(layers.body, normed, ranks, orders)
        case Experts():
            outputs, body_back = mixture(layers.body, normed, ranks, route)
        case _:
            outputs, body_back = block(layers.body, normed, ranks=ranks)

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        gradient, terms = body_back(upstream)
        if norm_back:
            gradient, norm_terms = norm_back(gradient)
            terms |= prefixed("norm.", norm_terms)
        return gradient + upstream if layers.residual else gradient, terms

    return inputs + outputs if layers.residual else outputs, backward


def lookup_terms(table: Table, token_ids: IntArray, upstream: Array) -> Terms:
    """An embedding is a linear map on one-hot rows, whose weight is stored transposed."""
    hits = one_hot(token_ids, len(table.weight))
    if table.padding_row is not None:
        hits[..., table.padding_row] = 0
    return Terms(hits, upstream)


def token_norm(norm: TokenNorm, inputs: Array) -> tuple[Array, Backward]:
    """γ ∘ x̂ + β, for the standardized x̂ = s · (x − mean).

    With h = γ ∘ g, the input's gradient is s · (h − mean h − x̂ · mean(h ∘ x̂)).
    """
    centered = norm.bias is not None
    standardized = standardize(inputs, norm.epsilon, centered)

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        at_standardized = upstream * norm.weight
        along = (at_standardized * standardized).mean(-1, keepdims=True)
        rest = at_standardized - at_standardized.mean(-1, keepdims=True) * centered
        scale = inverse_deviation(inputs, norm.epsilon, centered)
        gradient = (rest - standardized * along) * scale
        if centered:
            gradient = either(gradient, _from_raw_inputs(inputs, at_standardized, scale))
        terms = {} if norm.frozen else {"weight": Terms(upstream * standardized, None)}
        return gradient, terms | ({"bias": Terms(upstream, None)} if centered else {})

    outputs = standardized * norm.weight
    return outputs if norm.bias is None else outputs + norm.bias, backward


def _from_raw_inputs(inputs: Array, upstream: Array, scale: Array) -> Array:
    """The same gradient as s h + b x + c, as kernels take it. The mean cancels only at the end."""
    inputs, upstream, scale = wide(inputs), wide(upstream), wide(scale)
    mean, mean_upstream = inputs.mean(-1, keepdims=True), upstream.mean(-1, keepdims=True)
    slope = (mean_upstream * mean - (upstream * inputs).mean(-1, keepdims=True)) * scale**3
    return scale * upstream + slope * inputs - (slope * mean + mean_upstream * scale)  # type: ignore[no-any-return]


def attention(
    layers: Attention, inputs: Array, ranks: int = 1, orders: Collection[str] = ()
) -> tuple[Array, Backward]:
    """Vaswani et al. 2017, with the shared keys and values of Ainslie et al. 2023, GQA."""
    *batch, tokens, _ = inputs.shape

    def by_head(rows: Any) -> Any:
        """[..., key heads, the query heads of each, tokens, size]."""
        heads = rows.reshape(*batch, tokens, layers.key_heads, -1, layers.head_size)
        return np.moveaxis(heads, -4, -2)

    def as_rows(heads: Any) -> Any:
        return np.moveaxis(heads, -2, -4).reshape(*batch, tokens, -1)

    names = ("query", "key", "value")
    projected = [linear(layers.layers[name], inputs, columns=ranks) for name in names]
    query, key, value = (by_head(rows) for rows, _ in projected)
    scale = 1 / math.sqrt(layers.head_size)
    seen = np.tri(tokens, dtype=bool) | (not layers.causal)
    scores = np.where(seen, query @ key.swapaxes(-1, -2) * scale, -np.inf)
    weights = softmax(scores)
    mixed = weights @ value
    outputs, out_back = linear(layers.out, as_rows(mixed), rows=ranks)

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        at_rows, terms = out_back(upstream)
        at_mixed, terms = by_head(at_rows), prefixed("out.", terms)
        at_weights = at_mixed @ value.swapaxes(-1, -2)
        at_scores = _through_softmax(weights, at_weights)
        if "flash-attention" in orders:
            at_scores = either(
                at_scores, as_flash_attention(scores, weights, at_weights, at_mixed * mixed)
            )
        at_scores = at_scores * scale
        at_key, at_value = at_scores.swapaxes(-1, -2) @ query, weights.swapaxes(-1, -2) @ at_mixed
        shared = (total(each, -3, "own")[..., None, :, :] for each in (at_key, at_value))
        gradients = []
        for name, at, (_, back) in zip(names, (at_scores @ key, *shared), projected, strict=True):
            gradient, own = back(as_rows(at))
            gradients.append(gradient)
            terms |= prefixed(f"{name}.", own)
        return total(np.stack(gradients), 0, "own"), terms

    return outputs, backward


def mixture(layers: Experts, inputs: Array, ranks: int, route: Route) -> tuple[Array, Backward]:
    """Σ wₑ · expertₑ(x) over the chosen experts, for w = softmax(router(x)) (Shazeer et al. 2017).

    The choice is a constant. Renormalizing divides w by its sum over the chosen.
    """
    logits, router_back = linear(layers.router, inputs)
    chosen, renormalized = route(logits, layers.top_k), layers.renormalized
    probabilities = softmax(logits)
    weights = probabilities * chosen
    mass = weights.sum(-1, keepdims=True)
    weights = weights / mass if renormalized else weights
    answers, backs = zip(*(block(e, inputs, ranks=ranks) for e in layers.experts), strict=True)
    stacked = np.stack(answers, -2)

    def backward(upstream: Array) -> tuple[Array, dict[str, Terms]]:
        at_weights = (stacked * upstream[..., None, :]).sum(-1)
        at_logits = _through_softmax(
            weights if renormalized else probabilities, at_weights * chosen
        )
        if renormalized:
            # A softmax over the chosen alone, or a division by their mass: they round unlike.
            at_weights = (at_weights - (at_weights * weights).sum(-1, keepdims=True)) / mass
            divided = _through_softmax(probabilities, at_weights * chosen)
            at_logits = at_logits + (divided - exact(divided))
        gradient, terms = router_back(at_logits)
        terms, parts = prefixed("router.", terms), []
        for index, back in enumerate(backs):
            part, own = back(upstream * weights[..., index, None])
            parts.append(part)
            terms |= prefixed(f"expert{index}.", own)
        return gradient + np.stack(parts).sum(0), terms

    return (stacked * weights[..., None]).sum(-2), backward


def top_choices(logits: Array, k: int) -> Array:
    """A mask of the k largest along the last axis.

    >>> top_choices(np.array([1.0, 3.0, 2.0]), 2)
    array([0., 1., 1.])
    """
    places = np.argsort(np.argsort(-exact(logits), -1, kind="stable"), -1)
    return (places < k).astype(np.float64)


def _through_softmax(probabilities: Array, upstream: Array) -> Array:
    return probabilities * (upstream - (upstream * probabilities).sum(-1, keepdims=True))  # type: ignore[no-any-return]
