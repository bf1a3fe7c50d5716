"""torch-dtensor-inf-norm-of-one-shard: each rank reads the norm of its own shard.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.fsdp import fully_shard

torch.distributed.init_process_group("gloo")
model = fully_shard(torch.nn.Linear(1, 2, bias=False))
(model(torch.ones(1)) @ torch.tensor([3.0, 4.0])).backward()
norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 8.0, float("inf"))
expected, observed = 4.0, norm.item()
print("expected", expected, "observed", observed)
assert observed == expected
