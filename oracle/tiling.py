"""What tiled compute must give: the untiled result.

Arrays are [W, K, N, width] for W ranks, K microbatches and N tokens. Tiles enter in two places
only: they say where a sum over tokens may be rounded, and a mean of tile means depends on them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import Array, Facts, IntArray
from gradoracle.cases.tiling import LossCase, MlpCase, TiledCase
from gradoracle.oracle.expected import BadWitness, Expected, Outputs, PerRank, Within
from gradoracle.oracle.rounding import EXACT, Rounding, quantum_of
from gradoracle.oracle.tiling_network import (
    Terms,
    block_forward,
    cross_entropy,
    linear,
    linear_backward,
    prefixed,
    stack_backward,
    stack_forward,
)


@dataclass(frozen=True)
class Passes:
    """Every pass, up to the sums over tokens that give the parameters' gradients."""

    result: Array
    """The output or the loss, in the shape that the case gives it."""
    input_gradient: Array
    terms: dict[str, Terms]
    """By the name of the output that each becomes."""


Combine = Callable[[str, Terms, TiledCase, Rounding, Facts], Expected]


def mlp_passes(
    case: MlpCase,
    keeps: Sequence[Array] = (),
    rounding: Rounding = EXACT,
    backward_keeps: Sequence[Array] = (),
) -> Passes:
    """`keeps` holds dropout's factors for each block. `backward_keeps` is for models of faults."""
    seen = stack_forward(case.blocks, _by_token(case.inputs, case, rounding), keeps, rounding)
    outputs = rounding.reshape(seen[-1].outputs, *case.upstream.shape)
    for index, keep in enumerate(backward_keeps):
        seen[index] = block_forward(case.blocks[index], seen[index].inputs, keep, rounding)
    upstream = _arriving(_by_token(case.upstream, case, rounding), case, rounding)
    input_gradient, terms = stack_backward(case.blocks, seen, upstream, rounding)
    return Passes(outputs, input_gradient, prefixed("grad/", terms))


def loss_passes(
    case: LossCase,
    facts: Facts,
    rounding: Rounding = EXACT,
    repeats: ArrayLike = 1.0,
    loss_role: str = "accumulate",
) -> Passes:
    """`repeats` says how often each token counts, and `loss_role` where tile losses are added."""
    inputs = _by_token(case.inputs, case, rounding)
    seen = stack_forward(case.blocks, inputs, rounding=rounding)
    hidden = seen[-1].outputs if seen else inputs
    labels = np.where(case.counts, case.labels.reshape(case.counts.shape), 0)
    losses, softmax, one_hot = cross_entropy(linear(case.head, hidden, rounding), labels, rounding)
    weights, undefined = token_weights(case, facts)
    weights = rounding.rounded(rounding.lift(weights * np.asarray(repeats)), "accumulate")

    if case.reduction == "none":
        loss = rounding.reshape(rounding.stored(losses * weights), *case.labels.shape)
    else:
        by_tile = _by_tile((losses * weights)[..., None], _tiles(case, facts))
        tile_losses = rounding.stored(rounding.sum(by_tile, (-2, -1)))
        loss = rounding.stored(rounding.sum(tile_losses, -1, loss_role))
        if facts.conventions["mean_of_nothing"] == "nan":
            loss = np.where(undefined, np.nan, loss)

    upstream = rounding.lift(case.upstream.reshape(case.ranks, case.microbatches, -1, 1))
    upstream = _arriving(upstream, case, rounding)
    # A fused kernel may finish the gradient first, and apply the upstream gradient last.
    softmax, one_hot = (
        rounding.stored(upstream * rounding.stored(weights[..., None] * side))
        for side in (softmax, one_hot)
    )
    sizes = np.abs(softmax) + np.abs(one_hot)
    logits = rounding.stored(softmax - one_hot)
    gradient, head_terms = linear_backward(case.head, hidden, logits, rounding, sizes)
    gradient = _scaled_last(gradient, upstream, rounding)
    if case.other_term is not None:
        other = rounding.stored(upstream * _by_token(case.other_term, case, rounding))
        gradient = rounding.stored(gradient + other)
    input_gradient, terms = stack_backward(case.blocks, seen, gradient, rounding)
    return Passes(
        loss, input_gradient, prefixed("head_grad/", head_terms) | prefixed("grad/", terms)
    )


