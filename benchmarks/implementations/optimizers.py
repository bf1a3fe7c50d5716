"""Adam, Adafactor and Muon. The other split updates a moment by interpolation."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from benchmarks.machine import Machine, on_every_rank
from gradoracle.cases import FORMATS, Array, Observation
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdafactorGroup,
    AdamCase,
    AdamGroup,
    MuonCase,
    MuonGroup,
    OptimizerCase,
)

State = dict[str, Array]


@dataclass(frozen=True)
class Step:
    machine: Machine
    state: State
    gradient: Array
    lr: float
    count: int

    def running(self, name: str, new: Array, share: float) -> Array:
        keep, old = self.machine.temporary, self.state.get(name, np.zeros(()))
        if self.machine.style.other_split and share < 0.5:
            return self.machine.store(old + share * self.machine.register(new - old))
        return self.machine.store(keep((1 - share) * old) + keep(share * new))


def adam(case: AdamCase, machine: Machine) -> list[Observation]:
    return run(case, machine, partial(adam_update, case), counts=True)


def adafactor(case: AdafactorCase, machine: Machine) -> list[Observation]:
    return run(case, machine, adafactor_update, counts=True)


def muon(case: MuonCase, machine: Machine) -> list[Observation]:
    return run(case, machine, muon_update, counts=False)


def run(
    case: OptimizerCase, machine: Machine, update: Callable[[Any, Step], State], *, counts: bool
) -> list[Observation]:
    outputs: dict[str, Any] = {}
    for index, parameter in enumerate(case.parameters):
        own = machine.holding(parameter.dtype)
        group = case.groups[0 if own.has("the first group's settings apply") else parameter.group]
        state, count = {"weight": parameter.initial}, 0
        for step, by_rank in enumerate(parameter.gradients):
            if by_rank is not None:
                count += 1
                ranks = 1 if own.has("summed over ranks") else len(by_rank)
                gradient = own.store(own.divide(own.combine(by_rank), ranks))
                gradient = -gradient if getattr(case, "maximize", False) else gradient
                lr = group.lr * (
                    1 if own.has("the learning rate is stale") else case.schedule[step]
                )
                number = step + 1 if own.has("parameters share a step count") else count
                state = update(group, Step(own, state, gradient, lr, number))
            outputs |= {f"{name}/step{step}/p{index}": value for name, value in state.items()}
        if counts:
            outputs[f"count/p{index}"] = count
    return on_every_rank(outputs, case.ranks)


def adam_update(case: AdamCase, group: AdamGroup, step: Step) -> State:
    machine, g, weight, lr = step.machine, step.gradient, step.state["weight"], step.lr
    keep, (beta1, beta2) = machine.temporary, group.betas
    if case.decoupled and not machine.has("AdamW's decay is coupled"):
        rate = 1 if machine.has("decay ignores the learning rate") else lr
        weight = keep(weight * machine.register(1 - rate * group.weight_decay))
    else:
        sign = -1 if case.maximize and machine.has("maximize negates the decay too") else 1
        g = keep(g + machine.register(sign * group.weight_decay * weight))
    first = step.running("first_moment", g, 1 - beta1)
    second = step.running("second_moment", machine.register(g * g), 1 - beta2)
    if machine.has("a zero gradient leaves the second moment alone"):
        second = np.where(g == 0, step.state.get("second_moment", 0), second)
    state = {"first_moment": first, "second_moment": second}
    if case.amsgrad:
        state["largest_moment"] = np.maximum(step.state.get("largest_moment", 0), second)
        if not machine.has("AMSGrad's largest moment is unused"):
            second = state["largest_moment"]
    correction = 1 if machine.has("no bias correction") else (1 - beta2**step.count) ** 0.5
    divisor = keep(keep(machine.divide(keep(np.sqrt(second)), correction)) + group.epsilon)
    if machine.has("epsilon comes before the correction"):
        divisor = (np.sqrt(second) + group.epsilon) / correction
    count = min(step.count, 6) if machine.has("the correction stops at step 6") else step.count
    size = machine.register(lr / (1 - beta1**count))
    change = keep(size * keep(machine.divide(first, divisor)))
    return state | {"weight": machine.store(weight - change)}


def adafactor_update(group: AdafactorGroup, step: Step) -> State:
    machine, g, weight, lr = step.machine, step.gradient, step.state["weight"], step.lr
    keep, share = machine.temporary, step.count**group.decay_exponent
    epsilon = group.epsilon or 2 * FORMATS[machine.dtype].roundoff

    def root_mean_square(values: Array) -> float:
        return float(np.sqrt(machine.mean(np.square(values).ravel())))

    if g.ndim > 1:
        row = step.running("row_moment", keep(machine.mean(g * g, -1)), share)
        col = step.running("col_moment", keep(machine.mean(g * g, -2)), share)
        state = {"row_moment": row, "col_moment": col}
        mean = machine.mean(row)[..., None]
        if machine.has("rows are averaged over a whole stack"):
            mean = row.mean()
        relative = keep(machine.divide(row, np.maximum(keep(mean), epsilon)))
        second = keep(relative[..., None] * col[..., None, :])
    else:
        second = step.running("second_moment", machine.register(g * g), share)
        state = {"second_moment": second}
    floor = epsilon if machine.has("the floor is not squared") else epsilon**2
    update = keep(machine.divide(g, keep(np.sqrt(np.maximum(second, floor)))))
    if not machine.has("the update is not clipped"):
        update = update / max(1, root_mean_square(update) / group.clip)
    rate = lr if machine.has("no relative step") else min(lr, step.count**-0.5)
    size = max(group.least_scale, root_mean_square(weight)) * rate
    decay_rate = rate if machine.has("decay uses the relative step") else lr
    decayed = keep(weight * (1 - decay_rate * group.weight_decay))
    return state | {"weight": machine.store(decayed - keep(size * update))}


def muon_update(group: MuonGroup, step: Step) -> State:
    machine, g, lr = step.machine, step.gradient, step.lr
    keep, narrow = machine.temporary, machine.holding("bfloat16")
    momentum = machine.store(keep(group.momentum * step.state.get("momentum", 0)) + g)
    nesterov = group.nesterov and not machine.has("Nesterov is ignored")
    x = narrow.store(keep(g + group.momentum * momentum) if nesterov else momentum)
    rows, columns = x.shape[::-1] if machine.has("Muon's scale swaps the axes") else x.shape
    turned = x.shape[0] > x.shape[1]
    norm = narrow.temporary(max(float(np.linalg.norm(x)), group.epsilon))
    x = narrow.store(narrow.divide(x.T if turned else x, norm))
    a, b, c = group.coefficients
    held = narrow.temporary
    for _ in range(group.iterations - machine.has("one iteration too few")):
        gram = narrow.store(narrow.matmul(x, x.T))
        factor = narrow.store(held(b * gram) + held(c * narrow.matmul(gram, gram)))
        x = narrow.store(held(a * x) + held(narrow.matmul(factor, x)))
    original = group.lr_rule == "original"
    scale = max(1, rows / columns) ** 0.5 if original else 0.2 * max(rows, columns) ** 0.5
    decayed = keep(step.state["weight"] * (1 - lr * group.weight_decay))
    weight = machine.store(decayed - lr * scale * (x.T if turned else x))
    return {"momentum": momentum, "weight": weight}
