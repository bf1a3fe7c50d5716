"""torch-pipeline-divides-again: two steps of gradient 1 add up to 1.5.
Run with `torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2`."""

import torch
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

torch.distributed.init_process_group("gloo")
rank, layer = torch.distributed.get_rank(), torch.nn.Linear(1, 1, bias=False)
torch.nn.init.ones_(layer.weight)
stage = PipelineStage(layer, rank, 2, torch.device("cpu"))
schedule, ones = ScheduleGPipe(stage, 2, lambda output, _: output.mean()), torch.ones(2, 1)
for _ in range(2):
    schedule.step(ones) if rank == 0 else schedule.step(target=ones)
expected, observed = 2.0, layer.weight.grad.item()
print("expected", expected, "observed", observed)
assert observed == expected
