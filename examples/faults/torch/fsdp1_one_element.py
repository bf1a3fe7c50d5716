"""torch-fsdp1-one-element-divided-again: a lone scalar's earlier gradient is halved.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

torch.distributed.init_process_group("gloo")


def gradient(elements):
    layer = torch.nn.Linear(elements, 1, bias=False)
    model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    for _ in range(2):
        model(torch.ones(elements)).sum().backward()
    first = next(model.parameters()).grad[:1]
    torch.distributed.broadcast(first, 0)
    return first.item()


expected, observed = gradient(elements=2), gradient(elements=1)
print("expected", expected, "observed", observed)
assert observed == expected
