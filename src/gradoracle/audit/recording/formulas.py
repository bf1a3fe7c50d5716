"""Which of the oracle's update rules an optimizer follows, and with which settings."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from gradoracle.audit.sites import is_users, library_of
from gradoracle.cases import Array
from gradoracle.cases.normalization_steps import AdafactorGroup, AdamGroup, MuonGroup
from gradoracle.oracle.normalization import adafactor_step
from gradoracle.oracle.normalization.optimizers import State, adam_step, muon_step

Apply = Callable[[State, Array, int], State]

_NAMES = re.compile(r"(AdamW|Adam|SGD|Adafactor|Muon)(Optimizer)?$")
_OTHER_RULES = re.compile(
    r"^[NRQA](Adam|SGD)|Sparse|Sign|Cautious|ScheduleFree|Noisy|Prox|Stable|Normali[sz]ed|Lazy|Masked"
)
"""Variants that only share the name."""
_ADAM_STATE = {
    "first_moment": "exp_avg",
    "second_moment": "exp_avg_sq",
    "largest_moment": "max_exp_avg_sq",
}


@dataclass(frozen=True)
class Rule:
    name: str
    right: tuple[Apply, ...]
    """Conventions on which correct implementations differ, the usual one first."""
    state: Mapping[str, str]
    """The optimizer's name for each of the oracle's moments."""
    elementwise: bool = True
    wrong: Mapping[str, Apply] = field(default_factory=dict)
    """Mistakes that people make, in words."""


def formula_of(optimizer: Any) -> str | None:
    for kind in type(optimizer).__mro__:
        if _OTHER_RULES.search(kind.__name__):
            return None
        if found := _NAMES.search(kind.__name__):
            return found[1]
    return None


def promises_formula(optimizer: Any) -> bool:
    """Another library's optimizer may be a variant that only shares the name."""
    file = getattr(type(optimizer).step, "__wrapped__", type(optimizer).step)
    while hasattr(file, "__wrapped__"):
        file = file.__wrapped__
    file = file.__code__.co_filename
    return is_users(file) or library_of(file) in ("torch", "deepspeed", "transformers")


def rule_for(formula: str, optimizer: Any, group: Mapping[str, Any], dtype: torch.dtype) -> Rule:
    """Raises `KeyError` for a group that lacks the formula's settings."""
    if formula == "SGD":
        apply = partial(_sgd_step, group=dict(group, lr=float(group["lr"])))
        return Rule(formula, (apply,), {"momentum": "momentum_buffer"})
    if formula == "Muon":
        return _muon(group)
    return _adafactor(group, dtype) if formula == "Adafactor" else _adam(formula, optimizer, group)


def _decay(group: Mapping[str, Any]) -> float:
    return float(group.get("weight_decay", group.get("wd", 0)))


def _sgd_step(state: State, gradient: Array, step: int, group: Mapping[str, Any]) -> State:
    """B ← μB + (1 − τ)(g + λw), w ← w − lr · B, or lr · (g + μB) with Nesterov. B starts as g."""
    weight, momentum = state["weight"], group.get("momentum", 0)
    gradient = gradient + _decay(group) * weight if _decay(group) else gradient
    if not momentum:
        return {"weight": weight - group["lr"] * gradient}
    buffer = gradient
    if "momentum" in state:
        buffer = momentum * state["momentum"] + (1 - group.get("dampening", 0)) * gradient
    direction = gradient + momentum * buffer if group.get("nesterov") else buffer
    return {"momentum": buffer, "weight": weight - group["lr"] * direction}


