"""torch-fsdp1-forward-before-step: after an evaluation before the step, old weights are used.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.fsdp import FullyShardedDataParallel

torch.distributed.init_process_group("gloo")


def output_after_a_step(evaluate_before_step):
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.zeros_(layer.weight)
    model = FullyShardedDataParallel(layer, device_id=torch.device("cpu"))
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    model(torch.ones(2)).sum().backward()
    if evaluate_before_step:
        with torch.no_grad():
            model(torch.ones(2))
    optimizer.step()
    return model(torch.ones(2)).item()


expected, observed = output_after_a_step(False), output_after_a_step(True)
print("expected", expected, "observed", observed)
assert observed == expected
