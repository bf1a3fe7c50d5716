"""The chunked path of `torch.nn.functional.linear_cross_entropy`."""

import inspect
import warnings
from typing import Any, get_args, get_type_hints

import torch
from torch import Tensor, nn

from gradoracle.backends import Context
from gradoracle.backends.kit.autocast import at_gpu_defaults
from gradoracle.backends.kit.releases import require, unsupported_without
from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.backends.kit.tiled import LossModel, run_alone
from gradoracle.backends.torch.meshes import PIECE_VARIANTS
from gradoracle.cases import Observation, Only, Shape, Variant
from gradoracle.cases.tiling import LossCase

_FUNCTION: Any = getattr(nn.functional, "linear_cross_entropy", None)
_OPTIONS: Any = getattr(nn, "LinearCrossEntropyOptions", None)
_CHUNKS = _OPTIONS is not None and "linear_bias" in inspect.signature(_FUNCTION).parameters
_POLICIES = get_args(get_type_hints(_OPTIONS)["acc_policy"]) if _CHUNKS else ()
_UNCHUNKED = "cases with label smoothing ran unchunked: torch has no chunked path for it"


def tiled_loss(case: LossCase, context: Context) -> Observation:
    model = LossModel(case, context, chunked)
    outputs = run_alone(model, case)
    if case.label_smoothing:
        return Observation(outputs, {"tile_size": case.tokens}, (_UNCHUNKED,))
    classes, width = case.head.weight.shape
    return Observation(outputs, chosen_tiles(case, (case.tokens, width, classes), context))


def chosen_tiles(case: LossCase, sizes: Shape, context: Context) -> dict[str, int]:
    """The witness of torch's own choice, for so many tokens, of such a width, and classes."""
    if not case.options.get("chunking_method"):
        return {}
    device = torch.device(context.device)
    chosen = _options(case, sizes[0])._adjust(*sizes, torch_dtype(case.dtype), device)
    return {"tile_size": chosen.batch_chunk_size}


def chunked(model: LossModel, hidden: Tensor, labels: Tensor, mask: Tensor | None) -> Tensor:
    case = model.case
    with warnings.catch_warnings():
        # Its only sign of falling back to the unchunked path.
        warnings.filterwarnings("error", "linear_cross_entropy: ``options`` ignored")
        loss: Tensor = _FUNCTION(
            hidden,
            model.head.weight,
            labels,
            linear_bias=model.head.bias,
            weight=model.class_weights,
            reduction=case.reduction,
            ignore_index=case.ignore_index,
            label_smoothing=case.label_smoothing,
            options=None if case.label_smoothing else _options(case, len(hidden)),
        )
    return loss


def _options(case: LossCase, tokens: int) -> Any:
    method = case.options.get("chunking_method")
    policy = case.options.get("acc_policy", "auto")
    require(policy in _POLICIES, f"acc_policy={policy!r}")
    # With a policy named and no format, torch would accumulate in the 16 bits of the input.
    widen = policy != "auto" and case.dtype in ("bfloat16", "float16")
    return _OPTIONS(
        batch_chunk_size=None if method else -(-tokens // case.tiles),
        chunking_method=method,
        acc_policy=policy,
        acc_dtype=torch.float32 if widen else None,
        allow_retain_graph=case.second_backward or case.options.get("allow_retain_graph", False),
    )


_CHUNKED = Variant(
    name="linear-cross-entropy",
    operation="tiled_loss",
    run=tiled_loss,
    unsupported=unsupported_without(_CHUNKS, "chunked linear_cross_entropy"),
    limits={
        "input_axes": Only((2,), "it takes [tokens, width]"),
        "mask": Only((False,), "it takes no mask beside the labels"),
    },
    offers=("label_smoothing", "second_backward", "block_edges", "frozen_parts"),
    orders=("sides-apart", "upstream-last"),
    options={
        "acc_policy": ("auto", *(policy for policy in _POLICIES if policy != "auto")),
        "chunking_method": (None, None, None, None, "auto"),
        "allow_retain_graph": (False, True),
    },
)

VARIANTS = (_CHUNKED, at_gpu_defaults(_CHUNKED), *PIECE_VARIANTS)
