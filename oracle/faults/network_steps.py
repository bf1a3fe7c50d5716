"""Faults in the training steps of a network."""

from dataclasses import replace

from gradoracle.cases import Array, Facts
from gradoracle.cases.network_steps import NetworkStepsCase
from gradoracle.oracle.expected import Outputs
from gradoracle.oracle.faults import CLIPPED_WHILE_SCALED, NARROW_SUM, Fault
from gradoracle.oracle.faults.scalers import SCALER_SUSPECTS
from gradoracle.oracle.model.training import Tensors, expect_network_steps, unscale_and_clip
from gradoracle.oracle.rounding import Rounding


def _clip_and_unscale(
    case: NetworkStepsCase, scaled: Tensors, scale: float, facts: Facts
) -> tuple[Tensors, Array | None]:
    clipped, norm = unscale_and_clip(case, scaled, 1.0, facts)
    return {name: gradient / scale for name, gradient in clipped.items()}, norm


@CLIPPED_WHILE_SCALED
def _clipped_while_scaled(case: NetworkStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    applies = case.loss_scale != 1 and case.clip != "none"
    return expect_network_steps(case, rounding, facts, _clip_and_unscale) if applies else {}


@NARROW_SUM
def _narrow_sum(case: NetworkStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    if not case.autocast:
        return {}
    in_transit = replace(
        facts, conventions={**facts.conventions, "accumulates_in": "communication"}
    )
    return expect_network_steps(replace(case, communication_dtype=case.dtype), rounding, in_transit)


@Fault("scale not lowered", "the loss scale stayed where it was, although the step overflowed")
def _scale_not_lowered(case: NetworkStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    static = replace(facts, conventions={**facts.conventions, "scale_after_overflow": "kept"})
    outputs = expect_network_steps(case, rounding, static) if case.overflow else {}
    return {name: each for name, each in outputs.items() if name.startswith("scale/")}


NETWORK_SUSPECTS = (
    _clipped_while_scaled,
    _narrow_sum,
    _scale_not_lowered,
    *SCALER_SUSPECTS,
)
