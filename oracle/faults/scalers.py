"""Faults of a wrapper that works a loss scaler for its user."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from gradoracle.cases import Facts
from gradoracle.cases.network_steps import NetworkStepsCase
from gradoracle.oracle.expected import Expected, Outputs, Within
from gradoracle.oracle.faults import CLIPPED_WHILE_SCALED, Fault
from gradoracle.oracle.model.training import Tensors, expect_network_steps, unscale_and_clip
from gradoracle.oracle.rounding import Rounding

When = Literal["in its step", "before any step", "while scaled"]

_UPDATED_BY_EACH = Fault(
    "scale updated by each optimizer",
    "the scaler was updated after each optimizer's step, so the next unscaled wrongly",
)


@Fault("window dropped", "the step was skipped with no overflow, and nothing was unscaled")
def _window_dropped(case: NetworkStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    still = replace(case, learning_rates=(0.0,) * len(case.learning_rates), growing_scale=False)
    outputs: dict[str, Any] = dict(expect_network_steps(still, rounding, facts))
    for name, each in outputs.items():
        if name.startswith(("gradient/", "norm/")) and hasattr(each, "shape"):
            outputs[name] = each * case.loss_scale
    for step in range(case.steps):
        outputs[f"skipped/step{step}"] = Within(True)
        outputs[f"scale/step{step}"] = Within(case.loss_scale)
    return outputs


@dataclass(frozen=True)
class _StepsInTurn:
    """Optimizers that each update the scaler after their step. Any norm is taken before them."""

    case: NetworkStepsCase
    rounding: Rounding
    facts: Facts
    owners: Sequence[int]
    """Each parameter's optimizer."""
    clips: When

    @property
    def growth(self) -> float:
        return 2.0 if self.case.growing_scale else 1.0

    def outputs(self) -> Outputs:
        case, scale = self.case, self.case.loss_scale
        outputs = dict(expect_network_steps(case, self.rounding, self.facts, self._clip))
        for step in range(case.steps):
            factors = [self.growth] * (max(self.owners) + 1)
            if case.overflow and case.overflow.step == step:
                factors = []
                for owner in range(max(self.owners) + 1):
                    taken = self._despite_overflow(step, owner, scale, scale * math.prod(factors))
                    factors.append(self.growth if taken else 0.5)
                    outputs |= taken
            scale *= math.prod(factors)
            outputs[f"scale/step{step}"] = Within(scale)
        return outputs

    def _divisors(self, owner: int, first: float, own: float) -> tuple[float, float]:
        """Before the clip and after it, from the step's first scale and this optimizer's."""
        if self.clips == "before any step":
            return first, own if owner else 1.0
        return (own, 1.0) if self.clips == "in its step" else (1.0, own)

    def _clip(self, _: object, scaled: Tensors, scale: float, facts: Facts) -> tuple[Tensors, Any]:
        found = {}
        together, norm = unscale_and_clip(self.case, scaled, scale, facts)
        for (name, gradient), owner in zip(scaled.items(), self.owners, strict=True):
            before, after = self._divisors(owner, scale, scale * self.growth**owner)
            clipped, _ = unscale_and_clip(self.case, {name: gradient}, before, facts)
            found[name] = (together if self.clips == "before any step" else clipped)[name] / after
        return found, norm

    def _despite_overflow(self, step: int, owner: int, first: float, own: float) -> Outputs:
        """An infinity that is clamped before the scaler looks is no overflow. A NaN still is."""
        case = self.case
        looks_first = self.clips == "in its step" or (self.clips, owner) == ("before any step", 0)
        if case.clip != "value" or looks_first:
            return {}
        outputs: dict[str, Expected] = {f"skipped/step{step}": Within(False)}
        before, after = self._divisors(owner, first, own)
        for (name, weight), group, each in zip(
            case.trained.items(), case.groups, self.owners, strict=True
        ):
            if each != owner:
                continue
            seen = [
                rank.get(f"backward/step{step}/{name}", np.nan) for rank in self.facts.witnesses
            ]
            mean = np.mean([np.sum(passes, 0) for passes in np.array(seen, ndmin=2)], 0)
            if np.isnan(mean).any():
                return {}
            update = np.clip(mean / before, -case.limit, case.limit) / after
            # About as large as the weight has become, which is all that its rounding needs.
            held = self.rounding.lift(np.abs(weight) + 1, case.weight_dtype)
            outputs[f"update/step{step}/{name}"] = held - (
                held - update * case.learning_rates[group]
            )
        return outputs


def _several(case: NetworkStepsCase, rounding: Rounding, facts: Facts, *, clips: When) -> Outputs:
    acts = (case.clip != "norm" or clips == "before any step") and len(case.learning_rates) > 1
    return _StepsInTurn(case, rounding, facts, case.groups, clips).outputs() if acts else {}


@CLIPPED_WHILE_SCALED.on("by-value").on("non-finite")
def _overflow_clamped(case: NetworkStepsCase, rounding: Rounding, facts: Facts) -> Outputs:
    return _StepsInTurn(case, rounding, facts, [0] * len(case.groups), "while scaled").outputs()


SCALER_SUSPECTS = (
    _window_dropped,
    _overflow_clamped,
    _UPDATED_BY_EACH(partial(_several, clips="in its step")),
    _UPDATED_BY_EACH(partial(_several, clips="before any step")),
    (CLIPPED_WHILE_SCALED & _UPDATED_BY_EACH)(partial(_several, clips="while scaled")),
)
