"""torch-fsdp1-idle-forward-misses-sync: a forward with no backward spoils the next gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

torch.distributed.init_process_group("gloo")


def gradient(idle_forward_needs_gradients):
    model = FullyShardedDataParallel(
        torch.nn.Linear(1, 1, bias=False),
        sharding_strategy=ShardingStrategy.NO_SHARD,
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16),
        device_id=torch.device("cpu"),
    )
    with torch.set_grad_enabled(idle_forward_needs_gradients):
        model(torch.ones(1))
    model(torch.tensor([1.0 + 2 * torch.distributed.get_rank()])).sum().backward()
    return next(model.parameters()).grad.item()


expected, observed = gradient(False), gradient(True)
print("expected", expected, "observed", observed)
assert observed == expected