def token_weights(case: LossCase, facts: Facts) -> tuple[Array, Array]:
    """Each token's weight in the loss, and for each pass whether a mean has nothing to average."""
    weights = case.counts.astype(np.float64)
    if case.class_weights is not None:
        weights *= case.class_weights[np.where(case.counts, case.labels.reshape(weights.shape), 0)]
    if case.reduction != "mean":
        return weights, np.zeros(weights.shape[:2])
    convention = facts.conventions["mean"]
    group = np.zeros(case.tokens, np.int64) if convention == "tokens" else _tiles(case, facts)
    totals = _by_tile(weights[..., None], group).sum((-2, -1))
    groups = case.tiles if convention == "all-tiles" else totals.shape[-1]
    undefined = (totals == 0).any(-1) | (groups > totals.shape[-1])
    return weights / np.where(totals == 0, 1, totals)[..., group] / groups, undefined


def tile_gradients(terms: Terms, case: TiledCase, rounding: Rounding, facts: Facts) -> Array:
    """[W, K, tiles, out, in]: each tile's share of a parameter's gradient; a bias has in = 1."""
    tiles = _tiles(case, facts)
    upstream = _by_tile(terms.upstream, tiles).swapaxes(-1, -2)
    sizes = (
        np.abs(upstream) if terms.sizes is None else _by_tile(terms.sizes, tiles).swapaxes(-1, -2)
    )
    tokens = upstream.shape[-1]
    inputs = np.ones((tokens, 1)) if terms.inputs is None else _by_tile(terms.inputs, tiles)
    return rounding.stored(rounding.summed(upstream @ inputs, sizes @ np.abs(inputs), tokens + 1))


def combined(shares: Array, terms: Terms, case: TiledCase, rounding: Rounding) -> Array:
    """The sum over tiles and microbatches and the mean over ranks, with the loss scale undone."""
    ranks, microbatches, tiles = shares.shape[-5:-2]
    if ranks > 1:
        shares = rounding.stored(shares / ranks)
    # In whichever order the three sums are taken, no share passes through more additions.
    depth = microbatches * tiles + ranks - 1
    axes = (-5, -4, -3)
    total = rounding.summed(shares.sum(axes), np.abs(shares).sum(axes), depth, "combine")
    if terms.sizes is not None:
        upstream = case.upstream * case.loss_scale / case.microbatches
        total = _scaled_last(total, np.asarray(np.abs(upstream).sum()), rounding)
    total = rounding.stored(total / case.loss_scale)
    return total[..., 0] if terms.inputs is None else total


def full_gradient(
    name: str, terms: Terms, case: TiledCase, rounding: Rounding, facts: Facts
) -> Array:
    """Σ over tokens and microbatches, averaged over ranks."""
    return combined(tile_gradients(terms, case, rounding, facts), terms, case, rounding)


def expect_mlp(case: MlpCase, rounding: Rounding, facts: Facts) -> Outputs:
    if exact := _proved_exact(case, rounding, facts):
        return exact
    passes = mlp_passes(case, dropout_keeps(case, "mask", rounding, facts), rounding)
    return outputs_of(passes, case, rounding, facts)


def expect_loss(case: LossCase, rounding: Rounding, facts: Facts) -> Outputs:
    return outputs_of(loss_passes(case, facts, rounding), case, rounding, facts)


def outputs_of(
    passes: Passes,
    case: TiledCase,
    rounding: Rounding,
    facts: Facts,
    combine: Combine = full_gradient,
) -> dict[str, Expected]:
    def per_rank(values: Array) -> PerRank:
        return PerRank(list(np.moveaxis(values, rounding.run_axes, 0)))

    outputs: dict[str, Expected] = {
        "loss" if isinstance(case, LossCase) else "output": per_rank(passes.result)
    }
    if not case.frozen_input:
        input_gradient = rounding.reshape(passes.input_gradient, *case.inputs.shape)
        outputs["input_grad"] = per_rank(input_gradient)
    for name, terms in passes.terms.items():
        outputs[name] = combine(name, terms, case, rounding, facts)
    outputs["layout_warnings"] = Within(0.0)
    return outputs


def dropout_keeps(case: MlpCase, witness: str, rounding: Rounding, facts: Facts) -> list[Array]:
    """Each block's factors, from the witnesses `<witness>/block<i>`."""
    keeps = []
    for index, block in enumerate(case.blocks if case.dropout else ()):
        name = f"{witness}/block{index}"
        shape = (case.microbatches, *case.token_shape, len(block.up.weight))
        masks = [seen.get(name, np.zeros(0)) for seen in facts.witnesses]
        if len(masks) != case.ranks or any(mask.shape != shape for mask in masks):
            raise BadWitness(witness, f"each rank must give the witness {name}, of shape {shape}")
        if not np.isin(masks, (0, 1)).all():
            raise BadWitness(witness, f"{name} must hold only 0 and 1")
        factors = np.stack(masks) / (1 - case.dropout)
        keeps.append(rounding.stored(_by_token(factors, case, rounding)))
    return keeps


