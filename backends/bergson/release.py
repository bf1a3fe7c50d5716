"""What the installed release of bergson has, where releases differ."""

from dataclasses import fields
from functools import partial
from importlib import import_module, util
from typing import Any

import bergson
from bergson.gradients import AdamNormalizer

from gradoracle.backends.kit.releases import limit_without
from gradoracle.cases import Only, Variant

SETTINGS = {
    f.name for kind in (bergson.GradientProcessor, bergson.IndexConfig) for f in fields(kind)
}
PER_TOKEN = "attribute_tokens" in SETTINGS
SMOOTHING = "label_smoothing" in SETTINGS
LOG_ODDS = "log_odds" in str(bergson.IndexConfig.__annotations__["loss_fn"])
FLAT = "projection_target" in SETTINGS
BIAS_MOMENTS = hasattr(AdamNormalizer, "normalize_bias")
CHECKPOINTS = hasattr(bergson, "load_from_optimizer")
EXPERT_LINEAR: Any = util.find_spec("bergson.moe") and import_module("bergson.moe").ExpertLinear

MATRIX_LIMITS = {
    "sides": Only(("both", "flat"), "bergson projects both sides, or the flat gradient"),
    **limit_without(FLAT, "flat projection", sides=("both",)),
    **limit_without("projection_seed" in SETTINGS, "projection_seed", seeded=(False,)),
}
LIMITS = MATRIX_LIMITS | limit_without(PER_TOKEN, "attribute_tokens", per_token=(False,))
SCALES = {"projection_scale": ("jl",) * 5 + ("row_norm",)} if "projection_scale" in SETTINGS else {}
_HALF_INDEX = dict.fromkeys(
    ("float64", "bfloat16"), "this release stores their gradients in float16"
)
_KEEPS_DTYPE = hasattr(import_module("bergson.utils.utils"), "get_gradient_dtype")
collector_variant = partial(
    Variant, name="collector", limits=LIMITS, unsupported={} if _KEEPS_DTYPE else _HALF_INDEX
)
