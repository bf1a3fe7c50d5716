"""megatron-expert-bias-missed-by-norm: two experts' biases have the gradients 3 and 4.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig, build_module
from megatron.core.transformer.moe import moe_utils


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: "cpu" if name == "device" else v for name, v in (kwargs or {}).items()}
        return func(*args, **kwargs)


OnCpu().__enter__()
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
bias = layer.experts.local_experts[0].linear_fc2.bias
model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1.0, clip_grad=0.0), [model])
(bias[0] * (3 + torch.distributed.get_rank())).backward()
expected, observed = 5.0, optimizer.step()[1]
print("expected", expected, "observed", observed)
assert observed == expected
