"""The rounding model: one plain NumPy formula gives both the right value and its allowance.

`rounding.lift` turns a case's arrays into arrays that round by themselves, as eager code would.
The marks say where a real kernel departs from that, and do nothing to a plain array.
"""

from gradoracle.oracle.rounding.array import EXACT, Rounded, Rounding, map_arrays
from gradoracle.oracle.rounding.exactness import is_exact, is_power_of_two
from gradoracle.oracle.rounding.marks import (
    cast,
    chained,
    exact,
    fused,
    in_tf32,
    must_not_underflow,
    product,
    rounds_also,
    size_of,
    stored,
    total,
    total_of_copies,
    unrounded,
    wide,
)
from gradoracle.oracle.rounding.noise import (
    SPREADS_PER_ELEMENT,
    SPREADS_PER_NORM,
    Perturbed,
    spread,
)

__all__ = [
    "EXACT",
    "SPREADS_PER_ELEMENT",
    "SPREADS_PER_NORM",
    "Perturbed",
    "Rounded",
    "Rounding",
    "cast",
    "chained",
    "exact",
    "fused",
    "in_tf32",
    "is_exact",
    "is_power_of_two",
    "map_arrays",
    "must_not_underflow",
    "product",
    "rounds_also",
    "size_of",
    "spread",
    "stored",
    "total",
    "total_of_copies",
    "unrounded",
    "wide",
]
