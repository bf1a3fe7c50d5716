"""The Adafactor that fairseq wrote, of which several libraries hold a copy."""

from typing import Any

from gradoracle.backends.kit.optimizers import Dialect
from gradoracle.cases import Only
from gradoracle.cases.normalization_steps import AdafactorGroup, OptimizerCase, Parameter

STEP_OPTIONS = {"resume": (False, False, True), "closure": (False,) * 7 + (True,)}
NO_MAXIMIZE = {"maximize": Only((False,), "it has no such argument")}
FAIRSEQ_FACTS: dict[str, Any] = {
    "offers": ("zero_rate", "step_rule", "scale_parameter", "momentum"),
    "conventions": {
        "epsilon_use": "added",
        "default_epsilon": "tiny",
        "given_rate": "scaled",
        "decay_rate": "step-size",
    },
    "formats": {"state": "wide"},
    "options": STEP_OPTIONS,
}
DEFAULT_EPSILON = 1e-30
"""Its documented default. ε₁ and ε₂ are one argument, so neither can be left out alone."""


class Fairseq(Dialect):
    def settings(self, group: AdafactorGroup) -> dict[str, Any]:
        relative = group.step_rule != "given"
        epsilon = DEFAULT_EPSILON if group.epsilon is None else group.epsilon
        return {
            "lr": None if relative else group.lr,
            "eps": (epsilon, group.least_scale),
            "clip_threshold": group.clip,
            "decay_rate": group.decay_exponent,
            "beta1": group.momentum,
            "weight_decay": group.weight_decay,
            "scale_parameter": group.scale_parameter,
            "relative_step": relative,
            "warmup_init": group.step_rule == "warmup",
        }

    def moments(
        self, case: OptimizerCase, parameter: Parameter, state: dict[str, Any]
    ) -> dict[str, Any]:
        first = {"first_moment": state["exp_avg"]} if "exp_avg" in state else {}
        if "exp_avg_sq" in state:
            return first | {"second_moment": state["exp_avg_sq"]}
        return first | self.factors(case, parameter, state)

    def factors(
        self, case: OptimizerCase, parameter: Parameter, state: dict[str, Any]
    ) -> dict[str, Any]:
        return {"row_moment": state["exp_avg_sq_row"], "col_moment": state["exp_avg_sq_col"]}
