"""One training step: accumulate over microbatches, average over ranks, clip, and update."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from gradoracle.cases import Array, Shape
from gradoracle.cases.training import Microbatch
from gradoracle.oracle.rounding import (
    Rounding,
    cast,
    chained,
    exact,
    fused,
    is_power_of_two,
    must_not_underflow,
    rounds_also,
    size_of,
    stored,
    total,
)


def average_over_ranks(
    parts: Array, accumulate_in: str, communicate_in: str | None = None, reductions: int = 1
) -> Array:
    """(1/W) Σ over ranks Σ over each rank's n parts, for [W, n, ...], in the format of its sum.

    Libraries differ in which of the two sums they take first, so each rounds as if it were first.

    >>> float(average_over_ranks(np.array([[1.0, 2.0], [3.0, 4.0]]), "float32"))
    5.0
    """
    ranks, count = parts.shape[:2]
    shares = stored(parts / ranks, communicate_in) if communicate_in else parts / ranks
    mean = total(cast(shares, accumulate_in), (0, 1), "own", depth=count)
    size = size_of(shares).sum((0, 1))
    # A later reduction divides again what an earlier one left on each rank.
    finest = exact(shares) / ranks if reductions > 1 else shares
    return chained(mean, size, reductions * (ranks - 1) + 1, communicate_in or "own", of=finest)


def running_average(old: Array, new: Array, decay: float) -> Array:
    """β · old + (1 − β) · new.

    >>> running_average(np.eye(1), np.array([[9.0]]), 0.5)
    array([[5.]])
    """
    return decay * old + (1 - decay) * new


@fused
def p_norm(elements: Array, p: float = 2.0) -> Array:
    """(Σ |xᵢ|ᵖ)^(1/p), or max |xᵢ| for p = ∞, over the last axis."""
    sizes = np.abs(elements)
    if p == math.inf:
        return sizes.max(-1) if sizes.size else sizes.sum(-1)  # type: ignore[no-any-return]
    # A power of two, so that no power leaves the range of float64.
    unit = np.ldexp(1.0, np.frexp(exact(sizes).max(-1, initial=0))[1] - 1)
    return ((sizes / unit[..., None]) ** p).sum(-1) ** (1 / p) * unit  # type: ignore[no-any-return]


@rounds_also("each shard's norm", "each tensor's norm")
def global_norm(gradients: Sequence[Array], norm_type: float = 2.0) -> Array:
    """‖g‖: the p-norm of the elements of all gradients together.

    >>> float(global_norm([np.array([3.0]), np.array([[-4.0]])]))
    5.0
    """
    return p_norm(np.concatenate([gradient.ravel() for gradient in gradients]), norm_type)


@must_not_underflow
@np.errstate(divide="ignore")
def clip_factor(norm: Array, limit: float, epsilon: float) -> Array:
    """min(1, c / (‖g‖ + ε)). Libraries may take the reciprocal first."""
    return np.minimum(limit * (1 / (norm + epsilon)), 1)


class Parameters:
    """Converts between a list of parameters and one vector of all their P elements."""

    def __init__(self, shapes: Sequence[Shape]) -> None:
        self._shapes = shapes
        self._sizes = [math.prod(shape) for shape in shapes]
        self.size = sum(self._sizes)

    def stack(self, microbatch: Microbatch) -> Array:
        """[W, P], with zeros for an unused parameter."""
        return np.array(
            [
                np.concatenate(
                    [
                        np.zeros(size) if gradient is None else gradient.reshape(size)
                        for gradient, size in zip(gradients, self._sizes, strict=True)
                    ]
                )
                for gradients in microbatch
            ]
        )

    def spread(self, values: Sequence[float]) -> Array:
        """One value for each parameter, repeated for each of its elements."""
        return np.repeat(np.array(values, dtype=np.float64), self._sizes)

    def names(self, prefix: str) -> list[str]:
        return [f"{prefix}/p{index}" for index in range(len(self._shapes))]

    def split(self, prefix: str, vector: Array) -> dict[str, Array]:
        ends = accumulate(self._sizes)
        parts = zip(self.names(prefix), self._shapes, self._sizes, ends, strict=True)
        return {name: vector[end - size : end].reshape(shape) for name, shape, size, end in parts}


class Training:
    """SGD from zero weights, which hides no factor in the gradient.

    `roles` are the formats in which gradients accumulate and are sent.
    """

    def __init__(
        self,
        rounding: Rounding,
        shape: Shape,
        loss_scale: float = 1.0,
        roles: tuple[str, str] = ("gradient", "communicate"),
    ) -> None:
        self.weights = rounding.lift(np.zeros(shape))
        self._rounding = rounding
        self._upstreams: dict[float, Array] = {}
        self._loss_scale = loss_scale
        self._roles = roles
        self._local: list[Array] = []
        self._sent: list[Array] = []
        self._synced: list[Array] = []
        self._syncs = 0

    def backward(self, gradients: Array, divisor: float = 1.0) -> None:
        """Each rank's gradient [W, ...] of a loss that was scaled, and divided by `divisor`."""
        upstream = self._loss_scale / divisor
        if not (is_power_of_two(upstream) or upstream in self._upstreams):
            # It is itself a rounded value, whose error every pass repeats.
            self._upstreams[upstream] = stored(self._rounding.lift(np.array(upstream)))
        self._local.append(gradients * self._upstreams.get(upstream, upstream))

    def sync(self) -> Array:
        """Average over ranks, and return the unscaled gradient that they all hold."""
        self._sent += self._local
        self._local, self._syncs = [], self._syncs + 1
        self._synced = [average_over_ranks(np.stack(self._sent, 1), *self._roles, self._syncs)]
        return self._synced[0] / self._loss_scale

    def held(self) -> Array:
        """Each rank's unscaled gradient [W, ...] between syncs."""
        parts = [cast(each, self._roles[0]) for each in self._local]
        parts += [np.stack([each] * len(parts[0])) for each in self._synced]
        return total(np.stack(parts), 0, "own") / self._loss_scale

    def update(self, gradient: Array, rates: Array | float) -> Array:
        """w ← w − lr · g, which ends the window."""
        self.weights = self.weights - cast(gradient * rates, "store")
        self._local, self._sent, self._synced, self._syncs = [], [], [], 0
        return self.weights
