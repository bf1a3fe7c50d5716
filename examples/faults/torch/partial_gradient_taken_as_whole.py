"""torch-partial-gradient-taken-as-whole: a row-parallel layer gets a share of its gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

torch.distributed.init_process_group("gloo")
model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
for layer in model:
    torch.nn.init.ones_(layer.weight)
plan = {"0": RowwiseParallel(use_local_output=False), "1": ColwiseParallel()}
parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
model(torch.ones(1, 1)).sum().backward()
expected, observed = [[2.0, 2.0], [2.0, 2.0]], model[0].weight.grad.full_tensor().tolist()
print("expected", expected, "observed", observed)
assert observed == expected
