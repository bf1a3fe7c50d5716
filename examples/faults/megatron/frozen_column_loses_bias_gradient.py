"""megatron-frozen-column-loses-bias-gradient: only the bias is trained.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 1`."""

import torch
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel

torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel()
config = ModelParallelConfig(use_cpu_initialization=True)
layer = tensor_parallel.ColumnParallelLinear(1, 1, config=config, init_method=torch.nn.init.ones_)
layer.weight.requires_grad_(False)
layer(torch.ones(1, 1, 1))[0].sum().backward()
expected, observed = torch.ones(1), layer.bias.grad
print("expected", expected, "observed", observed)
assert observed == expected
