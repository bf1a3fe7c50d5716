"""torch-grad-scaler-overflow-of-one-shard: only one rank skips the step.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

torch.distributed.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
gain, weight = (
    torch.nn.Parameter(distribute_tensor(torch.zeros(2), mesh, [placement]))
    for placement in (Replicate(), Shard(0))
)
optimizer, scaler = torch.optim.SGD([gain, weight], lr=1.0), torch.amp.GradScaler("cpu", 8.0)
scaler.scale(gain.full_tensor().sum() + weight.full_tensor() @ torch.tensor([1e38, 1.0])).backward()
scaler.step(optimizer)
expected, observed = [0.0, 0.0], weight.full_tensor().tolist()
print("expected", expected, "observed", observed)
assert observed == expected
