"""Adafactor's update rule, in the forms that libraries document.

The symbols are those of `optimizers`. Shazeer and Stern 2018, Adafactor, algorithms 4 and 5;
Zhai et al. 2022, Scaling Vision Transformers, for the cap on β and the narrow momentum; Liang et
al. 2024, Cautious Optimizers; Defazio 2025, Why Gradients Rapidly Increase Near the End of
Training, for the corrected decay.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np

from gradoracle.cases import Array, Facts, Shape
from gradoracle.cases.normalization_steps import AdafactorGroup
from gradoracle.oracle.model.step import p_norm, running_average
from gradoracle.oracle.normalization.optimizers import State
from gradoracle.oracle.rounding import cast, exact, fused, stored, unrounded

Held = Callable[[str, Array], Array]
"""From a moment's name and value, what the step goes by: by default, that value."""

_LEAST_CAUTIOUS_SHARE = 1e-3


@dataclass(frozen=True, kw_only=True)
class AdafactorForm:
    """The conventions of `adafactor_steps` that shape the rule. The defaults are torch's."""

    epsilon_use: str = "floor"
    given_rate: str = "capped"
    decay_rate: str = "lr"
    momentum_of: str = "step"
    factored_axes: str = "last"

    @classmethod
    def declared(cls, facts: Facts) -> Self:
        return cls(**{each.name: str(facts.conventions[each.name]) for each in fields(cls)})


_TORCH = AdafactorForm()


def adafactor_step(
    state: State,
    gradient: Array,
    step: int,
    group: AdafactorGroup,
    form: AdafactorForm = _TORCH,
    *,
    peak_lr: float = 1.0,
    held: Held = lambda name, moment: moment,
    restore: Callable[[Array], Array] = lambda change: change,
) -> State:
    """w ← (1 − lr · λ)w − α · U / max(1, RMS(U) / d), with U = g / √V and the step size α.

    V is the running mean of g², with β = 1 − t^τ. For a matrix it is r cᵀ / mean r, from the
    running means of the rows and columns of g².

    >>> adafactor_step({"weight": np.ones(1)}, np.array([5.0]), 1, AdafactorGroup(lr=0.5))["weight"]
    array([0.5])

    `restore` takes the step from the shape of a projected gradient to the weight's.
    """
    weight = state["weight"]
    moments, update = _normalized(state, gradient, step, group, form, held)
    size = step_size(weight, step, group, form)
    early = group.momentum is None or form.momentum_of == "step"
    change = _clipped_update(update, _root_mean_square(update), size if early else 1, group.clip)
    if group.momentum is not None:
        new = cast(change, group.momentum_dtype) if group.momentum_dtype else change
        old = state.get("first_moment", np.zeros_like(new))
        moments["first_moment"] = running_average(old, new, group.momentum)
        # The sum has the format of its first operand, which is the state's.
        change = np.zeros_like(change) + moments["first_moment"]
        if group.cautious:
            change = change * _caution(gradient * held("first_moment", moments["first_moment"]))
        change = change if early else change * size
    rate = size if form.decay_rate == "step-size" else group.lr
    decay = (1 if group.unscaled_decay else rate) * group.weight_decay
    decay = decay * (group.lr / peak_lr) if group.corrected_decay else decay
    return moments | {"weight": weight * (1 - decay) - restore(change)}


def step_size(weight: Array, step: int, group: AdafactorGroup, form: AdafactorForm) -> Any:
    """α = ρ · max(ε₂, RMS(w)), or the rate ρ alone."""
    if group.step_rule == "given":
        rate = min(group.lr, step**-0.5) if form.given_rate == "capped" else group.lr
    else:
        rate = min(1e-6 * step if group.step_rule == "warmup" else 1e-2, step**-0.5)
    if not group.scale_parameter or (group.step_rule, form.given_rate) == ("given", "plain"):
        return rate
    return np.maximum(group.least_scale, _root_mean_square(weight)) * rate


def factored_axes(shape: Shape, least: int, rule: str) -> tuple[int, int] | None:
    """The axes that stand for rows and for columns, if V is factored.

    >>> [factored_axes((5, 4, 3, 6), 3, rule) for rule in ("last", "first-or-last", "longest")]
    [(2, 3), (0, 1), (0, 3)]
    """
    if len(shape) < 2:
        return None
    last = (len(shape) - 2, len(shape) - 1)
    if rule == "first-or-last":
        pairs = (pair for pair in ((0, 1), last) if min(shape[axis] for axis in pair) > least)
        return next(pairs, None)
    *_, rows, columns = last if rule == "last" else sorted(range(len(shape)), key=shape.__getitem__)
    return (rows, columns) if min(shape[rows], shape[columns]) >= least else None


def _normalized(
    state: State, gradient: Array, step: int, group: AdafactorGroup, form: AdafactorForm, held: Held
) -> tuple[State, Array]:
    """The second moments, and U. ε₁ is added to g², or is a floor on mean r and on √V."""
    epsilon = float(np.finfo(np.float64).eps) if group.epsilon is None else group.epsilon
    added = form.epsilon_use == "added"
    squares = gradient**2 + epsilon if added else gradient**2
    beta = min(1 - max(step - group.decay_offset, 1) ** group.decay_exponent, group.largest_decay)

    def running(name: str, new: Array) -> Array:
        return running_average(state.get(name, np.zeros_like(new)), new, beta)

    if axes := factored_axes(gradient.shape, group.least_factored, form.factored_axes):
        rows, columns = axes
        moments = {
            "row_moment": running("row_moment", squares.mean(columns)),
            "col_moment": running("col_moment", squares.mean(rows)),
        }
        row = held("row_moment", moments["row_moment"])[*[slice(None)] * columns, None]
        col = moments["col_moment"][*[slice(None)] * rows, None]
        mean = row.mean(rows, keepdims=True)
        if added:
            return moments, gradient / _root(row / _kept(mean)) / _root(col)
        variance = row * col / np.maximum(mean, epsilon)
    else:
        variance = running("second_moment", squares)
        moments = {"second_moment": variance}
        if added:
            return moments, gradient / _root(variance)
    # ε₁² is held in the state's format, like the variance that it bounds.
    return moments, gradient / np.sqrt(stored(np.maximum(variance, epsilon**2)))


def _root(divisor: Array) -> Array:
    return np.sqrt(_kept(divisor))


def _kept(divisor: Array) -> Array:
    """ε₁ is there to keep a divisor from zero. It may lose digits to underflow, but not vanish."""
    return np.maximum(divisor, exact(divisor) / 4)


def _caution(agreement: Array) -> Array:
    kept = np.where(agreement > 0, 1.0, 0.0)
    return kept / np.maximum(kept.mean(), _LEAST_CAUTIOUS_SHARE)  # type: ignore[no-any-return]


@fused
def _root_mean_square(values: Array) -> Array:
    return p_norm(values.ravel()) / math.sqrt(values.size)


def _clipped_update(update: Array, size: Array, rate: Any, clip: float) -> Array:
    with unrounded():
        # Without a limit, one element that is not finite must not spoil the others.
        factor = rate / np.maximum(1, size / clip) if clip < np.inf else rate
    # A kernel may take the factor as one number in the dtype, where it can be subnormal.
    return update * stored(factor, only_underflow=True)
