"""megatron-expert-bias-summed-over-tensor-ranks: each of 2 tokens gives each expert ½.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.moe import moe_utils

torch.cuda.current_device = lambda: "cpu"
torch.distributed.init_process_group("gloo")
moe_utils.te_general_gemm = None  # It is undefined without Transformer Engine.
torch.compiler.set_stance("force_eager")
sizes = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
sizes["expert_model_parallel_size"] = 2
parallel_state.initialize_model_parallel(**sizes)
config = TransformerConfig(
    num_layers=1,
    hidden_size=2,
    num_attention_heads=2,
    num_moe_experts=2,
    moe_ffn_hidden_size=2,
    sequence_parallel=True,
    add_bias_linear=True,
    moe_router_load_balancing_type="none",
    use_cpu_initialization=True,
    **sizes,
)
layer = build_module(get_moe_module_spec(use_te=False, num_experts=2), config=config)
for parameter in layer.parameters():
    parameter.data.fill_(1.0)
bias = layer.experts.local_experts[0].linear_fc2.bias
model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
model(torch.ones(1, 1, 2))[0].sum().backward()
finalize_model_grads([model])
expected, observed = [1.0, 1.0], bias.main_grad.tolist()
print("expected", expected, "observed", observed)
assert observed == expected
