"""The rounding model: evaluate a formula exactly and with simulated rounding, in one pass.

An oracle marks where a correct implementation may round. Under `EXACT` the marks do nothing.
Under `Perturbed` every array has one more leading axis, of runs: run 0 is exact, and in the
others each mark moves the values by up to the roundoff of its format. Oracles therefore `lift`
their inputs and count axes from the end.

A role is a name from the operation's formats (`store`, `accumulate`, ...), or the name of a
format when the case itself chooses one.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from gradoracle.cases import FORMATS, Array, Format

INDEPENDENT_RUNS = 24
SHARED_RUNS = 8
"""Runs in which all elements of a tensor move the same way, as equal values really do."""

SPREADS_PER_ELEMENT = 12.0
SPREADS_PER_NORM = 6.0

LONGEST_CHAIN = 4096
"""A longer sum is expected to be split into blocks."""


class Rounding:
    """No rounding: plain float64 arithmetic."""

    run_axes = 0

    def lift(self, values: ArrayLike) -> Array:
        """An input, with the axis of runs if there is one."""
        return np.asarray(values, dtype=np.float64)

    def exact(self, values: Array) -> Array:
        """The unperturbed values, for decisions that every run must take alike."""
        return values

    def rounded(self, values: Array, role: str = "store") -> Array:
        """An intermediate that is rounded once, but that must not underflow."""
        return values

    def stored(self, values: Array, role: str = "store") -> Array:
        """A tensor that is written in a format: rounded once, with gradual underflow."""
        return values

    def flushed(self, values: Array, role: str) -> Array:
        """Values too small for the format may become exactly zero. Mark this before a division."""
        return values

    def converted(self, values: Array, role: str) -> Array:
        """A stored tensor that is copied into another format. Only a coarser one rounds it."""
        return values

    def summed(self, total: Array, magnitude: Array, terms: int, role: str = "accumulate") -> Array:
        """A sum of `terms` values, added in any order, whose sizes add up to `magnitude`."""
        return total

    def holds_exactly(self, magnitude: ArrayLike, quantum: float, *roles: str) -> bool:
        """Whether each role holds every multiple of `quantum` up to `magnitude`.

        With `quantum` a power of two, that proves a sum of such multiples exact in any order.
        """
        return False

    def sum(self, values: Array, axis: int | tuple[int, ...], role: str = "accumulate") -> Array:
        total = np.asarray(values.sum(axis))
        terms = values.size // max(total.size, 1)
        return self.summed(total, np.abs(values).sum(axis), terms, role)

    def add(self, terms: Sequence[Array], role: str = "accumulate") -> Array:
        return self.sum(np.stack(np.broadcast_arrays(*terms), axis=-1), -1, role)

    def matmul(self, left: Array, right: Array, role: str = "accumulate") -> Array:
        """A matrix product of operands with equally many axes. The result is not yet stored."""
        # One more term stands for the rounding of the products.
        return self.summed(left @ right, np.abs(left) @ np.abs(right), left.shape[-1] + 1, role)

    def reshape(self, values: Array, *shape: int) -> Array:
        """Reshape, keeping the axis of runs."""
        return values.reshape(values.shape[: self.run_axes] + shape)

    def flat(self, values: Array) -> Array:
        return self.reshape(values, math.prod(values.shape[self.run_axes :]))

    def times(self, values: Array, factor: Array) -> Array:
        """Multiply by a factor whose axes match the first axes of `values`, such as a scalar."""
        return values * np.reshape(factor, factor.shape + (1,) * (values.ndim - factor.ndim))


EXACT = Rounding()


class Perturbed(Rounding):
    """Simulated rounding in the given formats. `float64_gain` magnifies float64's alone."""

    run_axes = 1

    def __init__(self, formats: Mapping[str, Format], seed: int, float64_gain: float = 1) -> None:
        self._formats = FORMATS | dict(formats)
        self._random = np.random.default_rng(seed)
        self._float64_gain = float64_gain
        self.formats_used: set[str] = set()

    def lift(self, values: ArrayLike) -> Array:
        array = np.asarray(values, dtype=np.float64)
        return np.repeat(array[None], 1 + INDEPENDENT_RUNS + SHARED_RUNS, axis=0)

    def exact(self, values: Array) -> Array:
        return np.asarray(values[0])

    def rounded(self, values: Array, role: str = "store") -> Array:
        return self._move(values, np.abs(values) * self._roundoff(role))

    def stored(self, values: Array, role: str = "store") -> Array:
        underflow = self._formats[role].smallest_subnormal / 2 * (values != 0)
        return self._move(values, np.maximum(np.abs(values) * self._roundoff(role), underflow))

    def flushed(self, values: Array, role: str) -> Array:
        # A random move seldom lands on zero, which is where real rounding puts all of these.
        lost = np.abs(values) < self._formats[role].smallest_subnormal / 2
        lost[::2] = False
        return np.where(lost, 0.0, values)

    def converted(self, values: Array, role: str) -> Array:
        coarser = self._formats[role].precision < self._formats["store"].precision
        return self.stored(values, role) if coarser else values

    def summed(self, total: Array, magnitude: Array, terms: int, role: str = "accumulate") -> Array:
        if terms < 2:
            return total
        # Random moves would model an error that grows with √n, but on equal terms it grows
        # with n. So the move is sized to make the allowance the worst-case bound, (n − 1)·u·Σ|x|.
        chain = min(terms - 1, LONGEST_CHAIN + math.isqrt(terms))
        underflow = self._formats[role].smallest_subnormal / 2 * (magnitude != 0)
        bound = chain * np.maximum(magnitude * self._roundoff(role), underflow)
        return self._move(total, bound * (math.sqrt(3) / SPREADS_PER_NORM))

    def holds_exactly(self, magnitude: ArrayLike, quantum: float, *roles: str) -> bool:
        largest = float(np.max(magnitude, initial=0))
        return all(
            quantum >= held.smallest_normal
            and largest <= min(quantum / held.roundoff, held.largest)
            for held in (self._formats[role] for role in roles)
        )

    def spread(self, values: Array) -> Array:
        """How far the perturbed runs lie from the exact one, for each element."""
        moves = np.abs(values[1:] - values[0])
        # Scaled first, because the squares of tiny moves would underflow.
        scale = moves.max(axis=0)
        squares = np.square(moves / np.where(scale > 0, scale, 1))
        independent, shared = squares[:INDEPENDENT_RUNS], squares[INDEPENDENT_RUNS:]
        return np.asarray(scale * np.sqrt(np.maximum(independent.mean(0), shared.mean(0))))

    def _roundoff(self, role: str) -> float:
        held = self._formats[role]
        self.formats_used.add(held.name)
        return held.roundoff * (self._float64_gain if held.name == "float64" else 1)

    def _move(self, values: Array, reach: Array) -> Array:
        if values.shape[:1] != (1 + INDEPENDENT_RUNS + SHARED_RUNS,):
            raise ValueError("the oracle rounds an array that it did not lift")
        noise = self._random.uniform(-1, 1, values.shape)
        noise[0] = 0
        signs = self._random.uniform(-1, 1, (SHARED_RUNS,) + (1,) * (values.ndim - 1))
        shared = slice(1 + INDEPENDENT_RUNS, None)
        noise[shared] = np.copysign(1 / math.sqrt(3), signs * np.copysign(1, values[shared]))
        return values + np.where(np.isfinite(reach), reach, 0) * noise


def quantum_of(*arrays: ArrayLike) -> float:
    """The largest power of two of which every value is a multiple; 1 if all are zero."""
    values = np.concatenate([np.ravel(array) for array in arrays] + [np.zeros(0)])
    fraction, exponent = np.frexp(values[values != 0])
    if not fraction.size:
        return 1.0
    bits = np.ldexp(np.abs(fraction), 53).astype(np.int64)
    return float(np.ldexp((bits & -bits).astype(np.float64), exponent - 53).min())


def is_power_of_two(value: float) -> bool:
    """Whether multiplying or dividing by `value` never rounds, within range."""
    return abs(math.frexp(value)[0]) == 0.5
