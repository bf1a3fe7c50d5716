"""The update rules of Adam, AdamW, AMSGrad and Muon.

Each takes a state, a gradient g and the parameter's own step number t, from 1, and gives the next
state. A state holds the `weight` w and the rule's moments; a moment that is absent is zero.
"""

import math

import numpy as np

from gradoracle.cases import Array
from gradoracle.cases.normalization_steps import AdamGroup, MuonGroup
from gradoracle.oracle.model.step import p_norm, running_average
from gradoracle.oracle.rounding import cast, must_not_underflow, wide
from gradoracle.oracle.rounding.orders import one_less_power

State = dict[str, Array]


def adam_step(
    state: State,
    gradient: Array,
    step: int,
    group: AdamGroup,
    *,
    decoupled: bool = False,
    amsgrad: bool = False,
    epsilon_place: str = "outside-root",
    bias_correction: bool = True,
) -> State:
    """m ← β₁m + (1 − β₁)g, v ← β₂v + (1 − β₂)g², w ← w − lr · m̂ / (√v̂ + ε).

    m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ). The decay λ adds λw to g, or if `decoupled` first
    multiplies w by 1 − lr · λ. AMSGrad takes v̂ from the largest v so far.

    >>> group = AdamGroup(lr=1.0, epsilon=0)
    >>> adam_step({"weight": np.zeros(2)}, np.array([3.0, -5.0]), 1, group)["weight"].round(12)
    array([-1.,  1.])

    Kingma and Ba 2015, Adam; Loshchilov and Hutter 2019 for AdamW; Reddi et al. 2018 for AMSGrad.
    """
    weight, zeros = state["weight"], np.zeros_like(gradient)
    if decoupled:
        weight = weight * (1 - group.lr * group.weight_decay)
    elif group.weight_decay:
        gradient = gradient + group.weight_decay * weight
    first = running_average(state.get("first_moment", zeros), gradient, group.betas[0])
    second = running_average(state.get("second_moment", zeros), gradient**2, group.betas[1])
    moments = {"first_moment": first, "second_moment": second}
    if amsgrad:
        second = moments["largest_moment"] = np.maximum(state.get("largest_moment", zeros), second)
    corrections = [one_less_power(beta, step, like=gradient) for beta in group.betas]
    corrections = corrections if bias_correction else [np.ones_like(gradient)] * 2
    direction = _adam_direction(first, second, corrections, group.epsilon, epsilon_place)
    return moments | {"weight": weight - group.lr * direction}


@must_not_underflow
def _adam_direction(m: Array, v: Array, corrections: list[Array], eps: float, place: str) -> Array:
    m_hat, v_hat = m / corrections[0], v / corrections[1]
    match place:
        case "outside-root":
            return m_hat / (np.sqrt(v_hat) + eps)
        case "inside-root":
            return m_hat / np.sqrt(v_hat + eps)
        case "before-correction":
            return m_hat / (np.sqrt(v_hat) + eps / np.sqrt(corrections[1]))
    raise ValueError(f"unknown place for epsilon: {place!r}")


def orthogonalize(matrix: Array, group: MuonGroup) -> Array:
    """Newton–Schulz: X = M / max(‖M‖, ε), then X ← aX + (bA + cA²)X with A = XXᵀ.

    Each iteration maps a singular value σ to aσ + bσ³ + cσ⁵, and keeps the singular vectors.
    """
    if matrix.shape[-2] > matrix.shape[-1]:
        return orthogonalize(matrix.swapaxes(-1, -2), group).swapaxes(-1, -2)
    a, b, c = group.coefficients
    matrix = cast(matrix, "orthogonalize")
    norm = p_norm(matrix.reshape(*matrix.shape[:-2], 1, 1, -1))
    matrix = matrix / np.maximum(norm, group.epsilon)
    for _ in range(group.iterations):
        gram = matrix @ matrix.swapaxes(-1, -2)
        matrix = a * matrix + (b * gram + gram @ (c * wide(gram))) @ matrix
    return matrix


def muon_step(
    state: State, gradient: Array, step: int, group: MuonGroup, *, averaged: bool = False
) -> State:
    """B ← μB + g, w ← (1 − lr · λ)w − lr · s · orthogonalize(g + μB, or B without Nesterov).

    If `averaged`, (1 − μ)g takes the place of g. For an [m, n] weight s = √max(1, m/n), or
    0.2 · √max(m, n) under `match_rms_adamw`.

    Jordan et al. 2024, Muon; Liu et al. 2025, Muon is Scalable for LLM Training, for the second s.
    """
    new = (1 - group.momentum) * gradient if averaged else gradient
    momentum = group.momentum * state.get("momentum", np.zeros_like(gradient)) + new
    direction = group.momentum * momentum + new if group.nesterov else momentum
    rows, columns = gradient.shape[-2:]
    if group.lr_rule == "original":
        scale = math.sqrt(max(1, rows / columns))
    else:
        scale = 0.2 * math.sqrt(max(rows, columns))
    update = np.full_like(gradient, group.lr * scale) * orthogonalize(direction, group)
    weight = state["weight"] * (1 - group.lr * group.weight_decay)
    return {"momentum": momentum, "weight": weight - update}
