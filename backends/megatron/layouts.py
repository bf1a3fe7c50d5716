"""The meshes on which Megatron's training steps run, and the settings that are drawn on each."""

from collections.abc import Iterator
from dataclasses import replace

from gradoracle.backends.megatron.layers import EVEN
from gradoracle.backends.megatron.steps import mesh_steps
from gradoracle.cases import Only, Scalar, Variant

_Options = dict[str, tuple[Scalar, ...]]

_WRAPPER: _Options = {
    # Of gradients' reduction; of that and parameters' gathering; and with the schedule's help.
    "overlap": ("none", "reduce", "both", "aligned"),
    "bucket_size": (None, 8),
    "grad_reduce_in_fp32": (False, True),
}
_REPLICAS: _Options = {
    "use_distributed_optimizer": (False, True),
    "average_in_collective": (False, True),
}
# Each of these has a known deviation, so one variant is enough to draw them.
_RARE: _Options = {
    "perform_initialization": (True, True, False),
    "zero_in_norm": (True, True, False),
}
_PIPELINE: _Options = {
    # An overlapped send is never freed: that is a race. See docs/backends/model-parallelism.md.
    "sends": ("batched", "batched-freed", "single-freed", "overlapped", "overlapped-throughout"),
    "one_round": (False, False, True),
    "variable_seq_lengths": (False, False, True),
}
_EXPERTS: _Options = {
    "moe_token_dispatcher_type": ("allgather", "alltoall"),
    "moe_router_dtype": (None, "fp32"),
}
_EXPERTS_BESIDE_LAYERS: _Options = {
    "sequence_parallel": (True,),
    "expert_tensor_parallel_size": (None, None, 1),
    "use_distributed_optimizer": (False,),
}
_EXPERT_LIMITS = {
    "norm_type": Only((2.0,), "it joins the norms of experts and of the rest only as a 2-norm"),
    "routing_weights": Only(("softmax", "renormalized-from-two"), "it refuses a top-1 weight of 1"),
    "replicated_blocks": Only((False,), "it splits all experts or none"),
}
_BOTH_SCHEDULES = {
    "schedule": Only(("1f1b", "interleaved-1f1b"), "it has no other schedule"),
    "microbatches": Only(("multiple", "more"), "it interleaves no fewer than it has ranks"),
}
_ONE_SCHEDULE = {
    "1f1b": {"schedule": Only(("1f1b",), "interleaving is a variant of its own")},
    "interleaved": _BOTH_SCHEDULES
    | {"schedule": Only(("interleaved-1f1b",), "1F1B is a variant of its own")},
}
_OFFERS = (
    *("embedding", "tied", "split_vocabulary", "norm", "attention", "grouped_heads"),
    *("frozen", "frozen_norm", "linear_loss"),
)
_UNCLIPPED = {"accumulation/mesh": "clipping/mesh judges the same gradients"}
_BOTH = ("accumulation/mesh", "clipping/mesh")
_FLOAT16 = dict.fromkeys(_BOTH, "Megatron takes the same path in bfloat16")
_COMBINED = dict.fromkeys(_BOTH, "each axis runs alone in bfloat16, and together in float32")


def _layout(
    name: str, *axes: str, clipped_only: bool = True, **own: tuple[Scalar, ...]
) -> Iterator[Variant]:
    has_experts, is_split = "expert" in name, "tensor" in axes
    options = _WRAPPER | (_REPLICAS if {"data", "shard", "expert"} & set(axes) else {})
    limits = dict.fromkeys(("widths", "lengths", "vocabulary", "heads"), EVEN)
    if "pipeline" in axes:
        options, limits = options | _PIPELINE, limits | _ONE_SCHEDULE.get(name, _BOTH_SCHEDULES)
    if has_experts:
        options, limits = options | _EXPERTS, limits | _EXPERT_LIMITS
    if is_split:
        options |= _EXPERTS_BESIDE_LAYERS if has_experts else {"sequence_parallel": (False, True)}
    plain = Variant(
        name=name,
        operation="mesh_steps",
        run=mesh_steps,
        axes=axes,
        min_ranks=2,
        max_ranks=None,
        dtypes=("float64", "float32"),
        unsupported={"float64": "its optimizers take no float64"},
        slow_for=_UNCLIPPED if clipped_only else {},
        limits=limits,
        # Smoothing over a split vocabulary is wrong, which tiling/parallel-loss shows by itself.
        offers=(*_OFFERS, *["experts"] * has_experts, *["label_smoothing"] * (not is_split)),
        options=options | own,
        conventions={"smoothing": "other-classes"},
        formats={"master": "float32"},
        cost="heavy",
    )
    scaled = replace(plain, dtypes=("bfloat16",), offers=(*plain.offers, "loss_scale", "overflow"))
    scaled = replace(scaled, slow_for=_COMBINED) if len(axes) > 1 else scaled
    yield from (plain, scaled, replace(scaled, dtypes=("float16",), slow_for=_FLOAT16))


MESH_VARIANTS = (
    *_layout("ddp", "data", use_distributed_optimizer=(False,)),
    *_layout(
        "distributed-optimizer", "shard", clipped_only=False, use_distributed_optimizer=(True,)
    ),
    *_layout("layers", "tensor", sequence_parallel=(False,)),
    *_layout(
        "sequence-parallel-layers", "tensor", clipped_only=False, sequence_parallel=(True,), **_RARE
    ),
    *_layout("1f1b", "pipeline", clipped_only=False),
    *_layout("interleaved", "pipeline"),
    *_layout("experts", "expert"),
    *_layout("sequence-parallel-experts", "tensor"),
    *_layout("optimizer-instances", "data", "shard", use_distributed_optimizer=(True,)),
    *_layout("replicated-sequence-parallel-layers", "data", "tensor"),
    *_layout("replicated-schedules", "pipeline", "data"),
    *_layout("sequence-parallel-schedules", "pipeline", "tensor"),
    *_layout("replicated-experts", "data", "expert"),
    *_layout("sequence-parallel-experts", "expert", "tensor"),
    *_layout("expert-schedules", "pipeline", "expert"),
)
