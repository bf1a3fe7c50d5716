"""The NumPy functions that the rounding model knows, and how each rounds."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradoracle.oracle.rounding.array import HANDLERS, Rounded
from gradoracle.oracle.rounding.marks import (
    Axes,
    axes_of,
    fused,
    product,
    runs_of,
    stored,
    total,
    wide,
)


def _handles(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(handler: Callable[..., Any]) -> Callable[..., Any]:
        HANDLERS.update({getattr(np, name): handler for name in names.split()})
        return handler

    return register


@_handles("negative positive absolute sign maximum minimum clip where isfinite zeros_like")
@_handles("ones_like full_like greater greater_equal less less_equal equal not_equal")
def _exact(function: Any, *operands: Any) -> Any:
    return _first(operands).with_runs(function(*map(runs_of, operands)))


@_handles("add subtract multiply divide sqrt square power")
def _rounded_once(ufunc: np.ufunc, *operands: Any) -> Any:
    first, runs = _first(operands), [runs_of(each) for each in operands]
    first.simulation.inspect(ufunc, runs)
    factors = {"multiply": operands, "divide": operands[1:]}.get(ufunc.__name__, ())
    return stored(first.with_runs(ufunc(*runs)), only_underflow=any(map(_only_shifts, factors)))


@_handles("exp log tanh logaddexp")
def _approximated(ufunc: np.ufunc, *operands: Any) -> Any:
    """Vectorised kernels do not round these correctly, but are good to about two roundings."""
    result = _rounded_once(ufunc, *operands)
    return result.with_runs(runs_of(stored(wide(result))))


@_handles("matmul")
def _matmul(function: Any, left: Any, right: Any) -> Any:
    return product(left, right)


@_handles("sum mean max min")
def _reduced(function: Any, values: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    axes = axes_of(values, axis)
    if function is np.sum:
        result: Any = total(values, axes)
    elif function is np.mean:
        result = fused(lambda: total(values, axes) / math.prod(values.shape[a] for a in axes))()
    else:
        result = values.with_runs(function(values.runs, axes))
    return result.with_runs(np.expand_dims(result.runs, axes)) if keepdims else result


@_handles("concatenate stack")
def _joined(function: Any, parts: Sequence[Any], axis: int = 0) -> Any:
    runs = [np.atleast_1d(runs_of(part)) for part in parts]
    count = max(each.shape[-1] for each in runs)
    full = [each if each.shape[-1] == count else each.repeat(count, -1) for each in runs]
    return _first(parts).with_runs(function(full, axis - (axis < 0)))


@_handles("swapaxes moveaxis")
def _axes_moved(function: Any, values: Rounded, first: int, second: int) -> Any:
    return values.with_runs(function(values.runs, *axes_of(values, (first, second))))


@_handles("split")
def _split(function: Any, values: Rounded, sections: Any, axis: int = 0) -> Any:
    return [values.with_runs(part) for part in function(values.runs, sections, axis - (axis < 0))]


@_handles("transpose broadcast_to diagonal pad tril triu")
def _rearranged(function: Any, values: Rounded, *arguments: Any, **options: Any) -> Any:
    runs = np.moveaxis(values.runs, -1, 0)
    return values.with_runs(np.stack([function(run, *arguments, **options) for run in runs], -1))


def _first(operands: Sequence[Any]) -> Rounded:
    return next(each for each in operands if isinstance(each, Rounded))


def _only_shifts(factor: Any) -> bool:
    """Whether it is a mask, or a constant of zeros and powers of two."""
    if isinstance(factor, Rounded):
        return factor.runs.dtype == bool
    if isinstance(factor, int | float):
        return abs(math.frexp(factor)[0]) in (0, 0.5)
    fraction = np.frexp(factor)[0]
    return bool(((np.abs(fraction) == 0.5) | (fraction == 0)).all())
