"""Low-rank projection. The other split multiplies by the right basis before the left one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from benchmarks.implementations import optimizers
from benchmarks.implementations.optimizers import State, Step
from benchmarks.machine import Machine, on_every_rank
from gradoracle.cases import Array, Observation
from gradoracle.cases.low_rank import (
    LowRankAdafactorCase,
    LowRankAdamCase,
    LowRankCase,
    LowRankStepsCase,
    Projection,
)


def _basis(
    machine: Machine, projection: Projection, gradient: Array, number: int, old: State
) -> State:
    late = machine.has("the refresh is one step late")
    due = (number - late) % projection.interval == 0 or machine.has("every step refreshes")
    if old and not due:
        return old
    given = (
        machine.holding("bfloat16").store(gradient)
        if machine.has("the SVD is of bfloat16 values")
        else gradient
    )
    left, _, right = np.linalg.svd(given.astype(machine.wide), full_matrices=False)
    order = -1 if machine.has("the last vectors are kept") else 1
    both = {"left": left[:, ::order], "right": right.T[:, ::order]}
    sides = projection.sides(gradient.shape)
    return {f"basis/{side}": machine.store(both[side][:, : projection.rank]) for side in sides}


def _multiplied(machine: Machine, basis: State, matrix: Array, *, back: bool) -> Array:
    for name in sorted(basis, reverse=machine.style.other_split):
        vectors = basis[name].T if back else basis[name]
        if back and machine.has("a square basis is not transposed") and len({*vectors.shape}) == 1:
            vectors = vectors.T
        pair = (vectors.T, matrix) if name == "basis/left" else (matrix, vectors)
        matrix = machine.store(machine.matmul(*pair))
    return matrix


def _restored(machine: Machine, projection: Projection, basis: State, projected: Array) -> Array:
    power = len(basis) if machine.has("each side is scaled") else 1
    return machine.store(
        _multiplied(machine, basis, projected, back=True) * projection.scale**power
    )


def _observed(outputs: dict[str, Any]) -> list[Observation]:
    bases = {name: outputs.pop(name) for name in list(outputs) if name.startswith("basis/")}
    return on_every_rank(outputs, witnesses=bases)


def projector(case: LowRankCase, machine: Machine) -> list[Observation]:
    basis: State = {}
    outputs: dict[str, Any] = {}
    for step, gradient in enumerate(case.gradients):
        basis = _basis(machine, case.projection, gradient, case.first_step + step, basis)
        projected = _multiplied(machine, basis, gradient, back=False)
        restored = _restored(machine, case.projection, basis, projected)
        found = basis | {"projected": machine.typed(projected), "restored": machine.typed(restored)}
        outputs |= {f"{name}/step{step}": values for name, values in found.items()}
    return _observed(outputs)


def adam(case: LowRankAdamCase, machine: Machine) -> list[Observation]:
    return _steps(case, machine, partial(optimizers.adam_update, case))


def adafactor(case: LowRankAdafactorCase, machine: Machine) -> list[Observation]:
    return _steps(case, machine, optimizers.adafactor_update)


def _steps(
    case: LowRankStepsCase, machine: Machine, rule: Callable[[Any, Step], State]
) -> list[Observation]:
    projections = {
        id(group): each for group, each in zip(case.groups, case.projections, strict=True)
    }

    def update(group: Any, step: Step) -> State:
        if (projection := projections[id(group)]) is None:
            return rule(group, step)
        own, weight = step.machine, step.state["weight"]
        old = {name: each for name, each in step.state.items() if name.startswith("basis/")}
        basis = _basis(own, projection, step.gradient, step.count - 1, old)
        projected = _multiplied(own, basis, step.gradient, back=False)
        moments = {} if basis is not old and own.has("a refresh resets the moments") else step.state
        if hasattr(group, "least_scale") and not own.has("the step ignores the weight's size"):
            size = float(np.sqrt(own.mean(np.square(weight).ravel())))
            group = replace(group, least_scale=max(group.least_scale, size))
        from_zero = moments | {"weight": np.zeros_like(projected)}
        state = rule(group, replace(step, state=from_zero, gradient=projected))
        decay = (
            step.lr
            * group.weight_decay
            * (projection.scale if own.has("the decay is scaled") else 1)
        )
        change = _restored(own, projection, basis, state["weight"])
        weight = own.store(own.temporary(weight * (1 - decay)) + change)
        return state | basis | {"projected": projected, "weight": weight}

    return _observed(dict(optimizers.run(case, machine, update, counts=True)[0].outputs))