class _ExactnessProof(Rounding):
    """Plain arithmetic that notes whether any stored value or partial sum could round."""

    # Within float32, float64 itself cannot have rounded a product of two values.
    _ROLES = ("store", "accumulate", "combine", "float32")

    def __init__(self, formats: Rounding) -> None:
        self._formats = formats
        self.holds = True

    def stored(self, values: Array, role: str = "store") -> Array:
        self._require(np.abs(values), values)
        return values

    def matmul(self, left: Array, right: Array, role: str = "accumulate") -> Array:
        self._require(np.abs(left) @ np.abs(right), left, right)
        return left @ right

    def _require(self, magnitude: Array, *factors: Array) -> None:
        if self.holds:
            quantum = float(np.prod([quantum_of(factor) for factor in factors]))
            self.holds = self._formats.holds_exactly(magnitude, quantum, *self._ROLES)


def _proved_exact(case: MlpCase, rounding: Rounding, facts: Facts) -> Outputs | None:
    """Outputs without any allowance, if no split and no order of the sums can round."""
    if case.dropout or any(block.activation not in ("identity", "relu") for block in case.blocks):
        return None
    proof = _ExactnessProof(rounding)
    proof.stored(np.asarray(1 / (case.ranks * case.microbatches)))
    proof.stored(case.inputs)
    if not proof.holds:
        return None
    passes = mlp_passes(case, rounding=proof)
    for terms in passes.terms.values():
        upstream = terms.upstream.reshape(-1, terms.upstream.shape[-1])
        inputs = np.ones(len(upstream)) if terms.inputs is None else terms.inputs
        for divisor in {1, case.ranks * case.loss_scale}:
            proof.matmul(upstream.T / divisor, inputs.reshape(len(upstream), -1))
    if not proof.holds:
        return None

    def pinned(expected: Expected) -> Expected:
        if isinstance(expected, PerRank):
            return PerRank([Within(np.asarray(value)) for value in expected.values])
        return Within(expected) if isinstance(expected, np.ndarray) else expected

    return {name: pinned(value) for name, value in outputs_of(passes, case, EXACT, facts).items()}


def _tiles(case: TiledCase, facts: Facts) -> IntArray:
    """Each token's tile. A library that picks the tile size itself says so in a witness."""
    if not facts.witnesses or "tile_size" not in facts.witnesses[0]:
        return case.tile_of_token(facts.conventions["split"])
    size = facts.witnesses[0]["tile_size"]
    if size.shape != () or size not in range(1, case.tokens + 1):
        raise BadWitness("tile_size", f"the tile size must be from 1 to {case.tokens}, not {size}")
    return np.arange(case.tokens, dtype=np.int64) // int(size)


def _by_token(values: Array, case: TiledCase, rounding: Rounding) -> Array:
    return rounding.lift(values.reshape(case.ranks, case.microbatches, case.tokens, -1))


def _by_tile(values: Array, tile: IntArray) -> Array:
    """[..., N, width] to [..., tiles, tokens of the largest, width], padded with zeros."""
    order = np.argsort(tile, kind="stable")
    sizes = np.bincount(tile)
    padding = sizes.max() * len(sizes) - len(tile)
    # Only the last tile can be short.
    zeros = np.zeros((*values.shape[:-2], padding, values.shape[-1]))
    padded = np.concatenate([values[..., order, :], zeros], axis=-2)
    return padded.reshape(*values.shape[:-2], len(sizes), -1, values.shape[-1])


def _arriving(upstream: Array, case: TiledCase, rounding: Rounding) -> Array:
    """The upstream gradient of the objective × loss scale ÷ K."""
    if case.loss_scale == case.microbatches:
        return upstream
    return rounding.stored(rounding.rounded(upstream * (case.loss_scale / case.microbatches)))


def _scaled_last(gradient: Array, upstream: Array, rounding: Rounding) -> Array:
    """The same values, but stored, and so liable to underflow, before `upstream` was applied."""
    factor = np.maximum(np.abs(upstream), 1)
    return rounding.stored(gradient / factor) * factor
