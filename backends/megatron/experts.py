"""A case's experts in Megatron's `MoELayer`."""

import copy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.transformer import ModuleSpec
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from torch import Tensor, nn

from gradoracle.backends.kit.network import ACTIVATIONS
from gradoracle.backends.megatron import layers
from gradoracle.cases.mesh_network import Experts
from gradoracle.cases.mesh_steps import MeshStepsCase
from gradoracle.errors import Unsupported

ROUTER_NOTES: tuple[str, ...] = ()
if not hasattr(moe_utils, "te_general_gemm"):
    moe_utils.te_general_gemm = None
    ROUTER_NOTES = (
        "Megatron was patched: without Transformer Engine its router raises NameError, so "
        "moe_utils.te_general_gemm was set to None",
    )

_PARTS = MoESubmodules(
    experts=ModuleSpec(
        SequentialMLP,
        submodules=MLPSubmodules(
            linear_fc1=tensor_parallel.ColumnParallelLinear,
            linear_fc2=tensor_parallel.RowParallelLinear,
        ),
    )
)


def splits_experts(case: MeshStepsCase) -> bool:
    """Whether the ranks along `tensor` share each expert. Megatron refuses that with a bias."""
    is_whole = case.options.get("expert_tensor_parallel_size") == 1 or "bias" in case.traits
    return case.mesh.tensor == 1 or "experts" not in case.traits or not is_whole


class ExpertLayer(nn.Module):
    def __init__(self, body: Experts, case: MeshStepsCase) -> None:
        super().__init__()
        first, dispatcher = body.experts[0], case.options["moe_token_dispatcher_type"]
        is_uneven = dispatcher == "alltoall" and case.mesh.expert > 1 and case.mesh.tensor > 1
        if is_uneven and splits_experts(case) and dist.get_backend() == "gloo":
            raise Unsupported("gloo cannot gather the unequal numbers of tokens of split experts")
        hidden, width = first.up.weight.shape
        config = layers.config_of(
            case,
            hidden_size=width,
            ffn_hidden_size=hidden,
            activation_func=ACTIVATIONS[first.activation],
            gated_linear_unit=first.gate is not None,
            add_bias_linear=False,
            num_moe_experts=len(body.experts),
            expert_model_parallel_size=case.mesh.expert,
            expert_tensor_parallel_size=case.mesh.tensor if splits_experts(case) else 1,
            moe_router_topk=body.top_k,
            moe_router_pre_softmax=not body.renormalized,
            moe_router_load_balancing_type="none",
            moe_router_dtype=case.options["moe_router_dtype"],
            moe_token_dispatcher_type=dispatcher,
        )
        self.layer = MoELayer(config, _PARTS, layer_number=1)
        self.layer.router.weight.data.copy_(torch.tensor(body.router.weight))
        self.layer.router.register_forward_hook(self._record)
        self.parts: dict[str, nn.Module] = {"router": self.layer.router}
        """By the names of the case's layers."""
        self.routing: list[Tensor] = []
        self._shares_tokens = case.sequence_parallel
        own = zip(self.layer.local_expert_indices, self.layer.experts.local_experts, strict=True)
        for index, expert in own:
            block = body.experts[index]
            expert.config = copy.copy(config)
            expert.activation_func = expert.config.activation_func = ACTIVATIONS[block.activation]
            build = partial(_expert_layer, config)
            parts = {name: build(name, layer) for name, layer in block.layers.items()}
            expert.linear_fc1 = (
                _GateAndUp(parts["gate"], parts["up"]) if block.gate else parts["up"]
            )
            expert.linear_fc2 = parts["down"]
            self.parts |= {f"expert{index}.{name}": part for name, part in parts.items()}

    def forward(self, x: Tensor) -> Any:
        return self.layer(x)[0]

    def _record(self, router: nn.Module, inputs: Any, outputs: Any) -> None:
        chosen = outputs[1].unflatten(0, inputs[0].shape[:2]).float()
        self.routing.append(
            layers.gathered(chosen, 0 if self._shares_tokens else None).transpose(0, 1)
        )


def _expert_layer(config: Any, name: str, layer: Any) -> Any:
    build = layers.row if name == "down" else layers.column
    return build(layer, config, is_expert=True, skip_bias_add=True)


class _GateAndUp(nn.Module):
    """Megatron has one layer for both, where a case names two."""

    def __init__(self, gate: nn.Module, up: nn.Module) -> None:
        super().__init__()
        self.gate, self.up = layers.returning_one(gate), layers.returning_one(up)

    def forward(self, x: Tensor) -> tuple[Tensor, None]:
        return torch.cat([self.gate(x), self.up(x)], -1), None
