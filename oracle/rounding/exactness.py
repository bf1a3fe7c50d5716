"""The proof that nothing in a formula can round, so that its result needs no allowance.

A format holds every multiple of a power of two q up to q ÷ its roundoff. A sum of such multiples
whose sizes add up to no more than that is therefore exact, in any order.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import FORMATS, Array, Format
from gradoracle.oracle.rounding.array import Rounding, Simulation


def is_exact(
    formula: Callable[[Rounding], object], rounding: Rounding, *, any_grouping: bool = False
) -> bool:
    """Whether the formula is exact in the formats of `rounding`.

    With `any_grouping` it must also be so on the sizes of its inputs. For sums of products, that
    covers code that merges or reorders the sums.
    """
    if not isinstance(rounding, Simulation):
        return False
    if rounding.formats["store"].name == "float32" and FORMATS["tf32"] in rounding.formats.values():
        return False  # The proof sees the sums, but not each factor that is cut.
    try:
        formula(_Proof(rounding.formats, any_grouping))
    except _MayRound:
        return False
    return True


def quantum_of(*arrays: ArrayLike) -> float:
    """The largest power of two of which every value is a multiple; 1 if all are zero.

    >>> quantum_of([0.75, 0.0], 6.0)
    0.25
    """
    values = np.concatenate([np.ravel(array) for array in arrays], dtype=np.float64)
    fraction, exponent = np.frexp(values[values != 0])
    if not fraction.size:
        return 1.0
    bits = np.ldexp(np.abs(fraction), 53).astype(np.int64)
    return float(np.ldexp((bits & -bits).astype(np.float64), exponent - 53).min())


def is_power_of_two(values: ArrayLike) -> bool:
    """Whether multiplying or dividing by them never rounds, within range."""
    return bool((np.abs(np.frexp(values)[0]) == 0.5).all())


class _MayRound(Exception):
    pass


class _Proof(Simulation):
    def __init__(self, formats: Mapping[str, Format], with_sizes: bool) -> None:
        super().__init__(formats)
        self._with_sizes = with_sizes

    def runs_of(self, given: Array) -> Array:
        return np.stack([given, np.abs(given)] if self._with_sizes else [given], -1)

    def inspect(self, ufunc: np.ufunc, operands: Sequence[Any]) -> None:
        """`round` sees the result in float64, so that must not have rounded already."""
        if ufunc is np.divide and is_power_of_two(operands[1]):
            return
        if ufunc is np.multiply:
            quantum = math.prod(map(quantum_of, operands))
            _require(np.abs(ufunc(*operands)), quantum, FORMATS["float64"])
        elif ufunc in (np.add, np.subtract):
            _require(np.add(*map(np.abs, operands)), quantum_of(*operands), FORMATS["float64"])
        else:
            raise _MayRound

    def round(self, runs: Array, held_in: Format, *, only_underflow: bool = False) -> Array:
        return self.add_up(runs, np.abs(runs), 1, held_in, [runs])

    def add_up(
        self, runs: Array, size: Array, terms: int, held_in: Format, factors: Sequence[Array]
    ) -> Array:
        # Any value, and any partial sum, may also be stored in the cell's dtype.
        quantum = math.prod(map(quantum_of, factors))
        _require(size, quantum, held_in, self.formats["store"])
        if self._with_sizes and quantum_of(runs) > quantum:
            # The total has lost its terms' last bits, but a sum that merges with this one has them.
            return np.asarray(runs + quantum * (runs != 0) * np.array([0, 1]))
        return runs


def _require(size: Array, quantum: float, *formats: Format) -> None:
    largest = np.max(size, initial=0)
    for each in formats:
        limit = min(quantum / each.roundoff, each.largest)
        if not (quantum >= each.smallest_normal and largest <= limit):
            raise _MayRound
