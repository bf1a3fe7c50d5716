"""A call of Liger's fused linear cross-entropy."""

import inspect
from typing import Any

from torch import Tensor

from gradoracle.backends.liger.interpreter import NOTES

# isort: split
from liger_kernel.ops.cross_entropy import liger_cross_entropy_kernel
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

from gradoracle.backends.kit.releases import limit_without, require
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.kit.tiled import LossModel
from gradoracle.cases import Observation, Only, Scalar


def _has_per_token_loss() -> bool:
    """Some releases refuse it, with an assertion."""
    try:
        LigerFusedLinearCrossEntropyLoss(reduction="none")
    except AssertionError:
        return False
    return True


REDUCTION_LIMIT = limit_without(_has_per_token_loss(), "per-token loss", reduction=("sum", "mean"))
FLOAT32_KERNELS = {"float64": "its kernels compute in float32"}
LIMITS = {
    "input_axes": Only((2,), "it takes [tokens, width]"),
    "mask": Only((False,), "it takes no mask beside the labels"),
    **REDUCTION_LIMIT,
}
_ARGUMENTS = inspect.signature(LigerFusedLinearCrossEntropyLoss).parameters
_METRICS = [name for name in _ARGUMENTS if name.startswith("return_")]
METRICS_OPTION: dict[str, tuple[Scalar, ...]] = (
    {"return_metrics": (False, False, True)} if _METRICS else {}
)
HAS_ACCUM_DTYPE = "accum_dtype" in _ARGUMENTS
HAS_TOKEN_SCALING = "use_token_scaling" in _ARGUMENTS

_chunks: list[int] = []
"""The tokens in each launch of the kernel, since the loss was last called."""
liger_cross_entropy_kernel.add_pre_run_hook(lambda **given: _chunks.append(len(given["X_ptr"])))


def fused_loss(model: LossModel, hidden: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
    case = model.case
    sums, metrics = case.options.get("accum_dtype"), bool(case.options.get("return_metrics"))
    require(case.reduction != "none" or not REDUCTION_LIMIT, "per-token loss")
    require(_METRICS or not metrics, "metrics to return")
    # Early releases lack these, so each is passed only where the case needs it.
    later = {
        "ce_weight": model.class_weights,
        "accum_dtype": torch_dtype(sums) if sums else None,
        "use_token_scaling": case.token_scaling or None,
    }
    needed = {name: value for name, value in later.items() if value is not None}
    for name in needed:
        require(name in _ARGUMENTS, name)
    loss = LigerFusedLinearCrossEntropyLoss(
        ignore_index=case.ignore_index,
        lse_square_scale=case.z_loss,
        label_smoothing=case.label_smoothing,
        reduction=case.reduction,
        softcap=case.softcap,
        **needed,
        **dict.fromkeys(_METRICS, metrics),
    )
    _chunks.clear()
    result = loss(model.head.weight, hidden, labels, model.head.bias)
    value: Tensor = result
    if metrics:
        value = result[0] if isinstance(result, tuple) else result.loss
    return value


def observed(outputs: dict[str, Any]) -> Observation:
    """With the size of the tiles that Liger chose, which also shows that its kernel ran."""
    return Observation(outputs, {"tile_size": _chunks[0]}, NOTES)
