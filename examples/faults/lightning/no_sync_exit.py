"""lightning-no-sync-exit: the backward after the context does not reach the gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

strategy = ModelParallelStrategy(lambda m, mesh: fully_shard(m, mesh=mesh["data_parallel"]), 2, 1)
fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy=strategy)
fabric.launch()
model = fabric.setup(torch.nn.Linear(1, 2, bias=False))
with fabric.no_backward_sync(model, enabled=False):
    fabric.backward(model(torch.ones(1)).sum())
fabric.backward(model(torch.ones(1)).sum())
expected, observed = 2.0, model.weight.grad.full_tensor()[0].item()
print("expected", expected, "observed", observed)
assert observed == expected
