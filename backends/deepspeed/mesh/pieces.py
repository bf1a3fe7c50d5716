"""AutoTP's parallel layers and the vocabulary-parallel cross-entropy, without an engine."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradoracle.backends import Context
from gradoracle.backends.deepspeed.engine import join
from gradoracle.backends.deepspeed.mesh.autotp import SHARDS_FREELY, gathered
from gradoracle.backends.deepspeed.mesh.groups import REUSED_NOTE, module_of, own_groups
from gradoracle.backends.kit.mesh_network import LoneLayer
from gradoracle.backends.kit.releases import unsupported_without
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.mesh import shard_of
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.errors import Unsupported

_LAYERS: Any = module_of("module_inject.layers")
_LOSSES: Any = module_of("sequence.cross_entropy")
_ABSENT = unsupported_without(SHARDS_FREELY, "layers that shard a vocabulary and gather outputs")


def parallel_layer(case: ParallelLayerCase, context: Context) -> Observation:
    if case.style == "embedding" and case.shared_size < case.world_size:
        raise Unsupported("AutoTP refuses to leave a rank no row of a table")
    model, group = LoneLayer(case, context), torch.distributed.group.WORLD
    inputs = leaf = model.inputs()
    transposed = case.options.get("input_layout") == "transposed" and case.inputs is not None
    if transposed:
        inputs = inputs.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    with own_groups():
        _LAYERS.set_autotp_mode(training=True)
        overlap = bool(case.options.get("tp_overlap_comm"))
        _LAYERS.configure_tensor_parallel_runtime(SimpleNamespace(tp_overlap_comm=overlap))
        _parallelize(model, case, group)
        output = model(inputs)
        output.backward(to_tensor(case.upstream, case.dtype, context))
    outputs = {"output": output} | ({"input_grad": leaf.grad} if case.has_input_gradient else {})
    for name, part in model.trained().items():
        outputs[f"grad/{name}"] = gathered(part.grad, case.trained[name].shape, group)
    return Observation(outputs, notes=(REUSED_NOTE,), layouts=("transposed",) * transposed)


def _parallelize(model: Any, case: ParallelLayerCase, group: Any) -> None:
    if case.style == "block":
        for name in case.layers:
            kind = _LAYERS.LinearAllreduce if name == "down" else _LAYERS.LinearLayer
            setattr(model.layer, name, kind(getattr(model.layer, name), group))
    elif case.style == "column":
        model.layer = _LAYERS.LinearLayer(model.layer, group, gather_output=True)
    elif case.style == "row":
        model.layer = _LAYERS.LinearAllreduceWithReplicatedInput(model.layer, group)
    else:
        model.layer = _LAYERS.VocabParallelEmbedding(model.layer, group)


def parallel_loss(case: ParallelLossCase, context: Context) -> dict[str, Tensor]:
    join()
    group = torch.distributed.group.WORLD
    own = shard_of(case.logits.shape[1], context.world_size, context.rank)
    logits = to_tensor(case.logits[:, own], case.dtype, context).requires_grad_()
    loss = _LOSSES.vocab_parallel_cross_entropy(
        logits,
        to_tensor(case.labels, "int64", context),
        tp_group=group,
        vocab_start_index=own.start,
        vocab_end_index=own.stop,
        reduction=case.reduction,
    )
    loss.backward(to_tensor(case.upstream, case.dtype, context).to(loss.dtype))
    assert logits.grad is not None
    return {"loss": loss, "logits_grad": gathered(logits.grad, case.logits.shape, group)}


PIECE_VARIANTS = (
    Variant(
        name="autotp-layers",
        operation="parallel_layer",
        run=parallel_layer,
        axes=("tensor",),
        max_ranks=None,
        unsupported=_ABSENT,
        offers=("frozen", "padding_row"),
        options={
            "tp_overlap_comm": (False, False, True),
            "input_layout": ("contiguous", "transposed"),
        },
        cost="medium",
    ),
    Variant(
        name="vocab-parallel-cross-entropy",
        operation="parallel_loss",
        run=parallel_loss,
        axes=("tensor",),
        max_ranks=None,
        unsupported={"float64": "it computes in float32", **_ABSENT},
        limits={"vocabulary": Only(("even", "uneven"), "it refuses an empty shard")},
        formats={"loss": "float32"},
        orders=("shift-restored",),
        cost="medium",
    ),
)
