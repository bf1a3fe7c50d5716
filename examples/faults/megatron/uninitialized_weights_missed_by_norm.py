"""megatron-uninitialized-weights-missed-by-norm: shards with the gradients 3 and 4.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer import TransformerConfig


class OnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = {name: "cpu" if name == "device" else v for name, v in (kwargs or {}).items()}
        return func(*args, **kwargs)


OnCpu().__enter__()
torch.cuda.current_device = lambda: "cpu"
torch.distributed.init_process_group("gloo")
parallel_state.initialize_model_parallel(2)
config = TransformerConfig(
    num_layers=1,
    hidden_size=2,
    num_attention_heads=2,
    tensor_model_parallel_size=2,
    use_cpu_initialization=True,
    perform_initialization=False,
)
layer = tensor_parallel.ColumnParallelLinear(1, 2, config=config, init_method=None, bias=False)
layer.weight.data.zero_()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1.0, clip_grad=0.0), [model])
(model(torch.ones(1, 1, 1))[0].sum() * (3 + torch.distributed.get_rank())).backward()
expected, observed = 5.0, optimizer.step()[1]
print("expected", expected, "observed", observed)
assert observed == expected
