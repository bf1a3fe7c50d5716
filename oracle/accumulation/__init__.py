"""Gradient accumulation: what each rank holds after each backward, and when weights change.

The gradient of an update is the mean over its K microbatches and W ranks, as if they were one
batch (Goyal et al. 2017, Accurate, Large Minibatch SGD, section 3).
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradoracle.cases import Array, IntArray
from gradoracle.cases.accumulation import IGNORED_LABEL, rate_multiplier
from gradoracle.oracle.model.layers import weight_gradient
from gradoracle.oracle.model.losses import log_softmax, one_hot
from gradoracle.oracle.model.step import Training
from gradoracle.oracle.rounding import EXACT, Rounding, cast, chained, exact, stored

__all__ = ["Backward", "State", "head_gradient", "run_schedule"]


@dataclass(frozen=True, kw_only=True)
class Backward:
    """One backward pass on all ranks, and what follows it."""

    gradients: Array
    """[W, P], before the division."""
    divisor: float
    syncs: bool
    updates: bool
    shares: tuple[float, ...] = (1.0,)
    """Of the loss, if it is differentiated in parts."""


@dataclass(frozen=True)
class State:
    """After one backward pass and the update, if any, that follows it."""

    held: Array
    """The gradient before the update: [P] after a sync, and otherwise [W, P]."""
    weights: Array
    multiplier: float
    """Of the learning rates, for the next update."""


def run_schedule(
    schedule: Sequence[Backward],
    rates: Array | float = 1.0,
    scheduler_steps: int = 0,
    rounding: Rounding = EXACT,
    loss_scale: float = 1.0,
    roles: tuple[str, str] = ("gradient", "communicate"),
) -> list[State]:
    """Train with SGD from zero weights. The scheduler takes `scheduler_steps` at each update.

    >>> g = np.array([[2.0], [4.0]])
    >>> passes = [Backward(gradients=g, divisor=2, syncs=last, updates=last) for last in (0, 1)]
    >>> first, last = run_schedule(passes)
    >>> first.held.tolist(), last.held.tolist(), last.weights.tolist()
    ([[1.0], [2.0]], [3.0], [-3.0])
    """
    training = Training(rounding, schedule[0].gradients.shape[1:], loss_scale, roles)
    states, updates = [], 0
    for backward in schedule:
        for share in backward.shares:
            training.backward(rounding.lift(backward.gradients), backward.divisor / share)
        held = training.sync() if backward.syncs else training.held()
        if backward.updates:
            training.update(held, rates * rate_multiplier(updates * scheduler_steps))
            updates += 1
        states.append(State(held, training.weights, rate_multiplier(updates * scheduler_steps)))
    return states


def head_gradient(
    hidden: Array, logits: Array, labels: IntArray, label_smoothing: float = 0.0
) -> Array:
    """Σₜ (softmax(zₜ) − yₜ) hₜᵀ over the labelled rows t of `hidden` [T, H] and `logits` [T, V].

    yₜ is one-hot, mixed with the uniform distribution by `label_smoothing`.

    >>> head_gradient(np.ones((1, 1)), np.zeros((1, 2)), np.array([0]), 0.5)
    array([[-0.25],
           [ 0.25]])

    Szegedy et al. 2016, Rethinking the Inception Architecture, section 7.
    """
    classes = logits.shape[-1]
    logarithms = log_softmax(cast(logits, "loss"))
    target = one_hot(labels, classes) * (1 - label_smoothing) + label_smoothing / classes
    if label_smoothing:
        # Smoothing is built from log-probabilities, which are a stored tensor like any other.
        logarithms = stored(logarithms, "store")
        target = stored(np.ones_like(logits) * target, "loss")
    softmax = np.exp(logarithms)
    if label_smoothing:
        # Its backward pass multiplies by the sum of the target, which is 1 but for rounding.
        softmax = chained(softmax, exact(softmax), classes + 1, "loss")
    error = (softmax - target) * (labels != IGNORED_LABEL)[:, None]
    return weight_gradient(hidden, cast(error, "store"))
