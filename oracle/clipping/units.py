"""What a case of adaptive clipping expects."""

from gradoracle.cases import Facts
from gradoracle.cases.clipping_units import UnitClipCase
from gradoracle.oracle.clipping import clip_by_unit
from gradoracle.oracle.expected import Expected, Outputs, Within
from gradoracle.oracle.rounding import Rounding


def expect_unit_clip(case: UnitClipCase, rounding: Rounding, facts: Facts) -> Outputs:
    settings = (case.factor, case.least_weight_norm, case.norm_type)
    outputs: dict[str, Expected] = {}
    for index, given in case.present.items():
        gradient, weight = rounding.lift((given, case.weights[index]))
        floor = facts.number("least_gradient_norm")
        outputs[f"grad/p{index}"] = clip_by_unit(gradient, weight, *settings, floor)
    return outputs | {f"weight/p{i}": Within(weight) for i, weight in enumerate(case.weights)}
