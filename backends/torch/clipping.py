"""`torch.nn.utils`' clipping: alone, and in steps with GradScaler, DDP and FSDP."""

from typing import Any

from torch import nn

from gradoracle.backends import Context
from gradoracle.backends.kit import clipping
from gradoracle.backends.kit.loop import CALL_OPTIONS, NO_SCALER, NO_SKIPPING, foreach
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.torch import loops
from gradoracle.backends.torch.ddp import DDP_CALL_OPTIONS
from gradoracle.backends.torch.fsdp1 import FSDP1_CLIPPING
from gradoracle.backends.torch.meshes import MESH_VARIANTS
from gradoracle.backends.torch.network import NETWORK_VARIANTS
from gradoracle.cases import Variant
from gradoracle.cases.clipping import LongNormCase, NormClipCase, ValueClipCase


def clip_by_norm(case: NormClipCase, context: Context) -> dict[str, Any]:
    parameters = clipping.parameters(case, context)
    given = clipping.as_given(parameters, case)
    norm_type: Any = str(case.norm_type) if case.options.get("norm_as_text") else case.norm_type
    if case.options.get("norm_apart"):
        gradients: Any = [parameters[index].grad for index in case.present]
        gradients = clipping.as_given(gradients, case)
        norm = nn.utils.get_total_norm(gradients, norm_type, foreach=foreach(case))
        nn.utils.clip_grads_with_norm_(given, case.max_norm, norm, foreach=foreach(case))
    else:
        norm = nn.utils.clip_grad_norm_(given, case.max_norm, norm_type, foreach=foreach(case))
    return {"norm": norm} | {f"grad/p{i}": parameters[i].grad for i in case.present}


def clip_by_value(case: ValueClipCase, context: Context) -> dict[str, Any]:
    parameters = clipping.parameters(case, context)
    nn.utils.clip_grad_value_(
        clipping.as_given(parameters, case), case.limit, foreach=foreach(case)
    )
    return {f"grad/p{i}": parameters[i].grad for i in case.present}


def long_norm(case: LongNormCase, context: Context) -> dict[str, Any]:
    gradient = to_tensor(case.pattern, case.dtype, context).expand(case.repeats, -1).contiguous()
    return {"norm": nn.utils.get_total_norm(gradient, case.norm_type, foreach=foreach(case))}


_FOREACH = {"foreach": (None, True, False)}
_LOCAL = {**_FOREACH, "lazy_parameters": (False, True)}
_HAS_TOTAL_NORM = hasattr(nn.utils, "get_total_norm")
_BY_NORM = {
    "norm_as_text": (False, True),
    "norm_apart": (False, True) if _HAS_TOTAL_NORM else (False,),
}
_SCALER = {
    "growing_scale": (False, True),
    "new_scale": (False, False, True),
    "zero_redundancy": DDP_CALL_OPTIONS["zero_redundancy"],
}

VARIANTS = (
    Variant(
        name="utils",
        operation="clip_by_norm",
        run=clip_by_norm,
        offers=("other_norm",),
        options=_LOCAL | _BY_NORM,
    ),
    Variant(name="utils", operation="clip_by_value", run=clip_by_value, options=_LOCAL),
    Variant(
        name="utils",
        operation="long_norm",
        run=long_norm,
        unsupported=unsupported_without(_HAS_TOTAL_NORM, "get_total_norm"),
        options={"foreach": (None, False)},
        cost="heavy",
    ),
    loops.DdpLoop.variant(
        "ddp", "clipped_steps", limits=NO_SCALER | NO_SKIPPING, options=_FOREACH | loops.DDP_OPTIONS
    ),
    loops.ScalerLoop.variant(
        "grad-scaler",
        "clipped_steps",
        unsupported={"float16": "GradScaler refuses to unscale float16 gradients"},
        on_device={"cuda": {"unsupported": {"bfloat16": "CUDA has no kernel to unscale bfloat16"}}},
        options=_FOREACH | loops.DDP_OPTIONS | CALL_OPTIONS | _SCALER,
    ),
    loops.FsdpLoop.variant(
        "fsdp2",
        "clipped_steps",
        min_ranks=2,
        unsupported=loops.FSDP_UNSUPPORTED,
        limits=NO_SCALER | NO_SKIPPING | loops.FSDP_LIMITS,
        offers=("other_norm",),
        options=_FOREACH | loops.FSDP_OPTIONS,
    ),
    FSDP1_CLIPPING,
    *NETWORK_VARIANTS,
    *MESH_VARIANTS,
)
