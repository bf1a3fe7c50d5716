"""What the cases of normalizers and optimizers expect. Sketches are in `projection.sketches`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.normalization import ConversionCase, NormalizeCase
from gradoracle.cases.normalization_moments import FullMoments
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdamCase,
    MuonCase,
    OptimizerCase,
    Parameter,
)
from gradoracle.oracle import normalization as formulas
from gradoracle.oracle.expected import Expected, Outputs, Unjudged, Unspecified, Within
from gradoracle.oracle.model.step import average_over_ranks
from gradoracle.oracle.normalization.optimizers import State
from gradoracle.oracle.rounding import EXACT, Rounding, cast, exact, is_exact, stored
from gradoracle.oracle.stages import stage

Rule = Callable[..., State]
"""From a state, a gradient, the parameter's own step number and its group, the next state."""
Rules = Callable[[int, int], Rule]
"""The rule for a step of the case and the index of a parameter."""


def expect_normalized(case: NormalizeCase, rounding: Rounding, facts: Facts) -> Outputs:
    epsilons = formulas.Epsilons.declared(facts, case.epsilon)
    moments = rounding.lift(case.moments, case.moments.dtype)
    first = {"weight": formulas.normalize_weight(rounding.lift(case.weight), moments, epsilons)}
    if case.bias is not None:
        first["bias"] = formulas.normalize_bias(rounding.lift(case.bias), moments, epsilons)
    return first | {f"again/{name}": values for name, values in first.items()}


def expect_conversion(case: ConversionCase, rounding: Rounding, facts: Facts) -> Outputs:
    moments = rounding.lift(case.moments)
    outputs: dict[str, Expected] = {}
    if isinstance(moments, FullMoments):
        outputs["row"], outputs["col"] = formulas.factor_moments(moments.weight)
    elif exact(moments.row).any():
        outputs["full"] = formulas.expand_moments(moments.row, moments.col)
    else:
        outputs["full"] = Unspecified()
    if case.moments.bias is not None:
        outputs["bias"] = Within(case.moments.bias)
    return outputs


def expect_adam(case: AdamCase, rounding: Rounding, facts: Facts) -> Outputs:
    place = str(facts.conventions["epsilon_place"])
    rule = partial(
        formulas.adam_step, decoupled=case.decoupled, amsgrad=case.amsgrad, epsilon_place=place
    )
    return expect_updates(case, rounding, facts, lambda step, index: rule)


def expect_adafactor(case: AdafactorCase, rounding: Rounding, facts: Facts) -> Outputs:
    return expect_updates(case, rounding, facts, adafactor_rules(case, rounding, facts))


def adafactor_rules(case: AdafactorCase, rounding: Rounding, facts: Facts) -> Rules:
    def rule_at(step: int, index: int) -> Rule:
        def held(name: str, own: Array) -> Array:
            # A momentum near zero may round to either sign, so the library's own decides.
            return (
                stage(facts, f"{name}/step{step}/p{index}", own, rounding)
                if name == "first_moment"
                else own
            )

        form = formulas.AdafactorForm.declared(facts)
        return partial(formulas.adafactor_step, form=form, peak_lr=case.groups[0].lr, held=held)

    return rule_at


def expect_muon(case: MuonCase, rounding: Rounding, facts: Facts) -> Outputs:
    rule = partial(formulas.muon_step, averaged=facts.conventions["momentum_form"] == "average")
    outputs = expect_updates(case, rounding, facts, lambda step, index: rule)
    return {name: each for name, each in outputs.items() if not name.startswith("count/")}


def expect_updates(
    case: OptimizerCase,
    rounding: Rounding,
    facts: Facts,
    rules: Rules,
    epsilon_from: Callable[[Parameter, int], Parameter] = lambda parameter, step: parameter,
    resumed: Callable[[State], State] = lambda state: state,
) -> Outputs:
    """The last two arguments model faults.

    `epsilon_from` gives the parameter whose dtype sets a default ε, and `resumed` the state that is
    loaded halfway.
    """
    skips = facts.conventions["missing_gradient"] == "skip"
    masters = facts.conventions["master_weights"]
    sign = -1 if getattr(case, "maximize", False) else 1
    states = [{"weight": rounding.lift(p.initial, p.dtype or "state")} for p in case.parameters]
    taken, diverged = [0] * len(states), [False] * len(states)
    outputs: dict[str, Expected] = {}
    for step, factor in enumerate(case.schedule):
        if step == len(case.schedule) // 2:
            states = list(map(resumed, states))
        for index, parameter in enumerate(case.parameters):
            if parameter.gradients[step] is not None or not skips:
                group: Any = case.groups[parameter.group]
                if getattr(group, "epsilon", 0) is None:
                    dtype = case.dtype_of(epsilon_from(parameter, step))
                    group = replace(group, epsilon=_default_epsilon(dtype, facts))
                gradient = sign * _mean_gradient(parameter, step, rounding)
                taken[index] += 1
                group = replace(group, lr=group.lr * factor)
                state = rules(step, index)(states[index], gradient, taken[index], group)
                if not (masters or parameter.dtype):
                    # A rule may compute in a wider format than the weight is kept in.
                    state["weight"] = cast(cast(state["weight"], "store"), "state")
                states[index] = state
            where, shown = f"step{step}/p{index}", dict(states[index])
            if masters:
                shown["master"] = shown.pop("weight")
                shown["weight"] = stored(shown["master"], "store")
            # A decay can be so strong that the right weight overflows its dtype.
            size = np.abs(np.nan_to_num(exact(shown["weight"]), posinf=0, neginf=0)).max(initial=0)
            diverged[index] |= size > FORMATS[case.dtype_of(parameter)].largest / 2
            outputs |= {
                f"{name}/{where}": Unjudged() if diverged[index] and name == "weight" else values
                for name, values in shown.items()
            }
    return outputs | {f"count/p{index}": Within(count) for index, count in enumerate(taken)}


def _default_epsilon(dtype: str, facts: Facts) -> float:
    rule = facts.conventions["default_epsilon"]
    if rule == "machine":
        return 2 * FORMATS[dtype].roundoff
    return 1e-7 if (rule, dtype) == ("tiny-unless-float16", "float16") else 1e-30


def _mean_gradient(parameter: Parameter, step: int, rounding: Rounding) -> Array:
    given, role = parameter.gradients[step], parameter.dtype or "state"
    by_rank = np.zeros((1, *parameter.initial.shape)) if given is None else given

    def mean(rounding: Rounding) -> Array:
        averaged = average_over_ranks(rounding.lift(by_rank[:, None]), "communicate")
        return cast(cast(averaged, "store"), role)

    if len(by_rank) == 1 or is_exact(mean, rounding):
        return rounding.lift(mean(EXACT), role)
    return mean(rounding)
