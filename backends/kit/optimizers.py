"""What the adapters of torch-style optimizers share: groups, state and the loop of steps."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any

import torch

from gradoracle.backends.kit.repeated import AS_GIVEN, Vectors
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.protocol import Context
from gradoracle.cases import Observation, quantity_of
from gradoracle.cases.low_rank import LowRankStepsCase, Projection
from gradoracle.cases.normalization_steps import (
    AdafactorGroup,
    AdamCase,
    AdamGroup,
    MuonCase,
    MuonGroup,
    OptimizerCase,
    Parameter,
    ParameterGroup,
)

STATE_NAMES = {
    "exp_avg": "first_moment",
    "exp_avg_sq": "second_moment",
    "max_exp_avg_sq": "largest_moment",
    "row_var": "row_moment",
    "col_var": "col_moment",
    "variance": "second_moment",
    "momentum_buffer": "momentum",
}
"""The quantity that each key of an optimizer's state holds."""
# Adafactor keeps its factors with an axis of size 1, ready to be multiplied.
_KEPT_AXES = {"row_var": -1, "col_var": -2}


def group_settings(group: ParameterGroup) -> dict[str, Any]:
    """A group's hyperparameters, by the names that `torch.optim` gives them."""
    settings: dict[str, Any] = {"lr": group.lr, "weight_decay": group.weight_decay}
    match group:
        case AdamGroup():
            settings |= {"betas": group.betas, "eps": group.epsilon}
        case AdafactorGroup():
            settings |= {
                "beta2_decay": group.decay_exponent,
                "eps": (group.epsilon, group.least_scale),
                "d": group.clip,
            }
        case MuonGroup():
            settings |= {
                "momentum": group.momentum,
                "nesterov": group.nesterov,
                "ns_coefficients": group.coefficients,
                "ns_steps": group.iterations,
                "eps": group.epsilon,
                "adjust_lr_fn": group.lr_rule,
            }
    return settings


class Dialect:
    """How an optimizer names its settings and its state. This one is `torch.optim`'s."""

    def settings(self, group: Any) -> dict[str, Any]:
        return group_settings(group)

    def projection(self, projection: Projection) -> dict[str, Any]:
        """What a group whose gradients are projected has beside its settings."""
        return {"projection": projection}

    def projected(self, state: dict[str, Any], sides: tuple[str, ...]) -> dict[str, Any]:
        """The last projected gradient, and the basis as `basis/left` and `basis/right`."""
        basis = {f"basis/{side}": state["basis"][side] for side in sides}
        return {"projected": state["projected"], **basis}

    def moments(
        self, case: OptimizerCase, parameter: Parameter, state: dict[str, Any]
    ) -> dict[str, Any]:
        """By name, so that a renamed key is the adapter's error and not a missing moment."""
        if isinstance(case, AdamCase):
            keys = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * case.amsgrad]
        elif isinstance(case, MuonCase):
            keys = ["momentum_buffer"]
        elif parameter.initial.ndim > 1:
            return {STATE_NAMES[key]: state[key].squeeze(at) for key, at in _KEPT_AXES.items()}
        else:
            keys = ["variance"]
        return {STATE_NAMES[key]: state[key] for key in keys}


TORCH = Dialect()


def parameter_groups(
    case: OptimizerCase, tensors: Sequence[Any], dialect: Dialect = TORCH
) -> list[dict[str, Any]]:
    """The first group has no settings of its own: it takes the optimizer's defaults."""
    groups = [
        {"params": [], **(dialect.settings(group) if number else {})}
        for number, group in enumerate(case.groups)
    ]
    for group, projection in zip(groups, getattr(case, "projections", ()), strict=False):
        group |= dialect.projection(projection) if projection else {}
    for parameter, tensor in zip(case.parameters, tensors, strict=True):
        groups[parameter.group]["params"].append(tensor)
    return groups


def run_steps(
    build: Callable[..., Any],
    case: OptimizerCase,
    context: Context,
    vectors: Vectors = AS_GIVEN,
    dialect: Dialect = TORCH,
) -> dict[str, Any]:
    """The case's steps, on an optimizer that has the interface of `torch.optim`'s."""
    weights = [
        torch.nn.Parameter(
            vectors.fill(i, to_tensor(p.initial, case.dtype_of(p), context, case.weight_layout))
        )
        for i, p in enumerate(case.parameters)
    ]
    optimizer = build(parameter_groups(case, weights, dialect), **dialect.settings(case.groups[0]))
    outputs: dict[str, Any] = {}
    for step, factor in enumerate(case.schedule):
        if case.options.get("resume") and step == len(case.schedule) // 2:
            saved = deepcopy(optimizer.state_dict())
            optimizer = build(parameter_groups(case, weights, dialect))
            optimizer.load_state_dict(saved)
        for group, settings in zip(case.groups, optimizer.param_groups, strict=True):
            settings["lr"] = _learning_rate(group.lr * factor, case)
        for index, (parameter, weight) in enumerate(zip(case.parameters, weights, strict=True)):
            weight.grad = None
            if (by_rank := parameter.gradients[step]) is not None:
                dtype = case.dtype_of(parameter)
                given = to_tensor(by_rank[context.rank], dtype, context, case.gradient_layout)
                weight.grad = vectors.fill(index, given)
        if case.options.get("closure"):
            optimizer.step(_closure(weights))
        else:
            optimizer.step()
        for index, (parameter, weight) in enumerate(zip(case.parameters, weights, strict=True)):
            own = optimizer.state.get(weight)
            state = {"weight": weight} | (dialect.moments(case, parameter, own) if own else {})
            projection = isinstance(case, LowRankStepsCase) and case.projection_of(parameter)
            if own and projection:
                state |= dialect.projected(own, projection.sides(weight.shape))
            outputs |= {
                f"{name}/step{step}/p{index}": vectors.read(index, x) for name, x in state.items()
            }
    if not isinstance(case, MuonCase):
        for index, weight in enumerate(weights):
            own = optimizer.state.get(weight)
            outputs[f"count/p{index}"] = own["step"] if own else 0
    return outputs


def with_bases_as_witnesses(seen: dict[str, Any]) -> Observation:
    bases = {name: value for name, value in seen.items() if quantity_of(name) == "basis"}
    return Observation({name: seen[name] for name in seen if name not in bases}, bases)


def _learning_rate(value: float, case: OptimizerCase) -> Any:
    if not case.options.get("tensor_lr"):
        return value
    return torch.tensor(value, dtype=torch.float64 if case.dtype == "float64" else torch.float32)


def _closure(weights: Sequence[torch.Tensor]) -> Callable[[], torch.Tensor]:
    """Zeroes the gradients. The closure's backward pass brings them back, with their strides."""
    given = [(weight, weight.grad.clone()) for weight in weights if weight.grad is not None]
    for weight, _ in given:
        weight.grad.zero_()  # type: ignore[union-attr]

    def closure() -> torch.Tensor:
        loss = torch.stack([(weight * gradient).sum() for weight, gradient in given]).sum()
        loss.backward()
        return loss

    return closure
