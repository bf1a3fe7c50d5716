"""Faults in which an intermediate value leaves its format's range, although the result fits."""

from collections.abc import Collection
from functools import partial

import numpy as np

from gradoracle.cases import Array, Facts
from gradoracle.cases.clipping import ClippedStepsCase, NormClipCase
from gradoracle.cases.normalization import ConversionCase
from gradoracle.cases.normalization_moments import FullMoments
from gradoracle.oracle.clipping.expect import expect_clipped_steps
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault, alone_and_together
from gradoracle.oracle.faults.landing import in_range_of_format
from gradoracle.oracle.model.step import Parameters, clip_factor, global_norm, p_norm
from gradoracle.oracle.rounding import (
    Rounding,
    cast,
    exact,
    must_not_underflow,
    wide,
)

_SQUARES = Fault("squares out of range", "a 2-norm whose squares overflowed or underflowed")
_FACTOR = Fault("factor out of range", "a clip factor that overflowed or underflowed in the dtype")
_PRODUCT = Fault("product out of range", "a product that overflowed or underflowed, then divided")
_MINUS_ONE = Fault("norm of minus one", "an infinite norm became -1, which the clip divided by")
_EDGES = (-1, 1)


def _norm_by_squares(elements: Array, edge: int) -> Array:
    if elements.size == 1:
        return np.abs(elements).reshape(())
    squares = in_range_of_format(wide(elements) ** 2, edge)
    return cast(np.sqrt(in_range_of_format(squares.sum(), edge)), "store")


@must_not_underflow
def _norm_clip(
    case: NormClipCase, rounding: Rounding, facts: Facts, faults: Collection[Fault], *, edge: int
) -> Outputs:
    gradients = rounding.lift(tuple(case.present.values()))
    epsilon = facts.number("epsilon")
    if _SQUARES not in faults:
        norm = global_norm(gradients, case.norm_type)
    elif case.norm_type == 2:
        norm = _norm_by_squares(np.stack([_norm_by_squares(g, edge) for g in gradients]), edge)
    else:
        return {}
    factor = clip_factor(norm, case.max_norm, epsilon)
    if _FACTOR in faults:
        reciprocal = in_range_of_format(1 / in_range_of_format(norm + epsilon), edge)
        factor = np.minimum(in_range_of_format(case.max_norm * reciprocal), 1)
    clipped = (in_range_of_format(gradient * factor) for gradient in gradients)
    return {"norm": norm} | {f"grad/p{i}": g for i, g in zip(case.present, clipped, strict=True)}


def _in_float32(values: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(exact(values), np.float32).astype(float)


@must_not_underflow
def _float32_norm_clip(
    case: NormClipCase, rounding: Rounding, facts: Facts, faults: Collection[Fault]
) -> Outputs:
    """The norm and the factor are float32 scalars, whatever the gradients' dtype."""
    gradients = rounding.lift(tuple(case.present.values()))
    norm = global_norm(gradients, case.norm_type)
    if _SQUARES in faults and case.norm_type == 2:
        squares = _in_float32(np.sum([_in_float32(g * g).sum() for g in case.present.values()]))
        norm = rounding.lift(np.asarray(np.sqrt(squares)), "float32")
    if _MINUS_ONE in faults and np.isinf(exact(norm)):
        norm = rounding.lift(np.array(-1.0))
    factor = np.minimum(case.max_norm / (norm + facts.number("epsilon")), 1)
    if _FACTOR in faults:
        factor = rounding.lift(_in_float32(factor), "float32")
    clipped = (in_range_of_format(gradient * factor) for gradient in gradients)
    return {"norm": norm} | {f"grad/p{i}": g for i, g in zip(case.present, clipped, strict=True)}


def _squared_by_rank(
    case: ClippedStepsCase, rounding: Rounding, facts: Facts, *, edge: int
) -> Outputs:
    """Each rank squares the norm of its rows of every parameter, in the gradient's dtype."""
    if not case.traits & {"squared-norm-overflows", "squared-norm-underflows"}:
        return {}

    def norm_of(gradient: Array) -> Array:
        rows = -(-len(gradient) // case.world_size)
        shards = np.split(gradient, range(rows, len(gradient), rows))
        squares = in_range_of_format(np.stack([global_norm([each]) for each in shards]) ** 2, edge)
        return np.sqrt(in_range_of_format(squares.sum(), edge))

    @must_not_underflow
    def measured(step: int, averaged: Array, edited: Array) -> tuple[Array, Array, Array]:
        gradients = Parameters(case.shapes).split("", edited).values()
        norm = p_norm(np.stack(list(map(norm_of, gradients))))
        return edited, norm, norm

    return expect_clipped_steps(case, rounding, facts, measured)


@must_not_underflow
def _product_first(case: ConversionCase, rounding: Rounding, facts: Facts) -> Outputs:
    moments = rounding.lift(case.moments)
    if isinstance(moments, FullMoments):
        return {}
    product = in_range_of_format(moments.row[:, None] * moments.col)
    return {"full": in_range_of_format(product / moments.row.mean())}


NORM_CLIP_SUSPECTS = (
    *(
        suspect
        for edge in _EDGES
        for suspect in alone_and_together(partial(_norm_clip, edge=edge), _SQUARES, _FACTOR)
    ),
    *alone_and_together(_float32_norm_clip, _SQUARES, _FACTOR),
    (_SQUARES & _MINUS_ONE)(partial(_float32_norm_clip, faults=(_SQUARES, _MINUS_ONE))),
)
SHARDED_NORM_SUSPECTS = tuple(_SQUARES(partial(_squared_by_rank, edge=edge)) for edge in _EDGES)
CONVERSION_SUSPECTS = (_PRODUCT(_product_first),)
