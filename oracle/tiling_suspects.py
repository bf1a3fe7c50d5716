"""Models of the ways in which tiled compute goes wrong. They name failures and excuse none."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import Facts
from gradoracle.cases.tiling import MANY_TILES, LossCase, MlpCase, TiledCase
from gradoracle.oracle.expected import Expected, Outputs, PerRank, Suspect
from gradoracle.oracle.rounding import Rounding
from gradoracle.oracle.tiling import (
    Combine,
    Passes,
    combined,
    dropout_keeps,
    expect_loss,
    full_gradient,
    loss_passes,
    mlp_passes,
    outputs_of,
    tile_gradients,
)
from gradoracle.oracle.tiling_network import Terms


@dataclass(frozen=True)
class _Fault:
    """A fault that can meet others in one gradient."""

    name: str
    looks_like: str
    applies: Callable[[Any, Facts], bool]
    distort: Callable[[Any], Any] = lambda case: case
    """The case whose right result the fault gives."""
    repeats: Callable[[TiledCase, Facts], ArrayLike] = lambda case, facts: 1.0
    """How often each token counts."""
    combine: Combine | None = None


def _reduced_after(first: int, *, keeps_later: bool) -> Combine:
    """Only the `first` microbatches are reduced. Later ones stay on their rank, or are lost.

    The witness `held/<output>` marks a rank's part of a sharded gradient.
    """

    def combine(
        name: str, terms: Terms, case: TiledCase, rounding: Rounding, facts: Facts
    ) -> Expected:
        shares = tile_gradients(terms, case, rounding, facts)
        early = (np.arange(case.microbatches) < first)[:, None, None, None]
        reduced = combined(shares * early, terms, case, rounding)
        if not keeps_later:
            return reduced
        later = np.split(shares * ~early, case.ranks, -5)
        own = [rounding.stored(reduced + combined(part, terms, case, rounding)) for part in later]
        held = [seen.get(f"held/{name}") for seen in facts.witnesses]
        parts = [mask * mine for mask, mine in zip(held, own, strict=False) if mask is not None]
        return np.asarray(np.sum(parts, axis=0)) if parts else PerRank(own)

    return combine


def _miscounting(name: str, looks_like: str, last: int, others: int) -> _Fault:
    def repeats(case: TiledCase, facts: Facts) -> ArrayLike:
        tile = case.tile_of_token(facts.conventions["split"])
        return np.where(tile == tile[-1], last, others)

    return _Fault(name, looks_like, lambda case, facts: _filled(case, facts) > 1, repeats=repeats)


def _filled(case: TiledCase, facts: Facts) -> int:
    return case.filled_tiles(facts.conventions["split"])


_DROPPED = _miscounting("dropped tile", "the result without its last tile", 0, 1)
_REPEATED = _miscounting("repeated tile", "the result with its last tile counted twice", 2, 1)
_OVERWRITTEN = _miscounting("last tile only", "the last tile, written over the others", 1, 0)
_UNREDUCED = _Fault(
    "unreduced",
    "a rank's own gradient: it was never reduced across ranks",
    lambda case, facts: case.ranks > 1,
    combine=_reduced_after(0, keeps_later=True),
)
_REDUCED_EARLY = _Fault(
    "reduced early",
    "only the first microbatch was reduced across ranks",
    lambda case, facts: case.ranks > 1 and case.microbatches > 1,
    combine=_reduced_after(1, keeps_later=True),
)
_FIRST_MICROBATCH = _Fault(
    "first microbatch only",
    "the first microbatch's gradient: the later ones were lost",
    lambda case, facts: case.microbatches > 1,
    combine=_reduced_after(1, keeps_later=False),
)
_NO_LOSS_SCALE = _Fault(
    "loss not scaled",
    "the backward pass ran without the loss scale",
    lambda case, facts: case.loss_scale != 1,
    lambda case: replace(case, upstream=case.upstream / case.loss_scale),
)
_NO_UPSTREAM = _Fault(
    "upstream ignored",
    "the gradient of the bare loss: its upstream gradient was never applied",
    lambda case, facts: case.scaled_upstream,
    lambda case: replace(
        case, upstream=np.full_like(case.upstream, case.microbatches / case.loss_scale)
    ),
)
_EMPTY_TILES = _Fault(
    "empty tiles counted",
    "a mean divided by the tiles that were asked for, not by those that hold tokens",
    lambda case, facts: case.reduction == "mean" and _filled(case, facts) < case.tiles,
    repeats=lambda case, facts: _filled(case, facts) / case.tiles,
)
_OTHER_TERM = _Fault(
    "other term divided",
    "the gradient of the loss's other term was divided by the tile count too",
    lambda case, facts: case.other_term is not None and case.tiles > 1,
    lambda case: replace(case, other_term=case.other_term / case.tiles),
)


def _suspect(*faults: _Fault) -> Suspect:
    def predict(case: MlpCase | LossCase, rounding: Rounding, facts: Facts) -> Outputs:
        if not all(fault.applies(case, facts) for fault in faults):
            return {}
        repeats = np.ones(case.tokens)
        for fault in faults:
            case = fault.distort(case)
            repeats = repeats * np.asarray(fault.repeats(case, facts))
        passes: Passes
        if isinstance(case, LossCase):
            passes = loss_passes(case, facts, rounding, repeats)
        else:
            case = replace(case, upstream=case.upstream * repeats.reshape(*case.token_shape, 1))
            passes = mlp_passes(case, dropout_keeps(case, "mask", rounding, facts), rounding)
        combine = next((fault.combine for fault in faults if fault.combine), full_gradient)
        return outputs_of(passes, case, rounding, facts, combine)

    return Suspect(
        " and ".join(fault.name for fault in faults),
        "; and ".join(fault.looks_like for fault in faults),
        predict,
    )


def _another_mask(case: MlpCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not (case.dropout and _witnessed("recomputed_mask/block0", facts)):
        return {}
    forward, backward = (
        dropout_keeps(case, witness, rounding, facts) for witness in ("mask", "recomputed_mask")
    )
    return outputs_of(mlp_passes(case, forward, rounding, backward), case, rounding, facts)


def _mean_of_means(case: LossCase, rounding: Rounding, facts: Facts) -> Outputs:
    if case.reduction != "mean" or facts.conventions["mean"] != "tokens" or case.tiles == 1:
        return {}
    conventions = {**facts.conventions, "mean": "filled-tiles"}
    return expect_loss(case, rounding, replace(facts, conventions=conventions))


def _narrow_loss_sum(case: LossCase, rounding: Rounding, facts: Facts) -> Outputs:
    many_tiles = case.tiles > MANY_TILES or _witnessed("tile_size", facts)
    if case.dtype not in ("bfloat16", "float16") or not many_tiles:
        return {}
    passes = loss_passes(case, facts, rounding, loss_role="store")
    return {"loss": outputs_of(replace(passes, terms={}), case, rounding, facts)["loss"]}


def _witnessed(name: str, facts: Facts) -> bool:
    return any(name in seen for seen in facts.witnesses)


_COMMON = tuple(map(_suspect, (_UNREDUCED, _NO_LOSS_SCALE, _DROPPED, _REPEATED, _OVERWRITTEN)))

MLP_SUSPECTS = (
    Suspect("another mask", "the gradient under a newly drawn dropout mask", _another_mask),
    *_COMMON,
)
LOSS_SUSPECTS = (
    _suspect(_NO_UPSTREAM),
    _suspect(_EMPTY_TILES),
    _suspect(_OTHER_TERM),
    Suspect("mean of means", "a mean of the tiles' means, not of the tokens", _mean_of_means),
    Suspect("narrow sum", "tile losses added up in the 16-bit format", _narrow_loss_sum),
    *_COMMON,
    _suspect(_REDUCED_EARLY),
    _suspect(_FIRST_MICROBATCH),
    # Faults that real libraries show together.
    _suspect(_NO_UPSTREAM, _EMPTY_TILES),
    _suspect(_NO_UPSTREAM, _UNREDUCED),
    _suspect(_NO_UPSTREAM, _REDUCED_EARLY),
    _suspect(_NO_UPSTREAM, _FIRST_MICROBATCH),
    _suspect(_EMPTY_TILES, _UNREDUCED),
    _suspect(_NO_UPSTREAM, _EMPTY_TILES, _UNREDUCED),
    _suspect(_NO_LOSS_SCALE, _EMPTY_TILES),
    _suspect(_NO_LOSS_SCALE, _OTHER_TERM),
)
