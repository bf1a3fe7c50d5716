"""Real rounding, for faults that consist in a format being too narrow.

The rounding model answers a narrow format with a wide allowance, which would leave room for any
other fault. These functions predict the value on which the format really lands.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradoracle.cases import Array
from gradoracle.oracle.rounding import SPREADS_PER_NORM, Rounded, spread
from gradoracle.oracle.rounding.marks import format_of


def in_range_of_format(values: Any, edge: int = 0) -> Array:
    """What the values' format makes of those outside its normal range.

    Values that rounding may carry over the largest one overflow if `edge` is 1, and not if -1.
    """
    if not isinstance(values, Rounded):
        return np.asarray(values)
    held, exact = values.precision.store, values.runs[..., :1]
    tiny = np.abs(exact) < held.smallest_normal
    runs = np.where(tiny, _landed(values.runs, held.round), values.runs)
    margin = edge * SPREADS_PER_NORM * np.nan_to_num(spread(values))[..., None]
    overflows = np.abs(exact) + margin > held.largest
    return values.with_runs(np.where(overflows, np.copysign(np.inf, exact), runs))  # type: ignore[no-any-return]


def landed_in(values: Any, role: str) -> Array:
    """The nearest values of a role's format, held as before."""
    if not isinstance(values, Rounded):
        return np.asarray(values)
    return values.with_runs(_landed(values.runs, format_of(values, role).round))  # type: ignore[no-any-return]


def running_total(terms: Any) -> Array:
    """The sum over the last axis, term by term, in the terms' format. It stalls on small ones."""
    if not isinstance(terms, Rounded):
        return np.asarray(terms.sum(-1))
    held = terms.precision.store

    def add_up(runs: Array) -> Array:
        total = np.zeros(runs[..., 0, :].shape)
        for term in np.moveaxis(runs, -2, 0):
            total = held.round(total + term)
        return total

    return terms.with_runs(_landed(terms.runs, add_up))  # type: ignore[no-any-return]


def _landed(runs: Array, land: Callable[[Array], Array]) -> Array:
    """Wherever an allowed error can change the value that is landed on, some runs must show it.

    So they are first moved out as far as the allowance reaches, on their own side of zero. About
    a third or more then land elsewhere, so half of their distance gives an allowance that holds it.
    """
    exact = runs[..., :1]
    moved = exact + SPREADS_PER_NORM * (runs - exact)
    landed = land(np.where(np.signbit(moved) == np.signbit(exact), moved, 0))
    return np.where(landed == landed[..., :1], landed, (landed + landed[..., :1]) / 2)
