"""timm's two Adafactors."""

from inspect import signature
from math import inf
from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.kit.adafactor import FAIRSEQ_FACTS, NO_MAXIMIZE, STEP_OPTIONS, Fairseq
from gradoracle.backends.kit.optimizers import run_steps
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.timm.importing import has_file, patches, timm_module
from gradoracle.cases import Observation, Variant
from gradoracle.cases.normalization_steps import (
    AdafactorCase,
    AdafactorGroup,
    OptimizerCase,
    Parameter,
)

_Adafactor = timm_module("optim.adafactor").Adafactor
# The release that brought this file also gave `Adafactor` its choice of axes, and caution.
_HAS_BIG_VISION = has_file("optim.adafactor_bv")
_big_vision: Any = timm_module("optim.adafactor_bv") if _HAS_BIG_VISION else None
_CORRECTS_DECAY = _HAS_BIG_VISION and (
    "corrected_weight_decay" in signature(_big_vision.AdafactorBigVision).parameters
)


class _Timm(Fairseq):
    def settings(self, group: AdafactorGroup) -> dict[str, Any]:
        settings = super().settings(group)
        settings["eps"], settings["eps_scale"] = settings["eps"]
        own = {"min_dim_size_to_factor": group.least_factored, "caution": group.cautious}
        return settings | own if _HAS_BIG_VISION else settings


class _BigVision(Fairseq):
    def __init__(self, dtype: str) -> None:
        self._wide = torch.promote_types(torch_dtype(dtype), torch.float32)

    def settings(self, group: AdafactorGroup) -> dict[str, Any]:
        narrow = group.momentum_dtype
        settings = {
            "lr": group.lr,
            "min_dim_size_to_factor": group.least_factored,
            "decay_rate": -group.decay_exponent,
            "decay_offset": group.decay_offset,
            "beta2_cap": group.largest_decay,
            "momentum": group.momentum,
            "momentum_dtype": torch_dtype(narrow) if narrow else self._wide,
            "eps": group.epsilon,
            "weight_decay": group.weight_decay,
            "clipping_threshold": None if group.clip == inf else group.clip,
            "unscaled_wd": group.unscaled_decay,
            "caution": group.cautious,
        }
        if _CORRECTS_DECAY:
            settings["corrected_weight_decay"] = group.corrected_decay
        return settings

    def factors(
        self, case: OptimizerCase, parameter: Parameter, state: dict[str, Any]
    ) -> dict[str, Any]:
        # Each keeps the axis over which it is a mean.
        rows, columns = _big_vision._factored_dims(parameter.initial.shape, True, 0)
        return {
            "row_moment": state["exp_avg_sq_r"].squeeze(columns),
            "col_moment": state["exp_avg_sq_c"].squeeze(rows),
        }


def _build_adafactor(groups: list[dict[str, Any]], **defaults: Any) -> Any:
    # The constructor takes the step rule from `lr`, and β₁ from a pair like Adam's.
    defaults.pop("relative_step", None)
    beta1 = defaults.pop("beta1", None)
    return _Adafactor(groups, betas=None if beta1 is None else (beta1, 0.999), **defaults)


def adafactor(case: AdafactorCase, context: Context) -> Observation:
    outputs = run_steps(_build_adafactor, case, context, dialect=_Timm())
    return Observation(outputs, notes=patches())


def big_vision(case: AdafactorCase, context: Context) -> Observation:
    dialect = _BigVision(case.dtype)
    outputs = run_steps(_big_vision.AdafactorBigVision, case, context, dialect=dialect)
    return Observation(outputs, notes=patches())


_SHARED = ("least_factored", "cautious")

VARIANTS = (
    Variant(
        name="adafactor",
        operation="adafactor_steps",
        run=adafactor,
        limits=NO_MAXIMIZE,
        offers=(*FAIRSEQ_FACTS["offers"], *_SHARED * _HAS_BIG_VISION),
        conventions=FAIRSEQ_FACTS["conventions"]
        | {"given_rate": "plain", "factored_axes": "first-or-last" if _HAS_BIG_VISION else "last"},
        formats=FAIRSEQ_FACTS["formats"],
        options=STEP_OPTIONS,
    ),
    Variant(
        name="big-vision",
        operation="adafactor_steps",
        run=big_vision,
        unsupported=unsupported_without(_HAS_BIG_VISION, "AdafactorBigVision"),
        limits=NO_MAXIMIZE,
        offers=(
            *(*_SHARED, "momentum", "momentum_dtype", "unclipped"),
            *("decay_offset", "largest_decay", "unscaled_decay"),
            *["corrected_decay"] * _CORRECTS_DECAY,
        ),
        conventions={
            "epsilon_use": "added",
            "default_epsilon": "tiny-unless-float16",
            "given_rate": "plain",
            "momentum_of": "direction",
            "factored_axes": "longest",
        },
        options=STEP_OPTIONS | {"tensor_lr": (False, False, False, True)},
    ),
)
