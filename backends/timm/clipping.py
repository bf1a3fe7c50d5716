"""timm's adaptive clipping, its `dispatch_clip_grad`, and its `NativeScaler`."""

from inspect import signature
from typing import Any

import torch

from gradoracle.backends import Context
from gradoracle.backends.kit.clipping import as_given, parameters
from gradoracle.backends.kit.loop import LOOP_OPTIONS
from gradoracle.backends.kit.probe import inputs_of, observed, probe_for, sgd
from gradoracle.backends.kit.releases import require
from gradoracle.backends.timm.importing import patches, timm_module
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.clipping import ClippedStepsCase, NormClipCase, ValueClipCase
from gradoracle.cases.clipping_units import UnitClipCase

_adaptive_clip_grad = timm_module("utils.agc").adaptive_clip_grad
_dispatch = timm_module("utils.clip_grad").dispatch_clip_grad
_NativeScaler = timm_module("utils.cuda").NativeScaler
_SCALER_TAKES_DEVICE = "device" in signature(_NativeScaler).parameters
_DISPATCHED_FLOOR = signature(_adaptive_clip_grad).parameters["eps"].default


def clip(case: NormClipCase | ValueClipCase | UnitClipCase, context: Context) -> Observation:
    weights = parameters(case, context)
    given, outputs = as_given(weights, case), {}
    match case:
        case NormClipCase():
            _dispatch(given, case.max_norm, "norm", case.norm_type)
        case ValueClipCase():
            _dispatch(given, case.limit, "value")
        case UnitClipCase() if case.least_weight_norm == _DISPATCHED_FLOOR:
            _dispatch(given, case.factor, "agc", case.norm_type)
        case UnitClipCase():
            _adaptive_clip_grad(given, case.factor, case.least_weight_norm, case.norm_type)
    if isinstance(case, UnitClipCase):
        outputs = observed("weight", weights)
    outputs |= {f"grad/p{index}": weights[index].grad for index in case.present}
    return Observation(outputs, notes=patches())


def scaled_steps(case: ClippedStepsCase, context: Context) -> Observation:
    """One call of the scaler for each microbatch. The last one also clips and steps."""
    model = probe_for(case, context)
    optimizer = sgd(model, case)
    updates: list[object] = []
    optimizer.register_step_post_hook(lambda *arguments: updates.append(arguments))
    device = torch.device(context.device).type
    require(_SCALER_TAKES_DEVICE or device == "cuda", "loss scaler for this device")
    scaler = _NativeScaler(device) if _SCALER_TAKES_DEVICE else _NativeScaler()
    scaler.load_state_dict(scaler.state_dict() | {"scale": case.loss_scale})
    clipping = {} if case.clip == "none" else {"clip_grad": case.limit, "clip_mode": case.clip}
    outputs: dict[str, Any] = {}
    for step, window in enumerate(case.windows):
        for count, microbatch in enumerate(window, 1):
            scaler(
                model(inputs_of(microbatch, case, context)) / case.microbatches,
                optimizer,
                parameters=model.parameters(),
                need_update=count == len(window),
                **clipping,
            )
        outputs |= observed(f"grad/step{step}", [weight.grad for weight in model.weights])
        outputs |= observed(f"weight/step{step}", model.weights)
        outputs[f"skipped/step{step}"] = not updates
        updates.clear()
        optimizer.zero_grad(set_to_none=not case.options.get("zero_in_place"))
    return Observation(outputs, notes=patches())


_LAZY = {"lazy_parameters": (False, True)}
_NO_NORM = {"norm": "it returns none"}

VARIANTS = (
    Variant(name="agc", operation="clip_by_unit", run=clip, options=_LAZY),
    Variant(
        name="dispatch",
        operation="clip_by_norm",
        run=clip,
        options=_LAZY,
        unobserved=_NO_NORM,
    ),
    Variant(name="dispatch", operation="clip_by_value", run=clip, options=_LAZY),
    Variant(
        name="native-scaler",
        operation="clipped_steps",
        run=scaled_steps,
        cost="medium",
        unsupported={"float16": "GradScaler refuses to unscale float16 gradients"},
        on_device={"cuda": {"unsupported": {"bfloat16": "CUDA has no kernel to unscale bfloat16"}}},
        limits={"norm_type": Only((2.0,), "it takes no other")},
        unobserved=_NO_NORM | {"gradient": "one call unscales, clips and steps"},
        options=LOOP_OPTIONS,
    ),
)