def _adam(formula: str, optimizer: Any, group: Mapping[str, Any]) -> Rule:
    first, second = map(float, group.get("betas") or (group["beta1"], group["beta2"]))
    settings = AdamGroup(
        lr=float(group["lr"]),
        weight_decay=_decay(group),
        betas=(first, second),
        epsilon=group["eps"],
    )
    flags = (getattr(optimizer, name, False) for name in ("adam_w_mode", "adamw_mode"))
    decoupled = formula == "AdamW" or bool(group.get("decoupled_weight_decay")) or any(flags)
    usual = partial(
        adam_step, group=settings, decoupled=decoupled, amsgrad=bool(group.get("amsgrad"))
    )

    def uncorrected(state: State, gradient: Array, step: int) -> State:
        return usual(state, gradient, 10**9)

    def forgetful(state: State, gradient: Array, step: int) -> State:
        return usual({"weight": state["weight"]}, gradient, 1)

    other_decay = "added to the gradient, as in Adam" if decoupled else "decoupled, as in AdamW"
    wrong: dict[str, Apply] = {
        "no bias correction": uncorrected,
        f"weight decay that is {other_decay}": partial(usual, decoupled=not decoupled),
        "ε inside the square root": partial(usual, epsilon_place="inside-root"),
        "a step count that is one too high": lambda state, g, step: usual(state, g, step + 1),
        "moments that are lost between steps": forgetful,
    }
    right: tuple[Apply, ...] = (usual, partial(usual, epsilon_place="before-correction"))
    if not group.get("bias_correction", group.get("correct_bias", True)):
        right = (uncorrected,)
    return Rule("AdamW" if decoupled else "Adam", right, _ADAM_STATE, wrong=wrong)


def _adafactor(group: Mapping[str, Any], dtype: torch.dtype) -> Rule:
    if "beta2_decay" not in group:
        return _adafactor_of_transformers(group)
    settings = AdafactorGroup(
        lr=float(group["lr"]),
        weight_decay=_decay(group),
        decay_exponent=group["beta2_decay"],
        epsilon=torch.finfo(dtype).eps if group["eps"][0] is None else group["eps"][0],
        least_scale=group["eps"][1],
        clip=group["d"],
    )
    names = {"row_moment": "row_var", "col_moment": "col_var", "second_moment": "variance"}
    return Rule("Adafactor", (partial(adafactor_step, group=settings),), names, elementwise=False)


def _adafactor_of_transformers(group: Mapping[str, Any]) -> Rule:
    """The same direction, with a rate of its own that also multiplies the decay."""
    if group["beta1"] is not None:
        raise KeyError("no momentum")
    unit = AdafactorGroup(
        lr=1.0,
        decay_exponent=group["decay_rate"],
        epsilon=0.0,
        least_scale=1.0,
        clip=math.inf,
    )

    def apply(state: State, gradient: Array, step: int) -> State:
        weight = state["weight"]
        rate: Any = group["lr"]
        if group["relative_step"]:
            rate = min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        if group["scale_parameter"]:
            rate = np.maximum(np.sqrt((weight * weight).mean()), group["eps"][1]) * rate
        # It adds ε to g². From a weight of zero, the oracle's step is then the direction over √t.
        padded = np.sqrt(gradient**2 + group["eps"][0])
        after = adafactor_step(state | {"weight": np.zeros_like(weight)}, padded, step, unit)
        direction = after["weight"] * step**0.5 * (gradient / padded)
        size = np.sqrt((direction * direction).mean()) / group["clip_threshold"]
        moved = direction / np.maximum(size, 1) * rate
        return after | {"weight": weight - weight * rate * _decay(group) + moved}

    names = {"row_moment": "exp_avg_sq_row", "col_moment": "exp_avg_sq_col"}
    return Rule("Adafactor", (apply,), names | {"second_moment": "exp_avg_sq"}, elementwise=False)


def _muon(group: Mapping[str, Any]) -> Rule:
    settings = MuonGroup(
        lr=float(group["lr"]),
        weight_decay=_decay(group),
        momentum=group["momentum"],
        nesterov=group["nesterov"],
        coefficients=group["ns_coefficients"],
        iterations=group["ns_steps"],
        epsilon=group["eps"],
        lr_rule=group["adjust_lr_fn"] or "original",
    )
    apply = partial(muon_step, group=settings, averaged=True)
    return Rule("Muon", (apply,), {"momentum": "momentum_buffer"}, elementwise=False)
