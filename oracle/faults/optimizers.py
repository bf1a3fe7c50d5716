"""Faults in an optimizer's step."""

from dataclasses import replace
from functools import partial

import numpy as np

from gradoracle.cases import FORMATS, Array, Facts
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdamCase,
    MuonCase,
    MuonGroup,
    Parameter,
)
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import Fault
from gradoracle.oracle.faults.landing import landed_in
from gradoracle.oracle.faults.memory import memory_of, places
from gradoracle.oracle.model.step import p_norm
from gradoracle.oracle.normalization import AdafactorForm, muon_step
from gradoracle.oracle.normalization.adafactor import factored_axes
from gradoracle.oracle.normalization.expect import (
    Rule,
    adafactor_rules,
    expect_adam,
    expect_updates,
)
from gradoracle.oracle.normalization.optimizers import State
from gradoracle.oracle.projection.low_rank_steps import expect_low_rank_adafactor
from gradoracle.oracle.rounding import Rounding, map_arrays
from gradoracle.oracle.stages import witnessed


@Fault(
    "memory order",
    "gradient and weight elements paired by their place in memory, not by their index",
)
def _memory_order(case: AdamCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.traits & {"memory-orders-differ", "strided-gradient"}:
        return {}

    def misread(by_rank: Array) -> Array:
        of_weights = places(by_rank.shape[1:], case.weight_layout)
        return np.stack([memory_of(own, case.gradient_layout)[of_weights] for own in by_rank])

    parameters = [replace(p, gradients=map_arrays(misread, p.gradients)) for p in case.parameters]
    return expect_adam(replace(case, parameters=tuple(parameters)), rounding, facts)


def _shared_epsilon(
    case: AdafactorCase, rounding: Rounding, facts: Facts, *, first: int
) -> Outputs:
    """`first` is the position of the dtype that is met first, among those of a group's step."""

    def giver(parameter: Parameter, step: int) -> Parameter:
        peers = [p for p in case.parameters if p.group == parameter.group]
        by_dtype = {case.dtype_of(p): p for p in peers if p.gradients[step] is not None}
        return [*by_dtype.values()][first] if by_dtype else parameter

    return expect_updates(case, rounding, facts, adafactor_rules(case, rounding, facts), giver)


@Fault("momentum normalized", "each step divides the momentum buffer by its norm").on(
    "plain-momentum-in-bfloat16"
)
def _momentum_normalized(case: MuonCase, rounding: Rounding, facts: Facts) -> Outputs:
    averaged = facts.conventions["momentum_form"] == "average"

    def rule(state: State, gradient: Array, step: int, group: MuonGroup) -> State:
        state = muon_step(state, gradient, step, group, averaged=averaged)
        if not group.nesterov:
            momentum = state["momentum"]
            state["momentum"] = momentum / np.maximum(p_norm(momentum.ravel()), group.epsilon)
        return state

    return expect_updates(case, rounding, facts, lambda step, index: rule)


def _narrowed(state: State) -> State:
    """The moments, rounded to the model's dtype."""
    return state | {name: landed_in(state[name], "store") for name in state if "moment" in name}


_NARROWED = Fault(
    "narrowed on loading", "from moments that were rounded to the weight's dtype when loaded"
).on("resume=true")


@_NARROWED
def _narrowed_on_loading(case: AdafactorCase, rounding: Rounding, facts: Facts) -> Outputs:
    rules = adafactor_rules(case, rounding, facts)
    return expect_updates(case, rounding, facts, rules, resumed=_narrowed)


@Fault("row's share underflows", "a division by a row's r / mean r, which underflowed to zero")
def _share_underflows(case: AdafactorCase, rounding: Rounding, facts: Facts) -> Outputs:
    rules, form = adafactor_rules(case, rounding, facts), AdafactorForm.declared(facts)

    def rule_at(step: int, index: int) -> Rule:
        parameter, right = case.parameters[index], rules(step, index)
        dtype = FORMATS[case.dtype_of(parameter)]
        axes = factored_axes(parameter.initial.shape, 0, form.factored_axes)

        def held(name: str, own: Array) -> Array:
            seen = witnessed(facts, f"{name}/step{step}/p{index}", own)
            if seen is None or axes is None or name != "row_moment":
                return own if seen is None else rounding.lift(seen)
            mean = dtype.round(seen.mean(axes[0] - (axes[0] > axes[1]), keepdims=True))
            return np.where(dtype.round(seen / mean) == 0, 0, own)

        return partial(right, held=held)

    return expect_updates(case, rounding, facts, rule_at)


_SHARED_EPSILON = Fault(
    "epsilon of another dtype", "the default ε₁ of another dtype in the same parameter group"
).on("default-epsilons-differ")

ADAM_SUSPECTS = (_memory_order,)
ADAFACTOR_SUSPECTS = (
    *(_SHARED_EPSILON(partial(_shared_epsilon, first=n)) for n in (0, -1)),
    _narrowed_on_loading,
    _share_underflows,
)
MUON_SUSPECTS = (_momentum_normalized,)
LOW_RANK_ADAFACTOR_SUSPECTS = (_NARROWED(partial(expect_low_rank_adafactor, resumed=_narrowed)),)
