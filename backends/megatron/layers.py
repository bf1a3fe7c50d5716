"""Megatron's parallel layers, holding a case's weights. Tensors are [tokens, examples, width]."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn

from gradoracle.backends.kit.tensors import torch_dtype
from gradoracle.cases import Array, Only
from gradoracle.cases.mesh_network import Table
from gradoracle.cases.mesh_pieces import MeshCase
from gradoracle.cases.network import Dense

EVEN = Only(("even",), "it refuses a size that the ranks do not divide")
_CONFIG_OPTIONS = ("sequence_parallel", "perform_initialization", "deterministic_mode")


def config_of(case: MeshCase, **settings: Any) -> Any:
    """Sizes that no layer here reads are the smallest that the config takes."""
    mesh, dtype = case.mesh, torch_dtype(case.dtype)
    usual = {
        "num_layers": mesh.pipeline,
        "hidden_size": mesh.tensor,
        "num_attention_heads": mesh.tensor,
        "kv_channels": 1,
        "tensor_model_parallel_size": mesh.tensor,
        "pipeline_model_parallel_size": mesh.pipeline,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
        "use_cpu_initialization": True,
    }
    drawn = {name: case.options[name] for name in _CONFIG_OPTIONS if name in case.options}
    return TransformerConfig(**usual | drawn | settings)


def column(layer: Dense, config: Any, **options: Any) -> Any:
    return _linear(tensor_parallel.ColumnParallelLinear, layer, config, 0, options)


def row(layer: Dense, config: Any, **options: Any) -> Any:
    usual = {"input_is_parallel": True, "skip_bias_add": False}
    return _linear(tensor_parallel.RowParallelLinear, layer, config, 1, usual | options)


def embedding(table: Table, config: Any) -> Any:
    """It takes ids as [examples, tokens]."""
    module = tensor_parallel.VocabParallelEmbedding(
        *table.weight.shape,
        config=config,
        init_method=config.init_method,
        reduce_scatter_embeddings=config.sequence_parallel,
    )
    _load(module.weight, table.weight, 0)
    module.weight.requires_grad_(not table.frozen)
    if not config.sequence_parallel:
        module.register_forward_hook(lambda _, ids, found: found.transpose(0, 1).contiguous())
    return module


def returning_one(module: nn.Module) -> nn.Module:
    """A layer returns its output, and the bias if its caller is to add that."""
    module.register_forward_hook(
        lambda _, x, pair: pair[0] if pair[1] is None else pair[0] + pair[1]
    )
    return module


def own_shard(values: Tensor, axis: int | None) -> Tensor:
    group = parallel_state.get_tensor_model_parallel_group()
    return values if axis is None else values.chunk(group.size(), axis)[group.rank()].contiguous()


def gathered(own: Tensor, axis: int | None) -> Tensor:
    """Not by Megatron's own gather, which could undo a fault of its scatter."""
    group = parallel_state.get_tensor_model_parallel_group()
    if axis is None or group.size() == 1:
        return own
    own = own.detach().contiguous()
    parts = [torch.empty_like(own) for _ in range(group.size())]
    dist.all_gather(parts, own, group)
    return torch.cat(parts, axis)


def whole(parameter: Tensor, values: Tensor) -> Tensor:
    """From values in the shape of this rank's shard of a parameter."""
    return gathered(values, getattr(parameter, "loaded_along", None))


def _linear(kind: Any, layer: Dense, config: Any, axis: int, options: dict[str, Any]) -> Any:
    outputs, inputs = layer.weight.shape
    has_bias = layer.bias is not None
    module = kind(
        inputs, outputs, config=config, init_method=config.init_method, bias=has_bias, **options
    )
    _load(module.weight, layer.weight, axis)
    module.weight.requires_grad_(not layer.frozen)
    if layer.bias is not None:
        _load(module.bias, layer.bias, 0)
    return module


def _load(parameter: Any, values: Array, axis: int) -> None:
    parameter.loaded_along = None if parameter.shape == values.shape else axis
    parameter.data.copy_(own_shard(torch.tensor(values), parameter.loaded_along))
