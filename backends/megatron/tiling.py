"""Megatron's parallel layers and its vocabulary-parallel cross-entropy, each by itself."""

from dataclasses import replace
from typing import Any

from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy
from megatron.core.tensor_parallel import vocab_parallel_cross_entropy
from torch import Tensor, nn

from gradoracle.backends import Context
from gradoracle.backends.kit.mesh_network import LoneLayer
from gradoracle.backends.kit.tensors import to_tensor
from gradoracle.backends.megatron import layers
from gradoracle.backends.megatron.device import patched_for
from gradoracle.backends.megatron.groups import lay_out
from gradoracle.cases import Observation, Only, Variant
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.mesh_pieces import ParallelLayerCase, ParallelLossCase
from gradoracle.cases.network import Block

_TOKENS, _FEATURES = 0, 2


def parallel_layer(case: ParallelLayerCase, context: Context) -> Observation:
    with patched_for(context) as notes:
        notes += lay_out(case.mesh)
        return Observation(_layer_outputs(case, context), notes=notes)


def _layer_outputs(case: ParallelLayerCase, context: Context) -> dict[str, Any]:
    config, model = layers.config_of(case), LoneLayer(case, context)
    # With sequence parallelism, a layer can neither gather its output nor scatter its input.
    is_whole = bool(case.options["whole_outside"]) and not case.sequence_parallel
    _parallelize(case, model, config, is_whole)
    # Only its wrapper's last step sums the gradient of a bias that saw some of the tokens.
    wrapped = DistributedDataParallel(
        config, DistributedDataParallelConfig(), model.to(context.device)
    )
    outside = _TOKENS if case.sequence_parallel else None
    before = _FEATURES if case.style == "row" and not is_whole else outside
    after = _FEATURES if case.style == "column" and not is_whole else outside
    x = model.inputs()
    if case.inputs is not None:
        x = layers.own_shard(x.detach().transpose(0, 1), before).requires_grad_(x.requires_grad)
    output = wrapped(x)
    upstream = to_tensor(case.upstream, case.dtype, context).transpose(0, 1)
    if output.requires_grad:
        output.backward(layers.own_shard(upstream, after).contiguous())
    finalize_model_grads([wrapped])
    outputs = {"output": layers.gathered(output, after).transpose(0, 1)}
    if case.has_input_gradient:
        assert x.grad is not None
        outputs["input_grad"] = layers.gathered(x.grad, before).transpose(0, 1)
    trained = model.trained().items()
    return outputs | {f"grad/{name}": layers.whole(p, p.main_grad) for name, p in trained}


def _parallelize(case: ParallelLayerCase, model: Any, config: Any, is_whole: bool) -> None:
    def linear(build: Any, layer: Any, **options: Any) -> nn.Module:
        # A bias that is handed back is not gathered with the output.
        skips = case.options["skip_bias_add"] and not options.get("gather_output")
        return layers.returning_one(build(layer, config, skip_bias_add=skips, **options))

    if isinstance(case.layer, Table):
        model.layer = layers.embedding(case.layer, config)
    elif isinstance(case.layer, Block):
        for name, layer in case.layer.layers.items():
            setattr(
                model.layer, name, linear(layers.row if name == "down" else layers.column, layer)
            )
    elif case.style == "row":
        model.layer = linear(layers.row, case.layer, input_is_parallel=not is_whole)
    else:
        model.layer = linear(layers.column, case.layer, gather_output=is_whole)


def parallel_loss(case: ParallelLossCase, context: Context) -> Observation:
    with patched_for(context) as notes:
        notes += lay_out(case.mesh)
        logits = layers.own_shard(to_tensor(case.logits, case.dtype, context), 1).requires_grad_()
        labels = to_tensor(case.labels, "int64", context)
        # Float32 logits are overwritten, to save memory.
        loss = _cross_entropy(case, logits[:, None].clone(), labels[:, None])[:, 0]
        loss.backward(to_tensor(case.upstream, "float32", context))
        assert logits.grad is not None
        return Observation(
            {"loss": loss, "logits_grad": layers.gathered(logits.grad, 1)}, notes=notes
        )


def _cross_entropy(case: ParallelLossCase, logits: Tensor, labels: Tensor) -> Any:
    if case.options.get("cross_entropy_loss_fusion"):
        group = parallel_state.get_tensor_model_parallel_group()
        return fused_vocab_parallel_cross_entropy(logits, labels, group)
    return vocab_parallel_cross_entropy(logits, labels, case.label_smoothing)


_LAYERS = Variant(
    name="layers",
    operation="parallel_layer",
    run=parallel_layer,
    axes=("tensor",),
    max_ranks=None,
    limits=dict.fromkeys(("widths", "lengths"), layers.EVEN),
    offers=("frozen",),
    options={
        "whole_outside": (False, True),
        "skip_bias_add": (False, False, True),
        "deterministic_mode": (False, True),
    },
    cost="medium",
)
_LOSS = Variant(
    name="cross-entropy",
    operation="parallel_loss",
    run=parallel_loss,
    axes=("tensor",),
    max_ranks=None,
    unsupported={"float64": "it computes the loss in float32"},
    limits={
        "vocabulary": layers.EVEN,
        "reduction": Only(("none",), "it returns each token's loss"),
        "ignored_labels": Only((False,), "its caller masks the tokens' losses"),
    },
    offers=("label_smoothing",),
    conventions={"smoothing": "other-classes"},
    formats={"loss": "float32"},
    cost="medium",
)

VARIANTS = (
    _LAYERS,
    replace(
        _LAYERS,
        name="sequence-parallel-layers",
        options={**_LAYERS.options, "whole_outside": (False,), "sequence_parallel": (True,)},
    ),
    replace(_LOSS, axes=("data",), max_ranks=1),
    _LOSS,
    replace(
        _LOSS,
        name="fused-cross-entropy",
        offers=(),
        options={"cross_entropy_loss_fusion": (True,)},
    ),
)
