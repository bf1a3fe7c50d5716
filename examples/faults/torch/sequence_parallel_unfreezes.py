"""torch-sequence-parallel-unfreezes: a frozen gain trains again.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

torch.distributed.init_process_group("gloo")
norm = torch.nn.RMSNorm(2).requires_grad_(False)
parallelize_module(norm, init_device_mesh("cpu", (2,)), SequenceParallel())
expected, observed = False, norm.weight.requires_grad
print("expected", expected, "observed", observed)
assert observed == expected
