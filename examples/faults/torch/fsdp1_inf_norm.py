"""torch-fsdp1-inf-norm-never-falls: a step is clipped by the largest inf-norm so far.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

torch.distributed.init_process_group("gloo")

# The weight is frozen, so only the second rank's shard has a gradient.
layer = torch.nn.Linear(7, 1)
layer.weight.requires_grad_(False)
model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"), use_orig_params=True)

expected, observed = [100.0, 1.0], []
for size in expected:
    model.zero_grad()
    (model(torch.ones(7)).sum() * size).backward()
    observed.append(model.clip_grad_norm_(10.0, norm_type=float("inf")).item())
print("expected", expected, "observed", observed)
assert observed == expected
