"""torch's layouts of a network over a mesh."""

from dataclasses import replace
from typing import Any

from gradoracle.backends.kit.quick import quick_in
from gradoracle.backends.kit.releases import limit_without, unsupported_without
from gradoracle.backends.torch import pipeline
from gradoracle.backends.torch.loops import FSDP_UNSUPPORTED
from gradoracle.backends.torch.mesh_fsdp1 import FlatLoop
from gradoracle.backends.torch.mesh_loop import DeviceMeshLoop
from gradoracle.backends.torch.mesh_pieces import parallel_layer, parallel_loss
from gradoracle.backends.torch.tensor_parallel import TENSOR_OPTIONS
from gradoracle.cases import Scalar, Variant

Options = dict[str, tuple[Scalar, ...]]

_NETWORK = ("embedding", "tied", "padding_row", "norm", "attention", "grouped_heads", "frozen")
_OFFERS = (*_NETWORK, "label_smoothing", "class_weights", "linear_loss", "several_groups")
_SCALER = ("loss_scale", "overflow")

_ONE_CELL = "the quick profile runs this layout in another cell"

_SELDOM = (False,) * 5 + (True,)
"""For settings under which torch raises, so that most cases get as far as a result."""
_LOOP: Options = {"zero_in_place": (False, True), "foreach": (None, True)}
_DTENSOR_NORM: Options = {"norm_read_by": ("full_tensor", "item")}
_TENSOR: Options = TENSOR_OPTIONS | {"loss_parallel": (False, True), "zero_in_place": _SELDOM}
_FSDP: Options = {"shard_each_module": (False, True), "float32_master": (False, False, True)}
_FSDP2: Options = _FSDP | {"reshard_after_forward": (True, False)}
_SYNCS: Options = {"syncs": ("last-pass", "every-pass")}
_PIPELINE: Options = _LOOP | {
    "scale_grads": (False, True, True),
    "shapes": ("given", "given", "inferred"),
    "outputs_may_be_views": _SELDOM,
    "evaluates_first": _SELDOM if pipeline.EVALUATES else (False,),
}


def _on_device_mesh(name: str, axes: tuple[str, ...], options: Options) -> Variant:
    return DeviceMeshLoop.variant(
        name,
        axes=axes,
        offers=(*_OFFERS, *_SCALER, "split_vocabulary", "by_value", "frozen_norm"),
        options=_LOOP | _DTENSOR_NORM | options,
        unsupported=FSDP_UNSUPPORTED if "shard" in axes else {},
        orders=() if "shard" in axes else ("parts-clipped",),
    )


def _flat(name: str, axes: tuple[str, ...], *strategies: str) -> Variant:
    settings: Options = {"sharding_strategy": strategies, "use_orig_params": (True, False)}
    return FlatLoop.variant(
        name,
        axes=axes,
        offers=_OFFERS,
        options=_FSDP | _SYNCS | settings | {"zero_in_place": (False, True)},
        unobserved=dict.fromkeys(("gradient", "clipped"), "FSDP 1 keeps gradients flat"),
    )


def _pipeline(name: str, axes: tuple[str, ...], options: Options) -> Variant:
    lacks_none = len(pipeline.SCHEDULES) == 7
    return pipeline.PipelineLoop.variant(
        name,
        axes=("pipeline", *axes),
        offers=(*_OFFERS, "calls", "split_vocabulary"),
        options=_PIPELINE | options,
        limits=limit_without(lacks_none, "other schedule", schedule=tuple(pipeline.SCHEDULES)),
        unsupported=unsupported_without(
            pipeline.WAITS_FOR_EACH_TRANSFER, "pipelines that run on gloo"
        )
        | (FSDP_UNSUPPORTED if "shard" in axes else {}),
    )


def _by_dtype(variant: Variant) -> list[Variant]:
    """GradScaler refuses float16 gradients, and CUDA has no kernel to unscale bfloat16 ones."""
    unscaled = replace(variant, offers=tuple(e for e in variant.offers if e not in _SCALER))
    clipping, accumulation = "clipping/mesh", "accumulation/mesh"
    narrow = (clipping,) if len(variant.axes) == 1 else (clipping, accumulation)
    return [
        replace(variant, dtypes=("float32",), slow_for={accumulation: _ONE_CELL}),
        replace(unscaled, dtypes=("bfloat16",), slow_for=dict.fromkeys(narrow, _ONE_CELL)),
        *quick_in(replace(unscaled, dtypes=("float64", "float16")), (clipping, accumulation)),
    ]


_LAYOUTS = (
    _on_device_mesh("dtensor", ("tensor",), _TENSOR),
    _on_device_mesh("sequence-parallel", ("tensor",), _TENSOR | {"sequence_parallel": (True,)}),
    _on_device_mesh("fsdp2", ("shard",), _FSDP2 | _SYNCS),
    _on_device_mesh(
        "hsdp",
        ("data", "shard"),
        _FSDP2 | {"syncs": (*_SYNCS["syncs"], "shards-in-every-pass")},
    ),
    _on_device_mesh(
        "fsdp2-dtensor",
        ("shard", "tensor"),
        _FSDP2 | _SYNCS | _TENSOR | {"sequence_parallel": (False, True)},
    ),
    _flat("fsdp1", ("shard",), "FULL_SHARD", "SHARD_GRAD_OP"),
    _flat("fsdp1-hybrid", ("data", "shard"), "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2"),
    _pipeline("stages", (), {}),
    _pipeline("ddp-stages", ("data",), {"gradient_as_bucket_view": (False, True)}),
    _pipeline("fsdp2-stages", ("shard",), _FSDP2),
    _pipeline("fsdp2-dtensor-stages", ("shard", "tensor"), _FSDP2),
)
MESH_VARIANTS = tuple(each for layout in _LAYOUTS for each in _by_dtype(layout))

_PIECE: dict[str, Any] = {"axes": ("tensor",), "max_ranks": None, "cost": "medium"}
_LAYER: dict[str, Any] = _PIECE | {
    "operation": "parallel_layer",
    "run": parallel_layer,
    "offers": ("frozen", "padding_row"),
}
_PIECES = (
    Variant(name="dtensor", options=TENSOR_OPTIONS, **_LAYER),
    Variant(
        name="sequence-parallel", options=TENSOR_OPTIONS | {"sequence_parallel": (True,)}, **_LAYER
    ),
    Variant(
        name="loss-parallel",
        operation="parallel_loss",
        run=parallel_loss,
        offers=("class_weights",),
        options={"logits_shape": ("tokens-first", "classes-first")},
        **_PIECE,
    ),
)
PIECE_VARIANTS = tuple(
    each
    for piece in _PIECES
    for each in quick_in(
        piece, ("tiling/parallel-layer", "tiling/parallel-loss"), "float32", "bfloat16"
    )
)
