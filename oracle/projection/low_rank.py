"""A gradient G [m, n], projected on its own r leading singular vectors.

P [m, r] holds left ones and Q [n, r] right ones. A projection takes either or both.

Zhao et al. 2024, GaLore: Memory-Efficient LLM Training by Gradient Low-Rank Projection.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.normalization_steps import AdamGroup
from gradoracle.oracle.kfac import sandwich
from gradoracle.oracle.normalization.optimizers import State, adam_step

Basis = Mapping[str, Array]
"""P as `left`, and Q as `right`."""


def to_low_rank(gradient: Array, basis: Basis) -> Array:
    """R = Pᵀ G Q, without the side that the basis lacks.

    >>> to_low_rank(np.array([[3.0, 4.0]]), {"right": np.array([[0.6], [0.8]])})
    array([[5.]])
    """
    if len(basis) == 2:
        return sandwich(basis["left"].T, gradient, basis["right"])
    return basis["left"].T @ gradient if "left" in basis else gradient @ basis["right"]


def from_low_rank(projected: Array, basis: Basis, scale: float = 1.0) -> Array:
    """s · P R Qᵀ.

    >>> from_low_rank(np.array([[5.0]]), {"right": np.array([[0.6], [0.8]])}, 2)
    array([[6., 8.]])
    """
    if len(basis) == 2:
        return sandwich(basis["left"], projected, basis["right"].T) * scale
    return (basis["left"] @ projected if "left" in basis else projected @ basis["right"].T) * scale


def low_rank_adam_step(
    state: State,
    projected: Array,
    step: int,
    group: AdamGroup,
    *,
    restore: Callable[[Array], Array] = lambda change: change,
    bias_correction: bool = True,
    epsilon_place: str = "outside-root",
    decay_place: str = "before",
) -> State:
    """w ← (1 − lr · λ)w − restore(lr · m̂ / (√v̂ + ε)), with Adam's moments of R.

    The decay may also come `after` the update, and then shrinks that too.
    """
    from_zero = state | {"weight": np.zeros_like(projected)}
    undecayed = replace(group, weight_decay=0.0)
    after = adam_step(
        from_zero,
        projected,
        step,
        undecayed,
        epsilon_place=epsilon_place,
        bias_correction=bias_correction,
    )
    weight, change = state["weight"], restore(after["weight"])
    kept = 1 - group.lr * group.weight_decay
    weight = weight * kept + change if decay_place == "before" else (weight + change) * kept
    return after | {"weight": weight}
