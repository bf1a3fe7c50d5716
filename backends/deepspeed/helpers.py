"""The functions of `deepspeed.runtime.utils` that take a norm and clip by it."""

from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import deepspeed, join
from gradoracle.backends.kit import clipping
from gradoracle.cases import Variant
from gradoracle.cases.clipping import NormClipCase

_utils = deepspeed.runtime.utils


def clip_by_norm(case: NormClipCase, context: Context) -> dict[str, Any]:
    parameters = clipping.parameters(case, context)
    gradients = [parameters[index].grad for index in case.present]
    if case.options.get("helper", "clip_grad_norm_") == "clip_grad_norm_":
        norm = _utils.clip_grad_norm_(parameters, case.max_norm, case.norm_type)
    else:
        given = _norm(case, parameters, gradients)
        norm = _utils.clip_tensors_by_global_norm(gradients, case.max_norm, global_norm=given)
    outputs = {f"grad/p{index}": each for index, each in zip(case.present, gradients, strict=True)}
    return {"norm": torch.as_tensor(norm).reshape(())} | outputs


def _norm(case: NormClipCase, parameters: list[Any], gradients: list[Any]) -> Any:
    """None leaves it to the function that clips. Two helpers know the 2-norm only."""
    match case.options["helper"], case.norm_type:
        case "clip_tensors_by_global_norm", 2:
            return None
        case "get_global_norm", 2:
            return _utils.get_global_norm([_utils.get_flattened_grad_norm(p) for p in parameters])
        case "get_flattened_grad_norm", _:
            return _utils.get_flattened_grad_norm(parameters, case.norm_type)
    return _utils.get_global_norm_of_tensors(gradients, case.norm_type)


_OTHERS = (
    "get_global_norm_of_tensors",
    "get_flattened_grad_norm",
    "clip_tensors_by_global_norm",
    "get_global_norm",
)
HELPERS_VARIANT = Variant(
    name="utils",
    operation="clip_by_norm",
    run=clip_by_norm,
    prepare=lambda context: join(),
    unsupported={"float64": "DeepSpeed takes every norm in float32"},
    offers=("other_norm",),
    options={"helper": ("clip_grad_norm_",) * 3 + _OTHERS},
)
