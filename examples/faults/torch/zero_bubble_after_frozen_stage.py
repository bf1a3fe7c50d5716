"""torch-zero-bubble-after-frozen-stage: the second stage gets no gradient.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.pipelining import PipelineStage, ScheduleInterleavedZeroBubble

torch.distributed.init_process_group("gloo")
rank, layers = torch.distributed.get_rank(), [torch.nn.Linear(1, 1, bias=False) for _ in range(4)]
for layer in layers:
    torch.nn.init.ones_(layer.weight)
layers[0].requires_grad_(False)
stages = [PipelineStage(layers[index], index, 4, torch.device("cpu")) for index in (rank, rank + 2)]
schedule = ScheduleInterleavedZeroBubble(stages, 2, lambda output, _: output.mean())
ones = torch.ones(2, 1)
schedule.step(ones) if rank == 0 else schedule.step(target=ones)
expected, observed = 1.0, layers[2 - rank].weight.grad
print("expected", expected, "observed", observed)
assert observed == expected
