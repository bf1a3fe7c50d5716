"""Gradients that are summed over microbatches and averaged over ranks, and the SGD update.

All parameters lie end to end in one vector of P elements.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import TypeVar

import numpy as np

from gradoracle.cases import Array, Facts, Shape
from gradoracle.cases.training import Microbatch, StepsCase
from gradoracle.oracle.expected import Outputs, Suspect
from gradoracle.oracle.rounding import Rounding, is_power_of_two

StepsT = TypeVar("StepsT", bound=StepsCase)


class Parameters:
    """Converts between a list of parameters and the one vector."""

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
        return {
            name: vector[..., end - size : end].reshape(vector.shape[:-1] + shape)
            for name, shape, size, end in parts
        }


class Accumulator:
    """The gradient of one window: each backward adds g / K, and each sync averages over ranks.

    Values are unscaled on the way out. Libraries differ in whether they reduce before or after
    they accumulate, so the rounding marks bound both orders.
    """

    def __init__(
        self,
        rounding: Rounding,
        divisor: float,
        loss_scale: float = 1.0,
        gradient_role: str = "gradient",
        communicate_role: str = "communicate",
    ) -> None:
        self._rounding = rounding
        self._factor = loss_scale / divisor
        self._loss_scale = loss_scale
        self._gradient_role = gradient_role
        self._communicate_role = communicate_role
        self._local: list[Array] = []
        self._synced: list[Array] = []
        self._syncs = 0

    def add(self, gradients: Array, *, lifted: bool = False) -> None:
        """One backward pass on every rank: [W, P]."""
        rounding = self._rounding
        scaled = (gradients if lifted else rounding.lift(gradients)) * self._factor
        smallest = float(np.abs(scaled[scaled != 0]).min(initial=1))
        if not (is_power_of_two(self._factor) and rounding.holds_exactly(0, smallest, "store")):
            scaled = rounding.stored(rounding.rounded(scaled))
        self._local.append(rounding.converted(scaled, self._gradient_role))

    def sync(self) -> Array:
        """Average over ranks, and return what they all hold: [P]."""
        rounding = self._rounding
        for scaled in self._local:
            ranks = scaled.shape[-2]
            share = rounding.stored(scaled / ranks) if ranks > 1 else scaled
            self._synced.append(rounding.stored(share, self._communicate_role))
        self._local = []
        self._syncs += 1
        return self.held()[..., 0, :]

    def held(self) -> Array:
        """What each rank holds: [W, P], or [1, P] straight after a sync."""
        rounding = self._rounding
        total = sum(self._local, np.zeros(1))
        size = sum(map(np.abs, self._local), np.zeros(1))
        if self._synced:
            shares = np.concatenate(self._synced, axis=-2)
            shares_size = np.abs(shares).sum(-2, keepdims=True)
            terms = self._syncs * self._synced[0].shape[-2] + 1
            average = shares.sum(-2, keepdims=True)
            total = total + rounding.summed(average, shares_size, terms, self._communicate_role)
            size = size + shares_size
        backwards = len(self._local) + len(self._synced)
        total = rounding.summed(total, size, backwards, self._gradient_role)
        return rounding.stored(total, self._gradient_role) / self._loss_scale


def descend(weights: Array, gradient: Array, rates: Array | float, rounding: Rounding) -> Array:
    """w − lr · g."""
    return rounding.stored(weights - rounding.stored(rounding.rounded(gradient * rates)))


def unreduced(expect: Callable[[StepsT, Rounding, Facts], Outputs]) -> Suspect:
    def predict(case: StepsT, rounding: Rounding, facts: Facts) -> Outputs:
        if case.world_size == 1:
            return {}
        windows = tuple(tuple((m[0],) * len(m) for m in window) for window in case.windows)
        return expect(replace(case, windows=windows), rounding, facts)

    looks_like = "rank 0's own gradient: it was never reduced across ranks"
    return Suspect("unreduced", looks_like, predict)


def scale_not_applied(expect: Callable[[StepsT, Rounding, Facts], Outputs]) -> Suspect:
    def predict(case: StepsT, rounding: Rounding, facts: Facts) -> Outputs:
        if case.loss_scale == 1:
            return {}
        windows = tuple(
            tuple(multiplied(microbatch, 1 / case.loss_scale) for microbatch in window)
            for window in case.windows
        )
        return expect(replace(case, windows=windows), rounding, facts)

    looks_like = "divided by the loss scale without having been multiplied by it"
    return Suspect("scale not applied", looks_like, predict)


def multiplied(microbatch: Microbatch, factor: float) -> Microbatch:
    return tuple(tuple(None if g is None else g * factor for g in own) for own in microbatch)
