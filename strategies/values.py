"""Tensor values. Hypothesis draws a pattern and a seed, and NumPy fills any number of tensors.

Drawing each element would be slow, and would give large tensors only a few distinct values.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from hypothesis import strategies as st

from gradoracle.cases import Array, Format, Shape
from gradoracle.strategies.space import between, pick

PATTERNS = ("counting", "integers", "normal", "normal", "wide", "sparse", "constant", "one-hot")
"""The first gives readable counterexamples. `integers` and `one-hot` lead to exact cases."""

LAYOUTS = ("contiguous", "transposed", "strided")


class Filler:
    """Fills tensors with values of about size 1. Each call gives other values."""

    def __init__(self, pattern: str, seed: int, held: Format) -> None:
        self.pattern = pattern
        self.random = np.random.default_rng(seed)
        self._held = held
        self._calls = 0

    def __call__(self, shape: Shape, scale: float = 1.0) -> Array:
        """Values times `scale`, rounded to the format."""
        self._calls += 1
        return self._held.round(np.reshape(self._unit(math.prod(shape)), shape) * scale)

    def _unit(self, size: int) -> Any:
        random = self.random
        match self.pattern:
            case "counting":
                return (np.arange(size) + self._calls - 1) % 7 + 1.0
            case "integers":
                return random.integers(1, 5, size) * random.choice([-1.0, 1.0], size)
            case "normal":
                return random.standard_normal(size)
            case "wide":
                return random.standard_normal(size) * 2.0 ** random.uniform(-8, 1, size)
            case "sparse":
                kept = (random.random(size) < 0.3) | (np.arange(size) == self._calls % (size or 1))
                return np.where(kept, random.standard_normal(size), 0.0)
            case "constant":
                return np.full(size, random.uniform(0.1, 2) * random.choice([-1, 1]))
            case "one-hot":
                return (np.arange(size) == (self._calls - 1) % (size or 1)).astype(np.float64)
        raise ValueError(f"unknown pattern {self.pattern!r}")


def draw_filler(draw: st.DrawFn, held: Format, patterns: Sequence[str] = PATTERNS) -> Filler:
    return Filler(pick(draw, patterns), between(draw, 0, 2**16 - 1), held)


def draw_shape(draw: st.DrawFn) -> Shape:
    """A parameter's shape: mostly tiny, so that shards are uneven or empty, and a few longer."""
    rank = pick(draw, (1, 1, 2, 2, 2, 3))
    if rank == 1:
        return (pick(draw, (1, 2, 3, 4, 5, 7, 8, 17, 33, 130)),)
    return tuple(between(draw, 1, 5) for _ in range(rank))


def draw_shapes(draw: st.DrawFn, most: int = 4) -> list[Shape]:
    return [draw_shape(draw) for _ in range(between(draw, 1, most))]
