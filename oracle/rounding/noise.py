"""Simulated rounding: each run but the first moves values by up to their format's roundoff."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gradoracle.cases import Array, Format
from gradoracle.oracle.rounding import functions as functions
from gradoracle.oracle.rounding.array import Simulation
from gradoracle.oracle.rounding.marks import FUSING, UNDERFLOWS

INDEPENDENT_RUNS = 24
ALIKE_RUNS = 8
"""Those of the independent runs in which equal elements move alike, as a repeated token's do."""
SHARED_RUNS = 8
"""Runs in which all elements of a tensor move the same way."""
RUNS = 1 + INDEPENDENT_RUNS + SHARED_RUNS

SPREADS_PER_ELEMENT = 12.0
SPREADS_PER_NORM = 6.0

LONGEST_CHAIN = 4096
"""A longer sum is expected to be split into blocks."""

_NOISY_BITS = 12
_ODD_RUN = np.arange(RUNS) % 2 == 1


class Perturbed(Simulation):
    """`float64_gain` magnifies the moves of float64 alone."""

    def __init__(self, formats: Mapping[str, Format], seed: int, float64_gain: float = 1) -> None:
        super().__init__(formats)
        self._random = np.random.default_rng(seed)
        self._float64_gain = float64_gain
        self.formats_used: set[str] = set()

    def round(self, runs: Array, held_in: Format, *, only_underflow: bool = False) -> Array:
        if FUSING.get():
            return runs
        size = np.abs(runs)
        roundoff = 0 if only_underflow else self._roundoff(held_in)
        tiny = (size < held_in.smallest_normal) & (size > 0)
        if not (UNDERFLOWS.get() and tiny.any()):
            return runs if only_underflow else self._move(runs, size * roundoff)
        floor = held_in.lost_below
        moved = self._move(runs, np.maximum(size * roundoff, tiny * floor))
        # Rounding never crosses zero. It does land there, which a random move seldom would.
        lost = (np.signbit(moved) != np.signbit(runs)) | ((size < floor) & _ODD_RUN)
        return np.where(lost & tiny, 0.0, moved)

    def add_up(
        self, runs: Array, size: Array, terms: int, held_in: Format, factors: Sequence[Array]
    ) -> Array:
        if terms < 2:
            return runs
        # Random moves would model an error that grows with √n, but on equal terms it grows
        # with n. So the move is sized to make the allowance the worst-case bound, (n − 1)·u·Σ|x|
        # (Higham 2002, Accuracy and Stability of Numerical Algorithms, section 4.2).
        chain = min(terms - 1, LONGEST_CHAIN + math.isqrt(terms))
        underflow = held_in.lost_below * (size != 0)
        bound = chain * np.maximum(size * self._roundoff(held_in), underflow)
        return self._move(runs, bound * (math.sqrt(3) / SPREADS_PER_NORM))

    def _roundoff(self, held_in: Format) -> float:
        self.formats_used.add(held_in.name)
        return held_in.roundoff * (self._float64_gain if held_in.name == "float64" else 1)

    def _move(self, runs: Array, reach: Array) -> Array:
        # Every operation of every oracle comes here, so it draws once and works in place.
        drawn = self._random.random(math.prod(runs.shape[:-1]) * RUNS + SHARED_RUNS)
        drawn *= 2
        drawn -= 1
        noise = drawn[:-SHARED_RUNS].reshape(*runs.shape[:-1], RUNS)
        noise[..., 0] = 0
        if noise.size > RUNS:
            alike = noise.reshape(-1, RUNS)[:, 1 : 1 + ALIKE_RUNS]
            alike[:] = alike[_places_in_order(runs[..., 0])]
        # The root mean square of a uniform move, in one direction for the whole tensor.
        shared = np.copysign(1 / math.sqrt(3), drawn[-SHARED_RUNS:])
        noise[..., -SHARED_RUNS:] = shared * np.copysign(1, runs[..., -SHARED_RUNS:])
        finite = np.isfinite(reach)
        noise *= reach if finite.all() else np.where(finite, reach, 0)
        noise += runs
        return noise


def _places_in_order(values: Array) -> Any:
    """Values share a place if they are equal, but for float64's own noise."""
    keys = values.ravel().astype(np.float64).view(np.int64) >> _NOISY_BITS
    return np.sort(keys).searchsorted(keys)


def spread(values: Any) -> Array:
    """How far the perturbed runs lie from the exact one, for each element."""
    runs = np.broadcast_to(values.runs, (*values.shape, RUNS))
    moves = np.abs(runs[..., 1:] - runs[..., :1])
    # Scaled first, because the squares of tiny moves would underflow.
    scale = moves.max(-1)
    squares = np.square(moves / np.where(scale > 0, scale, 1)[..., None])
    independent, shared = squares[..., :INDEPENDENT_RUNS], squares[..., INDEPENDENT_RUNS:]
    return np.asarray(scale * np.sqrt(np.maximum(independent.mean(-1), shared.mean(-1))))
